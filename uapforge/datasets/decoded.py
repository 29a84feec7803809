"""A dataset at a model's input size, decoded on first use into a memory-mapped cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from uapforge.datasets.pack import Dataset
from uapforge.datasets.pictures import Transform
from uapforge.files.cache import Cache
from uapforge.files.perturbations import Pixels

Rows = NDArray[np.int64]
_THREADS_FROM_PIXELS = 3 * 96 * 96


class Decoded:
    """Processes may share one cache entry: they can only write the same bytes to the same place."""

    def __init__(self, dataset: Dataset, transform: Transform, cache: Cache) -> None:
        def allocate(folder: Path) -> None:
            open_memmap(folder / "pixels.npy", "w+", np.uint8, (len(dataset), *transform.shape))
            open_memmap(folder / "done.npy", "w+", np.bool_, (len(dataset),))

        self.dataset, self.transform = dataset, transform
        folder = cache.entry(("decoded", dataset.sha256, transform), allocate)
        self._pixels = np.load(folder / "pixels.npy", mmap_mode="r+")
        self._done = np.load(folder / "done.npy", mmap_mode="r+")

    def prepare(self, rows: Rows) -> None:
        missing = np.unique(rows[~self._done[rows]])
        if not len(missing):
            return
        # Small images spend their time in Python, where threads only contend.
        workers = min(8, os.cpu_count() or 1) if self._pixels[0].size >= _THREADS_FROM_PIXELS else 1
        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(self._decode, np.array_split(missing, workers)))
        self._pixels.flush()  # after a power cut, no row may be marked done and read as black
        self._done[missing] = True

    def _decode(self, rows: Rows) -> None:
        for row in rows:
            self._pixels[row] = self.transform(self.dataset.picture(row))

    def __getitem__(self, rows: Rows) -> Pixels:
        """N×C×H×W."""
        self.prepare(rows)
        return np.asarray(self._pixels[rows])
