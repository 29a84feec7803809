"""The one optimisation loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from uapforge.core.constraint import spread
from uapforge.core.losses import LOSSES
from uapforge.core.objective import Objective
from uapforge.core.sampler import Sampler
from uapforge.core.setting import Dials, Setting
from uapforge.core.state import Stateful
from uapforge.core.steppers import Adam, Stepper
from uapforge.core.task import Task
from uapforge.core.views import Views

_SWELL_ON_TRUST = 3
"""Steps. Every δ starts by weakening the features."""


@dataclass(frozen=True)
class Step:
    losses: Tensor
    margins: Tensor
    movement: Tensor
    """The mean change of δ's entries, as a share of the bound."""
    dials: Dials


class Descent(Stateful):
    """One δ under one setting."""

    STATE = ("delta", "views", "sampler", "stepper", "began", "steps", "growth")

    def __init__(self, task: Task, setting: Setting, start: Tensor, seed: int, beside: "Descent | None" = None) -> None:
        """`start` is at the model's input size; a tile takes its top left corner.

        A rival shares the clean logits and prior of the descent `beside` it, if they draw from the same views.
        """
        self.task, self.setting = task, setting
        tile = setting.tile or None
        device = "cpu" if task.spec.tuning.update_on_cpu else task.images.device
        self.delta = task.constraint.project(start[:, :tile, :tile].to(device))
        if beside and (beside.setting.crop, beside.setting.views) == (setting.crop, setting.views):
            self.sampler: Sampler = beside.sampler
        else:
            views = Views(task, setting.views, setting.crop, energies=setting.swells)
            self.sampler = Sampler(views, seed, setting.stepper == "sign")
        self.views = self.sampler.views
        self.objective = Objective(self.views, LOSSES[setting.loss], task.spec.tuning.micro_batch, setting.augment)
        self.stepper = (Adam if setting.stepper == "adam" else Stepper)(self.delta, task.constraint.is_box)
        self.began, self.steps = task.meter.progress, 0
        self.growth = torch.zeros((), device=task.images.device)
        """Of the features' log energy under δ, over the last few batches."""

    def run(self, until: float) -> Iterator[Step]:
        """Step until that share of the job's budget is spent, with a schedule that ends there."""
        constraint = self.task.constraint
        for batch_size, dials in self._schedule(until):
            batch = self.sampler.draw(batch_size, self.delta)
            swell = dials.swell * ((self.growth > 0) | (self.steps < _SWELL_ON_TRUST))
            gradient, losses, margins, growth = self.objective.gradient(
                self.delta * dials.gain, batch, dials.softness, swell
            )
            self.growth = self.growth.lerp(growth.mean(), 0.6)
            before = self.delta
            self.delta = constraint.project(
                before - dials.step_size * constraint.rms * self.stepper.direction(gradient)
            )
            self.steps += 1
            self.sampler.observe(batch, margins)
            yield Step(losses, margins, (self.delta - before).abs().mean() / constraint.rms, dials)

    def _schedule(self, until: float) -> Iterator[tuple[int, Dials]]:
        meter, models, last_seconds = self.task.meter, len(self.task.networks), 0.0
        while meter.progress < until or not meter.gradient_images:
            affordable = meter.affordable(self.setting.batch_size * models, last_seconds)
            if affordable < models and meter.gradient_images:
                return
            began = time.perf_counter()
            progress = min(1, (meter.progress - self.began) / max(1e-9, until - self.began))
            yield max(1, affordable // models), self.setting.dials(self.steps, progress)
            last_seconds = time.perf_counter() - began if self.steps > 2 else 0.0

    def whole(self) -> Tensor:
        """δ as it would be delivered: at the model's input size, on the 8-bit grid, on the images' device."""
        _, height, width = self.task.shape
        delta = spread(self.delta * self.setting.saturation, height, width)
        return self.task.constraint.on_grid(delta).to(self.task.images.device)


def small_noise(task: Task, seed: int) -> Tensor:
    """A start for the cosine loss, which has no gradient at δ = 0."""
    uniform = torch.rand(task.shape, generator=torch.Generator().manual_seed(seed))
    return (2 * uniform - 1) * 0.2 * task.constraint.rms
