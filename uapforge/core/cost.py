"""Counts a job's work and time."""

import time
from collections.abc import Callable

from torch import Tensor

from uapforge.core.snapshots import Stateful


class CostCounter(Stateful):
    """Its clock starts when it is made."""

    STATE = ("forward_images", "gradient_images", "nan_gradients", "seconds")

    def __init__(self, on_work: Callable[[], None] = lambda: None) -> None:
        self.forward_images = self.gradient_images = 0
        self.nan_gradients: Tensor | int = 0
        """Of `gradient_images`, those with a gradient that was not finite. Left on the device, so no step waits."""
        self.seconds = 0.0
        self.on_work = on_work

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @seconds.setter
    def seconds(self, spent: float) -> None:
        self._start = time.perf_counter() - spent

    def count(self, forward: int = 0, gradient: int = 0) -> None:
        self.forward_images += forward
        self.gradient_images += gradient
        self.on_work()
