"""Which images δ is fitted on, validated on and scored on. No image is ever in two of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core.inputs import StoredDelta
from uapforge.core.tasks.task import Labels, Task
from uapforge.datasets.decoded import Decoded, Rows
from uapforge.datasets.pack import Dataset
from uapforge.errors import InputError, SetupError
from uapforge.files import origins
from uapforge.schemas.results import Origin, ScoredOn

_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Subset:
    """Some images of a dataset, in random order, so that any run of them is a fair sample."""

    images: Decoded
    rows: Rows
    synthetic: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | Rows | NDArray[np.bool_]) -> "Subset":
        return replace(self, rows=self.rows[which])

    def pixels(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.images[self.rows]).to(device)

    def labels(self, task: Task) -> Labels | None:
        labels = task.labels(self.images.dataset)
        return None if labels is None else labels[self.rows]

    @property
    def digests(self) -> origins.Digests:
        return np.asarray(self.images.dataset.digests[self.rows])

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()


@dataclass(frozen=True)
class SplitRule:
    holdout: float | None
    """The share of a lone dataset that is held out. With None, all of it is scored and nothing is fitted."""
    most_fitting: int
    most_validation: int
    most_scored: int | None
    split_seed: int
    """Decides the scored and validation images."""
    seed: int
    """Decides which of the rest are fitted on."""


@dataclass(frozen=True)
class Split:
    fitting: Subset
    validation: Subset
    scored: Subset
    scored_on: ScoredOn
    overlap: int
    """Images of `eval_dataset` left out because `dataset` has them too."""
    passed_over: int
    """Images that would have been held out, had the stored δ not been fitted on them."""
    seen: int
    """Scored images that the stored δ was fitted on."""
    rule: SplitRule
    origin: Origin | None
    """Of the stored δ."""


def split(real: Sequence[Decoded], synthetic: Decoded | None, rule: SplitRule, stored: StoredDelta | None) -> Split:
    """Of two `real` datasets, the second is scored. Any `synthetic` images are fitted on in place of the first."""

    def shuffled(images: Decoded) -> Subset:
        order = np.random.default_rng(rule.split_seed).permutation(len(images.dataset))
        return Subset(images, order, images is synthetic)

    given, origin = [shuffled(images) for images in real], stored.origin if stored else None
    overlap = passed_over = 0
    if rule.holdout is None:
        rest, scored = given[0][:0], given[0]
    elif synthetic:
        rest, scored, passed_over = _hold_out(shuffled(synthetic), 0.2, origin)
        if given:
            scored, passed_over = _unseen(given[-1], origin)
    elif len(given) > 1:
        apart = _without(given[1], real[0].dataset)
        rest, overlap, (scored, passed_over) = given[0], len(given[1]) - len(apart), _unseen(apart, origin)
    else:
        rest, scored, passed_over = _hold_out(given[0], rule.holdout, origin)
    validation, scored = rest[: min(len(rest) // 5, rule.most_validation)], scored[: rule.most_scored]
    fitting = replace(rest, rows=np.random.default_rng(rule.seed).permutation(rest.rows[len(validation) :]))
    seen = int(origins.was_fitted_on(origin, scored.digests).sum())
    held_out = not stored or (origin and not seen and (origin.all_images or origin.held_out == scored.sha256))
    scored_on: ScoredOn = "synthetic" if scored.synthetic else "held_out" if held_out else "dataset"
    return Split(fitting[: rule.most_fitting], validation, scored, scored_on, overlap, passed_over, seen, rule, origin)


def _hold_out(whole: Subset, share: float, origin: Origin | None) -> tuple[Subset, Subset, int]:
    """The images to fit on, those held out, and how many were passed over for that."""
    if len(whole) < 2:
        raise InputError("one image cannot be both fitted on and held out; give more, or an eval_dataset", "dataset")
    count = max(1, min(round(share * len(whole)), len(whole) - 1, _MOST_HELD_OUT))
    held_out = _unseen(whole, origin)[0][:count]
    passed_over = count - int(np.isin(whole.rows[:count], held_out.rows).sum())
    return whole[~np.isin(whole.rows, held_out.rows)], held_out, passed_over


def _unseen(subset: Subset, origin: Origin | None) -> tuple[Subset, int]:
    """Without the images that the stored δ was fitted on, and how many those are."""
    if not len(unseen := subset[~origins.was_fitted_on(origin, subset.digests)]):
        raise SetupError("the stored δ was fitted on every one of these images, so none can be held out; give others")
    return unseen, len(subset) - len(unseen)


def _without(subset: Subset, other: Dataset) -> Subset:
    if not len(apart := subset[~np.isin(subset.digests, other.digests)]):
        raise SetupError(
            "every image of eval_dataset is also in dataset, so none is left to score on; "
            "leave eval_dataset out, and a part of dataset is held out"
        )
    return apart
