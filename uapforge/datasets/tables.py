"""Tables that name image files: CSV as spreadsheets and people save it, JSON Lines, and Parquet."""

import csv
import io
import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from uapforge import limits
from uapforge.datasets import parquet
from uapforge.datasets.items import Entry
from uapforge.datasets.labels import plain, says_labels
from uapforge.errors import InputError, LimitError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
FILE_HEADERS = ("filename", "filepath", "file", "path", "imagepath", "image", "imagename", "imageid")
_TITLE_ROWS = 50
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    file: Entry
    lines: list[int]
    """Where each row is in the file."""
    columns: dict[str, list[Any]]


class Finder:
    """Finds images as a table may name them: by path, by file name, or without the suffix."""

    def __init__(self, images: Sequence[Entry]) -> None:
        self._exact = {image.name: image for image in images}
        self._paths: dict[str, list[Entry]] = defaultdict(list)
        self._names: dict[str, list[Entry]] = defaultdict(list)
        for image in images:
            self._paths[_folded(image.name)].append(image)
            for spelling in {image.file_name, image.stem}:
                self._names[_folded(spelling)].append(image)

    def __call__(self, cell: object, table: Entry) -> Sequence[Entry]:
        if not isinstance(cell, str | int) or cell == "":
            return ()
        text = str(cell).replace("\\", "/")
        paths = [posixpath.normpath(posixpath.join(*folders, text)) for folders in (table.folders, ())]
        if exact := self._exact.get(paths[0]):
            return (exact,)
        beside, from_top = map(_folded, paths)
        return self._paths.get(beside) or self._paths.get(from_top) or self._names.get(from_top, ())


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_table(file: Entry, find: Finder) -> Table:
    if file.path.stat().st_size > limits.LABEL_TABLE_BYTES:
        raise LimitError(f"{file.name} is over {limits.LABEL_TABLE_BYTES:,} bytes")
    if file.name.lower().endswith(".parquet"):
        columns = parquet.read_columns(file)
        return Table(file, list(range(1, 1 + max(map(len, columns.values()), default=0))), columns)
    try:
        text = file.path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{file.name} is not UTF-8; save it as that ("CSV UTF-8" in a spreadsheet)') from None
    return _of_json_lines(file, text) if file.name.lower().endswith(".jsonl") else _of_csv(file, text, find)


def _of_json_lines(file: Entry, text: str) -> Table:
    rows: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{file.name} line {number} is not a JSON object: {error}") from None
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    if len(keys) > limits.TABLE_COLUMNS:
        raise LimitError(f"{file.name} has over {limits.TABLE_COLUMNS:,} different keys")
    return Table(file, list(rows), {key: [row.get(key) for row in rows.values()] for key in keys})


def _of_csv(file: Entry, text: str, find: Finder) -> Table:
    header, rows = _header_and_rows(file, text, find)
    if len(header) > limits.TABLE_COLUMNS:
        raise LimitError(f"{file.name} has over {limits.TABLE_COLUMNS:,} columns")
    columns: dict[str, list[Any]] = {}
    for position, name in enumerate(header):
        if any(cells := [cells[position] if position < len(cells) else "" for _, cells in rows]) or says_labels(name):
            repeated = not name or name in columns
            columns[f"{name or 'column'} {position + 1}" if repeated else name] = [cell or None for cell in cells]
    return Table(file, [line for line, _ in rows], columns)


def _header_and_rows(file: Entry, text: str, find: Finder) -> tuple[list[str], list[_Row]]:
    """The header is the row with a usual column's name, or else the row above the first that names an image."""
    for delimiter in ",;\t|":
        rows, header = _rows(file, text, delimiter), None
        for line, cells in (next(rows, (0, [])) for _ in range(_TITLE_ROWS)):
            if sum(map(bool, cells)) < 2:
                continue
            if any(find(cell, file) for cell in cells):
                if not header:
                    header = ["filename", "label"] if sum(map(bool, cells)) == 2 and cells[1] else [""] * len(cells)
                return header, [(line, cells), *(row for row in rows if row[1] != header)]
            header = cells
            if any(plain(cell) in FILE_HEADERS for cell in cells) or any(map(says_labels, cells)):
                return header, [row for row in rows if row[1] != header]
    lone = [row for row in _rows(file, text, ",") if any(row[1][:1])]  # a list of files, as a split may be
    return ["filename"], lone[1:] if lone and not find(lone[0][1][0], file) else lone


def _rows(file: Entry, text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"{file.name} line {reader.line_num}: {error}") from error
