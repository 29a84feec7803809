"""Runs the command line's jobs in this process."""

import itertools
from collections.abc import Callable
from pathlib import Path

from uapforge.cli import display
from uapforge.cli.output_folder import DELTA, MODEL, ORIGIN, PATCH, clear_gate_runs
from uapforge.cli.runner import Runner
from uapforge.core.callbacks import ProgressCallbacks
from uapforge.core.inputs import Inputs
from uapforge.errors import InputError, SetupError
from uapforge.files import origins, perturbations
from uapforge.files.perturbations import Delta
from uapforge.local.jobs import harden_local, run_local
from uapforge.pipelines import sweeps
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import Decision, GateSpec
from uapforge.pipelines.gating import run_gate
from uapforge.report import pages
from uapforge.schemas.bodies import Headline, Progress
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import CurvePoint, Outcome, curve_csv
from uapforge.schemas.spec import JobSpec


class _Bar(ProgressCallbacks):
    def __init__(self, update: display.Update) -> None:
        super().__init__()
        self.update = update

    def show(self, progress: Progress, point: CurvePoint | None, delta: Callable[[], Delta] | None) -> None:
        self.update(display.describe(progress), progress.fraction)


class Local(Runner):
    def run(self, spec: JobSpec, out: Path) -> Run:
        with display.progress_bar() as update:
            outcome = run_local(spec, callbacks=_Bar(update))
        out.mkdir(parents=True, exist_ok=True)
        (out / DELTA).write_bytes(perturbations.encode(outcome.delta))
        if patch := outcome.result.patch:
            (out / PATCH).write_bytes(origins.patch_png(outcome.delta, patch, outcome.origin))
        texts = {
            "result.json": outcome.result.model_dump_json(indent=2),
            "evidence.json": outcome.evidence.model_dump_json(),
            "curve.csv": curve_csv(outcome.curve),
            "report.html": pages.job_page(outcome),
        }
        (out / ORIGIN).unlink(missing_ok=True)
        texts |= {ORIGIN: outcome.origin.model_dump_json(indent=2)} if outcome.origin else {}
        for name, text in texts.items():
            (out / name).write_text(text, "utf-8")
        return Run(outcome.result, outcome.evidence)

    def harden(self, spec: JobSpec, out: Path) -> HardeningResult:
        with display.progress_bar() as update:
            outcome = harden_local(spec, callbacks=_Bar(update))
        (out / "result.json").write_text(outcome.result.model_dump_json(indent=2), "utf-8")
        outcome.save(out / MODEL)
        (out / "curve.csv").write_text(curve_csv(outcome.curve), "utf-8")
        (out / "report.html").write_text(pages.hardening_page(outcome.result, outcome.curve), "utf-8")
        return outcome.result

    def gate(self, request: GateSpec, out: Path, key: str | None) -> Decision:
        def attack(spec: JobSpec, name: str) -> Run:
            display.note(f"Attacking {spec.model}: {name}")
            return self.run(spec, out / name)

        earlier = [self.earlier(job) for job in request.baseline_jobs]
        clear_gate_runs(out)
        decision = run_gate(request, earlier, attack)
        (out / "gate.html").write_text(pages.gate_page(decision), "utf-8")
        return decision

    def sweep(self, sweep: sweeps.SweepSpec) -> tuple[sweeps.Sweep, bytes]:
        numbers = itertools.count(1)
        jobs, members, fitted = sweeps.expand(sweep, lambda: f"run-{next(numbers)}"), [], dict[str, Outcome]()
        with display.progress_bar() as update:
            for done, (name, cell, spec) in enumerate(jobs):
                update(f"sweep: {done} of {len(jobs)} jobs", done / len(jobs))
                inputs = Inputs()
                for source, earlier in fitted.items():
                    inputs.add_perturbation(source, earlier.delta, earlier.origin)
                try:
                    outcome = run_local(spec, inputs)
                except (InputError, SetupError) as error:
                    members.append(sweeps.Member(name, cell, "failed", None, [], str(error)))
                    continue
                fitted = fitted if spec.perturbation else {name: outcome}  # its scorers come next
                members.append(sweeps.Member(name, cell, "succeeded", Headline.of(outcome.result), outcome.curve, None))
        summary = sweeps.summarise("local", sweep, members)
        return summary, pages.sweep_page(summary).encode()
