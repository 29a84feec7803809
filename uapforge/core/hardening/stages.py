"""Shows three stages as one job: with one progress bar, one estimate of the time left, and one checkpoint."""

import math
import time
from collections.abc import Callable
from typing import Any

from uapforge.core import snapshots
from uapforge.core.callbacks import Callbacks, ProgressCallbacks
from uapforge.files.perturbations import Delta
from uapforge.schemas.bodies import Progress
from uapforge.schemas.results import CurvePoint

_CHECKPOINT_FORMAT = "hardening 2"
_SPANS = {"before": (0.0, 0.15), "training": (0.15, 0.75), "after": (0.75, 1.0)}
_AFTER_OVER_BEFORE = 1.5
"""The default attack goes on for longer on a model that resists it."""


class Stages(ProgressCallbacks):
    """The callbacks of each stage in turn. Training takes at most so many attacks' time, and so many seconds."""

    def __init__(self, outer: Callbacks, checkpoint: bytes | None, attacks: float, seconds: float | None) -> None:
        super().__init__()
        self.outer, self.training_attacks, self.training_seconds = outer, attacks, seconds or math.inf
        saved = snapshots.loads(checkpoint) if checkpoint else {}
        saved = saved if saved.get("format") == _CHECKPOINT_FORMAT else {}
        self.done: dict[str, Any] = saved.get("done", {})
        """What the finished stages have left, for the checkpoint."""
        self._unfinished: dict[str, bytes] = saved.get("unfinished", {})
        self.name, self._began = "before", time.perf_counter()

    def begin(self, name: str) -> bytes | None:
        """Gives that stage's own checkpoint, if the job was stopped in it."""
        if name != "before":
            self.done.setdefault("attack_seconds", time.perf_counter() - self._began)
        self.name, self.progress, self._first = name, Progress(phase=name), None
        self.show(self.progress, None, None)
        return self._unfinished.pop(name, None)

    def show(self, progress: Progress, point: CurvePoint | None, delta: Callable[[], Delta] | None) -> None:
        first, last = _SPANS[self.name]
        whole = {"phase": self.name, "fraction": first + (last - first) * progress.fraction}
        left = None if progress.eta_seconds is None else self._seconds_left(progress.eta_seconds)
        shown = progress.model_copy(update=whole | {"eta_seconds": left})
        self.outer.stage(shown, point if self.name == "training" else None)

    def alive(self) -> None:
        self.outer.alive()

    def resumable(self, step: int, checkpoint: Callable[[], bytes]) -> None:
        def whole() -> bytes:
            state = {"done": self.done, "unfinished": {self.name: checkpoint()}}
            return snapshots.dumps({"format": _CHECKPOINT_FORMAT} | state)

        self.outer.resumable(step if self.name == "training" else self.done.get("steps", 0), whole)

    def _seconds_left(self, in_this_stage: float) -> float:
        attack: float = self.done.get("attack_seconds", time.perf_counter() - self._began + in_this_stage)
        training = min(self.training_seconds, self.training_attacks * attack) if self.name == "before" else 0
        return in_this_stage + training + (0 if self.name == "after" else _AFTER_OVER_BEFORE * attack)
