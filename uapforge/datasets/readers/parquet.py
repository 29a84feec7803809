"""Parquet in the Hugging Face layout: an image column of bytes, and class names in the metadata."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from uapforge import limits
from uapforge.datasets import labels, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Item, Skipped
from uapforge.errors import InputError, LimitError


@contextlib.contextmanager
def _opened(shard: Entry) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(shard.path) as file:
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            if size > (most := limits.unpacked_bytes(shard.path.stat().st_size)):
                raise LimitError(f"{shard.name} expands past {most:,} bytes; write it uncompressed")
            yield file
    except pa.ArrowException as error:
        raise InputError(f"{shard.name} is not a readable Parquet file: {error}") from error


def image_count(shard: Entry) -> int:
    """0 for a table without image bytes."""
    with _opened(shard) as file:
        return int(file.metadata.num_rows) if _image_columns(file.schema_arrow) else 0


def read_columns(shard: Entry) -> dict[str, list[Any]]:
    """Those that could be labels or file names."""
    with _opened(shard) as file:
        schema = file.schema_arrow
        names = [f.name for f in schema if labels.says_labels(f.name) or not _is_bulky(f.type)]
        return dict(file.read(names).to_pydict())


def read_parquet(shards: Sequence[Entry], account: Account) -> Iterator[Item]:
    account.settled.update(shards)
    shards = _of_chosen_folder(shards, account)
    counts = [image_count(shard) for shard in shards]
    limits.check_image_count(sum(counts))
    columns = [read_columns(shard) for shard in shards]
    by_file = _splits_of(shards)
    by_row = [_take_splits(own) or [split] * count for own, split, count in zip(columns, by_file, counts, strict=True)]
    wanted = iter(splits.in_chosen_split([split for rows in by_row for split in rows], "rows", account))
    for shard, own, rows in zip(shards, columns, by_row, strict=True):
        if any(kept := list(islice(wanted, len(rows)))):
            with _opened(shard) as file:
                yield from _read(shard.name, file, own, kept, account)


def _of_chosen_folder(shards: Sequence[Entry], account: Account) -> Sequence[Entry]:
    """Folders may hold parts of one dataset, or its configurations."""
    folders = [splits.without_split("/".join(shard.folders)) or "." for shard in shards]
    if len(set(folders)) == 1:
        return shards
    chosen = account.choose(
        "images_from", dict.fromkeys((*folders, "all"), ()), None, "Parquet files lie in several folders"
    )
    kept = [chosen in (folder, "all") for folder in folders]
    account.unused += [Skipped(shard.name, "not chosen") for shard, keep in zip(shards, kept, strict=True) if not keep]
    return list(compress(shards, kept))


def _splits_of(shards: Sequence[Entry]) -> list[str | None]:
    """By the name before a shard's number, as in `test_clean-00000-of-00002`, or else by its folder."""
    stems = [re.sub(r"[-_.](part[-_]?)?\d.*", "", shard.stem) for shard in shards]
    if not any(map(splits.split_in, stems)):
        return splits.splits_of_folders(shards) or [splits.split_in(shard.name) for shard in shards]
    named = splits.splits_named(stems)
    return [named[stem] for stem in stems]


def _take_splits(columns: dict[str, list[Any]]) -> list[str | None] | None:
    """Removes the column of splits, if there is one."""
    for name, cells in columns.items():
        if found := splits.splits_of_column(name, cells):
            del columns[name]
            return found
    return None


def _read(
    name: str, file: pq.ParquetFile, columns: dict[str, list[Any]], kept: list[bool], account: Account
) -> Iterator[Item]:
    schema = file.schema_arrow
    found = _image_columns(schema)
    named = [column for column in found if splits.plain(column) in ("image", "img")] or found
    doubt = f"more than one column of {name} holds images"
    image = account.choose("images_from", dict.fromkeys(found, ()), named[0] if len(named) == 1 else None, doubt)
    bulky = [field.name for field in schema if _is_bulky(field.type) and field.name not in (image, *columns)]
    account.unused += [Skipped(column, "another column") for column in bulky]
    classes = _class_names(schema)
    chosen = labels.choose_labels([labels.of_column(c, cells, c in classes) for c, cells in columns.items()], account)
    values, own = (chosen.labels, classes.get(chosen.name)) if chosen else ([None] * len(kept), None)
    cells = (cell for batch in file.iter_batches(64, columns=[image]) for cell in batch[0].to_pylist())
    for row, cell in compress(enumerate(cells), kept):
        content, label = cell["bytes"] if isinstance(cell, dict) else cell, values[row]
        # Hugging Face marks an unlabelled split with -1.
        yield labels.labelled(f"{name} row {row}", content or b"", None if label == -1 else label, own)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Of each `ClassLabel` column."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}


def _image_columns(schema: pa.Schema) -> list[str]:
    def holds_images(kind: pa.DataType) -> bool:
        return bool(kind.get_field_index("bytes") >= 0) if pa.types.is_struct(kind) else _is_binary(kind)

    return [field.name for field in schema if holds_images(field.type)]


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_bulky(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or _is_binary(kind))
