"""The one form in which a dataset is stored: an Arrow file with a row an image.

Every image is decoded once while packing, to name the unreadable ones and to hash its pixels. Jobs
see images in the order of those hashes, so the container that they came in changes no result, and
the same picture is recognised in two datasets.
"""

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from uapforge import limits
from uapforge.datasets import pictures
from uapforge.datasets.items import Item, Skipped
from uapforge.datasets.sources import LONE_FOLDER, read_source
from uapforge.errors import InputError, LimitError, sample_of

_SCHEMA = pa.schema(
    [
        ("digest", pa.string()),
        ("label", pa.string()),
        ("index", pa.int64()),
        ("width", pa.int32()),  # of raw RGB rows; null where `data` is an image file
        ("data", pa.large_binary()),
    ],
    metadata={"uapforge": "dataset 1"},
)
_ROWS_A_BATCH = 64


def is_pack(path: Path) -> bool:
    try:
        with pa.memory_map(str(path)) as file:
            return bool(pa.ipc.open_file(file).schema.metadata == _SCHEMA.metadata)
    except (OSError, pa.ArrowException):
        return False


def pack_path(source: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        pack_items(read_source(source, Path(scratch)), target)


def pack_items(items: Iterable[Item | Skipped], target: Path) -> None:
    skipped: list[Skipped] = []
    remaining, count = iter(items), 0
    with pa.ipc.new_file(str(target), _SCHEMA) as writer, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        while batch := list(itertools.islice(remaining, _ROWS_A_BATCH)):
            # Hashing an array is quicker than handing it to a thread.
            raw = isinstance(batch[0], Item) and isinstance(batch[0].content, np.ndarray)
            results = list(map(_row_of, batch) if raw else threads.map(_row_of, batch))
            skipped += [result for result in results if isinstance(result, Skipped)]
            rows = [result for result in results if isinstance(result, dict)]
            writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
            if (count := count + len(rows)) > limits.FILES:
                raise LimitError(f"a dataset may hold {limits.FILES:,} images; send a sample of them")
        notes = json.dumps([[entry.name, entry.reason] for entry in skipped])
        writer.write_batch(pa.RecordBatch.from_pylist([], _SCHEMA), custom_metadata={"skipped": notes})
    if not count:
        reasons = sample_of(f"{entry.name} ({entry.reason})" for entry in skipped)
        raise InputError(f"no image could be read: {reasons or 'there are none'}")


def _row_of(item: Item | Skipped) -> dict[str, Any] | Skipped:
    if isinstance(item, Skipped):
        return item
    content, width = item.content, None
    if isinstance(content, np.ndarray):
        picture = pictures.flattened(Image.fromarray(content[..., 0] if content.shape[2] == 1 else content))
        data, width = picture.tobytes(), picture.width
    else:
        try:
            if isinstance(content, Path) and content.stat().st_size > limits.BYTES_AN_IMAGE:
                raise InputError(f"over {limits.BYTES_AN_IMAGE:,} bytes")
            data = content.read_bytes() if isinstance(content, Path) else content
            picture = pictures.decode(data)
        except (InputError, OSError) as error:
            return Skipped(item.name, str(error))
    digest = hashlib.sha256(repr(picture.size).encode())
    digest.update(data if width else picture.tobytes())
    label = item.label and item.label.encode(errors="replace").decode()
    return {
        "digest": digest.hexdigest()[:32],
        "label": label,
        "index": item.index,
        "width": width,
        "data": data,
    }


class Dataset:
    """A packed dataset, memory-mapped, without its repeated images."""

    def __init__(self, path: Path) -> None:
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        table = reader.read_all()
        notes = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1).custom_metadata
        self.skipped = [Skipped(*entry) for entry in json.loads(notes[b"skipped"])]
        self.digests, self._rows = np.unique(np.array(table["digest"].to_pylist(), "S32"), return_index=True)
        self.repeats = len(table) - len(self._rows)
        # Not Arrow's `take`, whose imports outlast all the rest.
        labels, indices, rows = table["label"].to_pylist(), table["index"].to_pylist(), self._rows.tolist()
        self.labels: list[str | None] = [labels[row] for row in rows]
        self.indices: list[int | None] = [indices[row] for row in rows]
        self.sha256 = hashlib.sha256(self.digests.tobytes()).hexdigest()
        """Of the pixels alone."""
        self._widths, self._data = table["width"], table["data"]

    def __len__(self) -> int:
        return len(self._rows)

    def picture(self, position: int) -> Image.Image:
        row = int(self._rows[position])
        data, width = self._data[row].as_py(), self._widths[row].as_py()
        return Image.frombytes("RGB", (width, len(data) // 3 // width), data) if width else pictures.decode(data)

    def summary(self) -> dict[str, Any]:
        """What the reply to an upload says."""
        classes = {label for label in self.labels if label and not label.startswith(LONE_FOLDER)}
        return {
            "images": len(self),
            "classes": len(classes) or None,
            "repeats": self.repeats,
            "skipped_count": len(self.skipped),
            "skipped": [{"name": repr(s.name)[1:-1], "reason": s.reason} for s in self.skipped[:1000]],
        }
