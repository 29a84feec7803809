"""A job's spec and inputs, checked against each other, with the images split and on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from uapforge.core.inputs import Inputs
from uapforge.core.models.classifier import Classifier
from uapforge.core.split import Split, split
from uapforge.errors import InputError
from uapforge.files import origins, perturbations
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import Origin
from uapforge.schemas.spec import JobSpec


@dataclass(frozen=True)
class Setup:
    spec: JobSpec
    inputs: Inputs
    device: torch.device
    attacked: list[Classifier]
    target: int | None
    stored: Delta | None
    """The δ to score or to start from, as an 8-bit image would take it."""
    split: Split
    labels: NDArray[np.int64] | None
    """Of the scored images."""
    pool: Tensor
    validation: Tensor

    @property
    def model(self) -> Classifier:
        return self.attacked[0]

    @property
    def stored_origin(self) -> Origin | None:
        return self.inputs.stored_origin(self.spec)

    def origin(self) -> Origin:
        """Of the δ that this job fits, until it has finished."""
        earlier = self.stored_origin
        digests = np.concatenate([self.split.fitting.digests, self.split.validation.digests])
        return Origin(
            models={model.name: model.sha256 for model in self.attacked},
            processing=self.spec.processing,
            finished=False,
            images=origins.with_images(earlier, digests),
            all_images=not self.spec.start_from or bool(earlier and earlier.all_images),
            held_out=earlier.held_out if earlier and earlier.held_out == self.split.scored.sha256 else None,
        )


def set_up(spec: JobSpec, inputs: Inputs, cache: Cache, device: torch.device) -> Setup:
    attacked = [inputs.models[name] for name in (spec.model, *spec.extra_models)]
    model = attacked[0]
    for other in inputs.models.values():
        if not spec.task:
            other.check_task_is_supported()
        if other.shape != model.shape or (other in attacked and other.classes.count != model.classes.count):
            raise InputError(
                f"{other.name} takes {other.shape} and has {other.classes.count} classes, but {model.name} "
                f"takes {model.shape} and has {model.classes.count}; use models that agree"
            )
        other.to(device)
    target, stored = _target_index(spec, model), _stored(spec, inputs, model)
    parts = split(spec, inputs, cache, device.type == "cuda")
    labels = parts.scored.labels_for(model, spec)
    parts.scored.images.prepare(parts.scored.rows[:32])  # for preflight, whose time counts
    pool, validation = (part.pixels(slice(None), device) for part in (parts.fitting, parts.validation))
    return Setup(spec, inputs, device, attacked, target, stored, parts, labels, pool, validation)


def _stored(spec: JobSpec, inputs: Inputs, model: Classifier) -> Delta | None:
    if not (name := spec.perturbation or spec.start_from):
        return None
    delta = perturbations.fitted_to(inputs.perturbations[name], model.shape, spec.resize_perturbation)
    return (perturbations.levels_of(delta) / 255).astype(np.float32)


def _target_index(spec: JobSpec, model: Classifier) -> int | None:
    if spec.target is None:
        return None
    index = spec.target if isinstance(spec.target, int) else model.classes.find(spec.target)
    if index is None or index >= model.classes.count:
        last = model.classes.count - 1
        raise InputError(f"{model.name} has no class {spec.target!r}; give a class's name or 0 to {last}", "target")
    return index
