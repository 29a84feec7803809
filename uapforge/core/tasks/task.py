"""The interface of a task. Neither the loop nor the scorer knows what an answer is.

Outputs are a model's N×K floats. `clean` are the same images' outputs or answers without δ.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core.models.classifier import Classifier
from uapforge.datasets.pack import Dataset
from uapforge.errors import SetupError
from uapforge.schemas.options import LossName
from uapforge.schemas.results import Diagnostic
from uapforge.schemas.tasks import TaskName

Answers = NDArray[np.void]
"""One record an image, with fields of the task's own. Others only slice, join and store them."""
Labels = NDArray[Any]
Flags = NDArray[np.bool_]
"""One an image."""
PREPROCESSING = (
    "mean and std or the channel order are not those of training, the weights are not trained, "
    "or the images are of another kind"
)
"""The likely causes of most faults."""


def check_finite(model: Classifier, outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise SetupError(f"{model.name} gives NaN or infinite outputs; check its weights, mean and std")


def entropy_of(probabilities: Tensor) -> Tensor:
    """One value an image, from N×K probabilities."""
    entropies: Tensor = torch.special.entr(probabilities).sum(1)
    return entropies


class Goal(Protocol):
    """All that an attack sees of a task."""

    @property
    def targeted(self) -> bool:
        """If so, neither `margins` nor `loss` reads the values of `clean`."""

    @property
    def skips_uncounted(self) -> bool:
        """Whether so few images may be `counted` that the others must be left out of the batches."""

    @property
    def temperature(self) -> float:
        """The unit of `margins`, so that no loss depends on the size of a model's outputs."""

    def margins(self, outputs: Tensor, clean: Tensor, /) -> Tensor:
        """How far each image still is from the goal; negative once it is there."""

    def loss(self, name: LossName, outputs: Tensor, clean: Tensor, /) -> Tensor:
        """One value an image, to be lowered."""

    def counted(self, clean: Tensor) -> Tensor:
        """Which images count in a rate: not those that meet the goal without δ."""

    def probabilities(self, outputs: Tensor, /) -> Tensor:
        """One row, summing to 1, for each image. Priors read the model's uncertainty from these."""


@dataclass(frozen=True)
class Comparison:
    """What a task makes of the answers before and after δ."""

    figures: dict[str, Any]
    """The task's own fields of the result."""
    correct: tuple[Flags, Flags] | None
    """Before and after; None without labels."""
    target: tuple[Flags, Flags] | None
    """The images that could be sent to the target, and those that were; None without a target."""
    judged: Flags | None = None
    """The images that count in an accuracy, if not all do."""

    @property
    def targeted_success(self) -> float | None:
        return self.target and float(self.target[1].sum() / max(1, int(self.target[0].sum())))


class Task(Protocol):
    """How one model's outputs are read and judged."""

    @property
    def model(self) -> Classifier: ...

    @property
    def name(self) -> TaskName: ...

    @property
    def rule(self) -> object:
        """The user's settings that answers and `fooled` depend on, for a key in the cache."""

    @property
    def needs_gallery(self) -> bool:
        """Whether a goal keeps its `sample`, and not only a temperature."""

    def goal(self, sample: Tensor) -> Goal:
        """`sample` are clean outputs."""

    def answers(self, outputs: Tensor) -> Answers:
        """Raises if the outputs are not finite."""

    def among(self, clean: Answers) -> Self:
        """The task on these scored images, as an answer may depend on the others. `describe` and `fooled` need it."""

    def describe(self, answer: np.void) -> str:
        """For a picture's caption."""

    def fooled(self, clean: Answers, after: Answers) -> Flags: ...

    def lead(self, outputs: Tensor, clean: Answers) -> Tensor:
        """By how much each image keeps its clean answer, with gradients; negative once it is fooled."""

    def labels(self, dataset: Dataset) -> Labels | None:
        """Of all its images, in the model's terms."""

    def compare(self, clean: Answers, after: Answers, labels: Labels | None) -> Comparison: ...

    def unconfirmed(self) -> str | None:
        """Why the model may be of another task, unless labels agree with it."""

    def check_outputs(self, sample: Tensor) -> None:
        """Raises if these clean outputs show that the model is of another task."""

    def fault(self, clean: Answers, labels: Labels | None, strict: bool = False) -> str | None:
        """Why any rate from this set-up would mislead. `strict` also objects to what is only unusual."""

    def diagnostics(
        self, clean: Answers, labels: Labels | None, synthetic: bool, attacked: bool
    ) -> Iterable[Diagnostic]:
        """Lesser doubts about the set-up. A job that only scores a stored δ has not `attacked` the model."""
