"""What a step lowers for a tagger, one value an image. Logits are N×K; `clean` are the same images' without δ."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.schemas.options import LossName


@dataclass(frozen=True)
class TagGoal:
    """Any tag added or removed; or else `target` turned on, or off if it is not to be `present`."""

    cuts: Tensor
    """The thresholds, as logits."""
    target: int | None
    present: bool
    temperature: float

    @property
    def targeted(self) -> bool:
        return self.target is not None

    @property
    def skips_uncounted(self) -> bool:
        """Nearly all images may lack the tag, or have it, and those teach little about changing it."""
        return self.targeted

    def _leads(self, logits: Tensor, clean: Tensor) -> Tensor:
        """How far each tag that matters is from its threshold, on the side that δ is to take it from."""
        if self.target is None:
            return leads(logits, clean > self.cuts, self.cuts) / self.temperature
        return (self.cuts - logits)[:, self.target, None] * (1 if self.present else -1) / self.temperature

    def margins(self, logits: Tensor, clean: Tensor) -> Tensor:
        return self._leads(logits, clean).amin(1)

    def loss(self, name: LossName, logits: Tensor, clean: Tensor) -> Tensor:
        near = self.margins(logits, clean).sigmoid()
        if name == "margin":
            return near
        if self.targeted:
            return functional.softplus(self.margins(logits, clean))
        if name == "cross_entropy":  # of the clean set of tags
            return functional.logsigmoid(self._leads(logits, clean) * self.temperature).sum(1)
        # The extra length leaves a gradient where all logits shrink together.
        length = ((logits - self.cuts).square().sum(1) + self.temperature**2).sqrt()
        turned = (((logits - self.cuts) * functional.normalize(clean - self.cuts)).sum(1) / length).exp()
        return turned if name == "cosine" else turned + near

    def counted(self, clean: Tensor) -> Tensor:
        return self.margins(clean, clean) >= 0

    def probabilities(self, logits: Tensor) -> Tensor:
        """Of the two states of each image's least certain tag."""
        lead = (logits - self.cuts).abs().amin(1)
        return torch.stack([lead, -lead], 1).sigmoid()


def leads(logits: Tensor, tags: Tensor, cuts: Tensor) -> Tensor:
    """By how much each of N×K logits keeps its tag as `tags` has it."""
    return torch.where(tags, logits - cuts, cuts - logits)
