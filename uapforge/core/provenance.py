"""The record of what a job was given and what it chose: in its result, and beside its δ."""

from importlib.metadata import version

import numpy as np

from uapforge.core.attacks import recipes
from uapforge.core.attacks.attack import AttackReport
from uapforge.core.parts import Parts, default_gradients
from uapforge.core.runtime.devices import device_name
from uapforge.files import origins
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import Origin, Provenance
from uapforge.schemas.spec import JobSpec


def origin_of(parts: Parts) -> Origin:
    """Of the δ that this job fits, until it has finished. It includes that of any δ that it starts from."""
    split, earlier = parts.split, parts.split.origin
    return Origin(
        models={task.model.name: task.model.sha256 for task in parts.tasks},
        processing=parts.spec.processing,
        patch=parts.spec.patch,
        finished=False,
        images=origins.with_images(earlier, np.concatenate([split.fitting.digests, split.validation.digests])),
        all_images=parts.stored is None or bool(earlier and earlier.all_images),
        held_out=earlier.held_out if earlier and earlier.held_out == split.scored.sha256 else None,
    )


def provenance_of(
    spec: JobSpec, parts: Parts, delta: Delta, report: AttackReport | None, fallbacks: dict[str, dict[str, str]]
) -> Provenance:
    given = provenance_at_start(spec, parts)
    hashes = given.hashes | {"delta": origins.sha256_of(delta)}
    return given.model_copy(update={"plan": report.plan if report else {}, "fallbacks": fallbacks, "hashes": hashes})


def provenance_at_start(spec: JobSpec, parts: Parts) -> Provenance:
    inputs, subject = parts.inputs, parts.tasks[0].model
    hashes = {f"model {name}": model.sha256 for name, model in inputs.models.items()}
    hashes |= {f"dataset {name}": dataset.sha256 for name, dataset in inputs.datasets.items()}
    return Provenance(
        spec=spec.model_dump(mode="json"),
        plan={},
        hashes=hashes | {"scored": parts.split.scored.sha256},
        files={name: model.files for name, model in inputs.models.items()},
        datasets={name: dataset.summary(20) for name, dataset in inputs.datasets.items()},
        recipe_version=recipes.VERSION,
        default_gradients=default_gradients(spec, subject.shape),
        versions={package: version(package) for package in ("uapforge", "torch", "timm", "pillow")},
        device=device_name(subject.device),
    )
