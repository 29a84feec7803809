"""Checks that stop a job whose low fooling rate would come from its set-up. Each names cause and remedy."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core import losses, passes
from uapforge.core.answers import Answers
from uapforge.core.label_order import other_order
from uapforge.core.meter import Meter
from uapforge.core.models.classifier import Classifier, Logits
from uapforge.core.models.probes import agree
from uapforge.core.recipes import is_large
from uapforge.core.split import Part, Split
from uapforge.errors import InputError, SetupError
from uapforge.schemas.spec import JobSpec
from uapforge.schemas.tasks import unsupported

MOST_IMAGES = 128
_NEAR_CHANCE = 0.2
"""Of the way from chance to perfect."""
_SATURATED = 75
"""In logits. Trained models lead by 2 to 20."""
_PREPROCESSING = (
    "mean and std or the channel order are not those of training, the weights are not trained, "
    "or the images are of another kind"
)


@dataclass(frozen=True)
class Findings:
    temperature: float
    varies: bool
    """The model gave two outputs for one input."""


def check(spec: JobSpec, models: Sequence[Classifier], split: Split, device: torch.device, meter: Meter) -> Findings:
    """Every attacked model, on each dataset. The findings are the first model's, on the scored images."""
    parts = [split.scored]
    if spec.eval_dataset and not spec.data_free and not spec.perturbation:
        parts.append(split.fitting)
    for model in models:
        # Labels settle a doubt, since the checks below fail unless the answers agree with them.
        if (doubt := _doubt(spec, model)) and all(part.labels_for(model, spec) is None for part in parts):
            raise InputError(f"{doubt}; or give images with labels, which would confirm it", "task")
    found = [_check_model(spec, model, split.scored, device, meter) for model in models]
    for model, part in itertools.product(models, parts[1:]):
        _check_sample(spec, model, part, device, meter)
    return found[0]


def _doubt(spec: JobSpec, model: Classifier) -> str | None:
    return None if spec.task and not model.rival_outputs else model.unconfirmed()


def _check_model(spec: JobSpec, model: Classifier, part: Part, device: torch.device, meter: Meter) -> Findings:
    logits = _check_sample(spec, model, part, device, meter)
    again = passes.forward(model.reference, part.pixels(slice(1), device), meter)
    return Findings(losses.temperature_of(logits), varies=not agree(again, logits[:1]))


def _check_sample(spec: JobSpec, model: Classifier, part: Part, device: torch.device, meter: Meter) -> Tensor:
    """Looks at a few images, and at more only while something seems wrong. Gives their logits."""
    labels = part.labels_for(model, spec)
    logits = torch.empty(0, model.classes.count, device=device)
    for count in (6 if is_large(model.shape) else 32, 32, MOST_IMAGES):
        if len(fresh := part.pixels(slice(len(logits), count), device)):
            logits = torch.cat([logits, passes.forward(model.reference, fresh, meter)])
        answers = Answers.of(logits, model.name)
        known = None if labels is None else labels[: len(logits)]
        if part.synthetic or not _fault(spec, model, answers, known, wary=True):
            break
    else:
        check_answers(spec, model, answers, known)
    if model.reference.head == "softmax" and not spec.task and logits.logsumexp(1).abs().max() > 0.02:
        raise InputError(f"the scores of {model.name} do not sum to 1 on these images; {unsupported('multi_label')}")
    return logits


def check_answers(spec: JobSpec, model: Classifier, answers: Answers, labels: NDArray[np.int64] | None) -> None:
    if fault := _fault(spec, model, answers, labels, wary=False):
        raise SetupError(fault)


def _fault(
    spec: JobSpec, model: Classifier, answers: Answers, labels: NDArray[np.int64] | None, wary: bool
) -> str | None:
    """`wary` also objects to what is only unusual, as a small sample must."""
    count, classes = len(answers.classes), model.classes.count
    votes = np.bincount(answers.classes)
    share, commonest = votes.max() / count, model.classes.name(int(votes.argmax()))
    if labels is not None:
        accuracy = float((answers.classes == labels).mean())
        if accuracy < 1 / classes + (0.6 if wary else _NEAR_CHANCE) * (1 - 1 / classes):
            causes = other_order(answers.classes, labels, model.classes) or (
                f"Likely causes: the labels are in another order than the model's classes, {_PREPROCESSING}"
            )
            return (
                f"{model.name} gets {accuracy:.1%} of {count} clean images right, where chance is {1 / classes:.1%}. "
                f"{causes}. Mend that, or set ignore_labels if the labels do not apply"
            ) + (f". Also, {doubt}" if (doubt := _doubt(spec, model)) else "")
        collapsed = share == 1 and (accuracy < 0.95 or wary)
    else:
        collapsed = share >= (0.6 if wary else 0.9 if classes > 2 else 0.97) and (wary or count >= 8)
    if collapsed and not spec.single_class:
        return (
            f"{model.name} answers {commonest!r} for {share:.0%} of {count} clean images. Likely causes: "
            f"{_PREPROCESSING}. If the images really are of one class, set single_class"
        )
    if labels is None and (lead := float(np.median(answers.lead))) > _SATURATED:
        return (
            f"{model.name} is absurdly sure of {count} clean images: its top logit typically leads by {lead:.0f}, as "
            f"when inputs are on too large a scale. Likely causes: {_PREPROCESSING}. If none holds, give labels"
        )
    if labels is None and answers.entropy.mean() > (0.9 if wary else 0.97) * math.log(classes):
        return (
            f"{model.name} gives near-flat outputs on {count} clean images: its top probability averages "
            f"{answers.confidence.mean():.2%}. Likely causes: {_PREPROCESSING}"
        )
    return None


def check_gradients(name: str, network: Logits, pixels: Tensor, meter: Meter) -> None:
    """Passes on the first of a few images whose gradient is finite and not zero."""
    for image in pixels[:8].split(1):
        leaf = passes.unit(image).requires_grad_()
        with torch.enable_grad():
            logits = network(leaf)
            ahead = losses.lead(logits, logits.argmax(1)).sum()
            gradient = torch.autograd.grad(ahead, leaf, allow_unused=True)[0] if ahead.requires_grad else None
        meter.count(forward=2)  # the same work, and no part of the gradient budget
        if gradient is not None and gradient.isfinite().all() and gradient.any():
            return
    kind = "NaN or infinite" if gradient is not None and not gradient.isfinite().all() else "all zero"
    raise SetupError(
        f"the input gradients of {name} are {kind}, so no δ can be fitted, which says nothing of its "
        "robustness. Look for rounding, quantisation, `detach` or `no_grad` in its forward pass; or fit δ "
        "on a differentiable version and score it on this one"
    )
