"""Training, validation and test splits, in the names of folders, files and arrays, or in a column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Skipped

_SPELLINGS = {
    "train": ("training", "data_batch"),  # CIFAR-10's training batches
    "val": ("valid", "validation"),
    "test": ("testing",),
    "eval": ("evaluation",),
    "unlabeled": ("unlabelled",),
    **dict.fromkeys(("trainval", "dev", "holdout", "extra"), ()),
}
_SPLITS = {spelling: split for split, others in _SPELLINGS.items() for spelling in (split, *others)}
# A word of its own, as in x_train, TrainImages and xtrain.
_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=\b[xyXY]))"
    rf"(?i:({'|'.join(_SPLITS)})(?:_?set)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[xy]\b))",
    re.ASCII,
)
_COLUMNS = ("subset", "set", "partition", "usage", "dataset")
_UNNAMED = "other"


def split_in(name: str) -> str | None:
    """The split that a name speaks of, nearest its end."""
    words = _WORD.findall(unicodedata.normalize("NFKC", name))
    return _SPLITS[words[-1].lower()] if words else None


def without_split(name: str) -> str:
    """What the splits' files have in common: `images.npy` for `train/images.npy` and `images_test.npy`."""
    parts = (re.sub(r"^[\s_-]+|[\s_-]+(?=[._-]|$)", "", _WORD.sub("", part)) for part in name.split("/"))
    return "/".join(filter(None, parts))


def are_splits(names: Iterable[str]) -> bool:
    """Mostly like `train` and `test_clean`, or `seg_train` and `seg_test`; not `bullet train` and `freight train`."""
    distinct = set(names)
    rests = {name: without_split(name).casefold() for name in distinct if split_in(name)}
    shared = Counter(rests.values())
    likely = sum(bool(_WORD.match(name)) or shared[rest] > 1 for name, rest in rests.items())
    return likely >= max(2, len(distinct) / 2)


def splits_named(names: Iterable[str]) -> dict[str, str]:
    """The split of each name: its word for one, or else the name itself if it has none or shares it."""
    words = {name: split_in(name) for name in set(names)}
    forms = Counter(word for word, _ in {(word, plain(name)) for name, word in words.items()})
    return {name: word if word and forms[word] == 1 else name for name, word in words.items()}


def plain(name: str) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).lower()


def splits_of_column(name: str, cells: Sequence[object]) -> list[str | None] | None:
    """Each row's split, if the column is one of splits."""
    if plain(name) == "isvalid":  # fastai's
        return ["val" if str(cell).lower() in ("true", "1") else "train" for cell in cells]
    if plain(name) not in ("split", *_COLUMNS):
        return None
    splits = splits_named(str(cell) for cell in cells if cell is not None)
    if plain(name) != "split" and not are_splits(splits):
        return None
    return [None if cell is None else splits[str(cell)] for cell in cells]


def splits_of_folders(files: Sequence[Entry]) -> list[str | None] | None:
    """Each file's split, if some level of folders is one of splits."""
    paths = {file.folders for file in files}
    for level in range(max(map(len, paths))):
        if are_splits(names := {path[level] for path in paths if len(path) > level}):
            splits = splits_named(names)
            return [splits[file.folders[level]] if len(file.folders) > level else None for file in files]
    return None


def in_chosen_split(splits: Sequence[str | None], things: str, account: Account) -> list[bool]:
    """Which of some `things` to read, given the split of each. Those left out are named by their split."""
    named = [split or _UNNAMED for split in splits]
    sizes = Counter(named)
    if sizes.keys() <= {_UNNAMED}:
        return [True] * len(named)
    words = {split: split_in(split) or split for split in sorted(sizes)}
    values = {split: (word, *_SPELLINGS.get(word, ())) for split, word in words.items()} | {"all": ()}
    evident = named[0] if len(sizes) == 1 else None
    doubt = "the dataset has several splits, and merging them may score training images"
    chosen = account.choose("split", values, evident, doubt)
    for split in sorted(sizes.keys() - {chosen}) if chosen != "all" else ():
        account.unused.append(Skipped(f"the split {split}", f"not chosen; {things}: {sizes[split]:,}"))
    return [chosen in (split, "all") for split in named]
