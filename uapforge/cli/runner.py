"""What a command needs of the place where its jobs run: this process, or a server."""

from abc import ABC, abstractmethod
from pathlib import Path

from uapforge.errors import InputError
from uapforge.pipelines.checks import Run
from uapforge.pipelines.decision import Decision, GateSpec
from uapforge.pipelines.sweeps import Sweep, SweepSpec
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import Evidence, Result
from uapforge.schemas.spec import JobSpec


class Runner(ABC):
    @abstractmethod
    def run(self, spec: JobSpec, out: Path) -> Run:
        """Leaves `output_folder.FILES` in `out`."""

    @abstractmethod
    def harden(self, spec: JobSpec, out: Path) -> HardeningResult:
        """Leaves the copy's model folder in `out`, with the result, the curve and the report."""

    @abstractmethod
    def sweep(self, sweep: SweepSpec) -> tuple[Sweep, bytes]:
        """The ended sweep, and its HTML report."""

    @abstractmethod
    def gate(self, request: GateSpec, out: Path, key: str | None) -> Decision:
        """Leaves `gate.html` in `out`, and a folder for each run. `baseline_jobs` may name folders."""

    def earlier(self, job: str) -> Run:
        """The run that left this folder."""
        files = Path(job, "result.json"), Path(job, "evidence.json")
        if not all(file.is_file() for file in files):
            raise InputError(f"{job} is not a folder that `uapforge run` wrote; for a job's id, give --url")
        return Run(
            Result.model_validate_json(files[0].read_bytes()),
            Evidence.model_validate_json(files[1].read_bytes()),
        )
