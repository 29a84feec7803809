"""The gradient attack: a recipe's descents one after another, from the start or from a checkpoint."""

import math
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uapforge.core import snapshots
from uapforge.core.attacks import diagnostics, trials
from uapforge.core.attacks.attack import AttackReport
from uapforge.core.attacks.budget import Budget
from uapforge.core.attacks.descent import Descent
from uapforge.core.attacks.monitor import Monitor
from uapforge.core.attacks.objective import Objective
from uapforge.core.attacks.optimizers import Adam, SignSGD
from uapforge.core.attacks.recipes import Recipe
from uapforge.core.attacks.schedule import Hyperparameters, Schedule
from uapforge.core.callbacks import Callbacks
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.priors.sampler import Sampler
from uapforge.core.problem import Problem, is_large
from uapforge.core.threats.threat import Shape
from uapforge.schemas.options import Prior

_CHECKPOINT_FORMAT = 3


@dataclass(frozen=True)
class GradientAttack:
    recipe: Recipe
    prior: Prior
    gradients: int | None
    seconds: float | None
    """At least one of the two is set."""
    stop_at: float | None
    validate_every: int | None
    seed: int

    def images_wanted(self, shape: Shape, on_gpu: bool) -> tuple[int, int]:
        validation = (128 if is_large(shape) else 1000) if self.stop_at or self.validate_every else 0
        return self.recipe.fitting_images(shape, self.gradients, self.seconds, on_gpu), validation

    def run(self, problem: Problem, callbacks: Callbacks, checkpoint: bytes | None) -> AttackReport:
        saved = snapshots.loads(checkpoint) if checkpoint else {}
        resumed = saved.get("format") == _CHECKPOINT_FORMAT  # after an upgrade, a job may start again
        pace = saved["pace"] if resumed else self._pace(problem)
        budget = Budget(problem.cost, self.gradients or math.inf, self.seconds or math.inf, *pace)
        plan, make = self.recipe.plan(problem, budget), partial(self._descent, problem, budget)
        monitor = Monitor(problem, budget, callbacks, self.stop_at, self.validate_every)
        if resumed:
            descent = make(Hyperparameters(**saved["hyperparameters"]), torch.zeros(problem.threat.shape), 0)
            tried = saved["trials"]
            for part, state in zip((descent, monitor, problem.cost), saved["states"], strict=True):
                part.restore(state)
        else:
            descent, tried = trials.choose(plan, make, monitor, self.seed)

        def snapshot() -> bytes:
            choices = {"pace": pace, "hyperparameters": asdict(descent.schedule.hyperparameters), "trials": tried}
            states = [part.snapshot() for part in (descent, monitor, problem.cost)]
            return snapshots.dumps({"format": _CHECKPOINT_FORMAT, "states": states, **choices})

        if plan.fine_tuning and not monitor.fine_tuning_from and not monitor.reached:
            monitor.follow(descent, plan.fine_tuning_from, snapshot)
            if not monitor.reached and budget.affordable(1):
                # Twice the tile that went on, which a trial may have changed.
                tile = plan.fine_tuning.tile and 2 * descent.schedule.hyperparameters.tile
                descent = make(replace(plan.fine_tuning, tile=tile), descent.delivered(), self.seed)
                monitor.fine_tuning_from = len(monitor.rows)
        if not monitor.reached:
            monitor.follow(descent, 1, snapshot)
        return self._report(descent, monitor, tried)

    def _descent(
        self,
        problem: Problem,
        budget: Budget,
        chosen: Hyperparameters,
        start: Tensor,
        seed: int,
        beside: Descent | None = None,
    ) -> Descent:
        """A tile starts as the top left corner of `start`. The descent `beside` lends its sampler, if that suits."""
        threat, tuning, tile = problem.threat, self.recipe.tuning, chosen.tile or None
        delta = threat.project(start[:, :tile, :tile].to("cpu" if tuning.update_on_cpu else problem.images.device))
        if beside and beside.schedule.hyperparameters.draws_like(chosen):
            sampler = beside.sampler
        else:
            samples = FittingSet(problem, chosen.samples, chosen.crop, self.seed, with_energies=chosen.feature_loss)
            sampler = Sampler(samples, self.prior, seed, replacement=chosen.optimizer == "sign")
        objective = Objective(sampler.samples, chosen.loss, tuning.micro_batch, chosen.augment)
        optimizer = Adam(delta, threat.is_box) if chosen.optimizer == "adam" else SignSGD(threat.is_box)
        return Descent(delta, Schedule(chosen, budget, len(problem.networks)), sampler, objective, optimizer, threat)

    def _pace(self, problem: Problem) -> tuple[int, bool]:
        """The gradient images to plan for, and whether the clock is what will end the job."""
        if self.seconds is None:
            return self.gradients or 0, False
        on_cpu, on_gpu = (1, 64) if is_large(problem.shape) else (16, 512)
        sample = problem.images[: on_gpu if problem.images.is_cuda else on_cpu]
        # The first pass of a shape prepares its kernels. Preflight has done that for a single image.
        for _ in range(1 if len(sample) == 1 else 2):
            began = time.perf_counter()
            problem.forward(sample).cpu()
        # A step costs about three forward passes with its clean one.
        each = (time.perf_counter() - began) / len(sample) * 3.2
        affordable = int(self.seconds / each * self.recipe.crop_saving(problem)) + 1
        if problem.images.is_cuda:  # so that a worker's jobs share batch shapes, each of which cuDNN has to plan for
            affordable = 2 ** round(math.log2(affordable))
        if self.gradients and affordable > 3 * self.gradients:
            return self.gradients, False
        return min(affordable, self.gradients or affordable), True

    def _report(self, descent: Descent, monitor: Monitor, tried: list[dict[str, Any]]) -> AttackReport:
        problem, sampler, objective = monitor.problem, descent.sampler, descent.objective
        chosen = descent.schedule.hyperparameters
        most_drawn = sampler.draws.argsort(descending=True, stable=True)[: int(sampler.draws.count_nonzero())]
        return AttackReport(
            delta=(monitor.best if self.stop_at and len(monitor.best) else descent.delivered()).cpu().numpy(),
            curve=monitor.curve,
            stop_reason="stop_at" if monitor.reached else "budget",
            loss_fell=monitor.loss_fell(),
            late_gain=monitor.late_gain(),
            most_used=most_drawn.cpu().numpy() % len(problem.images),
            diagnostics=[
                *diagnostics.of_convergence(monitor, self.recipe.smoke),
                *diagnostics.of_gradients(objective),
                *diagnostics.of_prior(sampler),
            ],
            plan=asdict(chosen)
            | {
                "gradients": monitor.budget.planned_gradients,
                "samples": sampler.samples.count,
                "fitting_images": min(sampler.samples.count, len(problem.images)),
                "micro_batch": min(objective.chunks.size, chosen.batch_size),
                "precision": str(problem.networks[0].module.dtype).removeprefix("torch."),
                "cuda_graph": bool(objective.graph and objective.graph.captured),
                "threads": torch.get_num_threads(),
                "trials": tried,
            },
        )
