"""Runs the command line's jobs on a server, uploading the files that they name."""

import contextlib
import hashlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from uapforge.cli import display
from uapforge.cli.output_folder import FILES, MODEL, PATCH, clear_gate_runs
from uapforge.cli.runner import Runner
from uapforge.client import Client
from uapforge.datasets.choices import path_and_choices
from uapforge.errors import ConflictError, InputError, SetupError, error_of_kind
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import Decision, GateSpec, without_pictures
from uapforge.pipelines.sweeps import Sweep, SweepSpec
from uapforge.schemas.bodies import ENDED, Asset, Job
from uapforge.schemas.fields import AssetKind
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import Result
from uapforge.schemas.spec import JobSpec

_KINDS: dict[str, AssetKind] = {
    **dict.fromkeys(("model", "models", "extra_models", "fit_on", "prior.models", "baseline"), "model"),
    **dict.fromkeys(("dataset", "eval_dataset"), "dataset"),
    **dict.fromkeys(("perturbation", "start_from"), "perturbation"),
}


@contextlib.contextmanager
def _left_running(what: str, command: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        display.note(f"The {what} goes on. To come back to it: {command}")
        raise SystemExit(130) from None


class Remote(Runner):
    def __init__(self, client: Client) -> None:
        self.client = client
        self._names: dict[tuple[AssetKind, str], str] = {}

    def run(self, spec: JobSpec, out: Path) -> Run:
        return self._run_of(self._finished(spec, out))

    def harden(self, spec: JobSpec, out: Path) -> HardeningResult:
        result = result_of(self._finished(spec, out))
        assert isinstance(result, HardeningResult)
        return result

    def earlier(self, job: str) -> Run:
        return super().earlier(job) if Path(job).exists() else self._run_of(self.follow(job))

    def gate(self, request: GateSpec, out: Path, key: str | None) -> Decision:
        earlier = [without_pictures(self.earlier(job)) for job in request.baseline_jobs]
        values = self._uploaded(request.model_dump(mode="json", include={"model", "policy", "baseline"}))
        values["baseline_jobs"] = [run.job for run in earlier if run.job]
        values["baseline_runs"] = [to_jsonable_python(run) for run in earlier if not run.job]
        # So that a rebuilt model gets a gate of its own.
        of_request = key and hashlib.sha256(to_json([key, values])).hexdigest()
        return self.follow_gate(self.client.submit_gate(values, of_request).id, out)

    def follow_gate(self, gate_id: str, out: Path) -> Decision:
        gate, fetched = self.client.gate(gate_id), 0
        command = f"uapforge gate --follow {gate.id} --url {self.client.url} --out {shlex.quote(str(out))}"
        display.note(f"The server runs this gate to its end. To come back to it: {command}")
        clear_gate_runs(out)
        with _left_running("gate", command):
            while gate.status == "running" or gate.jobs[fetched:]:
                for member in gate.jobs[fetched:]:
                    display.note(f"Attack {member.name}: job {member.id[:8]}")
                    if (job := self.follow(member.id)).result:
                        self.download(job, out / member.name)
                time.sleep(0 if gate.jobs[fetched:] else 0.1)
                gate, fetched = self.client.gate(gate.id), len(gate.jobs)
        if not gate.decision:
            raise error_of_kind(**dict(gate.error)) if gate.error else SetupError(f"gate {gate.id} was cancelled")
        (out / "gate.html").write_bytes(self.client.gate_report(gate.id))
        return gate.decision

    def sweep(self, sweep: SweepSpec) -> tuple[Sweep, bytes]:
        return self.follow_sweep(self.client.submit_sweep(self._uploaded(sweep.model_dump(mode="json"))).id)

    def follow_sweep(self, sweep_id: str) -> tuple[Sweep, bytes]:
        command = f"uapforge sweep --follow {sweep_id} --url {self.client.url} --out DIR"
        with _left_running("sweep", command), display.progress_bar() as update:
            while (state := self.client.sweep(sweep_id)).status not in ENDED:
                idle = state.status == "queued" and not self.client.workers()
                text = "no worker is running" if idle else f"sweep: {state.ended_jobs} of {state.jobs} jobs"
                update(text, state.ended_jobs / state.jobs)
                time.sleep(1)
        return state, self.client.sweep_report(sweep_id)

    def follow(self, job_id: str) -> Job:
        command = f"uapforge jobs watch {job_id} --url {self.client.url}"
        with _left_running("job", command), display.progress_bar() as update:

            def show(job: Job) -> None:
                if job.status == "queued":
                    update(job.notice or f"queued: job {job.id} is number {job.queue_position}", 0)
                elif job.progress:
                    update(display.describe(job.progress), job.progress.fraction)

            return self.client.wait(job_id, on_change=show)

    def download(self, job: Job, out: Path) -> None:
        """Whatever the job has: a cancelled one leaves its δ and curve."""
        if not job.ended:
            raise ConflictError(f"job {job.id} is {job.status}; wait for it with `uapforge jobs watch {job.id}`")
        out.mkdir(parents=True, exist_ok=True)
        is_patch = job.result.patch if isinstance(job.result, Result) else job.spec.get("patch")
        for name in FILES - {"result.json", *([] if is_patch else [PATCH])}:
            with contextlib.suppress(ConflictError):
                (out / name).write_bytes(self.client.download(job.id, *name.split(".")))
        if job.result:
            (out / "result.json").write_text(job.result.model_dump_json(indent=2), "utf-8")
        if isinstance(job.result, HardeningResult) and (model := job.result.stored_as):
            if self.client.asset("model", model).summary.get("job") != job.id:
                raise ConflictError(f"{model} has since been given to another model; restore its first version")
            self.client.download_model(model, out / MODEL)

    def upload(self, kind: AssetKind, name: str | None, path: Path, **choices: str | None) -> Asset:
        with display.progress_bar() as update:

            def show(sent: int, size: int) -> None:
                update(f"{'uploading' if sent < size else 'checking'}: {path.name}", sent / size)

            asset = self.client.add(kind, name, path, show, **choices)
        display.note_what_is_left(asset)
        return asset

    def _finished(self, spec: JobSpec, out: Path) -> Job:
        job = self.follow(self.client.submit(self._uploaded(spec.model_dump(mode="json"))).id)
        self.download(job, out)
        return job

    def _run_of(self, job: Job) -> Run:
        if isinstance(result := result_of(job), HardeningResult):
            raise InputError(f"job {job.id} hardened a model; give an attack's id")
        return Run(result, self.client.evidence(job.id), job=job.id)

    def _uploaded(self, value: Any, kind: AssetKind | None = None) -> Any:
        """A request with each path in it uploaded, and replaced by its name on the server."""
        if isinstance(value, dict):
            return {
                key: each if key == "tags" else self._uploaded(each, _KINDS.get(key)) for key, each in value.items()
            }
        if isinstance(value, list):
            return [self._uploaded(each, kind) for each in value]
        if not (kind and isinstance(value, str)):
            return value
        path, choices = path_and_choices(value)
        if not Path(path).exists():
            return value
        if (kind, value) not in self._names:
            self._names[kind, value] = self.upload(kind, None, Path(path), **choices.made()).name
        return self._names[kind, value]


def result_of(job: Job) -> Result | HardeningResult:
    """Or the error that the job ended with."""
    if job.result:
        return job.result
    if job.error:
        raise error_of_kind(job.error.kind, job.error.message)
    raise SetupError(f"job {job.id} was cancelled, and has no result")
