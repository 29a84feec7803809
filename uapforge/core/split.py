"""Which images δ is fitted on, validated on and scored on. No image is ever in two of them."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core import recipes, synthetic
from uapforge.core.inputs import Inputs
from uapforge.core.models.classifier import Classifier
from uapforge.datasets.decoded import Decoded, Rows
from uapforge.datasets.pack import Dataset
from uapforge.errors import InputError, SetupError
from uapforge.files import origins
from uapforge.files.cache import Cache
from uapforge.schemas.results import Origin, ScoredOn
from uapforge.schemas.spec import JobSpec

_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Part:
    """Some images of a dataset, in random order, so that any run of them is a fair sample."""

    images: Decoded
    rows: Rows
    synthetic: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice) -> "Part":
        return replace(self, rows=self.rows[which])

    def pixels(self, which: slice, device: torch.device) -> Tensor:
        return torch.from_numpy(self.images[self.rows[which]]).to(device)

    def labels_for(self, model: Classifier, spec: JobSpec) -> NDArray[np.int64] | None:
        dataset = self.images.dataset
        labels = None if spec.ignore_labels else model.classes.match(dataset.labels, dataset.indices)
        return None if labels is None else labels[self.rows]

    def where(self, kept: NDArray[np.bool_]) -> "Part":
        return replace(self, rows=self.rows[kept])

    @property
    def digests(self) -> origins.Digests:
        return self.images.dataset.digests[self.rows]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()


@dataclass(frozen=True)
class Split:
    fitting: Part
    validation: Part
    scored: Part
    scored_on: ScoredOn
    overlap: int
    """Images of `eval_dataset` left out because `dataset` has them too."""
    passed_over: int
    """Images that would have been held out, had the stored δ not been fitted on them."""
    seen: int
    """Scored images that the stored δ was fitted on."""


def split(spec: JobSpec, inputs: Inputs, cache: Cache, on_gpu: bool) -> Split:
    model, stored = inputs.models[spec.model], spec.perturbation or spec.start_from
    origin = inputs.stored_origin(spec)

    def shuffled(dataset: Dataset, made_up: bool = False) -> Part:
        order = np.random.default_rng(spec.split_seed).permutation(len(dataset))
        return Part(Decoded(dataset, model.transform, cache), order, made_up)

    real = [shuffled(inputs.datasets[name]) for name in (spec.dataset, spec.eval_dataset) if name]
    overlap = passed_over = 0
    if spec.perturbation and not spec.held_out_only:
        fitting, scored = real[0][:0], real[0]
    elif spec.data_free:
        made_up = shuffled(synthetic.dataset(model.shape, cache), made_up=True)
        fitting, scored, passed_over = _hold_out(made_up, 0.2, origin)
        if real:
            scored, passed_over = _unseen(real[-1], origin)
    elif spec.eval_dataset:
        apart = _without(real[1], real[0].images.dataset)
        fitting, overlap, (scored, passed_over) = real[0], len(real[1]) - len(apart), _unseen(apart, origin)
    else:
        fitting, scored, passed_over = _hold_out(real[0], spec.holdout, origin)
    pool, validation = (fitting[:0], fitting[:0]) if spec.perturbation else _pool(spec, fitting, model.shape, on_gpu)
    scored = scored[: recipes.SMOKE_IMAGES if spec.smoke else None]
    seen = int(origins.was_fitted_on(origin, scored.digests).sum())
    held_out = not stored or (origin and not seen and (origin.all_images or origin.held_out == scored.sha256))
    scored_on: ScoredOn = "synthetic" if scored.synthetic else "held_out" if held_out else "dataset"
    return Split(pool, validation, scored, scored_on, overlap, passed_over, seen)


def _pool(spec: JobSpec, fitting: Part, shape: tuple[int, int, int], on_gpu: bool) -> tuple[Part, Part]:
    """As many images as the budget can use, and the validation split."""
    validating = min(len(fitting) // 5, 128 if recipes.is_large(shape) else 1000)
    validating *= bool(spec.stop_at or spec.validate_every)
    pool = np.random.default_rng(spec.seed).permutation(fitting.rows[validating:])
    return replace(fitting, rows=pool[: recipes.pool_size(spec, shape, on_gpu)]), fitting[:validating]


def _hold_out(whole: Part, share: float, origin: Origin | None) -> tuple[Part, Part, int]:
    """The images to fit on, those held out, and how many were passed over for that."""
    if len(whole) < 2:
        raise InputError("one image cannot be both fitted on and held out; give more, or an eval_dataset", "dataset")
    count = max(1, min(round(share * len(whole)), len(whole) - 1, _MOST_HELD_OUT))
    held_out = _unseen(whole, origin)[0][:count]
    passed_over = count - int(np.isin(whole.rows[:count], held_out.rows).sum())
    return whole.where(~np.isin(whole.rows, held_out.rows)), held_out, passed_over


def _unseen(part: Part, origin: Origin | None) -> tuple[Part, int]:
    """Without the images that the stored δ was fitted on, and how many those are."""
    if not len(unseen := part.where(~origins.was_fitted_on(origin, part.digests))):
        raise SetupError("the stored δ was fitted on every one of these images, so none can be held out; give others")
    return unseen, len(part) - len(unseen)


def _without(part: Part, other: Dataset) -> Part:
    if not len(apart := part.where(~np.isin(part.digests, other.digests))):
        raise SetupError(
            "every image of eval_dataset is also in dataset, so none is left to score on; "
            "leave eval_dataset out, and a part of dataset is held out"
        )
    return apart
