"""The single-label task: an image is fooled when its top class changes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from uapforge.core.models.classifier import Classifier
from uapforge.core.tasks.single_label import checks, losses
from uapforge.core.tasks.single_label.answers import answers_of
from uapforge.core.tasks.single_label.breakdown import breakdown
from uapforge.core.tasks.task import Answers, Comparison, Flags, Goal, Labels, check_finite
from uapforge.datasets.pack import Dataset
from uapforge.errors import InputError
from uapforge.schemas.results import Diagnostic
from uapforge.schemas.tasks import TaskName


@dataclass(frozen=True)
class SingleLabel:
    model: Classifier
    target: int | None = None
    stated: bool = False
    """The user has said that this is the model's task."""
    single_class: bool = False
    ignore_labels: bool = False
    _labels: dict[Dataset, Labels | None] = field(default_factory=dict, init=False)
    """Matching goes over a whole dataset, and each phase of a job asks."""
    name: ClassVar[TaskName] = "single_label"
    rule: ClassVar[None] = None
    needs_gallery: ClassVar[bool] = False

    def goal(self, sample: Tensor) -> Goal:
        return losses.ClassGoal(self.target, losses.temperature_of(sample))

    def answers(self, outputs: Tensor) -> Answers:
        check_finite(self.model, outputs)
        return answers_of(outputs)

    def among(self, clean: Answers) -> Self:
        return self

    def describe(self, answer: np.void) -> str:
        return self.model.classes.name(answer["class"])

    def fooled(self, clean: Answers, after: Answers) -> Flags:
        changed: Flags = clean["class"] != after["class"]
        return changed

    def lead(self, outputs: Tensor, clean: Answers) -> Tensor:
        return losses.lead(outputs, torch.tensor(clean["class"].tolist(), device=outputs.device))

    def labels(self, dataset: Dataset) -> Labels | None:
        if not self.ignore_labels and dataset not in self._labels:
            self._labels[dataset] = self.model.classes.match(dataset.labels, dataset.indices)
        return self._labels.get(dataset)

    def compare(self, clean: Answers, after: Answers, labels: Labels | None) -> Comparison:
        elsewhere = (clean["class"] != self.target) & (labels != self.target)
        return Comparison(
            {"classes": self.model.classes.count, "breakdown": breakdown(clean, after, labels, self.model.classes)},
            correct=None if labels is None else (clean["class"] == labels, after["class"] == labels),
            target=None if self.target is None else (elsewhere, elsewhere & (after["class"] == self.target)),
        )

    def unconfirmed(self) -> str | None:
        return None if self.stated and not self.model.rival_outputs else self.model.unconfirmed()

    def check_outputs(self, sample: Tensor) -> None:
        if self.model.reference.head == "softmax" and not self.stated and sample.logsumexp(1).abs().max() > 0.02:
            wrong = f"the scores of {self.model.name} do not sum to 1 on these images"
            raise InputError(f"{wrong}; set task to say what they are", "task")

    def fault(self, clean: Answers, labels: Labels | None, strict: bool = False) -> str | None:
        if labels is not None and (fault := checks.near_chance(self.model, clean, labels, strict)):
            return fault + (f". Also, {doubt}" if (doubt := self.unconfirmed()) else "")
        if not self.single_class and (fault := checks.one_answer(self.model, clean, labels, strict)):
            return fault
        return checks.extreme_confidence(self.model, clean, strict) if labels is None else None

    def diagnostics(
        self, clean: Answers, labels: Labels | None, synthetic: bool, attacked: bool
    ) -> Iterator[Diagnostic]:
        if labels is not None:
            yield from checks.low_accuracy(self.model, clean, labels)
        elif not (synthetic or self.single_class):
            yield from checks.lopsided_answers(self.model, clean)
        if attacked:
            yield from checks.saturated_outputs(self.model, clean)
