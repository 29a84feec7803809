"""Matches a dataset's labels to a model's outputs: by name or by number, never by sort order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from uapforge.datasets.sources import LONE_FOLDER
from uapforge.errors import InputError, sample_of


def _folded(name: str) -> str:
    return re.sub(r"(?<=\S)[\s_-]+", " ", unicodedata.normalize("NFC", name).strip()).casefold()


class Classes:
    """A model's classes. A name may list synonyms between commas; `ids` are WordNet's, where known."""

    def __init__(self, count: int, names: Sequence[str] = (), ids: Sequence[str] = ()) -> None:
        self.count, self.names = count, list(names)
        synonyms = [name.split(",") for name in names]
        # From the most exact spelling down: "crane" as a whole name beats "crane" as a synonym.
        tiers: list[Sequence[Sequence[str]]] = [
            [[name] for name in names],
            [[wordnet_id] for wordnet_id in ids],
            [words[:1] for words in synonyms],
            synonyms,
        ]
        self._by_name: dict[str, set[int]] = {}
        for tier in tiers:
            found: dict[str, set[int]] = defaultdict(set)
            for index, spellings in enumerate(tier):
                for spelling in spellings:
                    found[_folded(spelling)].add(index)
            self._by_name = found | self._by_name

    def name(self, index: int) -> str:
        return self.names[index].split(",")[0] if self.names else str(index)

    def are(self, names: Sequence[str]) -> bool:
        """Whether `names` has a spelling of each class, in order."""
        spelled = (index in self._by_name.get(_folded(name), ()) for index, name in enumerate(names))
        return len(names) == self.count and all(spelled)

    def find(self, label: str) -> int | None:
        matches = self._by_name.get(_folded(label), set())
        if len(matches) > 1:
            raise InputError(f"the label {label!r} names the classes {sample_of(sorted(matches))}; use an index")
        if matches:
            return next(iter(matches))
        number = re.fullmatch(r"(\d{1,9})([.,]0+)?", label.strip())
        return int(number[1]) if number and int(number[1]) < self.count else None

    def match(self, labels: Sequence[str | None], indices: Sequence[int | None]) -> NDArray[np.int64] | None:
        """The model's index for each label, or None for an unlabelled dataset."""
        distinct = {label for label in labels if label is not None}
        if not distinct:
            return None
        if None in labels:
            raise InputError("only some images have a label; label all, or set ignore_labels")
        found = {label: self.find(label.removeprefix(LONE_FOLDER)) for label in distinct}
        unknown = sorted(label for label, index in found.items() if index is None)
        if not unknown:
            return np.array([found[label] for label in labels if label is not None])
        if unknown[0].startswith(LONE_FOLDER):
            return None
        numbers = [index for index in indices if index is not None and index < self.count]
        # The source's own numbers serve unless a name that the model knows contradicts them.
        pairs = set(zip(labels, indices, strict=True))
        if len(numbers) == len(labels) and all(found[str(label)] in (None, index) for label, index in pairs):
            return np.array(numbers)
        known = f"are {sample_of(map(self.name, range(self.count)))}" if self.names else "have no names"
        raise InputError(
            f"the labels {sample_of(map(repr, unknown))} match none of the model's {self.count} classes, which "
            f"{known}. Use its names or indices from 0, give the model its class names, or set ignore_labels"
        )
