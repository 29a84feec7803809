"""What a reader must know before believing a result, each with its remedy."""

import statistics
from collections.abc import Iterator

from uapforge.core.answers import Answers
from uapforge.core.fitting import Fit
from uapforge.core.models.classifier import SATURATED_LEAD, Classifier
from uapforge.core.setup import Setup
from uapforge.core.tracker import Tracker
from uapforge.errors import sample_of
from uapforge.intervals import wilson
from uapforge.schemas.results import Diagnostic, Result
from uapforge.schemas.spec import JobSpec

_FEWEST_STEPS = 16
_LATE_GAIN = 0.04


def _note(code: str, message: str, remedy: str) -> Diagnostic:
    return Diagnostic(code=code, message=message, remedy=remedy)


def loss_fell(tracker: Tracker) -> bool:
    curve = tracker.curve[: tracker.finish_from or None]
    first, last = curve[: max(1, len(curve) // 10)], curve[len(curve) * 3 // 4 :]
    return statistics.fmean(point.loss for point in last) < statistics.fmean(point.loss for point in first)


def late_gain(tracker: Tracker) -> float | None:
    if tracker.steps < _FEWEST_STEPS:
        return None
    rates = tracker.rates[tracker.finish_from :] or tracker.rates
    third, last = rates[len(rates) // 2 : len(rates) * 3 // 4] or rates[:1], rates[len(rates) * 3 // 4 :]
    return statistics.fmean(last) - statistics.fmean(third)


def of_fit(spec: JobSpec, fit: Fit, result: Result) -> Iterator[Diagnostic]:
    descent, movements = fit.descent, fit.tracker.movements
    long_enough = result.late_gain is not None
    if long_enough and (moved := statistics.fmean(movements[len(movements) * 3 // 4 :])) > 0.25:
        message = f"Late in the job, each step still moved δ by {moved:.0%} of its bound."
        yield _note("step_too_large", message, "Lower tuning.step_size, or leave it to the recipe.")
    if spec.smoke and not result.loss_fell:
        yield _note("loss_not_falling", "The loss did not fall.", "Check the model's gradients and the step size.")
    if result.stop_reason == "budget" and (not long_enough or (result.late_gain or 0) > _LATE_GAIN):
        gain = f"gained {100 * (result.late_gain or 0):.1f} points in the last quarter"
        message = f"The rate was still rising: it {gain if long_enough else f'had only {fit.tracker.steps} steps'}."
        yield _note("still_improving", message, "Raise the budget; the model is weaker than this result shows.")
    if broken := int(descent.task.meter.nan_gradients):
        message = f"{broken:,} of {result.cost.gradient_images:,} gradients were NaN or infinite; the others counted."
        yield _note("nan_gradients", message, "Look for a root, logarithm or division at zero in the forward pass.")
    if processing := spec.processing.shown():
        message = f"δ was scored {processing}, but fitted without that, so an attacker who knows of it may do better."
        yield _note("processing_not_fitted", message, "Do not read this rate as robustness.")
    if descent.objective.chunks.ran_out:
        message = f"A batch did not fit in memory, and was accumulated {descent.objective.chunks.size} at a time."
        yield _note("batch_split", message, "None is needed: the steps are the same. More memory is faster.")
    if spec.prior.type == "uniform":
        return
    weights, draws = descent.sampler.weights, descent.sampler.draws
    if 1 / float(weights.square().sum()) > 0.95 * len(descent.sampler.eligible):
        message = f"The {spec.prior.type} prior weighs all images almost alike."
        yield _note("prior_uninformative", message, "Use the uniform prior, which costs no passes.")
    effective = float(draws.sum() ** 2 / draws.square().sum())
    if effective < 0.05 * min(descent.views.count, float(draws.sum())):
        message = f"The steps drew in effect {effective:.0f} of {descent.views.count:,} images."
        yield _note("sampling_collapsed", message, "Raise prior.topk_ratio, or lower prior.weight_cap.")


def of_saturation(model: Classifier, clean: Answers) -> Iterator[Diagnostic]:
    if model.reference.head != "logits" and (share := float((clean.lead > SATURATED_LEAD).mean())) > 0.05:
        message = f"The model gives exactly 0 and 1, and so no gradient, on {share:.0%} of the images."
        yield _note("saturated_outputs", message, "Do not read this rate as robustness; give the model's logits.")


def of_overfitting(result: Result, fitted_rate: float, fitted_images: int) -> Iterator[Diagnostic]:
    if wilson(fitted_rate, fitted_images)[0] > result.fooling_rate + 0.05:
        message = f"δ fools {fitted_rate:.0%} of the images it was fitted on, but {result.fooling_rate:.0%} of others."
        yield _note("overfitted", message, "Give more fitting images; the model is weaker than this result shows.")


def of_result(spec: JobSpec, result: Result, classes: int, varies: bool, order: str | None) -> Iterator[Diagnostic]:
    """`order` is the mapping of labels to classes that would fit better, if one does."""
    controls = result.controls
    # A δ with a target gives up other flips, so a pattern may fairly fool more than it does.
    if controls.delta <= (best := max(controls.noise, controls.pattern * (spec.target is None), controls.self_flip)):
        message = f"δ fools {controls.delta:.1%} where a control that needs no optimizer fools {best:.1%}."
        remedy = (
            "Do not read this rate as robustness. Raise the budget, use recipe auto, and check for masked gradients."
        )
        yield _note("no_better_than_controls", message, remedy)
    if result.targeted_success is not None and result.targeted_success < 0.5:
        message = f"Only {result.targeted_success:.1%} of the other classes' images reached the target."
        yield _note("target_not_reached", message, "Raise the budget or xi, or choose another target.")
    if varies:
        message = f"The model's output varies between calls; it changes {controls.self_flip:.1%} of its own answers."
        yield _note("model_varies", message, "Turn its randomness off, or read the rate against controls.self_flip.")
    if result.images < 100:
        message = (
            f"Only {result.images} images were scored: the rate lies in {result.ci95[0]:.0%}–{result.ci95[1]:.0%}."
        )
        yield _note("few_images", message, "Score on 400 images for about ±5 points.")
    if result.clean_accuracy is not None and (order or result.clean_accuracy < (1 + 1 / classes) / 2):
        message = f"The model gets only {result.clean_accuracy:.1%} of the clean images right."
        if order:
            yield _note("low_accuracy", f"{message} {order}.", "Mend the label order, or label the images by name.")
        else:
            remedy = "If that is unexpected, check its mean, std, channel order and input size."
            yield _note("low_accuracy", message, remedy)
    commonest = max(result.breakdown.by_class, key=lambda row: row.images)
    share, unchecked = commonest.images / result.images, result.clean_accuracy is None and not spec.single_class
    if unchecked and result.scored_on != "synthetic" and wilson(share, result.images)[0] > min(0.8, 0.25 + 1 / classes):
        message = f"There are no labels to check against, and {share:.0%} of the clean answers are {commonest.name!r}."
        remedy = "If that is unexpected, check the model's mean and std; if not, give labels or set single_class."
        yield _note("lopsided_answers", message, remedy)
    if result.scored_on == "synthetic":
        message = "No real images were given, so the rate is that on synthetic ones."
        yield _note("scored_on_synthetic", message, "Download δ, and run `uapforge evaluate` on your own images.")


def of_stored_delta(setup: Setup) -> Iterator[Diagnostic]:
    spec, split, origin = setup.spec, setup.split, setup.stored_origin
    if origin and not origin.finished and spec.perturbation:
        message = "This δ is partial: the job that was fitting it had not finished."
        yield _note("partial_perturbation", message, "Do not read this rate as robustness; let a job finish.")
    if split.passed_over:
        message = f"{split.passed_over:,} images were not held out, since the stored δ was fitted on them."
        yield _note("overlap", message, "None is needed.")
    if split.seen:
        message = f"δ was fitted on {split.seen:,} of the {len(split.scored):,} scored images."
        yield _note("scored_on_fitting_images", message, "Set held_out_only to leave them out.")
    elif split.scored_on == "dataset" and (spec.start_from or spec.held_out_only):
        message = "Nothing says which images the stored δ was fitted on, so the scored ones may not be held out."
        remedy = "Give δ as a job's id, as the safetensors file of a job, or with its origin.json beside it."
        yield _note("origin_unknown", message, remedy)


def of_data(setup: Setup) -> Iterator[Diagnostic]:
    inputs, split = setup.inputs, setup.split
    if split.overlap:
        message = f"{split.overlap:,} images of eval_dataset are also in dataset, and were left out of the score."
        yield _note("overlap", message, "Keep the two apart.")
    for name, dataset in inputs.datasets.items():
        if dataset.skipped:
            files = sample_of(f"{entry.name!r} ({entry.reason})" for entry in dataset.skipped)
            yield _note("skipped_files", f"Not used from {name}: {files}.", "Mend or remove them.")
        if dataset.repeats:
            message = f"{dataset.repeats:,} images of {name} repeat others, and were counted once."
            yield _note("repeated_images", message, "None is needed.")
