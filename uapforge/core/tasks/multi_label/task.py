"""The multi-label task: an image is fooled when any of its tags is added or removed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from uapforge.core.models.classifier import SATURATED_LEAD, Classifier
from uapforge.core.tasks.multi_label import losses, rates
from uapforge.core.tasks.task import PREPROCESSING, Answers, Comparison, Flags, Goal, Labels, check_finite
from uapforge.datasets.pack import Dataset
from uapforge.errors import InputError, sample_of
from uapforge.schemas.results import Diagnostic
from uapforge.schemas.tasks import TaskName, Threshold

_ABSURD_LEAD = 50
"""In logits, of an image's least certain tag."""


def thresholds_of(model: Classifier, given: Threshold | None) -> tuple[float, ...]:
    """One for each tag."""
    count = model.classes.count
    if isinstance(given, dict):
        by_index = {model.class_index(name, "threshold"): value for name, value in given.items()}
        given = tuple(by_index.get(tag, 0.5) for tag in range(count))
    thresholds = given if isinstance(given, tuple) else (0.5 if given is None else given,) * count
    if len(thresholds) != count or min(thresholds) <= 0:
        raise InputError(f"give a probability above 0: one for all of the {count} tags, or one for each", "threshold")
    return thresholds


@dataclass(frozen=True)
class MultiLabel:
    model: Classifier
    rule: tuple[float, ...]
    """Each tag's threshold, as a probability."""
    target: int | None = None
    present: bool = True
    single_class: bool = False
    ignore_labels: bool = False
    _labels: dict[Dataset, Labels | None] = field(default_factory=dict, init=False)
    name: ClassVar[TaskName] = "multi_label"
    needs_gallery: ClassVar[bool] = False

    def _cuts(self, like: Tensor) -> Tensor:
        return torch.tensor(self.rule, dtype=torch.float64).logit().to(like.device, torch.float32)

    def goal(self, sample: Tensor) -> Goal:
        lead = float(self.answers(sample)["lead"].mean())
        return losses.TagGoal(self._cuts(sample), self.target, self.present, max(1e-6, 0.3 * lead))

    def answers(self, outputs: Tensor) -> Answers:
        check_finite(self.model, outputs)
        above = (outputs - self._cuts(outputs)).cpu().numpy()
        answers = np.empty(len(above), [("tags", np.bool_, above.shape[1:]), ("lead", np.float32)])
        answers["tags"], answers["lead"] = above > 0, np.abs(above).min(1)
        return answers

    def among(self, clean: Answers) -> Self:
        return self

    def describe(self, answer: np.void) -> str:
        return sample_of(map(self.model.classes.name, np.flatnonzero(answer["tags"]).tolist()), 8) or "no tag"

    def fooled(self, clean: Answers, after: Answers) -> Flags:
        return np.asarray((clean["tags"] != after["tags"]).any(1))

    def lead(self, outputs: Tensor, clean: Answers) -> Tensor:
        tags = torch.tensor(clean["tags"].tolist(), device=outputs.device)
        return losses.leads(outputs, tags, self._cuts(outputs)).amin(1)

    def labels(self, dataset: Dataset) -> Labels | None:
        if not self.ignore_labels and dataset not in self._labels:
            self._labels[dataset] = self.model.classes.match_tags(dataset.labels, dataset.indices)
        return self._labels.get(dataset)

    def compare(self, clean: Answers, after: Answers, labels: Labels | None) -> Comparison:
        before, now, target = clean["tags"], after["tags"], None
        if self.target is not None:
            others = before[:, self.target] != self.present
            target = others, others & (now[:, self.target] == self.present)
        return Comparison(
            {"tagging": rates.tagging(before, now, labels, self.model.classes, self.rule)},
            correct=None if labels is None else ((before == labels).all(1), (now == labels).all(1)),
            target=target,
        )

    def unconfirmed(self) -> str | None:
        return self.model.unconfirmed() if self.model.rival_outputs else None

    def check_outputs(self, sample: Tensor) -> None:
        if self.model.reference.head == "softmax" or sample.logsumexp(1).abs().max() < 1e-4:
            raise InputError(f"the scores of {self.model.name} sum to 1; set task to single_label", "task")
        if not sample[:, 0].any():
            raise InputError(
                f"{self.model.name} gives one score, which is two classes; set task to single_label", "task"
            )

    def fault(self, clean: Answers, labels: Labels | None, strict: bool = False) -> str | None:
        name, images, enough = self.model.name, f"{len(clean)} clean images", strict or len(clean) >= 8
        if labels is not None and enough and (kappa := rates.kappa(clean["tags"], labels)) < (0.6 if strict else 0.2):
            return (
                f"the tags of {name} agree with the labels of {images} about as by chance (κ = {kappa:.2f}). "
                f"Likely causes: the labels are in another order than the model's tags, threshold is wrong, "
                f"{PREPROCESSING}. Mend that, or set ignore_labels if the labels do not apply"
            )
        sets, counts = np.unique(clean["tags"], axis=0, return_counts=True)
        alike = enough and (share := counts.max() / len(clean)) >= (0.6 if strict else 0.97)
        if alike and not self.single_class and (labels is None or len(sets) == 1):
            commonest = self.describe(clean[(clean["tags"] == sets[counts.argmax()]).all(1)][0])
            return (
                f"{name} answers {commonest!r} for {share:.0%} of {images}. Likely causes: threshold is wrong, "
                f"{PREPROCESSING}. If the images really have the same tags, set single_class"
            )
        if labels is None and (lead := np.median(clean["lead"])) > _ABSURD_LEAD:
            return (
                f"{name} is absurdly sure of {images}: no logit is within {lead:.0f} of its threshold, as when inputs "
                f"are on too large a scale. Likely causes: {PREPROCESSING}. If none holds, give labels"
            )
        return None

    def diagnostics(
        self, clean: Answers, labels: Labels | None, synthetic: bool, attacked: bool
    ) -> Iterator[Diagnostic]:
        remedy = "If that is unexpected, check threshold, and the model's mean, std and channel order."
        share = np.unique(clean["tags"], axis=0, return_counts=True)[1].max() / len(clean)
        if labels is not None and (kappa := rates.kappa(clean["tags"], labels)) < 0.5:
            yield Diagnostic.of(
                "low_accuracy", f"The clean tags agree poorly with the labels (κ = {kappa:.2f}).", remedy
            )
        if labels is None and not (synthetic or self.single_class) and share > 0.8 and len(clean) >= 8:
            message = f"There are no labels to check against, and {share:.0%} of the clean images get the same tags."
            yield Diagnostic.of("lopsided_answers", message, remedy)
        saturated = float((clean["lead"] > SATURATED_LEAD - 20).mean())
        if attacked and self.model.reference.head == "sigmoid" and saturated > 0.05:
            message = f"The model gives exactly 0 and 1, and so no gradient, on {saturated:.0%} of the images."
            remedy = "Do not read this rate as robustness; give the model's logits."
            yield Diagnostic.of("saturated_outputs", message, remedy)
