"""Priors as the sampler sees them: scores, a way to refresh them, and what they learn from each step."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core.priors import scores
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.runtime import batching
from uapforge.core.snapshots import Stateful
from uapforge.schemas import options


class Prior(Stateful):
    """The uniform prior: equal scores. The others refine it."""

    STATE: ClassVar[tuple[str, ...]] = ("scores",)
    learns = False
    """Whether `observe` changes the scores."""

    def __init__(self, samples: FittingSet) -> None:
        self.samples = samples
        self.scores = torch.ones(samples.count, device=samples.ids.device)

    def start(self) -> None:
        """Score the clean samples."""

    def refresh(self, delta: Tensor) -> None:
        """Score all samples again under δ."""

    def observe(self, ids: Tensor, margins: Tensor) -> None:
        """Learn from the margins that a step has computed anyway."""


class Scored(Prior):
    def __init__(self, samples: FittingSet, score: scores.Score) -> None:
        super().__init__(samples)
        self.score = score

    def start(self) -> None:
        self.scores = self.score(self.samples, None)

    def refresh(self, delta: Tensor) -> None:
        self.scores = self.score(self.samples, delta)


class History(Prior):
    """A sample that was fooled when last drawn weighs a fifth: δ moves on, so it must come back some time."""

    learns = True

    def refresh(self, delta: Tensor) -> None:
        samples = self.samples
        margins = samples.problem.goal.margins(samples.outputs_under(delta), samples.outputs_under(None))
        self.observe(samples.ids, margins)

    def observe(self, ids: Tensor, margins: Tensor) -> None:
        self.scores[ids] = torch.where(margins > 0, 1.0, 0.2)


class Hybrid(History):
    """Entropy until a sample is drawn, and its history from then on."""

    def start(self) -> None:
        entropies = scores.entropy(self.samples, None)
        self.scores = entropies / entropies.mean().clamp_min(1e-30)


class Surrogate(History):
    """Ridge regression, with forgetting, from free features to the margin under the current δ."""

    STATE = ("scores", "features", "gram", "moment")
    _FORGETTING = 0.9
    _CLASSES_AS_FEATURES = 32

    def __init__(self, samples: FittingSet) -> None:
        super().__init__(samples)
        self.features = self.gram = self.moment = self.scores.new_zeros(())

    def start(self) -> None:
        samples = self.samples
        logits = samples.outputs_under(None)
        columns = [
            torch.cat([_texture(batching.to_float(samples.pixels(ids))) for ids in samples.ids.split(256)]),
            samples.problem.goal.margins(logits, logits)[:, None],
            scores.entropy(samples, None)[:, None],
        ]
        if logits.shape[1] <= self._CLASSES_AS_FEATURES:
            columns += [logits, functional.one_hot(logits.argmax(1), logits.shape[1])]
        raw = torch.cat(columns, 1)
        standard = (raw - raw.mean(0)) / raw.std(0, correction=0).clamp_min(1e-6)
        self.features = functional.pad(standard, (0, 1), value=1)

    def observe(self, ids: Tensor, margins: Tensor) -> None:
        seen = self.features[ids]
        keep = self._FORGETTING ** (len(ids) / 32)
        self.gram = keep * self.gram + seen.T @ seen
        self.moment = keep * self.moment + seen.T @ margins.nan_to_num(0).clamp(-8, 8)
        ridge = 3 * torch.eye(seen.shape[1], device=seen.device)
        unfooled = (self.features @ torch.linalg.solve_ex(self.gram + ridge, self.moment).result).sigmoid()
        self.scores = unfooled * (1 - unfooled)


def _texture(images: Tensor) -> Tensor:
    """Contrast and edge energy, N×2."""
    edges = images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))
    return torch.stack([images.std((1, 2, 3)), edges], 1).nan_to_num(0)


_CLASSES: dict[str, type[Prior]] = {"uniform": Prior, "history": History, "hybrid": Hybrid, "surrogate": Surrogate}


def make_prior(given: options.Prior, samples: FittingSet, generator: torch.Generator) -> Prior:
    if given.type == "mc_dropout":
        return Scored(samples, partial(scores.mc_dropout, passes=given.passes, generator=generator))
    return _CLASSES[given.type](samples) if given.type in _CLASSES else Scored(samples, scores.SCORES[given.type])
