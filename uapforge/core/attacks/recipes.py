"""Recipes: which descents a job runs, from the model's shape and the budget, never from a name.

docs/method.md gives them as one table, and `benchmarks/ablations.py` what the main choices are worth.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from uapforge.core.attacks.budget import DOUBLINGS, Budget
from uapforge.core.attacks.schedule import Hyperparameters
from uapforge.core.problem import Problem, is_large
from uapforge.core.threats.threat import Shape
from uapforge.schemas import options
from uapforge.schemas.options import LossName, RecipeName, Tuning

VERSION = 5
"""Raise it whenever a spec gives another δ than before: a gate compares only runs of one version."""
SMOKE_IMAGES = 200
QUERIES_A_GRADIENT = 3
"""They take about as long."""
_COSINE_FROM_CLASSES = 50
_FITTING_BYTES = (64 * 2**20, 2**30)
_MOST_CROPS = 4096
_TRIALS_FROM_SMALL, _TRIALS_FROM_LARGE = 12000, 2000
"""Gradient images. A shorter job does better to spend all on one descent."""
_TRIALS_FROM_SECONDS = 5
"""Setting up and judging a descent takes a time that a fast device does not shorten."""


@dataclass(frozen=True)
class Round:
    after: float
    """The share of the budget that the rounds before it take."""
    kept: int
    """How many of the last round's δ go on, each in a descent of its own."""
    changes: dict[str, Any]
    """To the hyperparameters that each of them had."""


@dataclass(frozen=True)
class Plan:
    starts: tuple[Hyperparameters, ...]
    """The descents of the first round. Those of a round share its budget equally."""
    rounds: tuple[Round, ...] = ()
    judged_on: int = 0
    """How many fitting images compare the candidates. With none, the last descent's δ is delivered."""
    pattern_passes: int = 0
    """For ranking the fixed patterns, which are candidates wherever any are compared."""
    loss_if_resisted: LossName | None = None
    """For the descent from the best pattern, if that leaves most images unfooled."""
    follows_progress: bool = False
    """A round runs only if it is likely to gain."""

    def following_progress(self) -> "Plan":
        """With rounds beyond the budget, each as long as all before it, and on more samples."""
        more = {"samples": 2**DOUBLINGS * self.starts[0].samples}
        longer = (Round(2**doubling, 1, more) for doubling in range(DOUBLINGS))
        return replace(self, rounds=(*self.rounds, *longer), follows_progress=True)

    def only(self, **changes: Any) -> "Plan":
        """A single descent: the first, with changes."""
        return replace(self, starts=(replace(self.starts[0], **changes),), rounds=())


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
    prior: options.Prior

    def gradient_budget(self, given: options.Budget, default: int, models: int) -> int | None:
        """None if only the clock ends the job."""
        if self.smoke:
            return min(100 * 32 * models, given.gradients or 10**9)
        if given != options.Budget():
            return given.gradients or (given.queries and given.queries // QUERIES_A_GRADIENT)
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
        if problem.threat.extent:
            return math.prod(problem.shape[1:]) / side**2 if (side := _patch_crop(problem)) else 1
        return 2.5 if _token_side(problem) else 5

    def plan(self, problem: Problem, budget: Budget) -> Plan:
        auto = _for_patch if problem.threat.extent else _for_large if is_large(problem.shape) else _for_small
        make = _for_search if budget.in_queries else _classic if self.name == "classic" else auto
        plan = make(problem, budget, self._loss(problem), budget.planned // len(problem.networks))
        if make is _for_small and self.prior.type != "uniform":  # or δ would overfit the few that the prior keeps
            samples = int(plan.starts[0].samples / self.prior.topk_ratio)
            plan = replace(plan, starts=tuple(replace(start, samples=samples) for start in plan.starts))
        if self.smoke:
            plan = Plan(plan.only(batch_size=32, start="noise" if self.name != "classic" else "zero").starts)
        if problem.start is not None:  # a stored δ need not be a tile, and a full-sized step would undo it
            step = min(plan.starts[0].step_size, 0.2)
            plain = {"tile": 0, "crop": 0, "warm_up": 0, "feature_loss": False}
            plan = plan.only(start="given", step_size=step, **plain)
        return self._overridden(problem, plan)

    def _loss(self, problem: Problem) -> LossName:
        if problem.goal.targeted or problem.task == "embedding":
            return "cross_entropy"
        return "cosine" if problem.output_count >= _COSINE_FROM_CLASSES or self.data_free else "margin"

    def _overridden(self, problem: Problem, plan: Plan) -> Plan:
        fields = {"batch_size", "step_size", "loss", "tile", "crop"}
        if not (given := self.tuning.model_dump(include=fields, exclude_none=True)):
            return plan
        first = replace(plan.starts[0], **given)
        plan = replace(plan, loss_if_resisted=None) if "loss" in given else plan
        start = "noise" if first.start == "zero" and first.loss == "cosine" else first.start
        given["feature_loss"] = first.feature_loss and first.loss == "cosine"  # its weight suits no other
        fits = first.crop >= problem.threat.extent > 0 or first.tile
        return plan.only(**given | {"start": start, "crop": _crop(problem, first.crop) if fits and first.crop else 0})


def _classic(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    batch, samples = 128, len(problem.images)
    if budget.paced_by_clock:
        batch, samples = min(batch, max(8, gradients // 16)), min(samples, gradients)
    return Plan((Hyperparameters("cross_entropy", batch, 0.1, samples, start="zero", optimizer="sign"),))


def _for_small(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    batch = _batch(problem, budget, gradients, 16)
    noise = Hyperparameters(loss, batch, 1, max(256, gradients // 2), warm_up=1)
    if problem.goal.targeted:  # the last few images take many small steps
        return Plan((replace(noise, batch_size=batch // 2, delta_scale=0.85),))
    starts = (
        replace(noise, start="pattern"),
        replace(noise, loss=_from_afar(loss)),
        replace(noise, start="next_pattern"),
    )
    # The cosine finds the way sooner, and the margin ends higher.
    again = {"step_size": 0.5, "warm_up": 0.5, "margin_share": 0.85 if loss == "margin" else 0}
    rounds = Round(0.25, 2, again), Round(0.5, 1, again)
    judged_on, pattern_passes = max(32, min(2048, gradients // 12)), max(36, min(2400, gradients // 4))
    plan = Plan(starts, rounds, judged_on, pattern_passes, _from_afar(loss))
    return plan.only() if _is_short(budget, gradients, _TRIALS_FROM_SMALL) else plan


def _for_large(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    token, batch = _token_side(problem), _batch(problem, budget, gradients, 4)
    short = _is_short(budget, gradients, _TRIALS_FROM_LARGE)
    if token:  # a transformer's tile must span several tokens
        tile, side = 3 * token, 9 * token
    elif gradients < 64 * max(8, batch):  # so few steps can fit only a few unknowns
        tile, side = 16, 96
    else:  # the stride of most CNNs' last layer; given many steps, δ learns to lean on a small crop's edges
        tile, side = 32, 96 if short else 128
    # Each sample costs a clean pass, which a CNN against the clock had better spend on steps.
    samples = min(_MOST_CROPS, max(32 if budget.paced_by_clock and not token else 64, gradients // 3))
    # With the larger step, δ can fail to move a transformer's embeddings at all.
    step = 1 if problem.task == "embedding" else 3.5
    first = Hyperparameters(
        _from_afar(loss), batch, step, samples, tile, _crop(problem, side), warm_up=1, delta_scale=0.85
    )
    # Crops are easier to fool than whole images, and a tile holds δ back, so a longer job ends without either.
    whole = Round(0.5, 1, {"crop": 0, "warm_up": 0, "tile": 0, "step_size": 1 if token else 0.4})
    if not short:
        starts = first, replace(first, tile=2 * tile, crop=_crop(problem, 5 * tile))
        return Plan(starts, (Round(0.25, 1, {"step_size": min(step, 1.4), "warm_up": 0}), whole), 128, 144)
    if token:
        return Plan((first,), (whole,) if gradients >= 1000 else ())
    return Plan((replace(first, feature_loss=len(problem.networks) == 1 and loss == "cosine"),))


def _for_patch(problem: Problem, budget: Budget, loss: LossName, gradients: int) -> Plan:
    crop, token = _patch_crop(problem), _token_side(problem)
    samples = max(64, gradients // (8 if crop else 2))
    if crop and not token:
        batch = _batch(problem, budget, gradients / 16, 4)
        return Plan((Hyperparameters(_from_afar(loss), batch, 0.35, samples, crop=crop),))
    batch = _batch(problem, budget, gradients / 2, 4 if is_large(problem.shape) else 16)
    first = Hyperparameters(_from_afar(loss), batch, 0.15, samples, crop=crop)
    # A transformer does not average over places, so a crop says less of a whole image.
    return Plan((first,), (Round(0.5, 1, {"crop": 0, "step_size": 0.1}),) if crop else ())


def _patch_crop(problem: Problem) -> int:
    """Room for the patch and as much again of its surroundings, in whole strides of the network."""
    stride = _token_side(problem) or 32
    return _crop(problem, stride * max(3, round(2 * problem.threat.extent / stride))) if is_large(problem.shape) else 0


def _for_search(problem: Problem, budget: Budget, loss: LossName, queries: int) -> Plan:
    """An estimated gradient is so noisy that it can fit only a small tile, from a good start."""
    tile = 16 if is_large(problem.shape) else 4
    first = Hyperparameters(loss, 32, 0.5, queries // 20 + 1, tile, start="pattern", warm_up=0.7)
    if problem.threat.extent:
        return Plan((replace(first, tile=0, start="noise", warm_up=0),))
    return Plan((first,), (), max(16, min(512, queries // 80)), min(2400, queries // 10))


def _from_afar(loss: LossName) -> LossName:
    """The margin loss sees only images near the boundary. A defended model has too few there to show δ the way."""
    return "mixed" if loss == "margin" else loss


def _is_short(budget: Budget, gradients: int, trials_from: int) -> bool:
    return gradients < trials_from or (budget.paced_by_clock and budget.most_seconds < _TRIALS_FROM_SECONDS)


def _batch(problem: Problem, budget: Budget, gradients: float, least: int) -> int:
    """Larger batches run faster, above all on a GPU, but δ needs its number of steps."""
    on_gpu, wanted = problem.images.is_cuda, max(least, min(8, gradients / 64), gradients / (128 * max(8, least)))
    if budget.paced_by_clock:  # a step that is too short is mostly overhead
        rate = gradients / budget.most_seconds
        wanted = max(wanted, 0.002 * rate if on_gpu else min(16, 0.04 * rate))
    return min(int(wanted) // 4 * 4, 256 if on_gpu else 32)


def _token_side(problem: Problem) -> int:
    """The side of the squares that the first layer cuts an image into, if it does, as a transformer's does."""
    module = problem.networks[0].module
    kernel = next((t for t in (*module.parameters(), *module.buffers()) if t.ndim == 4 and len(t) > 1), None)
    return kernel.shape[-1] if kernel is not None and kernel.shape[1] <= 3 and kernel.shape[-1] >= 12 else 0


def _crop(problem: Problem, side: int) -> int:
    """`side`, or 0 if that saves nothing or some model needs its own input size."""
    networks = problem.networks + problem.prior_networks
    return side if side < min(problem.shape[1:]) and all(network.takes_crops(side) for network in networks) else 0
