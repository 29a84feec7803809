"""Image files, labelled by the folders that they are in or by tables beside them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

from uapforge.datasets import labels, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Item
from uapforge.datasets.labels import Labelling
from uapforge.datasets.readers import listings
from uapforge.datasets.readers.finder import Finder
from uapforge.datasets.readers.listings import Listing
from uapforge.errors import sample_of

LONE_FOLDER = "folder:"
"""Marks the name of the only folder of images, which may be a class or just a wrapper."""


def read_image_files(images: Sequence[Entry], tables: Sequence[Entry], account: Account) -> Iterator[Item]:
    account.settled.update(images)
    by_folder = dict(zip(images, splits.splits_of_folders(images) or _lone_split(images, account), strict=False))
    listed = list(listings.read_listings(tables, Finder(images, by_folder), account)) if tables else []
    images = _of_chosen_split(images, by_folder, listed, account)
    levels = _folder_levels(images)
    chosen = labels.choose_labels([*levels, *listings.labellings(listed, images, account)], account)
    if not chosen:
        only, *others = {image.folders for image in images}
        is_split = by_folder and splits.split_in(only[-1] if only else "")
        label = LONE_FOLDER + only[-1] if only and not (others or is_split or account.choices.labels_from) else None
        yield from (Item(image.name, image.path, label) for image in images)
        return
    missing = "beside the class folders, not in one" if chosen in levels else f"not in {chosen.name}"
    for image, value in zip(images, chosen.labels, strict=True):
        if value is None:
            account.skip([image], missing)
        else:
            yield labels.labelled(image.name, image.path, value)


def _lone_split(images: Sequence[Entry], account: Account) -> list[str | None]:
    """A single folder such as `test` is a split if the user takes it for one."""
    words = {splits.split_in("/".join(image.folders)) for image in images} if account.choices.split else set()
    return [*words] * len(images) if len(words) == 1 else []


def _of_chosen_split(
    images: Sequence[Entry], by_folder: Mapping[Entry, str | None], listed: Sequence[Listing], account: Account
) -> list[Entry]:
    """Tables go before folders, as they may divide one. An image is in each split whose table lists it."""
    pairs = [
        (row[0], split)
        for each in listed
        for row, split in zip(each.images, each.splits, strict=True)
        if split and len(row) == 1
    ]
    told = len({split for _, split in pairs}) > 1 or (account.choices.split and not any(by_folder.values()))
    in_tables = dict(pairs) if told else {}
    members = [*dict.fromkeys(pairs if told else ()), *((i, by_folder.get(i)) for i in images if i not in in_tables)]
    chosen = splits.in_chosen_split([split for _, split in members], "images", account)
    return list(dict.fromkeys(image for image, _ in compress(members, chosen)))


def _folder_levels(images: Sequence[Entry]) -> list[Labelling]:
    """Each level at which the folders differ, counted from the top. Splits are classes only if the user says so."""
    paths, found = [image.folders for image in images], []
    for level in range(max(map(len, paths))):
        names = [path[level] if len(path) > level else None for path in paths]
        if len(distinct := {name for name in names if name}) > 1:
            sure = 2 * names.count(None) <= len(names) and not splits.are_splits(distinct)
            rank = labels.LIKELY + (not sure)
            found.append(Labelling(f"folders:{level + 1}", names, rank, sure, example=sample_of(sorted(distinct), 3)))
    return found
