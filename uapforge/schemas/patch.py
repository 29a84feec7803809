"""A patch: a sticker that replaces a part of each image, in place of a δ that is added to all of it."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from uapforge import limits
from uapforge.schemas.fields import Range, Strict, described_as, ends_of, one_or_two, shown_range

Place = Literal["anywhere", "centre", "top_left", "top_right", "bottom_left", "bottom_right"]
Region = tuple[float, float, float, float]
PatchSize = Annotated[
    Annotated[int, Field(ge=1, le=limits.INPUT_SIDE)] | Annotated[float, Field(gt=0, lt=1)],
    described_as("a side in pixels, such as 48, or a share of the image's area under 1, such as 0.05"),
]
_Position = Annotated[float, Field(ge=0, le=1)]

_REGIONS: dict[Place, Region] = {
    "anywhere": (0, 0, 1, 1),
    "centre": (0.375, 0.375, 0.625, 0.625),
    "top_left": (0, 0, 0.25, 0.25),
    "top_right": (0.75, 0, 1, 0.25),
    "bottom_left": (0, 0.75, 0.25, 1),
    "bottom_right": (0.75, 0.75, 1, 1),
}


def _not_inverted(place: Place | Region) -> Place | Region:
    if isinstance(place, tuple) and (place[0] > place[2] or place[1] > place[3]):
        raise ValueError("a region is [left, top, right, bottom], and not a corner with a width and a height")
    return place


_Where = Annotated[
    Place | tuple[_Position, _Position, _Position, _Position],
    BeforeValidator(lambda given: "centre" if given == "center" else given),
    described_as(f"one of {', '.join(_REGIONS)}, or [left, top, right, bottom] as shares from 0 to 1"),
    AfterValidator(_not_inverted),
]


class Patch(Strict):
    """Each image gets its own place, and its own value from each `[least, most]`, in fitting and in scoring alike."""

    size: PatchSize | None = None
    """The side in pixels at the model's input; or, under 1, a share of the area. A stored patch has its own."""
    shape: Literal["square", "circle"] = "square"
    """A circle's `size` is its diameter."""
    place: _Where = "anywhere"
    """Where the patch's centre may lie: a name, or `[left, top, right, bottom]` as shares of the image."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    """Turn it by up to this many degrees, either way."""
    scale: Annotated[Range[Annotated[float, Field(ge=0.25, le=4)]], one_or_two("0.25 to 4")] = 1
    """Multiply its side by this."""
    brightness: Annotated[Range[Annotated[float, Field(ge=0.1, le=4)]], one_or_two("0.1 to 4")] = 1
    """Multiply its pixels by this."""
    blur: Annotated[Range[Annotated[float, Field(ge=0, le=8)]], one_or_two("0 to 8")] = 0
    """The standard deviation in pixels of a Gaussian blur."""

    @property
    def region(self) -> Region:
        return _REGIONS[self.place] if isinstance(self.place, str) else self.place

    @property
    def fill(self) -> float:
        """The share of its square that it covers."""
        return math.pi / 4 if self.shape == "circle" else 1

    def shown(self) -> str:
        """As in "48-px square patch placed anywhere, turned by up to 20°"."""
        size = f"{self.size}-px " * isinstance(self.size, int)
        share = f" of {shown_size(self.size)}" if isinstance(self.size, float) else ""
        named = f"at the {self.place}".replace("_", " ") if isinstance(self.place, str) else f"in {list(self.place)}"
        changes = (
            self.rotation and f"turned by up to {self.rotation:g}°",
            ends_of(self.scale) != (1, 1) and f"scaled by {shown_range(self.scale)}",
            ends_of(self.brightness) != (1, 1) and f"at a brightness of {shown_range(self.brightness)}",
            any(ends_of(self.blur)) and f"blurred by {shown_range(self.blur)} px",
        )
        placed = f"{size}{self.shape} patch{share} placed {'anywhere' if self.place == 'anywhere' else named}"
        return ", ".join((placed, *(change for change in changes if change)))


def shown_size(size: float) -> str:
    return f"{100 * size:.3g}% of the area" if size < 1 else f"{size:g} px"
