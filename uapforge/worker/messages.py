"""What passes between a supervisor and its job process."""

from dataclasses import dataclass
from typing import Any

from uapforge.files.stored import StoredFile
from uapforge.schemas.bodies import Failure, Progress
from uapforge.schemas.hardening import HardeningOutcome
from uapforge.schemas.results import CurvePoint, Evidence, Origin, Result


@dataclass(frozen=True)
class Order:
    job_id: str
    spec: dict[str, Any]
    files: dict[tuple[str, str], StoredFile]
    """By kind and name."""
    deltas: dict[str, tuple[bytes | None, Origin | None]]
    """The δ of other jobs, as .npy, with its origin."""
    checkpoint: bytes | None


@dataclass(frozen=True)
class Alive:
    """Also a new process's first message, once its device has been seen to work."""


@dataclass(frozen=True)
class Fitting:
    origin: Origin


@dataclass(frozen=True)
class Report:
    progress: Progress
    points: list[CurvePoint]
    delta: bytes | None


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: bytes


@dataclass(frozen=True)
class Finished:
    result: Result
    evidence: Evidence
    delta: bytes
    origin: Origin | None


@dataclass(frozen=True)
class Failed:
    failure: Failure
    may_pass: bool = False
    """The cause lies in the machine, such as a full disk, and not in the job."""


@dataclass(frozen=True)
class Outage:
    message: str


Ending = Finished | HardeningOutcome | Failed | Outage
Message = Alive | Fitting | Report | Checkpoint | Ending
