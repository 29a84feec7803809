"""What a table says of the image files that it names: their labels, and their splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uapforge import limits
from uapforge.datasets import labels, splits, tables
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry
from uapforge.datasets.labels import Labelling, plain
from uapforge.datasets.tables import Finder, Table
from uapforge.errors import InputError, LimitError


@dataclass(frozen=True)
class Listing:
    table: Table
    file_column: str
    images: list[Sequence[Entry]]
    """For each row, those that it may mean."""

    def splits(self) -> Iterator[tuple[Entry, str | None]]:
        """By a column, or else by the table's own name."""
        column = next((c for name, c in self.table.columns.items() if splits.is_split_column(name, c)), None)
        own = splits.split_in(self.table.file.stem)
        for row, images in enumerate(self.images):
            if len(images) == 1:
                yield images[0], splits.split_of_cell(column[row]) if column else own


def _is_for_labels(file: Entry) -> bool:
    """By its name, so that a fault in it is a refusal, where any other table would be passed over."""
    return splits.without_split(file.stem).lower() in ("labels", "metadata")


def read_listings(files: Sequence[Entry], images: Sequence[Entry], account: Account) -> list[Listing]:
    find, listings = Finder(images if files else ()), []
    elsewhere = (account.choices.labels_from or "").partition(":")[0] in ("none", "folders")
    for file in files:
        try:
            table = tables.read_table(file, find)
            found = _file_columns(table, find)
        except InputError as error:
            if isinstance(error, LimitError) or (_is_for_labels(file) and not elsewhere):
                raise
            account.skip([file], str(error))
            continue
        named = [name for name in found if plain(name) in tables.FILE_HEADERS] or list(found)
        evident = named[0] if all(found[name] == found[named[0]] for name in named) else None
        doubt = f"more than one column of {file.name} could name the images"
        column = account.choose("images_from", dict.fromkeys(found, ()), evident, doubt)
        listings.append(Listing(table, column, found[column]))
        account.settled.add(file)
    return listings


def _file_columns(table: Table, find: Finder) -> dict[str, list[Sequence[Entry]]]:
    """The columns that name about the most images. A few class numbers may equal the names of numbered files."""
    found = {
        name: [find(cell, table.file) for cell in cells]
        for name, cells in table.columns.items()
        if not labels.says_labels(name)
    }
    counts = {name: len({images[0] for images in rows if images}) for name, rows in found.items()}
    if not (most := max(counts.values(), default=0)):
        raise InputError(f"no column of {table.file.name} names the image files; it needs `filename` and `label`")
    return {name: rows for name, rows in found.items() if counts[name] > most / 2}


def labellings(listings: Sequence[Listing], images: Sequence[Entry]) -> Iterator[Labelling]:
    """One for each column. Tables of one name, in several folders or splits, count as one."""
    positions = {image: position for position, image in enumerate(images)}
    groups: dict[tuple[str, str], list[Listing]] = {}
    for listing in listings:
        if any(image in positions for row in listing.images for image in row):
            for column, cells in listing.table.columns.items():
                if column != listing.file_column and not splits.is_split_column(column, cells):
                    groups.setdefault((splits.without_split(listing.table.file.file_name), column), []).append(listing)
    if len(groups) > limits.TABLE_COLUMNS:
        raise LimitError(f"the tables have over {limits.TABLE_COLUMNS:,} columns in all; keep those with labels")
    for (_, column), group in groups.items():
        values, fault = _values(group, column, positions)
        found, file = labels.of_column(column, values), group[0].table.file
        if _is_for_labels(file):
            rank, sure = min(found.rank, labels.LIKELY), found.sure
        else:  # it competes with the folders, if it is about most of the images
            sure = found.sure and 2 * sum(value is not None for value in values) >= len(images)
            rank = labels.LIKELY + (not sure)
        yield replace(found, name=f"{file.file_name}:{column}", rank=rank, sure=sure, fault=found.fault or fault)


def _values(group: Sequence[Listing], column: str, positions: Mapping[Entry, int]) -> tuple[list[Any], str | None]:
    """The column's value for each image, and its first fault."""
    values: list[Any] = [None] * len(positions)
    fault = None
    for listing in group:
        table = listing.table
        rows = zip(table.lines, table.columns[listing.file_column], listing.images, table.columns[column], strict=True)
        for line, name, images, value in rows:
            here, problem = [positions[image] for image in images if image in positions], None
            if name is None:
                name, problem = listing.file_column, "is empty; name an image or remove the row"
            elif not images:
                problem = "is not among the images; give its path from the table"
            elif len(here) > 1:
                problem = f"could be any of {len(here)} files; give its path from the table"
            elif here and value in (None, ""):
                problem = "has no label; give one or remove the row"
            elif here and values[here[0]] not in (None, value):
                problem = "has two different labels; keep one"
            elif here:
                values[here[0]] = value
            fault = fault or (problem and f"{table.file.name} line {line}: {name!r} {problem}")
    return values, fault
