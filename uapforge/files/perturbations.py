"""δ as files and pictures. Needs no torch."""

import io
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from uapforge import limits
from uapforge.errors import InputError, LimitError
from uapforge.schemas.patch import Patch

Delta = NDArray[np.float32]
"""C×H×W on the [0, 1] pixel scale: what is added to an image, or the pixels of a patch."""
Pixels = NDArray[np.uint8]
Keys = NDArray[np.integer]
"""One an image. It decides which place, scale or quality the image gets from a range."""
Format = Literal["npy", "safetensors", "png"]
ORIGIN_KEY = "uapforge.origin"
"""Among a file's notes."""


def decode(data: bytes) -> Delta:
    """Undoes `encode`. A user's file goes through `read`, which checks it."""
    delta: Delta = np.load(io.BytesIO(data))
    return delta


def encode(delta: Delta) -> bytes:
    """As .npy."""
    buffer = io.BytesIO()
    np.save(buffer, delta)
    return buffer.getvalue()


def as_png(delta: Delta, patch: Patch | None, notes: dict[str, str] | None = None) -> bytes:
    """A patch exactly, with clear corners if it is a circle. Another δ is stretched around grey, to look at."""
    if not patch:
        return png_of((127.5 + 127.5 * delta / max(float(np.abs(delta).max()), 1e-9)).round().astype(np.uint8))
    picture, info, buffer = picture_of(levels_of(delta).astype(np.uint8)), PngInfo(), io.BytesIO()
    if patch.shape == "circle":
        picture.putalpha(Image.fromarray(inside_circle(picture.width)))
    for key, text in (notes or {}).items():
        info.add_itxt(key, text)
    picture.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def inside_circle(side: int) -> NDArray[np.bool_]:
    """Of a square's pixels."""
    offsets = np.arange(side) - (side - 1) / 2
    return np.asarray(offsets[:, None] ** 2 + offsets**2 <= (side / 2) ** 2)


def picture_of(pixels: Pixels) -> Image.Image:
    """A C×H×W image for Pillow."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def pixels_of(picture: Image.Image) -> Pixels:
    """A greyscale or RGB picture as C×H×W."""
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def png_of(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    picture_of(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        start = file.read(6)
    return "npy" if start == b"\x93NUMPY" else "png" if start == b"\x89PNG\r\n" else "safetensors"


def notes_in(path: Path) -> dict[str, str]:
    """Of a safetensors or PNG file that `read` has accepted."""
    if format_of(path) == "png":
        with Image.open(path) as picture:
            return {key: text for key, text in picture.info.items() if isinstance(key, str) and isinstance(text, str)}
    with safetensors.safe_open(path, "np") as file:
        return file.metadata() or {}


def read(path: Path) -> Delta:
    """Load a δ saved as .npy or safetensors, channels first or last, with or without a batch axis; or a patch's PNG."""
    if path.stat().st_size > limits.PERTURBATION_BYTES:
        raise LimitError(f"a perturbation may have {limits.PERTURBATION_BYTES:,} bytes at most")
    kind = format_of(path)
    try:
        if kind == "safetensors":
            arrays = [*safetensors.numpy.load_file(path).values()]
        else:
            arrays = [np.load(path, mmap_mode="r") if kind == "npy" else _patch_in(path)]
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the perturbation is not a readable .npy, safetensors or PNG file: {error}") from error
    if len(arrays) != 1:
        raise InputError(f"the file holds {len(arrays)} tensors; save the perturbation alone")
    return checked(arrays[0])


def _patch_in(path: Path) -> Delta:
    with Image.open(path) as picture:
        if picture.width != picture.height or picture.width > limits.INPUT_SIDE or picture.mode.startswith("I"):
            raise InputError(f"a patch is a square of 8-bit pixels, {limits.INPUT_SIDE} a side at most; save it as one")
        opaque = np.asarray(picture.convert("RGBA"))[..., 3] == 255
        if not (opaque.all() or (ORIGIN_KEY in picture.info and np.array_equal(opaque, inside_circle(picture.width)))):
            raise InputError(
                "the PNG has transparent parts; flatten it, and for a round patch set patch.shape to circle"
            )
        return pixels_of(picture.convert("L" if picture.mode in ("L", "LA") else "RGB")).astype(np.float32) / 255


def could_be_patch(delta: Delta) -> bool:
    return bool(delta.min() >= 0 and delta.max() <= 1)


def checked(array: NDArray[np.generic]) -> Delta:
    """`array` as a δ, or the reason that scoring it would mislead."""
    shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 2:
        array = array[None]
    if array.ndim == 3 and len(array) not in (1, 3):
        array = array.transpose(2, 0, 1)
    if array.ndim != 3 or len(array) not in (1, 3) or not array.size or array.dtype.kind not in "fiu":
        raise InputError(f"a perturbation is C×H×W numbers with 1 or 3 channels, not {array.dtype} {shape}")
    delta = np.array(array, dtype=np.float32, order="C")
    peak = float(np.abs(delta).max())
    if not (peak < 1 or could_be_patch(delta)):
        raise InputError(
            f"the perturbation reaches {peak:g}; it must be finite and on the [0, 1] pixel scale, "
            "so divide 8-bit levels by 255"
        )
    if not levels_of(delta).any():
        raise InputError(f"the perturbation peaks at {peak:.2g}, under half a level, and changes no 8-bit image")
    return delta


def levels_of(delta: Delta) -> NDArray[np.int16]:
    return np.rint(delta * 255).astype(np.int16)
