"""Images for data-free jobs: overlapping shapes whose sizes follow those in photographs ("dead leaves")."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from uapforge.core.problem import is_large
from uapforge.datasets.items import Item
from uapforge.datasets.pack import Dataset, pack_items
from uapforge.files.cache import Cache


def dataset(shape: tuple[int, int, int], cache: Cache) -> Dataset:
    count = 400 if is_large(shape) else 2500
    return cache.files(
        ("dead leaves", shape, count),
        lambda new: pack_items(_items(shape, count), new / "pack"),
        lambda folder: Dataset(folder / "pack"),
    )


def _items(shape: tuple[int, int, int], count: int) -> Iterator[Item]:
    random = np.random.default_rng(0)
    size = (2 * shape[2], 2 * shape[1])  # drawn large and shrunk, for soft edges
    for number in range(count):
        palette = random.uniform(30, 225, (4, 1)) + random.normal(0, 35, (4, 3))
        picture = Image.new("RGB", size, tuple(palette[0].clip(0, 255).astype(int)))
        draw = ImageDraw.Draw(picture)
        leaves = int(random.uniform(0.2, 1.5) * size[0])
        radii = np.sort(np.minimum(0.4, random.pareto(1.3, leaves) * 0.02 + 0.006))[::-1] * size[0]
        colours = (palette[random.integers(4, size=leaves)] + random.normal(0, 25, (leaves, 1))).clip(0, 255)
        centres, stretches = random.uniform(0, 1, (leaves, 2)) * size, random.uniform(0.4, 1.6, (leaves, 2))
        for radius, colour, centre, stretch in zip(radii, colours.astype(int), centres, stretches, strict=True):
            box = (*(centre - radius * stretch), *(centre + radius * stretch))
            (draw.ellipse if random.random() < 0.7 else draw.rectangle)(box, tuple(colour))
        yield Item(f"synthetic {number}", np.asarray(picture.reduce(2)))
