"""Runs a whole gate: each of its threats in turn, and then its record."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from uapforge.errors import SetupError
from uapforge.intervals import wilson
from uapforge.pipelines.checks import Check, Run, measures_of
from uapforge.pipelines.decision import Attacked, Decision, GateSpec, TestedImages, TestedModel, verdict_of
from uapforge.pipelines.gate import any_failed, fail_briefly, judge
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.regression import weights_of
from uapforge.schemas.bodies import Pin
from uapforge.schemas.spec import JobSpec, shown_goal


def run_gate(
    request: GateSpec, earlier: Sequence[Run], attack: Callable[[JobSpec, str], Run], pins: Sequence[Pin] = ()
) -> Decision:
    """Asks for the same attacks in the same order whenever their results are the same, so a server can replay it.

    With several threats, a run's name starts with its threat's number, as in `threat-2/model-seed0`.
    """
    policies, runs = request.policy.for_each_threat(), dict[str, Run]()
    specs = [policy.specs(request.model)[0].model_dump(mode="json") for policy in policies]
    threats = [shown_goal(spec) for spec in specs]

    def attack_once(number: int, spec: JobSpec, name: str) -> Run:
        name = f"threat-{number + 1}/{name}" if len(policies) > 1 else name
        if name not in runs:
            runs[name] = replace(attack(spec, name), name=name)
        return runs[name]

    found, stopped = _checks(request, earlier, attack_once)
    own = [run for name, run in runs.items() if name.rpartition("/")[2].startswith("model")]
    if len(set(map(weights_of, own))) > 1:
        stopped = "the model's files changed while the gate ran"
    if not stopped:
        found = {number: _left_open(policy) for number, policy in enumerate(policies)} | found
    checks = [check.model_copy(update={"threat": threats[n]}) for n in sorted(found) for check in found[n]]
    checks += [Check(name="set_up", verdict="inconclusive", reason=stopped)] if stopped else []
    given = [replace(run, name="baseline-earlier" if run.job else "baseline-given") for run in earlier]
    others = [run for run in runs.values() if not any(run is each for each in own)] + given
    return Decision(
        model=request.model,
        verdict=verdict_of(checks),
        checks=checks,
        decided_at=datetime.now(UTC).replace(microsecond=0),
        policy=request.policy.model_dump(mode="json"),
        threats=dict(zip(threats, specs, strict=True)),
        baseline=_model(others[0], () if earlier else pins) if others else None,
        attacks=[_attacked(run) for run in (*runs.values(), *given)],
        **(_what_was_tested(own[0], pins) if own else {}),
    )


def _checks(
    request: GateSpec, earlier: Sequence[Run], attack: Callable[[int, JobSpec, str], Run]
) -> tuple[dict[int, list[Check]], str | None]:
    """By threat, and why the gate could not go on. Every threat has its brief attack before any has a long one."""
    policies, found = request.policy.for_each_threat(), dict[int, list[Check]]()
    try:
        for number, policy in enumerate(policies):
            if failed := fail_briefly(policy, request.model, partial(attack, number)):
                found[number] = failed
        for number, policy in enumerate(policies):
            if not any(map(any_failed, found.values())):
                baseline, several = request.baseline or earlier, len(policies) > 1
                found[number] = judge(policy, request.model, baseline, partial(attack, number), several)
    except SetupError as error:
        return found, str(error)
    return found, None


def _left_open(policy: Policy) -> list[Check]:
    reason = "not judged, as the model has failed under another threat"
    return [
        Check(name=name, verdict="inconclusive", reason=reason, limit=most) for name, most in policy.limits().items()
    ]


def _pin(pins: Sequence[Pin], kind: str, name: str) -> Pin | None:
    return next((pin for pin in pins if (pin.kind, pin.name) == (kind, name)), None)


def _model(run: Run, pins: Sequence[Pin]) -> TestedModel:
    provenance = run.result.provenance
    pin = _pin(pins, "model", name := provenance.spec["model"])
    files = provenance.files.get(name, {})
    return TestedModel(name=name, version=pin and pin.version, files=files, sha256=weights_of(run))


def _what_was_tested(run: Run, pins: Sequence[Pin]) -> dict[str, Any]:
    provenance, datasets = run.result.provenance, []
    spec = provenance.spec
    apart = (
        "δ is fitted on these"
        if spec["eval_dataset"]
        else "a part is held out for scoring, and δ is fitted on the rest"
    )
    for name, use in ((spec["dataset"], apart), (spec["eval_dataset"], "δ is scored on these")):
        if name:
            pin = _pin(pins, "dataset", name)
            stored = {"version": pin.version, "upload_sha256": pin.sha256} if pin else {}
            hashed = {"summary": provenance.datasets[name], "sha256": provenance.hashes[f"dataset {name}"]}
            datasets.append(TestedImages.model_validate({"name": name, "use": use} | stored | hashed))
    versions = ", ".join(f"{package} {version}" for package, version in provenance.versions.items())
    software = f"{versions}; recipe version {provenance.recipe_version}; on {provenance.device}"
    return {"tested": _model(run, pins), "datasets": datasets, "task": run.result.task, "software": software}


def _attacked(run: Run) -> Attacked:
    result, spec = run.result, run.result.provenance.spec
    rate, images = measures_of(result)[0]
    return Attacked(
        name=run.name,
        threat=shown_goal(spec),
        model=spec["model"],
        job=run.job,
        seed=spec["seed"],
        gradient_images=result.cost.gradient_images,
        images=images,
        rate=rate,
        ci95=wilson(rate, images),
        control=max(result.controls.noise, result.controls.pattern),
        per_image=result.per_image and result.per_image.fooling_rate,
        clean_accuracy=result.clean_accuracy,
        perturbed_accuracy=result.perturbed_accuracy,
        diagnostics=[diagnostic.code for diagnostic in result.diagnostics],
        reused=result.provenance.reused,
    )
