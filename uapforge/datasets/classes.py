"""Matches a dataset's labels to a model's outputs: by name or by number, never by sort order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from uapforge.datasets.readers.image_files import LONE_FOLDER
from uapforge.datasets.tags import Tags
from uapforge.errors import InputError, sample_of

_Pair = tuple[str | None, int | None]
_WHOLE_COLUMNS = "A table's column counts only if each of its cells is 0 or 1"


def _folded(name: str) -> str:
    return re.sub(r"(?<=\S)[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip()).casefold()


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
        self._by_any_spelling: dict[str, set[int]] = defaultdict(set)
        for tier in tiers:
            found: dict[str, set[int]] = defaultdict(set)
            for index, spellings in enumerate(tier):
                for spelling in spellings:
                    found[_folded(spelling)].add(index)
                    self._by_any_spelling[_folded(spelling)].add(index)
            self._by_name = found | self._by_name

    def name(self, index: int) -> str:
        return self.names[index].split(",")[0] if self.names else str(index)

    def are(self, names: Sequence[str]) -> bool:
        """Whether `names` has a spelling of each class, in order."""
        spelled = (index in self._by_name.get(_folded(name), ()) for index, name in enumerate(names))
        return len(names) == self.count and all(spelled)

    def find(self, label: str) -> int | None:
        """By name, or else as an index."""
        named = self._named(label, None)
        return self._numbered(label, None) if named is None else named

    def _named(self, label: str | None, index: int | None) -> int | None:
        """Where classes share a name, as ImageNet's two cranes do, the source's own `index` decides."""
        if label is None:
            return None
        if index in self._by_any_spelling.get(_folded(label), ()):
            return index
        matches = self._by_name.get(_folded(label), set())
        if len(matches) > 1:
            raise InputError(f"the label {label!r} names the classes {sample_of(sorted(matches))}; use an index")
        return next(iter(matches), None)

    def _numbered(self, label: str | None, index: int | None) -> int | None:
        if number := re.fullmatch(r"\d{1,9}([.,]\d{1,20})?([eE]\+?\d\d?)?", (label or "").strip()):  # as savetxt writes
            value = float(number[0].replace(",", "."))
            index = int(value) if value.is_integer() else index
        return index if index is not None and index < self.count else None

    def match(self, labels: Sequence[str | None], indices: Sequence[int | None]) -> NDArray[np.int64] | None:
        """The model's index for each label, or None for an unlabelled dataset."""
        if not (pairs := _single(labels, indices)):
            return None
        if (labels[0] or "").startswith(LONE_FOLDER):
            lone = self.find(str(labels[0]).removeprefix(LONE_FOLDER))
            return None if lone is None else np.full(len(labels), lone)
        found = self._matched(pairs, "classes", "Use its names or indices from 0")
        return np.array([found[pair] for pair in zip(labels, indices, strict=True)])

    def match_tags(self, labels: Sequence[str | None], indices: Sequence[int | None]) -> NDArray[np.bool_] | None:
        """N×K, in the model's order; or None for an unlabelled dataset."""
        if not (pairs := _distinct(labels, indices)) or (labels[0] or "").startswith(LONE_FOLDER):
            return None
        remedy = f"Give N×{self.count} zeros and ones, or each image's tags by name or index"
        tags = {pair: self._tags_in(*pair, remedy) for pair in pairs}
        found = self._matched({tag for own in tags.values() for tag in own}, "tags", remedy)
        flags = np.zeros((len(labels), self.count), np.bool_)
        for row, pair in enumerate(zip(labels, indices, strict=True)):
            flags[row, [found[tag] for tag in tags[pair]]] = True
        return flags

    def _tags_in(self, label: str | None, index: int | None, remedy: str) -> list[_Pair]:
        if tags := Tags.of_label(label):
            if tags.columns not in (None, self.count):
                wrong = f"the labels have {tags.columns} columns, but the model has {self.count} tags"
                raise InputError(f"{wrong}. {remedy}, or set ignore_labels. {_WHOLE_COLUMNS}")
            # A column's position stands in for its name only if the model has no names to compare.
            return [(name, None if name and self.names else position) for name, position in tags.pairs()]
        if label is None or index is not None or self._named(label, None) is not None:
            return [(label, index)]
        words = re.split(r"[,;|]" if re.search(r"[,;|]", label) else r"\s", label.strip("[]"))
        return [(name, None) for word in words if (name := word.strip(" '\""))]

    def _matched(self, pairs: set[_Pair], kind: str, remedy: str) -> dict[_Pair, int]:
        found = self._reading(pairs)
        if unknown := sorted(repr(i if label is None else label) for (label, i), to in found.items() if to is None):
            known = f"are {sample_of(map(self.name, range(self.count)))}" if self.names else "have no names"
            raise InputError(
                f"the labels {sample_of(unknown)} match none of the model's {self.count} {kind}, which "
                f"{known}. {remedy}, give the model its class names, or set ignore_labels"
            )
        return {pair: index for pair, index in found.items() if index is not None}

    def _reading(self, pairs: set[_Pair]) -> dict[_Pair, int | None]:
        """All as names, if all are. Numbers stand in for the rest, unless that would read them in two ways."""
        named = {pair: self._named(*pair) for pair in pairs}
        if None not in named.values():
            return named
        numbered = {pair: self._numbered(*pair) for pair in pairs}
        if all(None in (named[pair], numbered[pair]) or named[pair] == numbered[pair] for pair in pairs):
            return {pair: numbered[pair] if named[pair] is None else named[pair] for pair in pairs}
        numerals = all(self._numbered(label, None) is not None for label, _ in pairs)
        return numbered if numerals else named


def numbered_alike(labels: Sequence[str | None], indices: Sequence[int | None]) -> NDArray[np.int64] | None:
    """One number for each label, where only their equality matters; or None for an unlabelled dataset."""
    if not _single(labels, indices) or (labels[0] or "").startswith(LONE_FOLDER):
        return None
    texts = [str(index) if label is None else _folded(label) for label, index in zip(labels, indices, strict=True)]
    return np.unique(texts, return_inverse=True)[1]


def _distinct(labels: Sequence[str | None], indices: Sequence[int | None]) -> set[_Pair]:
    """Empty for an unlabelled dataset."""
    if (None, None) in (pairs := set(zip(labels, indices, strict=True))) and len(pairs) > 1:
        raise InputError("only some images have a label; label all, or set ignore_labels")
    return pairs - {(None, None)}


def _single(labels: Sequence[str | None], indices: Sequence[int | None]) -> set[_Pair]:
    pairs = _distinct(labels, indices)
    if any(Tags.of_label(label) for label, _ in pairs):
        raise InputError(
            "the labels give an image any number of tags, and not one class. For a multi-label model, set task "
            "(--task) to multi_label; or else give one class an image, or set ignore_labels"
        )
    return pairs
