"""Successive halving over a plan's descents: which one runs next, from where, and which δ is the best so far.

No start or loss wins on every model, and a descent shows its worth only once its step has decayed. So each one runs
to its end and is judged, and the best begin the next round.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uapforge.core.attacks.judge import Judge
from uapforge.core.attacks.recipes import Plan, Round
from uapforge.core.attacks.schedule import Hyperparameters, Start
from uapforge.core.problem import Problem
from uapforge.core.snapshots import Stateful

Candidate = dict[str, Any]
"""Its `delta`, `fooling_rate`, `score` and `hyperparameters`. A plain dictionary, for a checkpoint."""


@dataclass(frozen=True)
class Trial:
    hyperparameters: Hyperparameters
    start: Tensor
    until: float
    """The share of the budget that is spent when it ends."""
    seed: int


class Portfolio(Stateful):
    STATE = ("judge", "fixed", "finished")

    def __init__(self, plan: Plan, problem: Problem, seed: int) -> None:
        self.plan, self.problem, self.seed = plan, problem, seed
        self.judge = Judge(problem, plan.judged_on)
        self.fixed: list[Candidate] = []
        """Those that take no descent: the best patterns, and then any stored δ that the job starts from."""
        self.finished: list[Candidate] = []

    def next(self) -> Trial | None:
        """It follows from the finished ones alone, so a resumed job comes to the same."""
        seed, earlier, begins, rounds = self.seed * 16 + len(self.finished), 0, 0.0, iter(self.plan.rounds)
        entries: list[tuple[Hyperparameters, Tensor | None]] = [(each, None) for each in self._first_round()]
        while True:
            done, following = self.finished[earlier : earlier + len(entries)], next(rounds, None)
            if still_to_run := len(entries) - len(done):
                (chosen, start), ends = entries[len(done)], following.after if following else max(1, 2 * begins)
                until = ends - (ends - begins) * (still_to_run - 1) / len(entries)
                return Trial(chosen, self._start(chosen.start, seed) if start is None else start, until, seed)
            if not following or (self.plan.follows_progress and self._settled(earlier, done, following)):
                return None
            best = _best_first(done)[: following.kept]
            entries = [(Hyperparameters(**each["hyperparameters"] | following.changes), each["delta"]) for each in best]
            earlier, begins = earlier + len(done), following.after

    def finish(self, trial: Trial, delta: Tensor) -> None:
        self.finished.append(self._judged(delta, **asdict(trial.hyperparameters)))

    def best(self) -> Tensor:
        """Of all that were judged, fixed patterns included."""
        delta: Tensor = _best_first(self.fixed + self.finished)[0]["delta"]
        return delta

    def rate_from_noise(self) -> float:
        rates = [each["fooling_rate"] for each in self.finished if each["hyperparameters"]["start"] == "noise"]
        return float(max(rates, default=0))

    def record(self, delivered: Tensor) -> list[dict[str, Any]]:
        """Each candidate that was judged, with its rate there."""
        return [
            each["hyperparameters"] | {"fooling_rate": each["fooling_rate"], "delivered": each["delta"] is delivered}
            for each in self.fixed + self.finished
            if self.plan.judged_on
        ]

    def _first_round(self) -> list[Hyperparameters]:
        if not self.fixed and self.plan.judged_on:
            self.fixed = self._fixed_candidates()
        first, *others = self.plan.starts
        if first.start == "pattern" and self.plan.loss_if_resisted and self.fixed[0]["fooling_rate"] < 0.5:
            first = replace(first, loss=self.plan.loss_if_resisted)
        return [first, *others]

    def _settled(self, earlier: int, done: list[Candidate], following: Round) -> bool:
        """Whether too few images are left to fool; or, at the end of the budget, the last round gained too few."""
        noise = 0.5 / math.sqrt(len(self.judge.images))  # the largest standard error of a rate
        best, before = _best_first(done)[0], _best_first(self.fixed + self.finished[:earlier])[0]
        return bool(
            1 - best["fooling_rate"] < noise or (following.after >= 1 and best["score"] - before["score"] < noise)
        )

    def _judged(self, delta: Tensor, **hyperparameters: Any) -> Candidate:
        rate, score = self.judge.score(delta) if self.plan.judged_on else (0, 0)
        return {"delta": delta.cpu(), "fooling_rate": rate, "score": score, "hyperparameters": hyperparameters}

    def _fixed_candidates(self) -> list[Candidate]:
        problem, wanted = self.problem, 1 + any(each.start == "next_pattern" for each in self.plan.starts)
        patterns = self.judge.best_patterns(self.plan.pattern_passes)[:wanted]
        judged = [self._judged(problem.threat.quantise(each), start="pattern") for each in patterns]
        given = [] if problem.start is None else [problem.threat.quantise(problem.threat.project(problem.start))]
        return _best_first(judged) + [self._judged(each, start="given") for each in given]

    def _start(self, kind: Start, seed: int) -> Tensor:
        threat = self.problem.threat
        if kind in ("pattern", "next_pattern"):
            pattern: Tensor = self.fixed[kind == "next_pattern"]["delta"]
            return pattern if threat.is_box else pattern * _window(*pattern.shape[1:])
        if kind == "noise":  # the cosine loss has no gradient at δ = 0
            uniform = torch.rand(threat.shape, generator=torch.Generator().manual_seed(seed))
            return threat.neutral + (2 * uniform - 1) * 0.2 * threat.scale
        return torch.full(threat.shape, float(threat.neutral)) if self.problem.start is None else self.problem.start


def _best_first(candidates: list[Candidate]) -> list[Candidate]:
    """A tie goes to the latest."""
    return sorted(candidates, key=lambda each: each["score"])[::-1]


def _window(height: int, width: int) -> Tensor:
    """Gathers a pattern at the centre. The best δ in a ball is uneven, and steps leave an even one slowly."""
    bell = (-(torch.linspace(-2.5, 2.5, height)[:, None].square() + torch.linspace(-2.5, 2.5, width).square())).exp()
    return bell / bell.square().mean().sqrt()
