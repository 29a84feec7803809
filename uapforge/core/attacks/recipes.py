"""Recipes: named defaults for the one loop, from the model's shape and the budget, never from a name."""

import math
from dataclasses import dataclass, replace
from typing import Any

from uapforge.core.attacks.budget import Budget
from uapforge.core.attacks.schedule import WARM_UP_STEPS, Hyperparameters
from uapforge.core.problem import Problem, is_large
from uapforge.core.threats.threat import Shape
from uapforge.schemas import options
from uapforge.schemas.fields import LEVEL
from uapforge.schemas.options import LossName, RecipeName, Tuning

VERSION = 1
"""Raise it whenever a spec gives another δ than before: a gate compares only runs of one version."""
SMOKE_IMAGES = 200
_COSINE_FROM_CLASSES = 50
_FITTING_BYTES = (64 * 2**20, 2**30)
_MOST_CROPS = 4096
_TRIALS_FROM = 2000
"""Gradient images, on large inputs."""


@dataclass(frozen=True)
class Plan:
    """Up to three descents in a row, each with its own schedule: a trial, the main one, and fine-tuning."""

    first: Hyperparameters
    alternatives: tuple[Hyperparameters, ...] = ()
    """Without any there is no trial, and `first` is the main descent."""
    trial: float = 0
    """The share of the budget that `first` gets before it is judged. Each alternative gets as much work."""
    batch_size: int = 0
    """After a trial."""
    fine_tuning: Hyperparameters | None = None
    fine_tuning_from: float = 0.7

    def after_trial(self, best: Hyperparameters) -> Hyperparameters:
        return replace(best, batch_size=self.batch_size, step_size=0.4 * best.step_size, warm_up=False)

    def only(self, **changes: Any) -> "Plan":
        """A single descent: the first, with changes."""
        first = replace(self.first, batch_size=self.batch_size or self.first.batch_size)
        return Plan(replace(first, **changes))


def default_gradients(shape: Shape, slow: bool) -> int:
    """Of `auto`, for one model. A target or a PSNR floor makes a job `slow` to converge."""
    return (4096 if is_large(shape) else 12288) * (2 if slow else 1)


@dataclass(frozen=True)
class Recipe:
    name: RecipeName
    smoke: bool
    data_free: bool
    tuning: Tuning
    """The user's overrides."""

    def gradient_budget(self, given: options.Budget, default: int, models: int) -> int | None:
        """None if only the clock ends the job."""
        if self.smoke:
            return min(100 * 32 * models, given.gradients or 10**9)
        if given.gradients or given.seconds:
            return given.gradients
        return (3000 * 128 if self.name == "classic" else default) * models

    def fitting_images(self, shape: Shape, gradients: int | None, seconds: float | None, on_gpu: bool) -> int:
        """No more than the budget can use."""
        if self.smoke:
            return SMOKE_IMAGES
        least, most = (size // math.prod(shape) for size in _FITTING_BYTES)
        if gradients and is_large(shape) and self.name != "classic":
            least = 0  # decoding photos that no step draws would delay a short job
        usable = gradients or (seconds or 0) * (2000 if on_gpu else 60)
        return max(64, least, min(most, int(usable / 2)))

    def crop_saving(self, problem: Problem) -> float:
        """About how many of the samples that the recipe starts on cost as much as one whole image."""
        if self.name == "classic" or not is_large(problem.shape):
            return 1
        return 2.5 if _patch_size(problem) else 5

    def plan(self, problem: Problem, budget: Budget) -> Plan:
        if self.name == "classic":
            plan = _classic(problem, budget)
        else:
            auto = _for_large if is_large(problem.shape) else _for_small
            plan = auto(problem, budget, self._loss(problem), budget.planned_gradients // len(problem.networks))
        if self.name == "transfer":
            plan = plan.only(augment=True)
        if self.smoke:
            plan = plan.only(batch_size=32, start="noise" if self.name != "classic" else "zero")
        if problem.start is not None:  # a stored δ need not be a tile, and a full-sized step would undo it
            step = min(plan.first.step_size, 0.2)
            plan = plan.only(start="given", tile=0, crop=0, step_size=step, warm_up=False, saturation=1)
        plan = self._overridden(problem, plan)
        return replace(plan, first=replace(plan.first, feature_loss=_suits_feature_loss(problem, budget, plan.first)))

    def _loss(self, problem: Problem) -> LossName:
        if problem.goal.targeted:
            return "cross_entropy"
        return "cosine" if problem.output_count >= _COSINE_FROM_CLASSES or self.data_free else "margin"

    def _overridden(self, problem: Problem, plan: Plan) -> Plan:
        fields = {"batch_size", "step_size", "loss", "tile", "crop", "augment"}
        if not (given := self.tuning.model_dump(include=fields, exclude_none=True)):
            return plan
        first = plan.only(**given).first
        if first.start == "zero" and first.loss == "cosine":
            first = replace(first, start="noise")
        return Plan(replace(first, crop=_crop(problem, first.crop) if first.tile and first.crop else 0))


def _classic(problem: Problem, budget: Budget) -> Plan:
    batch, samples = 128, len(problem.images)
    if budget.paced_by_clock:
        batch, samples = min(batch, max(8, budget.planned_gradients // 16)), min(samples, budget.planned_gradients)
    return Plan(Hyperparameters("cross_entropy", batch, 0.1, samples, start="zero", optimizer="sign"))


def _for_small(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    # A very short job could not recover the pattern that a large step undoes.
    step = 2 * min(1, gradients / 800)
    if problem.threat.is_box:  # nor could one under a tight L∞ bound, where good basins are few
        step *= min(1, max(0.3, problem.threat.scale / (10 * LEVEL))) ** 1.3
    batch = _batch(problem, budget, gradients, 16)
    first = Hyperparameters(loss, batch, step, max(256, gradients // 2), warm_up=True, saturation=2)
    if problem.goal.targeted:  # the last few images take many small steps
        return Plan(replace(first, batch_size=batch // 2, step_size=0.6 * step, delta_scale=0.85))
    first = replace(first, start="pattern")
    if gradients < 8000:
        return Plan(first)
    alternatives = replace(first, start="next_pattern"), replace(_other_loss(first), start="noise")
    return _with_trials(problem, budget, gradients, 16, first, *alternatives)


def _for_large(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    patch, batch = _patch_size(problem), _batch(problem, budget, gradients, 4)
    # Each sample costs a clean pass, which a CNN against the clock had better spend on steps.
    samples = max(32 if budget.paced_by_clock and not patch else 64, gradients // 3)
    whole = Hyperparameters(loss, batch, 3.5, samples, warm_up=True, delta_scale=0.85, saturation=2)
    steps = gradients / max(8, batch)  # smaller batches are too noisy to count in full
    if patch:  # a transformer's tile must span several patches
        tile, side = 3 * patch, 9 * patch
    elif steps < 64:  # so few steps can fit only a few unknowns
        tile, side = 16, 80 if steps < 32 else 96  # given more steps, δ learns to lean on a small crop's edges
    else:  # the stride of most CNNs' last layer
        tile, side = 32, 96 if gradients < _TRIALS_FROM else 128
    first = replace(whole, tile=tile, crop=_crop(problem, side), samples=min(samples, _MOST_CROPS))
    plan = Plan(first)
    if gradients >= _TRIALS_FROM:
        alternatives = replace(first, tile=2 * tile, crop=_crop(problem, 5 * tile)), whole, _other_loss(first)
        plan = _with_trials(problem, budget, gradients, 4, first, *alternatives)
    # Crops are easier to fool than whole images, so a longer job ends on those.
    if patch and gradients >= 1000:  # a transformer tells places apart, so any tile holds it back
        return replace(plan, fine_tuning=replace(whole, step_size=1, warm_up=False), fine_tuning_from=0.5)
    if gradients >= _TRIALS_FROM:
        last: LossName = "mixed" if loss == "cosine" else loss
        return replace(plan, fine_tuning=replace(whole, loss=last, step_size=0.3, tile=2 * tile, warm_up=False))
    return plan


def _with_trials(
    problem: Problem, budget: Budget, gradients: int, least_batch: int, *candidates: Hyperparameters
) -> Plan:
    trial = min(0.1, WARM_UP_STEPS * candidates[0].batch_size / gradients)
    batch = _batch(problem, budget, trial * gradients, least_batch)
    first, *alternatives = (replace(candidate, batch_size=batch) for candidate in candidates)
    return Plan(first, tuple(alternatives), trial, candidates[0].batch_size)


def _suits_feature_loss(problem: Problem, budget: Budget, first: Hyperparameters) -> bool:
    """Its weight suits only the cosine loss. A longer job finds a good basin by its trials."""
    one_cnn = len(problem.networks) == 1 and is_large(problem.shape) and not _patch_size(problem)
    return one_cnn and budget.planned_gradients < _TRIALS_FROM and first.warm_up and first.loss == "cosine"


def _other_loss(given: Hyperparameters) -> Hyperparameters:
    return replace(given, loss="cosine" if given.loss == "margin" else "margin")


def _batch(problem: Problem, budget: Budget, gradients: float, least: int) -> int:
    """Larger batches run faster, above all on a GPU, but δ needs its number of steps."""
    on_gpu, wanted = problem.images.is_cuda, max(least, min(8, gradients / 64), gradients / (128 * max(8, least)))
    if budget.paced_by_clock:  # a step that is too short is mostly overhead
        rate = gradients / budget.most_seconds
        wanted = max(wanted, 0.002 * rate if on_gpu else min(16, 0.04 * rate))
    return min(int(wanted) // 4 * 4, 256 if on_gpu else 32)


def _patch_size(problem: Problem) -> int:
    """The side of the patches that the first layer cuts an image into, if it does."""
    module = problem.networks[0].module
    kernel = next((t for t in (*module.parameters(), *module.buffers()) if t.ndim == 4 and len(t) > 1), None)
    return kernel.shape[-1] if kernel is not None and kernel.shape[1] <= 3 and kernel.shape[-1] >= 12 else 0


def _crop(problem: Problem, side: int) -> int:
    """`side`, or 0 if that saves nothing or some model needs its own input size."""
    networks = problem.networks + problem.prior_networks
    return side if side < min(problem.shape[1:]) and all(network.takes_crops(side) for network in networks) else 0
