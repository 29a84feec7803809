"""Counts a job's work and time against its budget."""

import math
import time
from collections.abc import Callable

from torch import Tensor

from uapforge.core.state import Stateful


class Meter(Stateful):
    STATE = ("forward_images", "gradient_images", "nan_gradients", "seconds")

    def __init__(self, on_work: Callable[[], None] = lambda: None) -> None:
        self.forward_images = self.gradient_images = 0
        self.nan_gradients: Tensor | int = 0
        """Of `gradient_images`, those with a gradient that was not finite. Left on the device, so no step waits."""
        self.seconds = 0.0
        self.most_gradients: float = math.inf
        self.most_seconds = math.inf
        self.paced_by_clock = False
        """Otherwise the clock can only cut the job short, and never shapes its steps."""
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

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        by_clock = self.seconds / self.most_seconds if self.paced_by_clock else 0
        return min(1.0, max(self.gradient_images / self.most_gradients, by_clock))

    def affordable(self, images: int, step_seconds: float) -> int:
        """How many of `images` the next step may take, if it lasts as long as the last."""
        if self.seconds + step_seconds / 2 > self.most_seconds and self.gradient_images:
            return 0
        return int(max(0, min(images, self.most_gradients - self.gradient_images)))
