"""Tables that name image files: CSV as spreadsheets and people save it, JSON Lines, and Parquet."""

import csv
import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from uapforge import limits
from uapforge.datasets import pictures
from uapforge.datasets.items import Entry
from uapforge.datasets.labels import says_labels
from uapforge.datasets.readers import parquet
from uapforge.datasets.readers.finder import Finder
from uapforge.datasets.splits import plain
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


def is_file_name(cell: object) -> bool:
    return isinstance(cell, str) and cell.lower().endswith(tuple(pictures.SUFFIXES))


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
    for delimiter in ",;\t|":
        rows = _rows(file, text, delimiter)
        top = list(itertools.islice(rows, _TITLE_ROWS))
        if found := _header_in([cells for _, cells in top], file, find):
            header, first = found
            return header, [row for row in (*top[first:], *rows) if row[1] != header]
    lone = [row for row in _rows(file, text, ",") if any(row[1][:1])]  # a list of files, as a split may be
    return ["filename"], lone[1:] if lone and not find(lone[0][1][0], file) else lone


def _header_in(top: list[list[str]], file: Entry, find: Finder) -> tuple[list[str], int] | None:
    """The header, and where the data begins. Without usual names, it is the row above the first image's."""
    wide = [row for row, cells in enumerate(top) if sum(map(bool, cells)) > 1]
    usual = [row for row in wide if any(plain(cell) in FILE_HEADERS for cell in top[row])]
    if both := [row for row in usual if any(map(says_labels, top[row]))]:
        return top[both[0]], both[0] + 1
    data = next((row for row in wide if any(is_file_name(cell) or find(cell, file) for cell in top[row])), None)
    above = usual if data is None else [row for row in usual if row < data] or [row for row in wide if row < data]
    if above:
        return top[above[-1]], above[-1] + 1
    if data is None:
        return None
    return ["filename", "label"] if sum(map(bool, top[data])) == 2 and top[data][1] else [""] * len(top[data]), data


def _rows(file: Entry, text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"{file.name} line {reader.line_num}: {error}") from error
