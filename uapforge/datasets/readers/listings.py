"""What a table says of the image files that it names: their labels, and their splits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uapforge.datasets import labels, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Skipped
from uapforge.datasets.labels import Labelling
from uapforge.datasets.readers import tables
from uapforge.datasets.readers.finder import Finder
from uapforge.datasets.readers.tables import Table
from uapforge.datasets.splits import plain
from uapforge.datasets.tags import Tags
from uapforge.errors import InputError

_Rows = list[Sequence[Entry]]
"""For each row, the images that it may mean."""
_FEW = 0.1
"""A table that names a smaller share of the images is no source of labels, unless its name says so."""
_FLAGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_MULTI_HOT = "multi-hot"


@dataclass(frozen=True)
class Listing:
    table: Table
    file_column: str
    images: _Rows
    split_column: str | None
    splits: Sequence[str | None]
    """Of each row: by that column, or else by the table's own name."""

    def others(self) -> dict[str, list[Any]]:
        return {name: c for name, c in self.table.columns.items() if name not in (self.file_column, self.split_column)}


def _kind(file: Entry) -> str:
    """What the tables of all splits, shards and classes have in common: `labels` for `cat/train_labels_01.csv`."""
    stem = file.stem.removeprefix(file.folders[-1]) if file.folders else file.stem
    return re.sub(r"\d", "", plain(splits.without_split(stem)))


def _is_for_labels(file: Entry) -> bool:
    """By its name, so that a fault in it is a refusal, where any other table would be passed over."""
    return plain(splits.without_split(file.stem)) in ("labels", "metadata")


def read_listings(files: Sequence[Entry], find: Finder, account: Account) -> Iterator[Listing]:
    elsewhere = (account.choices.labels_from or "").partition(":")[0] in ("none", "folders")
    for file in files:
        try:
            table = tables.read_table(file, find)
            found = ((name, splits.splits_of_column(name, cells)) for name, cells in table.columns.items())
            own = [splits.split_in(file.stem)] * len(table.lines)
            split_column, row_splits = next(((name, each) for name, each in found if each), (None, own))
            columns = _file_columns(table, row_splits, find)
        except InputError as error:
            if _is_for_labels(file) and not elsewhere:
                raise
            account.skip([file], str(error))
            continue
        missed = [name for name in _meant_as_files(table) if name not in columns]
        doubt = f"it is not clear which column of {file.name} names the images"
        doubt += "".join(
            f"; the files in {name!r}, such as {table.columns[name][0]!r}, are not here" for name in missed
        )
        column = account.choose("images_from", dict.fromkeys(columns, ()), _evident(columns, missed), doubt)
        account.settled.add(file)
        yield Listing(table, column, columns[column], split_column, row_splits)


def _file_columns(table: Table, row_splits: Sequence[str | None], find: Finder) -> dict[str, _Rows]:
    """Those that name about the most images, as a few class numbers may equal the names of numbered files."""
    found = {
        name: [find(cell, table.file, split) for cell, split in zip(cells, row_splits, strict=True)]
        for name, cells in table.columns.items()
        if not labels.says_labels(name)
    }
    counts = {name: len({images[0] for images in rows if images}) for name, rows in found.items()}
    if most := max(counts.values(), default=0):
        return {name: rows for name, rows in found.items() if counts[name] > most / 2}
    if meant := _meant_as_files(table):
        where = f"{table.file.name} line {table.lines[0]}: {table.columns[meant[0]][0]!r}"
        raise InputError(f"{where} is not among the images, nor is any other; give their paths from the table")
    raise InputError(f"no column of {table.file.name} names the image files; it needs `filename` and `label`")


def _meant_as_files(table: Table) -> list[str]:
    columns = table.columns.items()
    return [name for name, c in columns if c and (plain(name) in tables.FILE_HEADERS or tables.is_file_name(c[0]))]


def _evident(columns: Mapping[str, _Rows], missed: Sequence[str]) -> str | None:
    """Row numbers find numbered files by chance, so they count only where no other column is meant to."""
    named = [name for name in columns if plain(name) in tables.FILE_HEADERS]
    first, *others = named or columns
    return None if (missed and not named) or any(columns[other] != columns[first] for other in others) else first


def labellings(listings: Sequence[Listing], images: Sequence[Entry], account: Account) -> Iterator[Labelling]:
    """One for each column. Tables of one kind count as one."""
    positions = {image: position for position, image in enumerate(images)}
    kinds: dict[str, list[Listing]] = {}
    for listing in listings:
        if any(len(row) > 1 or row[0] in positions for row in listing.images if row):
            kinds.setdefault(_kind(listing.table.file), []).append(listing)
        else:
            account.unused.append(Skipped(listing.table.file.name, "about the images of another split"))
    for kind, group in kinds.items():
        file, rows = group[0].table.file, sum(len(listing.images) for listing in group)
        if rows < _FEW * len(images) and not _is_for_labels(file):
            account.skip((listing.table.file for listing in group), "it names few of the images")
            continue
        columns = [_with_flags_joined(listing.others()) for listing in group]
        for name in dict.fromkeys(name for each in columns for name in each):
            parts = [(listing, each[name]) for listing, each in zip(group, columns, strict=True) if name in each]
            values, fault = _values(parts, positions)
            found = labels.of_column(name, values)
            if _is_for_labels(file):
                # Tags go before the columns that they are made of, and give way to a column of classes.
                of_tags = name == _MULTI_HOT or plain(name) == "tags"
                outranked = not of_tags and any(_MULTI_HOT in each for each in columns)
                rank, sure = min(found.rank, labels.LIKELY + outranked), found.sure or of_tags
            else:  # a split's own table competes with the folders; any other may hold predictions
                sure = found.sure and not kind
                rank = labels.LIKELY + (not sure)
            yield replace(found, name=f"{file.file_name}:{name}", rank=rank, sure=sure, fault=found.fault or fault)


def _with_flags_joined(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Columns of 0 and 1 as one column: of their names if each row has a single 1, and otherwise of tags."""
    columns = {name: _allowing_no_tag(cells) if plain(name) == "tags" else cells for name, cells in columns.items()}
    flags = {name: cells for name, cells in columns.items() if all(str(cell).lower() in _FLAGS for cell in cells)}
    if len(flags) < 2 or any(map(labels.says_labels, flags)):
        return columns
    header = list(flags)
    rows = [Tags.of_row([_FLAGS[str(c).lower()] for c in row], header) for row in zip(*flags.values(), strict=True)]
    if any(len(row.names) != 1 for row in rows):
        return {_MULTI_HOT: [row.label() for row in rows]} | columns
    return {"one-hot": [row.names[0] for row in rows]} | {name: c for name, c in columns.items() if name not in flags}


def _allowing_no_tag(cells: list[Any]) -> list[Any]:
    """In a column of text. One of lists has its empty ones."""
    is_text = any(isinstance(cell, str) for cell in cells)
    return [cell or Tags([], []).label() for cell in cells] if is_text else cells


def _values(parts: Sequence[tuple[Listing, list[Any]]], positions: Mapping[Entry, int]) -> tuple[list[Any], str | None]:
    """A column's value for each image, and its first fault."""
    values: list[Any] = [None] * len(positions)
    fault = None
    for listing, cells in parts:
        table = listing.table
        for line, name, images, value in zip(
            table.lines, table.columns[listing.file_column], listing.images, cells, strict=True
        ):
            problem, position = None, positions.get(images[0]) if images else None
            if name is None:
                name, problem = listing.file_column, "is empty; name an image or remove the row"
            elif len(images) != 1:
                problem = f"could be any of {len(images)} files" if images else "is not among the images"
                problem += "; give its path from the table"
            elif position is None:
                continue
            elif value in (None, ""):
                problem = "has no label; give one or remove the row"
            elif values[position] not in (None, value):
                problem = "has two different labels; keep one"
            else:
                values[position] = value
            fault = fault or (problem and f"{table.file.name} line {line}: {name!r} {problem}")
    return values, fault
