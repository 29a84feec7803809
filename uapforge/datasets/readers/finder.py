"""Finds the image that a table's cell names: by its path or the end of it, with or without its suffix."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath

from uapforge.datasets.items import Entry

_Scope = tuple[tuple[str, ...], str | None]
"""A folder, and a split."""
_Index = dict[str, list[Entry]]


class Finder:
    """Numbered files repeat their names, so a table speaks first of the images in its own folder and split."""

    def __init__(self, images: Sequence[Entry], splits: Mapping[Entry, str | None]) -> None:
        self._splits = splits
        self._by_path = {image.name: image for image in images}
        self._under: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for image in images:
            for depth in range(len(folders := image.folders) + 1):
                self._under[folders[:depth]].append(image)
        self._known_splits = set(splits.values())
        self._indexes: dict[_Scope, _Index] = {}

    def __call__(self, cell: object, table: Entry, split: str | None = None) -> Sequence[Entry]:
        """More than one if the cell does not tell them apart."""
        if not isinstance(cell, str | int) or cell == "":
            return ()
        text, folders = str(cell).replace("\\", "/"), table.folders
        for path in (posixpath.join(*folders, text), text) if "/" in text else (posixpath.join(*folders, text),):
            if exact := self._by_path.get(posixpath.normpath(path)):
                return (exact,)
        top = folders if folders in self._under else ()
        wanted = _folded(posixpath.normpath(text)).lstrip("./" if text.startswith("..") else "")
        found = self._index((top, split if split in self._known_splits else None)).get(_tail(wanted), ())
        if "/" not in wanted:
            return found
        absolute = bool(PureWindowsPath(text).anchor)
        return [image for image in found if _may_be(image, wanted, len(top) if absolute else None)]

    def _index(self, scope: _Scope) -> _Index:
        if scope not in self._indexes:
            index = self._indexes[scope] = defaultdict(list)
            for image in self._under[scope[0]]:
                if scope[1] in (None, self._splits.get(image)):
                    paths = _spellings(image)
                    for key in {*map(_tail, paths), *(path.rpartition("/")[2] for path in paths)}:
                        index[key].append(image)
        return self._indexes[scope]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _spellings(image: Entry, depth: int = 0) -> list[str]:
    return [_folded("/".join((*image.folders[depth:], name))) for name in (image.file_name, image.stem)]


def _tail(path: str) -> str:
    """A file's name with its folder's."""
    return "/".join(path.split("/")[-2:])


def _may_be(image: Entry, wanted: str, depth: int | None) -> bool:
    """A path from another machine has more folders than lie `depth` below the top; any other has no more."""
    if depth is not None and any(wanted.endswith(f"/{path}") for path in _spellings(image, depth)):
        return True
    return any(f"/{path}".endswith(f"/{wanted}") for path in _spellings(image))
