"""Labels with any number of tags an image. They are kept as text, as a single class is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

_MARK = "tags:{"


@dataclass(frozen=True)
class Tags:
    """Of one image."""

    names: Sequence[str]
    indices: Sequence[int]
    """Of the same tags. A source may give either, or both."""
    columns: int | None = None
    """How many tags there are in all, where the source has a column for each."""

    @classmethod
    def of_row(cls, flags: Sequence[Any], header: Sequence[str] = ()) -> "Tags":
        """From a multi-hot row."""
        indices = [index for index, flag in enumerate(flags) if flag]
        return cls([header[index] for index in indices] if header else [], indices, len(flags))

    @classmethod
    def of_label(cls, label: str | None) -> "Tags | None":
        return cls(**json.loads(label[len(_MARK) - 1 :])) if label and label.startswith(_MARK) else None

    def label(self) -> str:
        return _MARK[:-1] + json.dumps(vars(self))

    def pairs(self) -> list[tuple[str | None, int | None]]:
        return list(zip_longest(self.names, self.indices))


def of_lists(rows: Sequence[list[Any] | None]) -> list[str | None] | None:
    """Labels from a column of names, indices or multi-hot rows; None if it holds anything else."""
    lists = [row for row in rows if row is not None]
    values = [value for row in lists for value in row]
    if all(isinstance(value, str) for value in values):
        return [row if row is None else Tags(sorted(row), []).label() for row in rows]
    if len({len(row) for row in lists}) == 1 and len(lists[0]) > 1 and all(value in (0, 1) for value in values):
        return [row if row is None else Tags.of_row(row).label() for row in rows]
    if all(isinstance(value, int) and value >= 0 for value in values):
        return [row if row is None else Tags([], sorted(row)).label() for row in rows]
    return None
