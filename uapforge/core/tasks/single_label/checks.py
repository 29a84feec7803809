"""Signs in a classifier's clean answers that it is set up wrongly. Each names its cause and remedy."""

import math
from collections.abc import Iterator

import numpy as np

from uapforge.core.models.classifier import SATURATED_LEAD, Classifier
from uapforge.core.tasks.single_label.label_order import other_order
from uapforge.core.tasks.task import PREPROCESSING, Answers, Labels
from uapforge.intervals import wilson
from uapforge.schemas.results import Diagnostic

_NEAR_CHANCE = 0.2
"""Of the way from chance to perfect."""
_ABSURD_LEAD = 75
"""In logits. Trained models lead by 2 to 20."""


def near_chance(model: Classifier, answers: Answers, labels: Labels, strict: bool) -> str | None:
    accuracy, chance = float((answers["class"] == labels).mean()), 1 / model.classes.count
    if accuracy >= chance + (0.6 if strict else _NEAR_CHANCE) * (1 - chance):
        return None
    causes = other_order(answers["class"], labels, model.classes) or (
        f"Likely causes: the labels are in another order than the model's classes, {PREPROCESSING}"
    )
    return (
        f"{model.name} gets {accuracy:.1%} of {len(answers)} clean images right, where chance is {chance:.1%}. "
        f"{causes}. Mend that, or set ignore_labels if the labels do not apply"
    )


def one_answer(model: Classifier, answers: Answers, labels: Labels | None, strict: bool) -> str | None:
    commonest, share = _commonest(model, answers)
    if labels is not None:
        collapsed = share == 1 and (strict or (answers["class"] == labels).mean() < 0.95)
    else:
        limit = 0.6 if strict else 0.9 if model.classes.count > 2 else 0.97
        collapsed = share >= limit and (strict or len(answers) >= 8)
    if not collapsed:
        return None
    return (
        f"{model.name} answers {commonest!r} for {share:.0%} of {len(answers)} clean images. Likely causes: "
        f"{PREPROCESSING}. If the images really are of one class, set single_class"
    )


def extreme_confidence(model: Classifier, answers: Answers, strict: bool) -> str | None:
    if (lead := float(np.median(answers["lead"]))) > _ABSURD_LEAD:
        return (
            f"{model.name} is absurdly sure of {len(answers)} clean images: its top logit typically leads by "
            f"{lead:.0f}, as when inputs are on too large a scale. Likely causes: {PREPROCESSING}. "
            "If none holds, give labels"
        )
    if answers["entropy"].mean() > (0.9 if strict else 0.97) * math.log(model.classes.count):
        return (
            f"{model.name} gives near-flat outputs on {len(answers)} clean images: its top probability averages "
            f"{answers['confidence'].mean():.2%}. Likely causes: {PREPROCESSING}"
        )
    return None


def low_accuracy(model: Classifier, answers: Answers, labels: Labels) -> Iterator[Diagnostic]:
    accuracy = (answers["class"] == labels).mean()
    message = f"The model gets only {accuracy:.1%} of the clean images right."
    if order := other_order(answers["class"], labels, model.classes):
        yield Diagnostic.of("low_accuracy", f"{message} {order}.", "Mend the label order, or label the images by name.")
    elif accuracy < (1 + 1 / model.classes.count) / 2:
        remedy = "If that is unexpected, check its mean, std, channel order and input size."
        yield Diagnostic.of("low_accuracy", message, remedy)


def lopsided_answers(model: Classifier, answers: Answers) -> Iterator[Diagnostic]:
    commonest, share = _commonest(model, answers)
    if wilson(share, len(answers))[0] > min(0.8, 0.25 + 1 / model.classes.count):
        message = f"There are no labels to check against, and {share:.0%} of the clean answers are {commonest!r}."
        remedy = "If that is unexpected, check the model's mean and std; if not, give labels or set single_class."
        yield Diagnostic.of("lopsided_answers", message, remedy)


def saturated_outputs(model: Classifier, answers: Answers) -> Iterator[Diagnostic]:
    if model.reference.head != "logits" and (share := float((answers["lead"] > SATURATED_LEAD).mean())) > 0.05:
        message = f"The model gives exactly 0 and 1, and so no gradient, on {share:.0%} of the images."
        remedy = "Do not read this rate as robustness; give the model's logits."
        yield Diagnostic.of("saturated_outputs", message, remedy)


def _commonest(model: Classifier, answers: Answers) -> tuple[str, float]:
    """Its name, and its share of the answers."""
    votes = np.bincount(answers["class"])
    return model.classes.name(int(votes.argmax())), float(votes.max() / len(answers))
