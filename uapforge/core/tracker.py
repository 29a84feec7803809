"""Turns steps into the curve, measures the validation split, and says when to stop early."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uapforge.core import passes
from uapforge.core.descent import Descent, Step
from uapforge.core.state import Stateful
from uapforge.core.task import Task
from uapforge.core.watcher import Watcher
from uapforge.schemas.results import CurvePoint


class Tracker(Stateful):
    """Reads from the device only once a point, and places points by counted work, not by the clock."""

    STATE = (
        *("steps", "rows", "rates", "finish_from", "movements"),
        *("validated_at", "watched", "answers", "best_rate", "best"),
    )

    def __init__(self, task: Task, validation: Tensor, gradients: int, watcher: Watcher) -> None:
        self.task, self.validation, self.watcher = task, validation, watcher
        self._point_every = min(gradients / 100, 2000)
        self._validate_every = task.spec.validate_every or min(gradients / 20, 5000)
        self.steps = self.validated_at = self.watched = 0
        self.rows: list[dict[str, Any]] = []
        self.rates: list[float] = []
        """For each row, over all steps without an oversized δ, as those of a descent's second half are.
        Lower than the curve, which has only the plain ones, but with less noise."""
        self.finish_from = 0
        """The first row of the plan's finish, whose loss and rate cannot be compared with earlier ones."""
        self.movements: list[float] = []
        self.answers = task.images.new_empty(0)
        """The clean logits of the validation split."""
        self.best_rate, self.best = -1.0, task.images.new_empty(0)
        self._pending: list[Step] = []

    @property
    def curve(self) -> list[CurvePoint]:
        return [CurvePoint(**row) for row in self.rows]

    @property
    def reached(self) -> bool:
        return self.task.spec.stop_at is not None and self.best_rate >= self.task.spec.stop_at

    def follow(self, descent: Descent, until: float, checkpoint: Callable[[], bytes] | None = None) -> None:
        """Run `descent` to that share of the budget, or until the validation split reaches `stop_at`."""
        for step in descent.run(until):
            self.steps += 1
            if step.dials.gain <= 1:
                self._pending.append(step)
            spent = self.task.meter.gradient_images
            validate = spent - self.validated_at >= self._validate_every
            due = not self.rows or spent - self.rows[-1]["gradient_images"] >= self._point_every
            if (due and step.dials.plain) or (validate and (step.dials.plain or len(self.validation))):
                self._add_point(descent, validate)
                if self.reached:
                    return
                if checkpoint:
                    self.watcher.resumable(self.steps, checkpoint)
        if self.rows and self.rows[-1]["step"] < self.steps:
            self._add_point(descent, validate=until >= 1)

    def _add_point(self, descent: Descent, validate: bool) -> None:
        steps, self._pending, meter = self._pending, [], self.task.meter
        if validate:
            self.validated_at = meter.gradient_images
        self.rates.append(_fooled(steps) if steps else self.rates[-1])
        if plain := [step for step in steps if step.dials.plain]:
            loss, rate = float(torch.cat([step.losses for step in plain]).mean()), _fooled(plain)
            self.movements.append(float(plain[-1].movement))
        else:  # no plain step since the last point
            loss, rate = self.rows[-1]["loss"], self.rows[-1]["fooling_rate"]
        point = CurvePoint(
            validation_rate=self._validate(descent.whole()) if validate and len(self.validation) else None,
            step=self.steps,
            gradient_images=meter.gradient_images,
            forward_images=meter.forward_images - self.watched,
            loss=loss,
            fooling_rate=rate,
            seconds=meter.seconds,
        )
        self.rows.append(point.model_dump())
        self.watcher.point(point, meter.progress, lambda: descent.whole().cpu().numpy())

    def _validate(self, delta: Tensor) -> float:
        network, meter, goal = self.task.networks[0], self.task.meter, self.task.goal
        self.watched += len(self.validation) * (1 if len(self.answers) else 2)
        if not len(self.answers):
            self.answers = passes.forward(network, self.validation, meter)
        margins = goal.margins(passes.forward(network, self.validation, meter, delta), self.answers)
        if goal.target is not None:
            margins = margins[self.answers.argmax(1) != goal.target]
        rate = float((margins < 0).sum()) / max(1, len(margins))
        if rate >= self.best_rate:
            self.best_rate, self.best = rate, delta
        return rate


def _fooled(steps: list[Step]) -> float:
    return float((torch.cat([step.margins for step in steps]) < 0).float().mean())
