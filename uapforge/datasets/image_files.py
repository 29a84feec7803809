"""Image files, labelled by the folders that they are in or by tables beside them."""

from collections.abc import Iterator, Sequence
from itertools import compress

from uapforge.datasets import labels, listings, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Item
from uapforge.datasets.labels import Labelling
from uapforge.datasets.listings import Listing
from uapforge.errors import sample_of

LONE_FOLDER = "folder:"
"""Marks the name of the only folder of images, which may be a class or just a wrapper."""


def read_image_files(images: Sequence[Entry], tables: Sequence[Entry], account: Account) -> Iterator[Item]:
    account.settled.update(images)
    listed = listings.read_listings(tables, images, account)
    by_folder = splits.splits_of_folders(images)
    if by_folder:
        images = list(compress(images, splits.in_chosen_split(by_folder, "images", account)))
        split = account.understood["split"]
        # Numbered files repeat their names in each split, so another split's table would seem to label these.
        listed = [each for each in listed if split == "all" or splits.split_in(each.table.file.stem) in (None, split)]
    else:
        images = _of_split_by_table(images, listed, account)
    levels = _folder_levels(images)
    chosen = labels.choose_labels([*levels, *listings.labellings(listed, images)], account)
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


def _of_split_by_table(images: Sequence[Entry], listed: Sequence[Listing], account: Account) -> Sequence[Entry]:
    by_table = {image: split for listing in listed for image, split in listing.splits() if split}
    if len(set(by_table.values())) < 2 and not (by_table and account.choices.split):
        return images
    account.skip((image for image in images if image not in by_table), "in no split that a table lists")
    return list(compress(by_table, splits.in_chosen_split(list(by_table.values()), "images", account)))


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
