"""The interface of an attack: given a problem, which δ? Evaluation reads its report, and nothing else of it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from uapforge.core.callbacks import Callbacks
from uapforge.core.problem import Problem
from uapforge.core.threats.threat import Shape
from uapforge.files.perturbations import Delta
from uapforge.schemas.results import CurvePoint, Diagnostic, GradientSource, StopReason


@dataclass(frozen=True)
class AttackReport:
    """An attack's own account. No rate in a result comes from it."""

    delta: Delta
    """As `Threat.quantise` gives it."""
    curve: list[CurvePoint]
    stop_reason: StopReason
    gradients_from: GradientSource
    loss_fell: bool
    late_gain: float | None
    rate_from_noise: tuple[float, int]
    """The best that a descent from noise reached on so many fitting images that it had not drawn; 0 if none did."""
    most_used: NDArray[np.int64]
    """Positions among the fitting images, those that shaped δ most coming first, for the check on overfitting."""
    diagnostics: list[Diagnostic]
    plan: dict[str, Any]
    """What was chosen, for the provenance. A gate reads `gradients` and `fitting_images`."""


class Attack(Protocol):
    def images_wanted(self, shape: Shape, on_gpu: bool) -> tuple[int, int]:
        """The most fitting and validation images that it can use. No more are decoded."""

    def run(self, problem: Problem, callbacks: Callbacks, checkpoint: bytes | None) -> AttackReport:
        """From the start, or from a checkpoint that an earlier run gave to its callbacks."""
