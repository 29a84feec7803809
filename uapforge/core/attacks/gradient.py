"""The gradient attack: a recipe's descents one after another, from the start or from a checkpoint."""

import math
import time
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from uapforge.core import snapshots
from uapforge.core.attacks import diagnostics
from uapforge.core.attacks.attack import AttackReport
from uapforge.core.attacks.budget import Budget
from uapforge.core.attacks.descent import Descent
from uapforge.core.attacks.monitor import Monitor
from uapforge.core.attacks.objective import Objective
from uapforge.core.attacks.portfolio import Portfolio, Trial
from uapforge.core.attacks.recipes import QUERIES_A_GRADIENT, Recipe
from uapforge.core.attacks.schedule import Schedule
from uapforge.core.attacks.search import Search
from uapforge.core.callbacks import Callbacks
from uapforge.core.optimizers import Adam, SignSGD
from uapforge.core.priors.fitting_set import FittingSet
from uapforge.core.priors.sampler import Sampler
from uapforge.core.problem import Problem, is_large
from uapforge.core.runtime import batching
from uapforge.core.threats.threat import Shape

_CHECKPOINT_FORMAT = 8


@dataclass(frozen=True)
class GradientAttack:
    recipe: Recipe
    gradients: int | None
    seconds: float | None
    """At least one of the two is set."""
    queries: int | None
    """In place of `gradients`, for a model that has none."""
    follows_progress: bool
    """`gradients` is the recipe's default."""
    stop_at: float | None
    validate_every: int | None
    seed: int

    def images_wanted(self, shape: Shape, on_gpu: bool) -> tuple[int, int]:
        validation = (128 if is_large(shape) else 1000) if self.stop_at or self.validate_every else 0
        return self.recipe.fitting_images(shape, self.gradients, self.seconds, on_gpu), validation

    def run(self, problem: Problem, callbacks: Callbacks, checkpoint: bytes | None) -> AttackReport:
        saved = snapshots.loads(checkpoint) if checkpoint else {}
        # After an upgrade, or on a device where the model's gradients fare otherwise, a job starts again.
        resumed = (saved.get("format"), saved.get("gradients_from")) == (_CHECKPOINT_FORMAT, problem.gradients_from)
        searches = problem.gradients_from == "search"
        images = self._queries() if searches else self.gradients
        pace = saved["pace"] if resumed else self._pace(problem, images, searches)
        budget = Budget(problem.cost, searches, images or math.inf, self.seconds or math.inf, *pace)
        plan = self.recipe.plan(problem, budget)
        if self.follows_progress and plan.rounds and plan.judged_on:
            plan, budget = plan.following_progress(), replace(budget, follows_progress=True)
        portfolio = Portfolio(plan, problem, self.seed)
        budget = budget.leaving(portfolio.judge.passes + 2 * len(problem.validation))
        fitted = replace(problem, images=portfolio.judge.others())
        monitor = Monitor(problem, budget, callbacks, self.stop_at, self.validate_every)
        if resumed:
            portfolio.restore(saved["portfolio"])
        trial = portfolio.next()
        assert trial
        descent = self._descent(fitted, budget, trial, None)
        if resumed:  # the cost comes last, so that what the others compute again is not counted twice
            for part, state in zip((descent, monitor, problem.cost), saved["states"], strict=True):
                part.restore(state)

        def snapshot() -> bytes:
            states = [part.snapshot() for part in (descent, monitor, problem.cost)]
            choices = {"gradients_from": problem.gradients_from, "pace": pace, "portfolio": portfolio.snapshot()}
            return snapshots.dumps({"format": _CHECKPOINT_FORMAT, "states": states, **choices})

        def so_far() -> Tensor:
            return portfolio.best() if portfolio.finished else descent.delivered()

        while True:
            monitor.follow(descent, trial.until, so_far, snapshot)
            if monitor.reached:
                break
            portfolio.finish(trial, descent.delivered())
            if budget.spent >= budget.most_spent or not (trial := portfolio.next()):
                break
            descent = self._descent(fitted, budget, trial, descent)
        if self.stop_at and len(problem.validation) and not monitor.reached:
            monitor.validate(portfolio.best())
        delta = monitor.best if self.stop_at and len(monitor.best) else portfolio.best()
        return self._report(delta, descent, monitor, portfolio)

    def _queries(self) -> int | None:
        return self.queries or (self.gradients and self.gradients * QUERIES_A_GRADIENT)

    def _descent(self, problem: Problem, budget: Budget, trial: Trial, last: Descent | None) -> Descent:
        """A tile begins as the top left corner of the start. The `last` descent lends its sampler, if that suits."""
        chosen, threat, tuning = trial.hyperparameters, problem.threat, self.recipe.tuning
        tile, device = chosen.tile or None, "cpu" if tuning.update_on_cpu else problem.images.device
        delta = threat.project(trial.start[:, :tile, :tile].to(device))
        if last and last.schedule.hyperparameters.draws_like(chosen):
            sampler = last.sampler
        else:
            samples = FittingSet(problem, chosen.samples, chosen.crop, self.seed, with_energies=chosen.feature_loss)
            sampler = Sampler(samples, self.recipe.prior, trial.seed, replacement=chosen.optimizer == "sign")
        objective = (
            Search(sampler.samples, chosen.loss, trial.seed)
            if budget.in_queries
            else Objective(sampler.samples, chosen.loss, tuning.micro_batch, chosen.margin_share)
        )
        schedule = Schedule(chosen, budget, price=len(problem.networks) * (2 if budget.in_queries else 1))
        optimizer = Adam(delta, threat.is_box) if chosen.optimizer == "adam" else SignSGD(threat.is_box)
        return Descent(delta, schedule, sampler, objective, optimizer, threat)

    def _pace(self, problem: Problem, images: int | None, searches: bool) -> tuple[int, bool, float]:
        """The images to plan for, whether the clock is what will end the job, and if so the time of a forward pass."""
        if self.seconds is None:
            return images or 0, False, 0
        on_cpu, on_gpu = (1, 64) if is_large(problem.shape) else (16, 512)
        sample = problem.images[: on_gpu if problem.images.is_cuda else on_cpu]
        # The first pass of a shape prepares its kernels. Preflight has done that for a single image.
        for _ in range(1 if len(sample) == 1 else 2):
            began = time.perf_counter()
            batching.forward(problem.networks[0], sample, problem.cost).cpu()
        each = (time.perf_counter() - began) / len(sample)
        # A step costs about three forward passes with its clean one.
        affordable = int(self.seconds / each * (1 if searches else self.recipe.crop_saving(problem) / 3.2)) + 1
        if problem.images.is_cuda:  # so that a worker's jobs share batch shapes, each of which cuDNN has to plan for
            affordable = 2 ** round(math.log2(affordable))
        if images and affordable > 3 * images:
            return images, False, 0
        return min(affordable, images or affordable), True, each

    def _report(self, delta: Tensor, descent: Descent, monitor: Monitor, portfolio: Portfolio) -> AttackReport:
        """`descent` is the last one."""
        problem, sampler, objective = descent.sampler.samples.problem, descent.sampler, descent.objective
        chosen = descent.schedule.hyperparameters
        most_drawn = sampler.draws.argsort(descending=True, stable=True)[: int(sampler.draws.count_nonzero())]
        plan = asdict(chosen) | {
            "queries" if monitor.budget.in_queries else "gradients": monitor.budget.planned,
            "samples": sampler.samples.count,
            "fitting_images": min(sampler.samples.count, len(monitor.problem.images)),
            "precision": str(problem.networks[0].module.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "trials": portfolio.record(delta),
        }
        doubts = [*diagnostics.of_convergence(monitor, self.recipe.smoke), *diagnostics.of_prior(sampler)]
        if isinstance(objective, Objective):
            plan["micro_batch"] = min(objective.chunks.size, chosen.batch_size)
            plan["cuda_graph"] = bool(objective.graph and objective.graph.captured)
            doubts += diagnostics.of_gradients(objective)
        return AttackReport(
            delta=delta.cpu().numpy(),
            curve=monitor.curve,
            stop_reason="stop_at" if monitor.reached else "budget",
            gradients_from=problem.gradients_from,
            loss_fell=monitor.loss_fell(),
            late_gain=monitor.late_gain(),
            rate_from_noise=(portfolio.rate_from_noise(), len(portfolio.judge.images)),
            most_used=most_drawn.cpu().numpy() % len(problem.images),
            diagnostics=doubts,
            plan=plan,
        )
