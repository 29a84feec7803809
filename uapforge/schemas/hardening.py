"""What a hardening job gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uapforge.schemas.results import CurvePoint, Diagnostic, Record, Result


class HardeningResult(Record):
    hardened: bool
    """Whether the copy has no fault. Only a gate says whether it is robust enough."""
    faults: list[Diagnostic]
    before: Result
    after: Result
    """The default attack on the original and on the copy, scored on the same held-out images."""
    changed_answers: float
    """The share of those images, clean, that the copy answers otherwise than the original."""
    transferred_rate: float
    """The fooling rate of the original's δ on the copy."""
    spec: dict[str, Any]
    """With every default filled in."""
    plan: dict[str, Any]
    """How the copy was trained, and what that took. The keys are for reading."""
    stored_as: str | None = None
    """The copy's name among the project's models, on a server."""


@dataclass(frozen=True)
class HardeningOutcome:
    result: HardeningResult
    curve: list[CurvePoint]
    """Of the training."""
    files: dict[str, bytes]
    """Of the copy's model folder."""
    summary: dict[str, Any]
    """Of the copy, as an upload would have it."""

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in self.files.items():
            Path(folder, name).write_bytes(content)
