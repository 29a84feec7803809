"""One job from its spec to its outcome. The worker, the CLI and Python callers all come through here.

A job looks for one small δ that changes a model's answer on most images, and measures how many. It has three parts:

- the threat says how δ enters an image and how large it may be, such as "added, within ξ = 10/255 in L∞", or "a patch";
- the task says what a model's answer is, and when it counts as fooled;
- the attack fits δ on some of the images, with a fast copy of the model and a budget of gradients or seconds.

Evaluation then scores δ on the other images with the model itself, and trusts no rate of the attack's.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

from uapforge.core.callbacks import Callbacks
from uapforge.core.cost import CostCounter
from uapforge.core.evaluation import preflight
from uapforge.core.evaluation.assessment import assess
from uapforge.core.evaluation.scorer import Scorer
from uapforge.core.inputs import Inputs
from uapforge.core.parts import Parts, make_parts
from uapforge.core.preparation import problem_of
from uapforge.core.provenance import origin_of, provenance_of
from uapforge.core.reuse import cached_outcome
from uapforge.core.runtime.devices import prepare_memory
from uapforge.core.runtime.precision import exact_float32, fast_float32
from uapforge.core.runtime.shared_cores import sharing_cores
from uapforge.errors import SetupError
from uapforge.files import origins
from uapforge.files.cache import Cache
from uapforge.schemas.results import Cost, Outcome, Result
from uapforge.schemas.spec import JobSpec


@sharing_cores()
def run_job(
    spec: JobSpec,
    load: Callable[[], Inputs],
    cache: Cache,
    device: torch.device,
    callbacks: Callbacks,
    checkpoint: bytes | None = None,
) -> Outcome:
    spec.check_is_attack()
    began = time.perf_counter()
    with exact_float32():
        callbacks.phase("loading")  # choose the task, threat and attack, and set the images to score apart
        prepare_memory()
        parts = make_parts(spec, load(), cache, device)
    run = partial(_attack_and_score, parts.spec, parts, cache, callbacks, checkpoint, time.perf_counter() - began)
    return cached_outcome(parts.spec, parts, cache, callbacks, run) if spec.reuse else run()


def _attack_and_score(
    spec: JobSpec, parts: Parts, cache: Cache, callbacks: Callbacks, checkpoint: bytes | None, loading_seconds: float
) -> Outcome:
    with exact_float32():
        callbacks.phase("preflight")  # refuse a broken set-up, which would read as a robust model
        cost = CostCounter(callbacks.alive)
        findings = preflight.check(parts.tasks, parts.split, cost)

    # A δ's origin lists the images that it was fitted on, so that no later job takes them for unseen ones.
    delta, origin, report, fallbacks, differentiable = parts.stored, parts.split.origin, None, {}, None
    if parts.attack:  # or else the job only scores a stored δ
        problem = problem_of(spec, parts, findings, cost)
        callbacks.fitting(origin := origin_of(parts))  # a cancelled job keeps its δ so far
        with fast_float32():
            report = parts.attack.run(problem, callbacks, checkpoint)  # attacks/descent.py is its loop
        delta, origin, fallbacks = report.delta, origin.model_copy(update={"finished": True}), problem.fallbacks()
        differentiable = None if report.gradients_from == "search" else problem.networks[0].unpacked()
        del problem  # and with it the packed weights, whose memory scoring can use
    if delta is None or not (delta.any() or spec.patch):
        raise SetupError("δ came out as zero on the 8-bit grid; raise the budget or xi, or lower min_psnr")
    spent = cost.snapshot()

    callbacks.phase("scoring")  # on 8-bit images that the attack never saw, beside noise and fixed patterns
    scoring = CostCounter(callbacks.alive)
    scorers = [Scorer(task, parts.threat, spec.processing, cache, scoring) for task in parts.tasks]
    with exact_float32():
        scores, evidence = assess(delta, report, scorers, parts.split, parts.inputs.datasets, findings, differentiable)
    result = Result(
        **dict(scores),
        provenance=provenance_of(spec, parts, delta, report, fallbacks),
        cost=Cost(**spent, loading_seconds=loading_seconds, scoring_seconds=scoring.seconds),
    )
    return Outcome(delta, result, report.curve if report else [], evidence, origin and origins.bound_to(origin, delta))
