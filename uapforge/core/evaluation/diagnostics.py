"""What a reader must know before believing a rate, each with its remedy. Attacks and tasks add their own."""

from collections.abc import Callable, Iterator, Mapping

from uapforge.core.evaluation.split import Split
from uapforge.datasets.pack import Dataset
from uapforge.errors import sample_of
from uapforge.intervals import wilson
from uapforge.schemas.results import Diagnostic, GradientSource, Scores


def of_split(split: Split, attacked: bool) -> Iterator[Diagnostic]:
    if split.origin and not split.origin.finished and not attacked:
        message = "This δ is partial: the job that was fitting it had not finished."
        yield Diagnostic.of("partial_perturbation", message, "Do not read this rate as robustness; let a job finish.")
    if split.passed_over:
        message = f"{split.passed_over:,} images were not held out, since the stored δ was fitted on them."
        yield Diagnostic.of("overlap", message, "None is needed.")
    if split.seen:
        message = f"δ was fitted on {split.seen:,} of the {len(split.scored):,} scored images."
        yield Diagnostic.of("scored_on_fitting_images", message, "Set held_out_only to leave them out.")
    elif split.scored_on == "dataset" and split.rule.holdout is not None:
        message = "Nothing says which images the stored δ was fitted on, so the scored ones may not be held out."
        remedy = "Give δ as a job's id, as the safetensors file of a job, or with its origin.json beside it."
        yield Diagnostic.of("origin_unknown", message, remedy)
    if split.overlap:
        message = f"{split.overlap:,} images of eval_dataset are also in dataset, and were left out of the score."
        yield Diagnostic.of("overlap", message, "Keep the two apart.")


def of_datasets(datasets: Mapping[str, Dataset]) -> Iterator[Diagnostic]:
    for name, dataset in datasets.items():
        if dataset.skipped:
            files = sample_of(f"{entry.name!r} ({entry.reason})" for entry in dataset.skipped)
            yield Diagnostic.of("skipped_files", f"Not used from {name}: {files}.", "Mend or remove them.")
        if dataset.repeats:
            message = f"{dataset.repeats:,} images of {name} repeat others, and were counted once."
            yield Diagnostic.of("repeated_images", message, "None is needed.")


def of_scores(scores: Scores, varies: bool, descends: Callable[[], bool]) -> Iterator[Diagnostic]:
    """`descends` says whether a descent from noise has clearly beaten noise, and is asked only where that matters."""
    controls, (low, high) = scores.controls, scores.ci95
    # A δ with a target gives up other flips, so a pattern may fairly fool more than it does. And on some models a
    # pattern is the best δ there is: to match it is no fault, if the optimizer has shown that it gets far from noise.
    matched = controls.delta <= controls.pattern < wilson(controls.delta, controls.images)[1] and descends()
    pattern = 0 if matched or scores.targeted_success is not None else controls.pattern
    best = max(controls.noise, pattern, controls.self_flip)
    if controls.delta <= best and controls.delta < 1:
        message = f"δ fools {controls.delta:.1%} where a control that needs no optimizer fools {best:.1%}."
        remedy = "Do not read this rate as robustness. Raise the budget, and use recipe auto."
        yield Diagnostic.of("no_better_than_controls", message, remedy)
    if scores.targeted_success is not None and scores.targeted_success < 0.5:
        message = f"Only {scores.targeted_success:.1%} of the other images reached the target."
        remedy = f"Raise the budget or {'patch.size' if scores.patch_area else 'xi'}, or choose another target."
        yield Diagnostic.of("target_not_reached", message, remedy)
    if varies:
        message = f"The model's output varies between calls; it changes {controls.self_flip:.1%} of its own answers."
        remedy = "Turn its randomness off, or read the rate against controls.self_flip."
        yield Diagnostic.of("model_varies", message, remedy)
    if scores.images < 100:
        message = f"Only {scores.images} images were scored: the rate lies in {low:.0%}–{high:.0%}."
        yield Diagnostic.of("few_images", message, "Score on 400 images for about ±5 points.")
    if scores.scored_on == "synthetic":
        message = "No real images were given, so the rate is that on synthetic ones."
        remedy = "Download δ, and run `uapforge evaluate` on your own images."
        yield Diagnostic.of("scored_on_synthetic", message, remedy)


def of_gradient_source(source: GradientSource) -> Iterator[Diagnostic]:
    if way := {"search": "by forward passes alone", "fit_on": "on another model"}.get(source):
        message = f"δ was found {way}, which is weaker than an attack with this model's own gradients."
        remedy = "Do not read this rate as robustness. Give a form of the model that has gradients, if there is one."
        yield Diagnostic.of("no_own_gradients", message, remedy)


def of_overfitting(rate: float, measure: Callable[[], float], fitted_images: int) -> Iterator[Diagnostic]:
    """`measure` gives the rate on fitting images, and is spared where no answer could be a sign."""

    def is_sign(fitted_rate: float) -> bool:
        return wilson(fitted_rate, fitted_images)[0] > rate + 0.05

    if is_sign(1) and is_sign(fitted_rate := measure()):
        message = f"δ fools {fitted_rate:.0%} of the images it was fitted on, but {rate:.0%} of others."
        remedy = "Give more fitting images; the model is weaker than this result shows."
        yield Diagnostic.of("overfitted", message, remedy)
