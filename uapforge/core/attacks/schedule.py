"""A descent's hyperparameters, and how its steps change from the first to the last."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from uapforge.core.attacks.budget import Budget
from uapforge.core.snapshots import Stateful
from uapforge.schemas.options import LossName

_WARM_UP_DELTA_SCALE = 1.75
_FEATURE_WEIGHT, _FEATURE_STEPS = 3, 32
_UNALTERED_EVERY = 4
"""So that the curve, which is made of unaltered steps alone, goes on growing."""

Start = Literal["zero", "noise", "pattern", "next_pattern", "given"]


@dataclass(frozen=True)
class Step:
    number: int
    """From 0, in its descent."""
    batch_size: int
    size: float
    """As a multiple of the threat's scale."""
    delta_scale: float
    """The gradient is taken at this multiple of δ."""
    feature_weight: float
    """Of the feature loss, beside the task's."""

    @property
    def unaltered(self) -> bool:
        """Whether the step's losses and margins are those of δ itself, and so may be reported."""
        return self.delta_scale == 1


@dataclass(frozen=True)
class Hyperparameters:
    loss: LossName
    batch_size: int
    step_size: float
    """At first, as a multiple of the threat's scale."""
    samples: int
    """How many images or crops the batches are drawn from."""
    tile: int = 0
    """δ repeats a tile of this side; 0 for none."""
    crop: int = 0
    """The side of the crops that the tile is fitted on; 0 for whole images."""
    start: Start = "noise"
    optimizer: Literal["adam", "sign"] = "adam"
    """Adam's step decays to almost nothing; the sign step stays as it is."""
    warm_up: float = 0
    """From 0 to 1: how far the first steps enlarge δ. More images then pull the same way, so that a small batch
    shows the direction that serves all, and δ does not settle in the first basin that it meets."""
    feature_loss: bool = False
    """The first steps also raise the energy of the pooled features (activation maximisation)."""
    delta_scale: float = 1
    """After the warm-up. Under 1, images that δ only just fools go on teaching it."""
    margin_share: float = 0
    """From 0 to 1: how much of the loss the margin loss replaces."""

    def draws_like(self, other: "Hyperparameters") -> bool:
        """Whether the two have the same samples."""
        return (self.crop, self.samples) == (other.crop, other.samples)

    def step(self, number: int, progress: float, batch_size: int) -> Step:
        """`progress` runs from 0 to 1 over the descent."""
        size = self.step_size * (max(0.02, (1 - progress) ** 1.5) if self.optimizer == "adam" else 1)
        feature_weight = _FEATURE_WEIGHT * max(0, 1 - max(progress, number / _FEATURE_STEPS)) * self.feature_loss
        if number % _UNALTERED_EVERY == 0:
            return Step(number, batch_size, size, 1, feature_weight)
        enlarged = max(0, 1 - 2 * progress) * self.warm_up
        delta_scale = self.delta_scale + (_WARM_UP_DELTA_SCALE - self.delta_scale) * enlarged
        return Step(number, batch_size, size, delta_scale, feature_weight)


class Schedule(Stateful):
    """Spreads a descent's steps over its part of the budget."""

    STATE = ("began", "steps")

    def __init__(self, hyperparameters: Hyperparameters, budget: Budget, price: int) -> None:
        """Each image of a batch takes `price` images from the budget."""
        self.hyperparameters, self.budget, self.price = hyperparameters, budget, price
        self.began, self.steps = budget.spent, 0

    def until(self, share: float) -> Iterator[Step]:
        """Steps that end when that share of the whole budget is spent. There is always one."""
        budget, last_seconds = self.budget, 0.0
        while True:
            size = budget.affordable(self.hyperparameters.batch_size * self.price, last_seconds) // self.price
            if self.steps and (budget.spent >= share or not size):
                return
            began = time.perf_counter()
            progress = min(1, (budget.spent - self.began) / max(1e-9, share - self.began))
            self.steps += 1
            yield self.hyperparameters.step(self.steps - 1, progress, max(1, size))
            last_seconds = time.perf_counter() - began if self.steps > 2 else 0.0  # the first ones prepare kernels
