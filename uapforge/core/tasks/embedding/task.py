"""The embedding task: an image is fooled when its perturbed embedding no longer finds, or matches, its clean one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from uapforge.core.models.classifier import Classifier
from uapforge.core.tasks.embedding import gallery, losses
from uapforge.core.tasks.embedding.gallery import Floats, Neighbours
from uapforge.core.tasks.task import PREPROCESSING, Answers, Comparison, Flags, Goal, Labels, check_finite
from uapforge.datasets import classes
from uapforge.datasets.pack import Dataset
from uapforge.errors import InputError
from uapforge.intervals import wilson
from uapforge.schemas.results import Diagnostic
from uapforge.schemas.tasks import TaskName

_COLLAPSED, _CROWDED = 0.995, 0.95
"""The median cosine of different images that is a fault, and that which is a doubt."""
_FEWEST_LABELLED = 50
"""Images with a namesake, for their accuracy to tell a model from chance."""


@dataclass(frozen=True)
class Embedding:
    model: Classifier
    rule: float | None
    """The least cosine of a match. Without it, an image must find itself first."""
    single_class: bool = False
    ignore_labels: bool = False
    scored: Floats | None = None
    """The gallery, once it is known."""
    name: ClassVar[TaskName] = "embedding"
    needs_gallery: ClassVar[bool] = True

    def goal(self, sample: Tensor) -> Goal:
        unit = functional.normalize(sample)
        lead = float(losses.lead(unit, unit, unit, self.rule).mean())
        return losses.MatchGoal(unit, self.rule, max(1e-6, 0.3 * lead))

    def answers(self, outputs: Tensor) -> Answers:
        check_finite(self.model, outputs)
        answers = np.empty(len(outputs), [("unit", np.float32, outputs.shape[1:])])
        answers["unit"] = functional.normalize(outputs).cpu().numpy()
        return answers

    def among(self, clean: Answers) -> Self:
        return replace(self, scored=np.ascontiguousarray(clean["unit"]))

    def describe(self, answer: np.void) -> str:
        assert self.scored is not None
        (found,), (cosine,) = gallery.nearest(answer["unit"][None], self.scored)
        return f"finds image {found + 1}, at a cosine of {cosine:.2f}"

    def fooled(self, clean: Answers, after: Answers) -> Flags:
        assert self.scored is not None
        own = gallery.to_own(clean["unit"], after["unit"])
        return own < (gallery.nearest(after["unit"], self.scored)[1] - losses.SAME if self.rule is None else self.rule)

    def lead(self, outputs: Tensor, clean: Answers) -> Tensor:
        own = torch.tensor(clean["unit"], device=outputs.device)
        if self.scored is None:  # the cosine to its own has no gradient without δ, so it needs some other vector
            return losses.lead(outputs, own, functional.normalize(own.roll(1, 1) - own.roll(2, 1)), None)
        return losses.lead(outputs, own, torch.as_tensor(self.scored, device=outputs.device), self.rule)

    def labels(self, dataset: Dataset) -> Labels | None:
        return None if self.ignore_labels else classes.numbered_alike(dataset.labels, dataset.indices)

    def compare(self, clean: Answers, after: Answers, labels: Labels | None) -> Comparison:
        before, now = (Neighbours.of(each["unit"], clean["unit"], labels) for each in (clean, after))
        return Comparison(
            {"retrieval": gallery.retrieval(clean["unit"], after["unit"], self.rule)},
            correct=(before.right, now.right) if before and now else None,
            target=None,
            judged=before.counted if before else None,
        )

    def unconfirmed(self) -> str | None:
        return self.model.unconfirmed() if self.model.rival_outputs else None

    def check_outputs(self, sample: Tensor) -> None:
        if self.model.reference.head != "logits" or sample.logsumexp(1).abs().max() < 1e-4 or not sample[:, 0].any():
            raise InputError(
                f"{self.model.name} gives probabilities or one score, and no embedding; leave task out, or give the "
                "model without its last layer",
                "task",
            )

    def fault(self, clean: Answers, labels: Labels | None, strict: bool = False) -> str | None:
        name, units = self.model.name, clean["unit"]
        if not units.any(1).all():
            return f"{name} gives some clean images an embedding of zeros. Likely causes: {PREPROCESSING}"
        if len(units) == 1:
            return "one image always finds itself; score on more, or give a threshold" if self.rule is None else None
        cosine = float(np.median(gallery.between_others(units)))
        alike = "If the images really are alike, set single_class"
        if not self.single_class and cosine > (_CROWDED if strict else _COLLAPSED):
            return (
                f"{name} gives {len(units)} clean images nearly the same embedding: their median cosine is "
                f"{cosine:.4f}. Likely causes: {PREPROCESSING}. {alike}"
            )
        if not self.single_class and self.rule is not None and cosine >= self.rule:
            return (
                f"most pairs of different images match at a threshold of {self.rule:g}, as their median cosine is "
                f"{cosine:.2f}. Likely causes: the threshold is a distance and not a cosine, {PREPROCESSING}. {alike}"
            )
        found = Neighbours.of(units, units, labels)
        if found and found.images >= (4 if strict else _FEWEST_LABELLED) and _is_guessing(found):
            return (
                f"the nearest neighbour of {found.accuracy:.1%} of {found.images} clean images has their label, where "
                f"chance is {found.chance:.1%}. Likely causes: {PREPROCESSING}. Mend that, or set ignore_labels if "
                "the labels do not apply"
            )
        return None

    def diagnostics(
        self, clean: Answers, labels: Labels | None, synthetic: bool, attacked: bool
    ) -> Iterator[Diagnostic]:
        units, remedy = clean["unit"], "If that is unexpected, check the model's mean, std and channel order."
        found = Neighbours.of(units, units, labels)
        if found and wilson(found.accuracy, found.images)[1] < found.chance + 0.3 * (1 - found.chance):
            message = f"Only {found.accuracy:.1%} of the clean images have a nearest neighbour with their label."
            yield Diagnostic.of("low_accuracy", message, remedy)
        unchecked = len(units) > 1 and not (found or synthetic or self.single_class)
        if unchecked and (cosine := np.median(gallery.between_others(units))) > _CROWDED:
            message = f"There are no labels to check against, and different images have a cosine of {cosine:.3f}."
            yield Diagnostic.of("lopsided_answers", message, remedy)


def _is_guessing(found: Neighbours) -> bool:
    """Where nearly all images have one label, no model could show that it does better."""
    return found.chance < 0.8 and wilson(found.accuracy, found.images)[0] <= found.chance
