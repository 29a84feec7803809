"""Finds the images in a file or folder, reads them, and names all else that is there."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from uapforge.datasets import pictures, splits
from uapforge.datasets.account import Account
from uapforge.datasets.items import Entry, Item, Skipped
from uapforge.datasets.readers import array_files, parquet, tables
from uapforge.datasets.readers.image_files import read_image_files
from uapforge.errors import ChoiceError, InputError, sample_of
from uapforge.files import archives

_FORMS = "a folder, zip or tar of images, an .npz, Parquet, or CIFAR-10's binary batches"
_DOCUMENT = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b.*|.*\.(md|rst|html)", re.I)
_IMAGE_FILES = "image files"
_STRAY = 0.1
"""A preview beside the arrays: images elsewhere that are fewer than this share need no question."""


@dataclass(frozen=True)
class _Source:
    """Files that hold images in one form, with all their splits."""

    name: str
    files: list[Entry]
    images: int
    read: Callable[[Account], Iterator[Item]]
    named_as_images: bool = True


def read_source(path: Path, scratch: Path, account: Account) -> Iterator[Item]:
    """Archives unpack into `scratch`. Once this ends, every file is either used or in the account's lists."""
    files = list(_entries(path, scratch, account))
    sources = _sources(files)
    if not sources:
        found = sample_of([file.name for file in files] + [entry.name for entry in account.skipped]) or "nothing"
        raise InputError(f"found no images, only {found}; give {_FORMS}. Stack arrays of single images into one")
    source = _chosen(sources, account)
    for other in sources:
        if other is not source and account.choices.images_from:
            account.unused.append(Skipped(other.name, f"not chosen; images: {other.images:,}"))
            account.settled.update(other.files)
        elif other is not source:
            account.skip(other.files, f"apart from the images that were read, {source.name!r}")
    yield from source.read(account)
    account.check_heeded()
    split = account.understood.get("split", "all")
    for file in files:
        if file in account.settled:
            continue
        if _DOCUMENT.fullmatch(file.file_name):
            account.unused.append(Skipped(file.name, "a document"))
        elif split != "all" and splits.split_in(file.name) not in (None, splits.split_in(split)):
            account.unused.append(Skipped(file.name, "of another split"))
        else:
            account.skip([file], "neither images nor their labels, in any form that is read")


def _entries(path: Path, scratch: Path, account: Account) -> Iterator[Entry]:
    if not path.is_dir():
        if single := _single_file(path):
            yield single
            return
        (top := scratch / "top").mkdir()
        replaced = archives.unpack(path, top)
        account.skipped += [Skipped(name, "a later file in the archive has the same name") for name in replaced]
        path = top
    for number, file in enumerate(archives.files_under(path, hidden=True)):
        name = file.relative_to(path).as_posix()
        if file.name.startswith("."):
            account.unused.append(Skipped(name, "hidden"))
        elif not file.is_file():
            account.skipped.append(Skipped(name, "a broken link, or no plain file"))
        elif file.suffix.lower() == ".npz":
            yield from _arrays_in(Entry(name, file), scratch / str(number), account)
        else:
            yield Entry(name, file)


def _arrays_in(npz: Entry, scratch: Path, account: Account) -> list[Entry]:
    """A lone array without a name goes by its file's."""
    scratch.mkdir()
    try:
        archives.unpack(npz.path, scratch)
    except InputError as error:
        account.skip([npz], str(error))
        return []
    files, name = list(archives.files_under(scratch)), npz.name[:-4]
    unnamed = [file.name for file in files] == ["arr_0.npy"]
    return [Entry(f"{name}.npy" if unnamed else f"{name}/{file.name}", file) for file in files]


def _single_file(path: Path) -> Entry | None:
    """None for an archive. Told by content and named by kind, since an upload has no name."""
    with path.open("rb") as file:
        magic = file.read(6)
    if magic.startswith(b"PAR1"):
        return Entry("data.parquet", path)
    if magic == b"\x93NUMPY":
        return Entry("images.npy", path)
    if archives.is_archive(path):  # an .npz too: it is a zip of .npy files
        return None
    if pictures.is_picture(path):
        return Entry("image", path)
    if array_files.cifar_count(batch := Entry("batch.bin", path)):
        return batch
    raise InputError(f"this is not a dataset; give {_FORMS}")


def _sources(files: Sequence[Entry]) -> list[_Source]:
    images, listings, shards, batches, other_arrays = (list[Entry]() for _ in range(5))
    arrays = defaultdict[str, list[Entry]](list)
    for file in files:
        suffix = "." + file.file_name.rpartition(".")[2].lower()
        if suffix == ".npy":
            key = splits.without_split(file.name[:-4]) or "images"
            (arrays[key] if array_files.image_count(file) else other_arrays).append(file)
        elif suffix == ".parquet" and parquet.image_count(file):
            shards.append(file)
        elif suffix in tables.SUFFIXES:
            listings.append(file)
        elif suffix in pictures.SUFFIXES or pictures.is_picture(file.path):
            images.append(file)
        elif suffix == ".bin" and array_files.cifar_count(file):
            batches.append(file)
    names = next((file for file in files if file.file_name == "batches.meta.txt"), None)
    found = [
        _Source(_IMAGE_FILES, images, len(images), partial(read_image_files, images, listings)),
        _Source(
            "CIFAR-10 batches",
            batches,
            sum(map(array_files.cifar_count, batches)),
            partial(array_files.read_cifar_batches, batches, names),
        ),
        _Source("Parquet files", shards, sum(map(parquet.image_count, shards)), partial(parquet.read_parquet, shards)),
    ]
    for name, group in arrays.items():
        read = partial(array_files.read_npy_files, group, other_arrays)
        count = sum(map(array_files.image_count, group))
        found.append(_Source(name, group, count, read, array_files.says_images(group[0])))
    return [source for source in found if source.images]


def _chosen(sources: Sequence[_Source], account: Account) -> _Source:
    """`images_from` may also name a column, which the source's own reader looks for."""
    values = {source.name: [f"{source.name}.npy", source.files[0].name] for source in sources}
    name = account.given("images_from", values)
    rivals = [source for source in sources if source.named_as_images] or sources
    largest = max(rivals, key=lambda source: source.images)
    if not name and sum(source.images for source in rivals) > (1 + _STRAY) * largest.images:
        raise ChoiceError("there is more than one set of images", "images_from", list(values))
    account.understood["images_from"] = name or largest.name
    return next((source for source in sources if source.name == name), largest)
