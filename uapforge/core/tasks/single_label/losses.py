"""What a step lowers, one value an image. Logits are N×K; `clean` are the same images' without δ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.schemas.options import LossName


@dataclass(frozen=True)
class ClassGoal:
    """Any other answer than the clean one, or else `target`."""

    target: int | None
    temperature: float
    skips_uncounted: ClassVar[bool] = False

    @property
    def targeted(self) -> bool:
        return self.target is not None

    def classes(self, clean: Tensor) -> Tensor:
        answers = clean.argmax(1)
        return answers if self.target is None else torch.full_like(answers, self.target)

    def margins(self, logits: Tensor, clean: Tensor) -> Tensor:
        ahead = lead(logits, self.classes(clean)) / self.temperature
        return ahead if self.target is None else -ahead

    def loss(self, name: LossName, logits: Tensor, clean: Tensor) -> Tensor:
        return LOSSES[name](logits, clean, self)

    def counted(self, clean: Tensor) -> Tensor:
        return clean.argmax(1) != (-1 if self.target is None else self.target)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much each image's class beats the best other."""
    index = classes[:, None]
    return logits.gather(1, index)[:, 0] - logits.scatter(1, index, -math.inf).amax(1)


def temperature_of(clean: Tensor) -> float:
    return max(1e-6, 0.3 * float(lead(clean, clean.argmax(1)).mean()))


def cosine(logits: Tensor, clean: Tensor, goal: ClassGoal) -> Tensor:
    """Turns the logits away from the clean ones, or toward the target. Best with many classes."""
    return _cosine(logits, clean, goal).exp()


def _cosine(logits: Tensor, clean: Tensor, goal: ClassGoal) -> Tensor:
    away = clean if goal.target is None else -functional.one_hot(goal.classes(clean), clean.shape[1]).float()
    logits, away = logits - logits.mean(1, keepdim=True), away - away.mean(1, keepdim=True)
    # With two classes all centred logits are parallel; the extra length leaves a gradient.
    length = (logits.square().sum(1) + goal.temperature**2).sqrt()
    return (logits * functional.normalize(away)).sum(1) / length


def margin(logits: Tensor, clean: Tensor, goal: ClassGoal) -> Tensor:
    """A smooth count of images not yet at the goal. It stops rewarding those that are."""
    return goal.margins(logits, clean).sigmoid()


def mixed(logits: Tensor, clean: Tensor, goal: ClassGoal) -> Tensor:
    """The cosine turns every image, however far from the boundary, and the margin flips those that are close."""
    # Most say goes to the images turned least. With few classes, those that cannot be turned would take it all.
    focus = min(4, math.log(logits.shape[1]))
    return (focus * _cosine(logits, clean, goal)).exp() / focus + margin(logits, clean, goal)


def cross_entropy(logits: Tensor, clean: Tensor, goal: ClassGoal) -> Tensor:
    if goal.target is None:
        return -functional.cross_entropy(logits, goal.classes(clean), reduction="none")
    return functional.cross_entropy(logits / goal.temperature, goal.classes(clean), reduction="none")


Loss = Callable[[Tensor, Tensor, ClassGoal], Tensor]
LOSSES: dict[LossName, Loss] = {"cosine": cosine, "margin": margin, "mixed": mixed, "cross_entropy": cross_entropy}
