"""Where δ starts, and which setting goes on: short races, decided by forward passes and counted work."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from uapforge.core import losses, passes, patterns
from uapforge.core.descent import Descent, small_noise
from uapforge.core.recipes import Plan, is_large
from uapforge.core.setting import Setting
from uapforge.core.task import Task
from uapforge.core.tracker import Tracker

_GOOD_START = 0.85
_CLEAR_WIN = 0.02
"""A rival must be ahead by this much, as a smaller gap on so few images is chance."""


def open_descent(
    task: Task, plan: Plan, tracker: Tracker, given: Tensor | None
) -> tuple[Descent, list[dict[str, Any]]]:
    """The descent that gets the rest of the budget, and the record of the race, if one was run."""
    judge = _Judge(task, plan)

    def begin(setting: Setting, number: int, beside: Descent | None = None) -> Descent:
        seed = task.spec.seed * 16 + number
        return Descent(task, setting, judge.start(setting, seed) if given is None else given, seed, beside)

    lead = begin(plan.lead, 0)
    if not plan.rivals:
        return lead, []
    tracker.follow(lead, lead.began + plan.trial)
    if tracker.reached:
        return lead, []
    runners, rates = [lead], [judge.rates(lead)]
    # With few classes a high rate says little: which class δ drives toward decides the last points.
    if rates[0][0] < _GOOD_START or not is_large(task.shape):
        for number, setting in enumerate(plan.rivals, 1):
            rival = begin(setting, number, lead)
            cheaper = 1 if task.meter.paced_by_clock else math.prod(lead.views.size) / math.prod(rival.views.size)
            tracker.steps += sum(1 for _ in rival.run(task.meter.progress + plan.trial * min(1, cheaper)))
            runners.append(rival)
            rates.append(judge.rates(rival))
    winner = runners[max(range(len(runners)), key=lambda n: rates[n][1] - _CLEAR_WIN * (n > 0))]
    record = [asdict(d.setting) | {"fooling_rate": rate} for d, (rate, _) in zip(runners, rates, strict=True)]
    return Descent(task, plan.after_trial(winner.setting), winner.delta, task.spec.seed, winner), record


class _Judge:
    """Measures on whole fitting images from the end of the pool, which a short trial has not drawn."""

    def __init__(self, task: Task, plan: Plan) -> None:
        self.task, self.network = task, task.networks[0]
        self._count = 32 if is_large(task.shape) else 256
        self._race_passes = max(36, min(plan.gradients // 3, 720))  # under 300, a poor start often wins
        self._ranking: list[patterns.Pattern] = []
        self._clean = task.images.new_empty(0, task.classes, dtype=torch.float32)

    def start(self, setting: Setting, seed: int) -> Tensor:
        if setting.start == "zero":
            return torch.zeros(self.task.shape)
        if setting.start == "noise":
            return small_noise(self.task, seed)
        if not self._ranking:
            images, clean = self._images(patterns.images_needed(self._race_passes))

            def under(runners: list[patterns.Pattern], rows: slice) -> Tensor:
                deltas = torch.stack([self._scaled(p) for p in runners]).repeat_interleave(len(images[rows]), 0)
                logits = passes.forward(self.network, torch.cat([images[rows]] * len(runners)), self.task.meter, deltas)
                return losses.margin(logits, clean[rows].repeat(len(runners), 1), self.task.goal).view(len(runners), -1)

            self._ranking = patterns.race(under, self._race_passes)
        pattern = self._scaled(self._ranking[setting.start == "next_pattern"])
        return pattern if self.task.constraint.is_box else pattern * _spot(*pattern.shape[1:]).to(pattern.device)

    def rates(self, descent: Descent) -> tuple[float, float]:
        """The fooling rate, and a smooth version of it that separates runners on few images."""
        images, clean = self._images(self._count)
        logits = passes.forward(self.network, images, self.task.meter, descent.whole())
        margins = self.task.goal.margins(logits, clean)
        return float((margins < 0).float().mean()), float((-2 * margins).sigmoid().mean())

    def _scaled(self, pattern: patterns.Pattern) -> Tensor:
        return pattern.signs(self.task.shape).to(self.task.images.device) * self.task.constraint.rms

    def _images(self, count: int) -> tuple[Tensor, Tensor]:
        pool = self.task.images
        images = pool[-1 - torch.arange(count, device=pool.device) % len(pool)]
        if len(self._clean) < count:
            fresh = passes.forward(self.network, images[len(self._clean) :], self.task.meter)
            self._clean = torch.cat([self._clean, fresh])
        return images, self._clean[:count]


def _spot(height: int, width: int) -> Tensor:
    """Gathers a pattern's energy at the centre. The best δ in a ball is uneven, and steps leave an even one slowly."""
    bell = (-(torch.linspace(-2.5, 2.5, height)[:, None].square() + torch.linspace(-2.5, 2.5, width).square())).exp()
    return bell / bell.square().mean().sqrt()
