"""Writes perturbed copies of a folder of images. PNG, as JPEG would change δ."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from uapforge.core.threats import eight_bit, pasting, stored
from uapforge.datasets import pictures
from uapforge.datasets.items import Skipped
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError
from uapforge.files import archives, perturbations
from uapforge.files.perturbations import Delta
from uapforge.schemas.patch import Patch


def apply_to_folder(
    source: Path, out: Path, delta: Delta, transform: Transform | None, resize: bool, patch: Patch | None, seed: int
) -> tuple[int, list[Skipped]]:
    """Without a model's `transform`, images keep their size, which an added δ must have, or be resized to."""
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError("the copies would land among the originals; choose an --out outside the folder")
    files = sorted(archives.files_under(source))
    if not (images := set(filter(pictures.is_picture, files))):
        raise InputError(f"{source} holds no images")
    stems = Counter(file.with_suffix("") for file in images)

    def write(number: int, file: Path) -> Skipped | None:
        relative = file.relative_to(source)
        try:
            if file not in images:
                raise InputError("not an image")
            (picture, *more), frames = pictures.pages(file.read_bytes())
        except InputError as error:
            return Skipped(str(relative), str(error))
        if more or frames:
            return Skipped(str(relative), "it has several frames; save each as a file")
        own_size = Transform((len(delta), picture.height, picture.width), (picture.height, picture.width))
        pixels = (transform or own_size)(picture)
        if not (transform or resize or patch) and pixels.shape != delta.shape:
            raise InputError(
                f"{relative} is {pixels.shape} but the perturbation is {delta.shape}; give --model to resize "
                "and crop the images as that model does, or --resize-perturbation"
            )
        # a.jpg and a.png must not both become a.png
        target = out / (relative.with_suffix(".png") if stems[file.with_suffix("")] == 1 else f"{relative}.png")
        target.parent.mkdir(parents=True, exist_ok=True)
        fitted = stored.fitted_to(delta, patch, (len(pixels), pixels.shape[1], pixels.shape[2]), resize)
        if patch:
            pixels = pasting.paste_8bit(pixels[None], fitted, patch, np.array([number]), seed)[0]
        target.write_bytes(perturbations.png_of(pixels if patch else eight_bit.add(pixels, fitted)))
        return None

    with ThreadPoolExecutor(4) as threads:
        skipped = [entry for entry in threads.map(write, range(len(files)), files) if entry]
    return len(files) - len(skipped), skipped
