"""How a running job talks to whoever started it."""

from collections.abc import Callable

from uapforge.files.perturbations import Delta
from uapforge.schemas.bodies import Progress
from uapforge.schemas.results import CurvePoint, Origin


class Callbacks:
    """These do nothing. δ and checkpoints come as functions, so that only those who want one pay for it."""

    def phase(self, name: str) -> None:
        """`loading`, `preflight`, `fitting` or `scoring` begins."""

    def fitting(self, origin: Origin) -> None:
        """That phase begins, and every δ that it shows has this origin."""
        self.phase("fitting")

    def alive(self) -> None:
        """Some work has just been done."""

    def point(self, point: CurvePoint, fraction: float, delta: Callable[[], Delta] | None) -> None:
        """The curve has grown, and `fraction` of the budget is spent."""

    def step(self, number: int, gradient_images: int, seconds: float, fraction: float) -> None:
        """A step has been taken. On a slow model, the curve's points are many seconds apart."""

    def stage(self, progress: Progress, point: CurvePoint | None) -> None:
        """A job of several stages has come so far, and its curve may have grown."""

    def resumable(self, step: int, checkpoint: Callable[[], bytes]) -> None:
        """The job could go on from here, given these bytes."""


class ProgressCallbacks(Callbacks):
    """Keeps the job's `Progress`, with an estimate of the time left, and hands each change to `show`."""

    def __init__(self) -> None:
        self.progress = Progress(phase="loading")
        self._first: tuple[float, float] | None = None
        self._advanced_at = 0.0

    def show(self, progress: Progress, point: CurvePoint | None, delta: Callable[[], Delta] | None) -> None:
        """`point` and `delta` are None where there is no new one."""

    def stage(self, progress: Progress, point: CurvePoint | None) -> None:
        self.progress = progress
        self.show(progress, point, None)

    def phase(self, name: str) -> None:
        self.progress = self.progress.model_copy(update={"phase": name, "eta_seconds": None})
        self.show(self.progress, None, None)

    def point(self, point: CurvePoint, fraction: float, delta: Callable[[], Delta] | None) -> None:
        self._advance(point.step, point.gradient_images, point.seconds, fraction, point.fooling_rate)
        self.show(self.progress, point, delta)

    def step(self, number: int, gradient_images: int, seconds: float, fraction: float) -> None:
        if seconds - self._advanced_at >= 1:
            self._advance(number, gradient_images, seconds, fraction, self.progress.fooling_rate)
            self.show(self.progress, None, None)

    def _advance(self, step: int, gradient_images: int, seconds: float, fraction: float, rate: float | None) -> None:
        began, start = self._first = self._first or (seconds, fraction)
        eta = (seconds - began) / (fraction - start) * (1 - fraction) if fraction > start else None
        work = {"step": step, "gradient_images": gradient_images}
        self.progress = Progress(phase="fitting", fraction=fraction, eta_seconds=eta, fooling_rate=rate, **work)
        self._advanced_at = seconds
