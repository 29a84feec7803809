"""Turns steps into the curve, measures the validation split, and says when to stop early."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uapforge.core.attacks.budget import Budget
from uapforge.core.attacks.descent import Descent, StepResult
from uapforge.core.callbacks import Callbacks
from uapforge.core.problem import Problem
from uapforge.core.snapshots import Stateful
from uapforge.schemas.results import CurvePoint

_FEWEST_STEPS = 16


class Monitor(Stateful):
    """Reads from the device only once a point, and places points by counted work, not by the clock."""

    STATE = (
        *("steps", "rows", "rates", "first_rows", "movements", "point_at"),
        *("validated_at", "validation_passes", "best_rate", "best"),
    )

    def __init__(
        self, problem: Problem, budget: Budget, callbacks: Callbacks, stop_at: float | None, validate_every: int | None
    ) -> None:
        self.problem, self.budget, self.callbacks, self.stop_at = problem, budget, callbacks, stop_at
        self._point_every = min(budget.planned / 100, 2000)
        self._validate_every = validate_every or min(budget.planned / 20, 5000)
        self.steps = self.point_at = self.validated_at = self.validation_passes = 0
        self.rows: list[dict[str, Any]] = []
        self.rates: list[float] = []
        """For each row, over all steps without an enlarged δ, as those of a descent's second half are.
        Lower than the curve, which has only the unaltered ones, but with less noise."""
        self.first_rows: list[int] = []
        """Of each descent. The loss and rate of one cannot be compared with another's."""
        self.movements: list[float] = []
        """In the latest descent."""
        self.clean = problem.images.new_empty(0)
        """The validation split's outputs without δ."""
        self.best_rate, self.best = -1.0, torch.empty(0)
        """On the validation split, and the δ that had it."""
        self._pending: list[StepResult] = []

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        if self.validation_passes:
            self.clean = self.problem.forward(self.problem.validation, None, self.problem.subjects[0])

    @property
    def curve(self) -> list[CurvePoint]:
        return [CurvePoint(**row) for row in self.rows]

    @property
    def reached(self) -> bool:
        return self.stop_at is not None and self.best_rate >= self.stop_at

    def loss_fell(self) -> bool:
        losses = [row["loss"] for row in self.rows[: [*self.first_rows, None][1]]]
        return statistics.fmean(losses[len(losses) * 3 // 4 :]) < statistics.fmean(losses[: max(1, len(losses) // 10)])

    def late_gain(self) -> float | None:
        """The rise of the rate from the third quarter of the last descent to its end."""
        if self.steps < _FEWEST_STEPS:
            return None
        rates = self.rates[self.first_rows[-1] :] or self.rates
        third, last = rates[len(rates) // 2 : len(rates) * 3 // 4] or rates[:1], rates[len(rates) * 3 // 4 :]
        return statistics.fmean(last) - statistics.fmean(third)

    def follow(self, descent: Descent, until: float, so_far: Callable[[], Tensor], save: Callable[[], bytes]) -> None:
        """Run `descent` to that share of the budget, or until the validation split reaches `stop_at`.

        Callbacks get `so_far`, the δ that a cancelled job keeps, and `save`, which makes a checkpoint.
        """
        if not descent.schedule.steps:
            self.first_rows.append(len(self.rows))
            self.movements = []
        for result in descent.run(until):
            self.steps += 1
            if result.step.delta_scale <= 1:
                self._pending.append(result)
            spent, unaltered = self.budget.used, result.step.unaltered
            validate = spent - self.validated_at >= self._validate_every
            due = not result.step.number or spent - self.point_at >= self._point_every
            if (due and unaltered) or (validate and (unaltered or len(self.problem.validation))):
                self._add_point(descent, validate, so_far)
                if self.reached:
                    return
                self.callbacks.resumable(self.steps, save)
            else:
                cost = self.problem.cost
                self.callbacks.step(self.steps, cost.gradient_images, cost.seconds, self.budget.fraction)
        if self.rows[-1]["step"] < self.steps:
            self._add_point(descent, until >= 1, so_far)

    def _add_point(self, descent: Descent, validate: bool, so_far: Callable[[], Tensor]) -> None:
        results, self._pending, cost = self._pending, [], self.problem.cost
        self.point_at = self.budget.used
        if validate:
            self.validated_at = self.point_at
        self.rates.append(_fooled(results) if results else self.rates[-1])
        if unaltered := [result for result in results if result.step.unaltered]:
            loss, rate = float(torch.cat([result.losses for result in unaltered]).mean()), _fooled(unaltered)
            self.movements.append(float(unaltered[-1].movement))
        else:
            loss, rate = self.rows[-1]["loss"], self.rows[-1]["fooling_rate"]
        point = CurvePoint(
            validation_rate=self.validate(descent.delivered()) if validate and len(self.problem.validation) else None,
            step=self.steps,
            gradient_images=cost.gradient_images,
            forward_images=cost.forward_images - self.validation_passes,
            loss=loss,
            fooling_rate=rate,
            seconds=cost.seconds,
        )
        self.rows.append(point.model_dump())
        self.callbacks.point(point, self.budget.fraction, lambda: so_far().cpu().numpy())

    def validate(self, delta: Tensor) -> float:
        """The rate on the validation split, whose best δ is kept."""
        problem, goal, model = self.problem, self.problem.goal, self.problem.subjects[0]
        self.validation_passes += len(problem.validation) * (1 if len(self.clean) else 2)
        if not len(self.clean):
            self.clean = problem.forward(problem.validation, None, model)
        margins = goal.margins(problem.forward(problem.validation, delta, model), self.clean)[goal.counted(self.clean)]
        rate = float((margins < 0).sum()) / max(1, len(margins))
        if rate >= self.best_rate:
            self.best_rate, self.best = rate, delta
        return rate


def _fooled(results: list[StepResult]) -> float:
    return float((torch.cat([result.margins for result in results]) < 0).float().mean())
