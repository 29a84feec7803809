"""Makes the problem that an attack is given: fast copies of the models, and the best way to their gradients."""

from dataclasses import replace
from functools import partial

import torch

from uapforge.core.cost import CostCounter
from uapforge.core.evaluation.preflight import Findings
from uapforge.core.gradient_check import with_usable_gradients
from uapforge.core.models.classifier import Classifier
from uapforge.core.parts import Parts
from uapforge.core.problem import Problem
from uapforge.core.runtime import batching
from uapforge.core.runtime.fast_network import FastNetwork, accelerate
from uapforge.core.runtime.precision import exact_float32
from uapforge.core.threats.processing import process_with_gradients
from uapforge.errors import SetupError
from uapforge.schemas.options import Processing
from uapforge.schemas.results import GradientSource
from uapforge.schemas.spec import JobSpec

_GALLERY_PIXELS = 2**20
"""Each of its images costs a forward pass."""
_DRAWS = 4
"""Of a random model, for each clean output. A step's gradient is a mean over draws as it is, one for each image."""


@exact_float32()
def problem_of(spec: JobSpec, parts: Parts, findings: Findings, cost: CostCounter) -> Problem:
    probes = batching.to_float(parts.fitting[:4])

    def fast(model: Classifier) -> FastNetwork:
        return accelerate(model, probes, spec.tuning.precision)

    def processed(networks: list[FastNetwork]) -> list[FastNetwork]:
        before = partial(process_with_gradients, processing=spec.processing)
        return networks if spec.processing == Processing() else [replace(each, before=before) for each in networks]

    subjects = [fast(task.model) for task in parts.tasks]
    tasks = [parts.stand_in or parts.tasks[0], *parts.tasks[1:]]
    networks = [fast(parts.stand_in.model), *subjects[1:]] if parts.stand_in else subjects
    checked = [
        None if spec.searches else with_usable_gradients(task, network, parts.fitting, cost)
        for task, network in zip(tasks, networks, strict=True)
    ]
    source: GradientSource = "search"
    if len(usable := [network for network in checked if network]) == len(networks):
        networks, subjects = usable, subjects if parts.stand_in else usable
        source = "straight_through" if any(network.straight_through for network in usable) else "model"
    elif parts.stand_in:
        name = networks[checked.index(None)].name
        raise SetupError(f"{name} has no usable gradients; leave fit_on out, and the job searches without any")
    # The losses need the temperature of the outputs that they will see, and a gallery may not be of scored images.
    gallery = max(32, min(256, _GALLERY_PIXELS // probes[0, 0].numel())) * tasks[0].needs_gallery
    sample = gallery or 32 * bool(parts.stand_in or networks[0].straight_through)
    return Problem(
        networks=processed(networks),
        subjects=processed(subjects),
        gradients_from="fit_on" if parts.stand_in else source,
        draws=_DRAWS if findings.varies else 1,
        prior_networks=processed([fast(parts.inputs.models[name]) for name in spec.prior.models]),
        output_count=parts.tasks[0].model.classes.count,
        task=tasks[0].name,
        goal=tasks[0].goal(batching.forward(networks[0], parts.fitting[:sample], cost)) if sample else findings.goal,
        threat=parts.threat,
        images=parts.fitting,
        validation=parts.validation,
        start=None if parts.stored is None else torch.from_numpy(parts.stored),
        cost=cost,
    )
