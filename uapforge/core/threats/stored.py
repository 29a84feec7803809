"""Which threat a job or a stored δ is of, and that δ at the size that it needs. Needs no torch."""

import math

import numpy as np
from PIL import Image

from uapforge.errors import InputError
from uapforge.files.perturbations import Delta, could_be_patch
from uapforge.schemas.fields import ends_of
from uapforge.schemas.patch import Patch
from uapforge.schemas.results import Origin


def patch_of(given: Patch | None, stored: Delta, origin: Origin | None) -> Patch | None:
    """None for a δ that is added. A stored patch lands as it was fitted to, unless another way is `given`."""
    fitted = origin.patch if origin else None
    if not (patch := given or fitted):
        if could_be_patch(stored) and stored.max() > 0.5:
            raise InputError(
                f"the perturbation spans {stored.min():.2g} to {stored.max():.2g}, as a patch or a picture does. If it "
                f"is a patch, set patch.size to {stored.shape[-1]}; a δ to add lies around 0, on the [0, 1] pixel scale"
            )
        return None
    if not could_be_patch(stored) or (origin and not fitted):
        raise InputError("the perturbation is a δ to add, and not the pixels of a patch; remove patch", "patch")
    shape = "circle" if fitted and fitted.shape == "circle" else patch.shape  # whose corners were never fitted
    return patch.model_copy(update={"size": (given and given.size) or stored.shape[-1], "shape": shape})


def delta_shape(patch: Patch | None, image: tuple[int, int, int]) -> tuple[int, int, int]:
    """For images of that shape."""
    if not patch:
        return image
    (channels, height, width), size, scale = image, patch.size or 1, ends_of(patch.scale)[1]
    side = int(size) if size >= 1 else max(1, round(math.sqrt(size * height * width / patch.fill)))
    if side * max(1, scale) > min(height, width):
        raise InputError(
            f"a patch of {side} px{f', scaled by {scale:g},' * (scale > 1)} is larger than the {height}×{width} image "
            f"that it goes on; set patch.size to {int(min(height, width) / max(1, scale))} pixels at most",
            "patch.size",
        )
    return channels, side, side


def fitted_to(delta: Delta, patch: Patch | None, image: tuple[int, int, int], resize: bool) -> Delta:
    """Nearest-neighbour resizing keeps δ's L∞ norm."""
    if delta.shape == (shape := delta_shape(patch, image)):
        return delta
    if not resize or len(delta) != shape[0]:
        remedy = "; set resize_perturbation to resize it" if len(delta) == shape[0] else ""
        wanted = "the patch is to be" if patch else "the model's input is"
        raise InputError(f"the perturbation is {delta.shape}, but {wanted} {shape}{remedy}")
    size = (shape[2], shape[1])
    return np.stack([np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.NEAREST)) for plane in delta])
