"""Which of a dataset's columns, arrays or levels of folders holds its labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uapforge.datasets import tags
from uapforge.datasets.account import Account
from uapforge.datasets.items import Item, Skipped
from uapforge.datasets.splits import plain, without_split
from uapforge.errors import InputError

Label = int | str | None
_DOCUMENTED = ("label", "labels")
_USUAL = ("truelabel", "finelabel", "classname", "class", "classid", "category", "target", "targets")
LIKELY = 2
"""The rank of what is not named as labels, but usually is: a level of folders, a column with class names."""


@dataclass(frozen=True)
class Labelling:
    """One way to label the images."""

    name: str
    """As `labels_from` gives it."""
    labels: Sequence[Label]
    rank: int
    """Only those of the lowest rank compete."""
    sure: bool
    """Whether it may be taken without asking."""
    fault: str | None = None
    """Why it cannot be used, which matters only if it is chosen."""
    example: str | None = None
    """Of its labels, where the name does not tell what they are."""


def says_labels(name: str) -> bool:
    return plain(name) in (*_DOCUMENTED, *_USUAL)


def of_column(name: str, values: Sequence[Any], is_class: bool = False) -> Labelling:
    """Ranked by its name. `is_class` if the source itself says that the column holds classes."""
    sure = says_labels(name) or is_class
    rank = 0 if plain(name) in _DOCUMENTED else 1 if says_labels(name) else LIKELY + (not sure)
    labels = [int(v) if isinstance(v, bool) or (isinstance(v, float) and v.is_integer()) else v for v in values]
    if odd := [value for value in labels if not isinstance(value, Label)][:1]:
        if all(isinstance(value, list | None) for value in values) and (listed := tags.of_lists(values)):
            return Labelling(name, listed, rank, sure)
        fault = f"{name!r} must hold one class or a list of tags for each image, not {odd[0]!r:.60}"
        return Labelling(name, [], rank, sure, fault)
    return Labelling(name, labels, rank, sure)


def choose_labels(found: Sequence[Labelling], account: Account) -> Labelling | None:
    """The only likely one, or of several that agree, one with names; anything else is asked."""
    best = min((labelling.rank for labelling in found), default=0)
    rivals = sorted((each for each in found if each.rank == best), key=lambda each: _are_numbers(each.labels))
    settled = rivals and rivals[0].sure and all(_agree(rivals[0], other) for other in rivals[1:])
    evident = rivals[0].name if settled else None if found else "none"
    values = {each.name: (*each.name.split(":"), without_split(each.name)) for each in found}
    doubt = "more than one thing could be the labels" if len(rivals) > 1 else "nothing says where the labels are"
    doubt += "".join(f"; {each.name} has {each.example}" for each in found if each.example)
    name = account.choose("labels_from", values | {"none": ()}, evident, doubt)
    account.unused += [Skipped(each.name, "not taken for the labels") for each in found if each.name != name]
    chosen = next((each for each in found if each.name == name), None)
    if chosen and chosen.fault:
        raise InputError(chosen.fault)
    return chosen


def _are_numbers(labels: Sequence[Label]) -> bool:
    return all(re.fullmatch(r"[\d.]+", str(label)) for label in set(labels) - {None})


def _agree(one: Labelling, other: Labelling) -> bool:
    """They are the same, or one has the names of the classes that the other numbers."""
    pairs = {pair for pair in zip(one.labels, other.labels, strict=False) if None not in pair}
    if _are_numbers(one.labels) != _are_numbers(other.labels):
        return 0 < len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
    return bool(pairs) and all(plain(str(a)).lstrip("0") == plain(str(b)).lstrip("0") for a, b in pairs)


def labelled(name: str, content: Any, label: Label, classes: Sequence[str] | None = None) -> Item:
    """An integer is an index, into the source's own list of `classes` if it has one."""
    if not isinstance(label, int):
        return Item(name, content, label)
    if not 0 <= label < (len(classes) if classes else 2**31):
        raise InputError(f"{name} has the label {label}, which is no class's index")
    return Item(name, content, classes[label] if classes else None, label)
