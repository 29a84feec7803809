"""Compares candidates for δ by forward passes, on fitting images that are kept from the descents."""

import math
from typing import Any

import torch
from torch import Tensor

from uapforge.core.problem import Problem
from uapforge.core.snapshots import Stateful
from uapforge.core.threats import patterns


class Judge(Stateful):
    """Asks the attacked models themselves, whichever model the gradients come from."""

    STATE = ("units",)

    def __init__(self, problem: Problem, count: int) -> None:
        """It takes the last `count` fitting images."""
        self.problem, self.images = problem, problem.images[max(0, len(problem.images) - count) :]
        self.clean = self.units = torch.empty(0, device=problem.images.device)
        """The outputs without δ, models × N × K; and each model's mean margin on them."""

    @property
    def passes(self) -> int:
        """For one candidate."""
        return len(self.images) * len(self.problem.subjects)

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Outputs are computed again, as they would make a checkpoint grow with the number of classes."""
        if len(snapshot["units"]):
            self._compute_clean()

    def others(self) -> Tensor:
        """The images left to fit on. Of a small dataset only a fifth is kept back, and the rest are shared."""
        images = self.problem.images
        return images[: len(images) - min(len(self.images), len(images) // 5)]

    def score(self, delta: Tensor) -> tuple[float, float]:
        """The fooling rate, and a smooth version of it that tells close candidates apart."""
        margins = self._margins(delta, torch.arange(len(self.images)))
        return float((margins < 0).float().mean()), float((-margins * math.sqrt(len(self.images))).sigmoid().mean())

    def best_patterns(self, passes: int) -> list[Tensor]:
        """A few, the best first."""
        bank = self.problem.threat.patterns(patterns.affordable(passes))

        def losses(name: str, rows: slice) -> Tensor:
            return (3 * self._margins(bank[name], torch.arange(rows.start, rows.stop) % len(self.images))).sigmoid()

        return [bank[name] for name in patterns.rank(bank, losses, passes)]

    def _margins(self, delta: Tensor, rows: Tensor) -> Tensor:
        """Models × N, each model's in units of its mean clean margin."""
        problem, goal = self.problem, self.problem.goal
        if not len(self.clean):
            self._compute_clean()
        pairs = zip(problem.subjects, self.clean[:, rows], strict=True)
        margins = [goal.margins(problem.forward(self.images[rows], delta, model), clean) for model, clean in pairs]
        return (torch.stack(margins) / self.units[:, None]).nan_to_num(1)

    def _compute_clean(self) -> None:
        problem, goal = self.problem, self.problem.goal
        self.clean = torch.stack([problem.forward(self.images, None, model) for model in problem.subjects])
        self.units = torch.stack([goal.margins(each, each).abs().nanmean() for each in self.clean]).clamp_min(1e-12)
