"""What readers take and yield."""

from dataclasses import dataclass
from pathlib import Path

from uapforge.files.perturbations import Pixels


@dataclass(frozen=True, slots=True)
class Entry:
    """A file of a dataset, or an array of an .npz."""

    name: str
    """Its path from the dataset's top, with slashes."""
    path: Path

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(self.name.split("/")[:-1])

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return self.file_name.rpartition(".")[0] or self.file_name


@dataclass(frozen=True)
class Item:
    """One image and what its source says of its class."""

    name: str
    content: Path | bytes | Pixels
    """An image file, its bytes, or H×W×C pixels."""
    label: str | None = None
    """The class as text: a name, or a number that may be one."""
    index: int | None = None
    """The class as an integer, which is never taken for a name."""


@dataclass(frozen=True)
class Skipped:
    """Something that was not used, to be named to the user."""

    name: str
    reason: str
