"""Attack or harden a module on tensors that are already in memory, with no server."""

import hashlib
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from uapforge.core.inputs import Inputs
from uapforge.core.models import state_dicts
from uapforge.core.models.classifier import Classifier, Network, assemble
from uapforge.core.models.functions import network_of
from uapforge.core.models.probes import probe_images
from uapforge.core.runtime.module_copies import unwrapped_copy
from uapforge.core.runtime.precision import exact_float32
from uapforge.datasets.choices import Choices
from uapforge.errors import InputError, parsed
from uapforge.files import origins, perturbations
from uapforge.local.jobs import harden_local, load_local_model, run_local
from uapforge.local.tensor_datasets import as_array, dataset_of, shape_of
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.schemas.model_config import Preprocessing
from uapforge.schemas.options import Hardening
from uapforge.schemas.results import Origin, Outcome
from uapforge.schemas.spec import JobSpec

Model = nn.Module | Callable[[Tensor], Any] | str | os.PathLike[str]
Channels = float | Sequence[float]
_made_here: dict[int, Origin] = {}
"""The origin of each δ that `attack` returned, for as long as the caller holds that array."""


class Hardened(HardeningOutcome):
    def state_dict(self) -> dict[str, Tensor]:
        """For `load_state_dict` of the module that was given."""
        return safetensors.torch.load(self.files["model.safetensors"])


def attack(model: Model, images: Any = None, labels: Any = None, **options: Any) -> Outcome:
    """Fit δ and score it on held-out images. `options` are those below, and the fields of the job spec.

    `model` is a module, which is copied and never changed, or a model's name or folder; or any function from
    an N×C×H×W tensor to N×K scores, with gradients or without. So may `fit_on` be. A module or function is
    given `(x − mean) / std` for RGB x in [0, 1], by default x itself, at `input_size` (C×H×W) or else the
    first image's size; `pixel_range=255` and `channel_order="bgr"` change x. `output` is the key or position
    of its class scores, if it returns more. A name or folder brings its own of all these, and of `class_names`.
    `images` and `eval_images` are a tensor or array, uint8 or in [0, 1]; a `Dataset` or `DataLoader`
    of images or (image, label) pairs; or a path. `split`, `images_from` and `labels_from` say how to read `images`.
    """
    outcome = run_local(*_job(model, images, labels, **options))
    if outcome.origin:
        _made_here[id(outcome.delta)] = outcome.origin
        weakref.finalize(outcome.delta, _made_here.pop, id(outcome.delta))
    return outcome


def evaluate(model: Model, images: Any, delta: Any, labels: Any = None, **options: Any) -> Outcome:
    """Score δ, an array or a file, on all of `images`. The rest is as for `attack`."""
    return attack(model, images, labels, perturbation=delta, **options)


def harden(model: Model, images: Any, labels: Any = None, **options: Any) -> Hardened:
    """Train a copy of `model` to resist universal δ, and attack both. Read `result.hardened` before using it.

    `options` are as for `attack`, with the fields of the spec's `harden`, such as `max_accuracy_loss`.
    """
    own = {field: options.pop(field) for field in Hardening.model_fields if field in options}
    options["harden"] = dict(options.get("harden") or {}) | own
    return Hardened(**vars(harden_local(*_job(model, images, labels, **options))))


def _job(
    model: Model,
    images: Any,
    labels: Any,
    *,
    eval_images: Any = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    input_size: tuple[int, int, int] | None = None,
    pixel_range: int | None = None,
    channel_order: str | None = None,
    class_names: Sequence[str] = (),
    output: str | int | None = None,
    split: str | None = None,
    images_from: str | None = None,
    labels_from: str | None = None,
    **fields: Any,
) -> tuple[JobSpec, Inputs]:
    in_memory = {}
    for field, source in (("model", model), ("fit_on", fields.get("fit_on"))):
        if callable(source):
            name = getattr(source, "__name__", type(source).__name__).strip("<>")
            fields[field] = name if field == "model" else f"{name} to fit on"
            in_memory[fields[field]] = source
        elif isinstance(source, str | os.PathLike):
            fields[field] = os.fspath(source)
        elif source is not None or field == "model":
            raise InputError(f"{field} must be a module, a function, a name or a folder, not a {type(source).__name__}")
    inputs = Inputs()
    choices = parsed(Choices, {"split": split, "images_from": images_from, "labels_from": labels_from})
    for field, source, own_labels, made in (
        ("dataset", images, labels, choices),
        ("eval_dataset", eval_images, None, Choices()),
    ):
        if isinstance(source, str | os.PathLike):
            if own_labels is not None:
                raise InputError("a path brings its own labels; leave `labels` out")
            fields[field] = made.after(os.fspath(source))
        elif source is not None:
            fields[field], inputs.datasets[field] = field, dataset_of(source, own_labels, made)
    for field in ("perturbation", "start_from"):
        if isinstance(given := fields.get(field), Tensor | np.ndarray):
            delta, fields[field] = perturbations.checked(as_array(given)), field
            sha256 = origins.sha256_of(delta)
            inputs.add_perturbation(field, delta, next((o for o in [*_made_here.values()] if o.delta == sha256), None))
        elif given is not None:
            fields[field] = os.fspath(given)
    spec = parsed(JobSpec, fields)
    stated = {
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "pixel_range": pixel_range,
        "channel_order": channel_order,
    }
    stated = {field: value for field, value in stated.items() if value is not None}
    if not callable(model) and (stated or class_names or output is not None):
        _check_own(load_local_model(spec.model), stated, class_names, output)
    for name, source in in_memory.items():
        shape = input_size or (shape_of(images, choices) if callable(model) else load_local_model(spec.model).shape)
        preprocessing = parsed(Preprocessing, {"input_size": shape, "mean": 0.0, "std": 1.0} | stated)
        inputs.models[name] = _classifier(name, source, preprocessing, class_names, output)
    return spec, inputs


def _check_own(
    model: Classifier, preprocessing: dict[str, Any], class_names: Sequence[str], output: str | int | None
) -> None:
    """A name or folder brings its own, so any other would be dropped without a word."""
    if class_names and not model.classes.are(class_names):
        raise InputError(f"{model.name} names its classes otherwise; leave `class_names` out, or pass a module")
    if output is not None:
        raise InputError(f"{model.name} names its output in config.json; leave `output` out, or pass a module")
    for field, value in preprocessing.items():
        values, own = as_array(value).ravel(), as_array(getattr(model.reference.preprocessing, field)).ravel()
        same = np.array_equal if isinstance(value, str) else np.allclose
        if len(values) not in (1, len(own), model.shape[0]) or not same(values, own):
            shown = ", ".join(map(str, own))
            raise InputError(f"{model.name} has its own {field} ({shown}); leave `{field}` out, or pass a module")


@exact_float32()
def _classifier(
    name: str, model: Network, preprocessing: Preprocessing, names: Sequence[str], output: str | int | None
) -> Classifier:
    if not isinstance(model, nn.Module):
        classifier = assemble(name, network_of(model), preprocessing, names, name, output=output)
        with torch.no_grad():  # it has no weights to be known by
            behaviour = as_array(classifier.reference(probe_images(classifier.shape))).tobytes()
        return replace(classifier, sha256=hashlib.sha256(classifier.sha256.encode() + behaviour).hexdigest())
    own = unwrapped_copy(model)
    digest = hashlib.sha256(repr(own).encode())
    for tensor in itertools.chain(own.parameters(), own.buffers()):
        digest.update(as_array(tensor).tobytes())
    classifier = assemble(name, own, preprocessing, names, digest.hexdigest(), output=output)
    classifier.check_output_is_clear()

    def save(network: nn.Module, new_name: str, folder: Path) -> Classifier:
        """Under the caller's names, with those of any wrapper."""
        state_dicts.write(dict(zip(model.state_dict(), network.state_dict().values(), strict=True)), folder)
        return _classifier(new_name, network, preprocessing, names, output)

    return replace(classifier, save=save)
