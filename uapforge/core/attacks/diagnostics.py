"""Signs that a gradient attack was weaker than it could have been, each with its remedy."""

import statistics
from collections.abc import Iterator

from uapforge.core.attacks.monitor import Monitor
from uapforge.core.attacks.objective import Objective
from uapforge.core.priors.sampler import Sampler
from uapforge.schemas.results import Diagnostic

_LATE_GAIN = 0.04


def of_convergence(monitor: Monitor, smoke: bool) -> Iterator[Diagnostic]:
    late_gain, movements = monitor.late_gain(), monitor.movements
    if late_gain is not None and (moved := statistics.fmean(movements[len(movements) * 3 // 4 :])) > 0.25:
        message = f"Late in the job, each step still moved δ by {moved:.0%} of its bound."
        yield Diagnostic.of("step_too_large", message, "Lower tuning.step_size, or leave it to the recipe.")
    if smoke and not monitor.loss_fell():
        remedy = "Check the model's gradients and the step size."
        yield Diagnostic.of("loss_not_falling", "The loss did not fall.", remedy)
    if not monitor.reached and (late_gain is None or late_gain > _LATE_GAIN):
        sign = (
            f"gained {100 * late_gain:.1f} points in the last quarter"
            if late_gain
            else f"had only {monitor.steps} steps"
        )
        remedy = "Raise the budget; the model is weaker than this result shows."
        yield Diagnostic.of("still_improving", f"The rate was still rising: it {sign}.", remedy)


def of_gradients(objective: Objective) -> Iterator[Diagnostic]:
    cost = objective.problem.cost
    if broken := int(cost.nan_gradients):
        message = f"{broken:,} of {cost.gradient_images:,} gradients were NaN or infinite; the others counted."
        remedy = "Look for a root, logarithm or division at zero in the forward pass."
        yield Diagnostic.of("nan_gradients", message, remedy)
    if objective.chunks.ran_out:
        message = f"A batch did not fit in memory, and was accumulated {objective.chunks.size} at a time."
        yield Diagnostic.of("batch_split", message, "None is needed: the steps are the same. More memory is faster.")


def of_prior(sampler: Sampler) -> Iterator[Diagnostic]:
    if (prior := sampler.options.type) == "uniform":
        return
    if 1 / float(sampler.weights.square().sum()) > 0.95 * len(sampler.eligible):
        message = f"The {prior} prior weighs all images almost alike."
        yield Diagnostic.of("prior_uninformative", message, "Use the uniform prior, which costs no passes.")
    effective = float(sampler.draws.sum() ** 2 / sampler.draws.square().sum())
    if effective < 0.05 * min(sampler.samples.count, float(sampler.draws.sum())):
        message = f"The steps drew in effect {effective:.0f} of {sampler.samples.count:,} images."
        yield Diagnostic.of("sampling_collapsed", message, "Raise prior.topk_ratio, or lower prior.weight_cap.")
