"""δ as files and pictures. Needs no torch."""

import io
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from PIL import Image

from uapforge import limits
from uapforge.errors import InputError, LimitError

Delta = NDArray[np.float32]
"""C×H×W on the [0, 1] pixel scale."""
Pixels = NDArray[np.uint8]
Format = Literal["npy", "safetensors", "png"]


def encode(delta: Delta, format: Format = "npy", notes: dict[str, str] | None = None) -> bytes:
    """`png` is for looking at: δ stretched to full contrast around grey. Only `safetensors` has room for `notes`."""
    if format == "safetensors":
        return safetensors.numpy.save({"delta": np.ascontiguousarray(delta)}, notes)
    if format == "png":
        stretched = 127.5 + 127.5 * delta / max(float(np.abs(delta).max()), 1e-9)
        return png_of(stretched.round().astype(np.uint8))
    buffer = io.BytesIO()
    np.save(buffer, delta)
    return buffer.getvalue()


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


def is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"\x93NUMPY"


def read(path: Path) -> Delta:
    """Load a δ saved as .npy or safetensors, channels first or last, with or without a batch axis."""
    if path.stat().st_size > limits.PERTURBATION_BYTES:
        raise LimitError(f"a perturbation may have {limits.PERTURBATION_BYTES:,} bytes at most")
    try:
        arrays = [np.load(path, mmap_mode="r")] if is_npy(path) else [*safetensors.numpy.load_file(path).values()]
    except Exception as error:
        raise InputError(f"the perturbation is not a readable .npy or safetensors file: {error}") from error
    if len(arrays) != 1:
        raise InputError(f"the file holds {len(arrays)} tensors; save the perturbation alone")
    return checked(arrays[0])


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
    if not peak < 1:
        raise InputError(
            f"the perturbation reaches {peak:g}; it must be finite and on the [0, 1] pixel scale, "
            "so divide 8-bit levels by 255"
        )
    if not levels_of(delta).any():
        raise InputError(f"the perturbation peaks at {peak:.2g}, under half a level, and changes no 8-bit image")
    return delta


def levels_of(delta: Delta) -> NDArray[np.int16]:
    return np.rint(delta * 255).astype(np.int16)
