"""The additive threat on 8-bit images. Apart from `additive.py`, so that `uapforge apply` needs no torch."""

import numpy as np

from uapforge.files.perturbations import Delta, Pixels, levels_of


def add(images: Pixels, delta: Delta) -> Pixels:
    """…×C×H×W images with δ added, as they would be saved."""
    levels = levels_of(delta)
    up, down = levels.clip(0, 255).astype(np.uint8), (-levels).clip(0, 255).astype(np.uint8)
    perturbed: Pixels = images.clip(down, 255 - up)  # first, so that nothing wraps around and no wider copy is needed
    perturbed += up - down
    return perturbed
