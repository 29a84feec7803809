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

from uapforge import limits, machine
from uapforge.datasets import pictures
from uapforge.datasets.account import Account
from uapforge.datasets.choices import Choices
from uapforge.datasets.items import Item, Skipped
from uapforge.datasets.readers.image_files import LONE_FOLDER
from uapforge.datasets.readers.sources import read_source
from uapforge.datasets.tags import Tags
from uapforge.errors import DiskError, InputError, printable, sample_of

FORMAT = "dataset 2"
_FIRST_FORMAT = "dataset 1"
"""Without `name`, `unused` and `understood`, and with an integer label as text too."""
_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("digest", pa.string()),
        ("label", pa.string()),
        ("index", pa.int64()),
        ("width", pa.int32()),  # of raw RGB rows; null where `data` is an image file
        ("data", pa.large_binary()),
    ],
    metadata={"uapforge": FORMAT},
)
_ROWS_A_BATCH = 64


def is_pack(path: Path) -> bool:
    try:
        with pa.memory_map(str(path)) as file:
            return _format_of(pa.ipc.open_file(file).schema) in (FORMAT, _FIRST_FORMAT)
    except (OSError, pa.ArrowException):
        return False


def _format_of(schema: pa.Schema) -> str:
    return str((schema.metadata or {}).get(b"uapforge", b"").decode(errors="replace"))


def pack_path(source: Path, target: Path, choices: Choices) -> None:
    account = Account(choices)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        pack_items(read_source(source, Path(scratch), account), target, account)


def pack_items(items: Iterable[Item], target: Path, account: Account | None = None) -> None:
    """`account` is the one that the reader of `items` fills as it goes."""
    account, remaining, count = account or Account(), iter(items), 0
    with pa.ipc.new_file(str(target), _SCHEMA) as writer, ThreadPoolExecutor(min(8, machine.cores())) as threads:
        while batch := list(itertools.islice(remaining, _ROWS_A_BATCH)):
            # Hashing an array is quicker than handing it to a thread.
            each = map if isinstance(batch[0].content, np.ndarray) else threads.map
            results = list(itertools.chain.from_iterable(each(_rows_of, batch)))
            account.skipped += [result for result in results if isinstance(result, Skipped)]
            rows = [result for result in results if isinstance(result, dict)]
            writer.write_batch(pa.RecordBatch.from_pylist(rows, _SCHEMA))
            limits.check_image_count(count := count + len(rows))
        lists = {"skipped": account.skipped, "unused": account.unused}
        notes = {key: json.dumps([[e.name, e.reason] for e in dict.fromkeys(found)]) for key, found in lists.items()}
        notes["understood"] = json.dumps(account.understood)
        writer.write_batch(pa.RecordBatch.from_pylist([], _SCHEMA), custom_metadata=notes)


def _rows_of(item: Item) -> list[dict[str, Any] | Skipped]:
    content = item.content
    if isinstance(content, np.ndarray):
        pixels = content[..., 0] if content.shape[2] == 1 else content
        return [_row(item, item.name, pictures.flattened(Image.fromarray(pixels)), None)]
    try:
        if isinstance(content, Path) and content.stat().st_size > limits.BYTES_AN_IMAGE:
            raise InputError(f"over {limits.BYTES_AN_IMAGE:,} bytes")
        data = content.read_bytes() if isinstance(content, Path) else content
        pages, others = pictures.pages(data)
    except (InputError, OSError) as error:
        return [Skipped(item.name, str(error))]
    left = [Skipped(f"{others:,} of the frames of {item.name}", "an animation, or of another size")] if others else []
    if len(pages) == 1:
        return [_row(item, item.name, pages[0], data), *left]
    return [*(_row(item, f"{item.name} page {n}", page, None) for n, page in enumerate(pages, 1)), *left]


def _row(item: Item, name: str, picture: Image.Image, file: bytes | None) -> dict[str, Any]:
    pixels = picture.tobytes()
    digest = hashlib.sha256(repr(picture.size).encode())
    digest.update(pixels)
    return {
        "name": name.encode(errors="replace").decode(),
        "digest": digest.hexdigest()[:32],
        "label": item.label and item.label.encode(errors="replace").decode(),
        "index": item.index,
        "width": None if file else picture.width,
        "data": file or pixels,
    }


class Dataset:
    """A packed dataset, memory-mapped, with each image once."""

    def __init__(self, path: Path) -> None:
        self._file = pa.memory_map(str(path))
        self._stamp, reader = self._stamp_now(), pa.ipc.open_file(self._file)
        table = reader.read_all()
        notes = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1).custom_metadata
        self.skipped, self.unused = (
            [Skipped(*entry) for entry in json.loads(notes.get(key, "[]"))] for key in (b"skipped", b"unused")
        )
        self.understood: dict[str, str] = json.loads(notes.get(b"understood", "{}"))
        # Not Arrow's `take`, whose imports outlast all the rest.
        labels, indices = table["label"].to_pylist(), table["index"].to_pylist()
        digests = np.array(table["digest"].to_pylist(), "S32")
        self.digests, self._rows, groups = np.unique(digests, return_index=True, return_inverse=True)
        self.repeats = len(table) - len(self._rows)
        if _format_of(table.schema) == _FIRST_FORMAT:
            if all(label == str(index) for label, index in zip(labels, indices, strict=True)):
                labels = [None] * len(labels)
        elif self.repeats:
            said = [str(index) if label is None else label for label, index in zip(labels, indices, strict=True)]
            self._leave_out_conflicts(table["name"], said, groups.tolist())
        if not len(self._rows):
            reasons = sample_of(f"{entry.name} ({entry.reason})" for entry in self.skipped)
            raise InputError(f"no image could be read: {reasons or 'there are none'}")
        self.labels: list[str | None] = [labels[row] for row in self._rows.tolist()]
        self.indices: list[int | None] = [indices[row] for row in self._rows.tolist()]
        self.sha256 = hashlib.sha256(self.digests.tobytes()).hexdigest()
        """Of the pixels alone."""
        self._widths, self._data = table["width"], table["data"]

    def _leave_out_conflicts(self, names: pa.ChunkedArray, labels: list[str], groups: list[int]) -> None:
        """An image under two labels has no true one, and keeping the first would let the order decide."""
        first = self._rows.tolist()
        others = {g: row for row, g in enumerate(groups) if labels[row].casefold() != labels[first[g]].casefold()}
        for group, row in others.items():
            one, other = first[group], names[row].as_py()
            reason = f"labelled {labels[one]}, but the same image is {other}, labelled {labels[row]}"
            self.skipped.append(Skipped(names[one].as_py(), reason))
        self.digests, self._rows = (np.delete(column, list(others)) for column in (self.digests, self._rows))

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, position: int) -> int:
        """The image's place in the source."""
        return int(self._rows[position])

    def picture(self, position: int) -> Image.Image:
        row = self.row(position)
        self._check_unchanged()  # a read past the end of a truncated file would kill the process
        data, width = self._data[row].as_py(), self._widths[row].as_py()
        self._check_unchanged()
        return Image.frombytes("RGB", (width, len(data) // 3 // width), data) if width else pictures.decode(data)

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._stamp_now() != self._stamp:
            raise DiskError("the dataset's file was overwritten while the job read it; run the job again")

    def summary(self, most: int = 1000) -> dict[str, Any]:
        """What was understood, as an upload's reply and a result give it, with lists of `most` entries at most."""
        found = {index if label is None else label for label, index in zip(self.labels, self.indices, strict=True)}
        classes = [each for each in found if each is not None and not str(each).startswith(LONE_FOLDER)]
        summary: dict[str, Any] = {"images": len(self), "classes": len(classes) or None, "repeats": self.repeats}
        if tagged := [tags for each in classes if (tags := Tags.of_label(str(each)))]:
            summary["classes"] = tagged[0].columns or len({pair for tags in tagged for pair in tags.pairs()})
        summary |= {option: printable(value) for option, value in self.understood.items()}
        for key, entries in (("skipped", self.skipped), ("unused", self.unused)):
            summary[f"{key}_count"] = len(entries)
            summary[key] = [{"name": repr(e.name)[1:-1], "reason": printable(e.reason)} for e in entries[:most]]
        return summary
