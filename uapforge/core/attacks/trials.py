"""Where δ starts, and which of a plan's candidates goes on. Decided by forward passes and counted work."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from uapforge.core.attacks.descent import Descent
from uapforge.core.attacks.monitor import Monitor
from uapforge.core.attacks.recipes import Plan
from uapforge.core.attacks.schedule import Hyperparameters, Start
from uapforge.core.problem import Problem, is_large
from uapforge.core.runtime import batching
from uapforge.core.threats import patterns

MakeDescent = Callable[[Hyperparameters, Tensor, int, Descent | None], Descent]
"""From a start and a seed. It may share the samples and prior of another descent."""

_GOOD_ENOUGH = 0.85
_CLEAR_WIN = 0.02
"""An alternative must be ahead by this much, as a smaller gap on so few images is chance."""


def choose(plan: Plan, make: MakeDescent, monitor: Monitor, seed: int) -> tuple[Descent, list[dict[str, Any]]]:
    """The descent that gets the rest of the budget, and a record of each candidate that had a trial."""
    problem, budget = monitor.problem, monitor.budget
    probe = _Probe(problem, budget.planned_gradients)

    def begin(candidate: Hyperparameters, number: int, beside: Descent | None = None) -> Descent:
        own_seed = seed * 16 + number
        start = probe.start(candidate.start, own_seed) if problem.start is None else problem.start
        return make(candidate, start, own_seed, beside)

    first = begin(plan.first, 0)
    if not plan.alternatives:
        return first, []
    monitor.follow(first, first.schedule.began + plan.trial)
    if monitor.reached:
        return first, []
    tried, rates = [first], [probe.rates(first.delivered())]
    # With few classes a high rate says little: which class δ drives toward decides the last points.
    if rates[0][0] < _GOOD_ENOUGH or not is_large(problem.shape):
        for number, candidate in enumerate(plan.alternatives, 1):
            other = begin(candidate, number, first)
            areas = math.prod(first.sampler.samples.size) / math.prod(other.sampler.samples.size)
            equal_work = plan.trial * (1 if budget.paced_by_clock else min(1, areas))
            monitor.steps += sum(1 for _ in other.run(budget.spent + equal_work))
            tried.append(other)
            rates.append(probe.rates(other.delivered()))
    best = tried[max(range(len(tried)), key=lambda n: rates[n][1] - _CLEAR_WIN * (n > 0))]
    record = [
        asdict(descent.schedule.hyperparameters) | {"fooling_rate": rate}
        for descent, (rate, _) in zip(tried, rates, strict=True)
    ]
    return make(plan.after_trial(best.schedule.hyperparameters), best.delta, seed, best), record


class _Probe:
    """Measures on whole images from the end of the fitting images, which a short trial has not drawn."""

    def __init__(self, problem: Problem, gradients: int) -> None:
        self.problem = problem
        self._pattern_passes = max(36, min(gradients // 3, 720))  # under 300, a poor pattern often wins
        self._ranked: list[Tensor] = []
        self._clean = problem.images.new_empty(0, problem.output_count, dtype=torch.float32)

    def start(self, kind: Start, seed: int) -> Tensor:
        threat = self.problem.threat
        if kind == "zero":
            return torch.zeros(threat.shape)
        if kind == "noise":  # the cosine loss has no gradient at δ = 0
            uniform = torch.rand(threat.shape, generator=torch.Generator().manual_seed(seed))
            return (2 * uniform - 1) * 0.2 * threat.scale
        self._ranked = self._ranked or self._best_patterns()
        pattern = self._ranked[kind == "next_pattern"]
        return pattern if threat.is_box else pattern * _window(*pattern.shape[1:]).to(pattern.device)

    def rates(self, delta: Tensor) -> tuple[float, float]:
        """The fooling rate, and a smooth version of it that separates candidates on few images."""
        images, clean = self._images(32 if is_large(self.problem.shape) else 256)
        margins = self.problem.goal.margins(self.problem.forward(images, delta), clean)
        return float((margins < 0).float().mean()), float((-2 * margins).sigmoid().mean())

    def _best_patterns(self) -> list[Tensor]:
        problem = self.problem
        bank = {name: delta.to(problem.images.device) for name, delta in problem.threat.patterns().items()}
        images, clean = self._images(patterns.images_needed(len(bank), self._pattern_passes))

        def losses(names: list[str], rows: slice) -> Tensor:
            perturbed = torch.cat([problem.threat.apply(batching.to_float(images[rows]), bank[name]) for name in names])
            every = problem.goal.loss("margin", problem.forward(perturbed), clean[rows].repeat(len(names), 1))
            return every.view(len(names), -1)

        return [bank[name] for name in patterns.rank(bank, losses, self._pattern_passes)]

    def _images(self, count: int) -> tuple[Tensor, Tensor]:
        """With their clean outputs."""
        pool = self.problem.images
        images = pool[-1 - torch.arange(count, device=pool.device) % len(pool)]
        if len(self._clean) < count:
            self._clean = torch.cat([self._clean, self.problem.forward(images[len(self._clean) :])])
        return images, self._clean[:count]


def _window(height: int, width: int) -> Tensor:
    """Gathers a pattern at the centre. The best δ in a ball is uneven, and steps leave an even one slowly."""
    bell = (-(torch.linspace(-2.5, 2.5, height)[:, None].square() + torch.linspace(-2.5, 2.5, width).square())).exp()
    return bell / bell.square().mean().sqrt()
