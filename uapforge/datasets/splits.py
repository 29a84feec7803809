"""Training, validation and test splits, in the names of folders, files and arrays, or in a column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Skipped

_SPELLINGS = {
    "train": ("training", "data_batch"),  # CIFAR-10's training batches
    "val": ("valid", "validation", "dev"),
    "test": ("testing",),
    "eval": ("evaluation", "holdout"),
}
_SPLITS = {spelling: split for split, others in _SPELLINGS.items() for spelling in (split, *others)}
# A word of its own, or joined to x or y, as in trainX.
_WORD = re.compile(rf"(?:(?<![a-z])|(?<=\b[xy]))({'|'.join(_SPLITS)})(?:_?set)?(?:(?![a-z])|(?=[xy]\b))", re.I | re.A)
_COLUMNS = ("subset", "set", "partition", "usage", "dataset")


def split_in(name: str) -> str | None:
    """The split that a name speaks of, nearest its end."""
    words = _WORD.findall(unicodedata.normalize("NFKC", name))
    return _SPLITS[words[-1].lower()] if words else None


def without_split(name: str) -> str:
    """What the splits' files have in common: `images.npy` for `train/images.npy` and `images_test.npy`."""
    parts = (re.sub(r"^[\s_-]+|[\s_-]+(?=\.|$)", "", _WORD.sub("", part)) for part in name.split("/"))
    return "/".join(filter(None, parts))


def are_splits(names: Iterable[str]) -> bool:
    """One `train` among class names is a vehicle."""
    distinct = set(names)
    return sum(split_in(name) is not None for name in distinct) >= max(2, len(distinct) / 2)


def is_split_column(name: str, cells: Sequence[object]) -> bool:
    return name.lower() == "split" or (name.lower() in _COLUMNS and are_splits(map(str, cells)))


def split_of_cell(cell: object) -> str | None:
    return None if cell is None else split_in(str(cell)) or str(cell)


def splits_of_folders(files: Sequence[Entry]) -> list[str | None] | None:
    """Each file's split, if some level of folders is one of splits."""
    paths = {file.folders for file in files}
    for level in range(max(map(len, paths))):
        if are_splits(names := {path[level] for path in paths if len(path) > level}):
            splits = {name: split_in(name) or name for name in names}
            return [splits[file.folders[level]] if len(file.folders) > level else None for file in files]
    return None


def in_chosen_split(splits: Sequence[str | None], things: str, account: Account) -> list[bool]:
    """Which of some `things` to read, given the split of each. Those left out are named by their split."""
    named = [split or "other" for split in splits]
    sizes = Counter(named)
    if sizes.keys() <= {"other"}:
        return [True] * len(named)
    values = {split: _SPELLINGS.get(split, ()) for split in sizes} | {"all": ()}
    evident = named[0] if len(sizes) == 1 else None
    doubt = "the dataset has several splits, and merging them would score training images"
    chosen = account.choose("split", values, evident, doubt)
    for split in sorted(sizes.keys() - {chosen}) if chosen != "all" else ():
        account.unused.append(Skipped(f"the split {split}", f"not chosen; {things}: {sizes[split]:,}"))
    return [chosen in (split, "all") for split in named]
