"""One job from inputs to outcome. The worker, the CLI and Python callers all come through here."""

import time
from collections.abc import Callable

import torch

from uapforge.core import fitting, passes, preflight, runtime
from uapforge.core.assessment import assess
from uapforge.core.constraint import Constraint
from uapforge.core.devices import exact_float32, fast_float32, prepare_memory
from uapforge.core.inputs import Inputs
from uapforge.core.losses import Goal
from uapforge.core.meter import Meter
from uapforge.core.setup import Setup, set_up
from uapforge.core.task import Task
from uapforge.core.watcher import Watcher
from uapforge.errors import SetupError
from uapforge.files import origins
from uapforge.files.cache import Cache
from uapforge.schemas.results import Cost, Outcome
from uapforge.schemas.spec import JobSpec


def run_job(
    spec: JobSpec,
    load: Callable[[], Inputs],
    cache: Cache,
    device: torch.device,
    watcher: Watcher,
    checkpoint: bytes | None = None,
) -> Outcome:
    began = time.perf_counter()
    watcher.phase("loading")
    prepare_memory()
    with exact_float32():
        setup = set_up(spec, load(), cache, device)
        loading_seconds = time.perf_counter() - began

        watcher.phase("preflight")
        meter = Meter(watcher.alive)
        findings = preflight.check(spec, setup.attacked, setup.split, device, meter)
        task = None if spec.perturbation else _task(setup, findings, meter)

    fit, delta, origin = None, setup.stored, setup.stored_origin
    if task:
        watcher.fitting(origin := setup.origin())
        with fast_float32():
            start = None if delta is None else torch.from_numpy(delta)
            fit = fitting.fit(task, setup.validation, start, watcher, checkpoint)
        delta, origin = fit.delta.cpu().numpy(), origin.model_copy(update={"finished": True})
    if delta is None or not delta.any():
        raise SetupError("δ came out as zero on the 8-bit grid; raise the budget or xi, or lower min_psnr")
    cost = Cost(**meter.snapshot(), loading_seconds=loading_seconds, scoring_seconds=0)

    watcher.phase("scoring")
    meter = Meter(watcher.alive)
    with exact_float32():
        result, evidence = assess(setup, delta, fit, findings, cost, cache, meter)
    result = result.model_copy(update={"cost": cost.model_copy(update={"scoring_seconds": meter.seconds})})
    return Outcome(
        delta, result, fit.tracker.curve if fit else [], evidence, origin and origins.bound_to(origin, delta)
    )


def _task(setup: Setup, findings: preflight.Findings, meter: Meter) -> Task:
    spec, probes = setup.spec, passes.unit(setup.pool[:4])
    networks = [runtime.tuned(model, probes, spec.tuning.precision) for model in setup.attacked]
    advisers = [runtime.tuned(setup.inputs.models[name], probes, spec.tuning.precision) for name in spec.prior.models]
    for model, network in zip(setup.attacked, networks, strict=True):
        preflight.check_gradients(model.name, network, setup.pool, meter)
    goal, constraint = Goal(setup.target, findings.temperature), Constraint.of(spec, setup.model.shape)
    return Task(spec, networks, advisers, setup.pool, setup.model.classes.count, goal, constraint, meter)
