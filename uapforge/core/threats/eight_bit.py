"""The additive threat on 8-bit images. Apart from `additive.py`, so that `uapforge apply` needs no torch."""

import numpy as np
from PIL import Image

from uapforge.errors import InputError
from uapforge.files.perturbations import Delta, Pixels, levels_of


def add(images: Pixels, delta: Delta) -> Pixels:
    """…×C×H×W images with δ added, as they would be saved."""
    levels = levels_of(delta)
    up, down = levels.clip(0, 255).astype(np.uint8), (-levels).clip(0, 255).astype(np.uint8)
    perturbed: Pixels = images.clip(down, 255 - up)  # first, so that nothing wraps around and no wider copy is needed
    perturbed += up - down
    return perturbed


def fitted_to(delta: Delta, shape: tuple[int, int, int], resize: bool) -> Delta:
    """δ at a model's input shape. Nearest-neighbour resizing keeps its L∞ norm."""
    if delta.shape == shape:
        return delta
    if not resize or len(delta) != shape[0]:
        remedy = "; set resize_perturbation to resize it" if len(delta) == shape[0] else ""
        raise InputError(f"the perturbation is {delta.shape}, but the model's input is {shape}{remedy}")
    size = (shape[2], shape[1])
    return np.stack([np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.NEAREST)) for plane in delta])
