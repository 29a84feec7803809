"""One image: reading it as a viewer would, and a model's evaluation transform."""

import contextlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from uapforge import limits
from uapforge.errors import InputError
from uapforge.files.perturbations import Pixels, pixels_of
from uapforge.schemas.model_config import Preprocessing

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".jp2", ".heic", ".heif"}  # so that an unreadable one is named with its cause
Image.MAX_IMAGE_PIXELS = limits.PIXELS_AN_IMAGE


def is_picture(path: Path) -> bool:
    try:
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True  # `decode` says what is wrong with it
    except (OSError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise InputError(f"not an image in one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has failures of its own
        raise InputError(str(error)) from error


def decode(data: bytes) -> Image.Image:
    """The first frame of a file that `pages` has accepted."""
    with _opened(data) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        return flattened(picture)


def pages(data: bytes) -> tuple[list[Image.Image], int]:
    """An image file as upright 8-bit RGB pictures, and the number of its frames that are not among them.

    Each page of a TIFF that is as large as the first is an image. Of an animation, only the first frame is.
    """
    with _opened(data) as file:
        frames = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)  # a phone's second frame is a preview
        found, size = list[Image.Image](), file.size
        for page in range(frames if file.format == "TIFF" else 1):
            if page:
                file.seek(page)
                if sorted(file.size) != sorted(size):
                    continue
            if math.prod(size) * (len(found) + 1) > limits.PIXELS_AN_IMAGE:
                raise ValueError(f"over {limits.PIXELS_AN_IMAGE:,} pixels")
            _check_scale(file)
            if frames == 1:
                ImageOps.exif_transpose(file, in_place=True)
            found.append(flattened(file if frames == 1 else ImageOps.exif_transpose(file)))
        return found, frames - len(found)


def _check_scale(picture: Image.Image) -> None:
    """Wide pixels are read as 16 bits, which would turn 8-bit values black and larger ones white."""
    if picture.mode.startswith("I"):
        low, high = (values := np.asarray(picture)).min(), values.max()
        if low < 0 or high > 65535 or 0 < high <= 255:
            raise ValueError(f"its pixels span [{low}, {high}] in a type of 16 or 32 bits; save it with 8 bits")


def flattened(picture: Image.Image) -> Image.Image:
    """Any of Pillow's modes as 8-bit RGB, with transparency laid over white."""
    if picture.mode == "F":
        raise InputError("floating-point pixels have no fixed scale; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):
        picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@dataclass(frozen=True)
class Transform:
    """Resize, then crop the centre to `shape`, as timm and torchvision do for evaluation."""

    shape: tuple[int, int, int]
    """C×H×W."""
    resize: tuple[int, int]
    """H×W before the crop."""
    mode: Literal["center", "squash", "border", "crop", "exact"] = "squash"
    """`center` keeps the aspect ratio and covers `resize`; `border` fits inside it; `squash` stretches.
    `crop` does not resize, and `exact` takes only pictures of `shape`."""
    interpolation: str = "bilinear"
    fill: tuple[int, ...] = (0, 0, 0)
    floor: bool = False
    """An odd margin's larger half is on the right and below, as in `transformers`."""

    @classmethod
    def of(cls, given: Preprocessing) -> "Transform":
        _, height, width = given.input_size
        if given.crop_pct is None:
            return cls(given.input_size, (height, width), "squash", given.interpolation)
        resize = (math.floor(height / given.crop_pct + 1e-9), math.floor(width / given.crop_pct + 1e-9))
        grey = (given.unit_mean_and_std()[0] * 3)[:3]
        fill = tuple(round(255 * value) for value in (grey[::-1] if given.channel_order == "bgr" else grey))
        return cls(given.input_size, resize, given.crop_mode, given.interpolation, fill)

    def __call__(self, picture: Image.Image) -> Pixels:
        channels, height, width = self.shape
        resampling = Image.Resampling[self.interpolation.upper()]
        picture = picture.resize(self._resized(*picture.size), resampling)
        halved = math.floor if self.floor else round
        left, top = halved((picture.width - width) / 2), halved((picture.height - height) / 2)
        if left < 0 or top < 0:
            canvas = Image.new("RGB", (width, height), self.fill)
            padding = max(0, width - picture.width) // 2, max(0, height - picture.height) // 2
            canvas.paste(picture, (padding[0] - max(0, left), padding[1] - max(0, top)))
            picture = canvas
        else:
            picture = picture.crop((left, top, left + width, top + height))
        return pixels_of(picture.convert("L") if channels == 1 else picture)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        want_height, want_width = self.resize
        if self.mode == "exact" and (height, width) != self.shape[1:]:
            raise InputError(
                f"the model takes images of {want_width}×{want_height} as they are, but one is {width}×{height}; "
                "resize them, or set do_resize in preprocessor_config.json"
            )
        if self.mode in ("crop", "exact"):
            return width, height
        if self.mode == "squash":
            return want_width, want_height
        if self.mode == "center" and want_height == want_width:  # torchvision truncates the long side
            long = int(want_width * max(width, height) / min(width, height))
            return (want_width, long) if width <= height else (long, want_height)
        ratio = (min if self.mode == "center" else max)(width / want_width, height / want_height)
        return max(1, round(width / ratio)), max(1, round(height / ratio))
