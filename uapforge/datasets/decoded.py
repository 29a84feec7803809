"""A dataset at a model's input size. An image is decoded on first use, and kept in the cache."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from uapforge import machine
from uapforge.datasets.pack import Dataset
from uapforge.datasets.pictures import Transform
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Pixels

Rows = NDArray[np.int64]
_THREADS_FROM_PIXELS = 3 * 96 * 96


class Decoded:
    def __init__(self, dataset: Dataset, transform: Transform, cache: Cache) -> None:
        self.dataset, self.transform, self._size = dataset, transform, math.prod(transform.shape)
        self._slots = cache.slots(("decoded", dataset.sha256, transform), self._size)

    def __getitem__(self, rows: Rows) -> Pixels:
        """N×C×H×W."""
        pixels, missing = np.empty((len(rows), self._size), np.uint8), []
        for position, row in enumerate(rows.tolist()):
            if kept := self._slots.get(row):
                pixels[position] = np.frombuffer(kept, np.uint8)
            else:
                missing.append((position, row))

        def decode(share: list[tuple[int, int]]) -> None:
            for position, row in share:
                pixels[position] = self.transform(self.dataset.picture(row)).reshape(-1)
                self._slots.put(row, pixels[position].tobytes())

        if missing:
            # Small images spend their time in Python, where threads only contend.
            workers = min(8, machine.cores()) if self._size >= _THREADS_FROM_PIXELS else 1
            with ThreadPoolExecutor(workers) as threads:
                list(threads.map(decode, (missing[first::workers] for first in range(workers))))
        return pixels.reshape(len(rows), *self.transform.shape)
