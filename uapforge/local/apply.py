"""Writes perturbed copies of images. PNG, as JPEG would change δ."""

import re
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from uapforge.core.threats import eight_bit, pasting, stored
from uapforge.datasets import pictures
from uapforge.datasets.choices import Choices
from uapforge.datasets.items import Skipped
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError
from uapforge.files import archives, perturbations
from uapforge.files.perturbations import Delta
from uapforge.schemas.patch import Patch

Written = tuple[int, list[Skipped]]


@dataclass(frozen=True)
class Applier:
    """Without a model's `transform`, images keep their size, which an added δ must have, or be resized to."""

    delta: Delta
    transform: Transform | None
    resize: bool
    patch: Patch | None
    seed: int

    def write(self, picture: Image.Image, name: object, number: int, target: Path) -> None:
        own_size = Transform((len(self.delta), picture.height, picture.width), (picture.height, picture.width))
        pixels = (self.transform or own_size)(picture)
        if not (self.transform or self.resize or self.patch) and pixels.shape != self.delta.shape:
            raise InputError(
                f"{name} is {pixels.shape} but the perturbation is {self.delta.shape}; give --model to resize "
                "and crop the images as that model does, or --resize-perturbation"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        fitted = stored.fitted_to(self.delta, self.patch, (len(pixels), pixels.shape[1], pixels.shape[2]), self.resize)
        if self.patch:
            pixels = pasting.paste_8bit(pixels[None], fitted, self.patch, np.array([number]), self.seed)[0]
        target.write_bytes(perturbations.png_of(pixels if self.patch else eight_bit.add(pixels, fitted)))


def _check_apart(source: Path, out: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise InputError("the copies would land among the originals; choose an --out outside the folder")


def apply_to_folder(source: Path, out: Path, applier: Applier) -> Written:
    """Each copy has its original's path."""
    _check_apart(source, out)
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
        # a.jpg and a.png must not both become a.png
        target = out / (relative.with_suffix(".png") if stems[file.with_suffix("")] == 1 else f"{relative}.png")
        applier.write(picture, relative, number, target)
        return None

    with ThreadPoolExecutor(4) as threads:
        skipped = [entry for entry in threads.map(write, range(len(files)), files) if entry]
    return len(files) - len(skipped), skipped


def apply_to_dataset(source: Path, choices: Choices, out: Path, applier: Applier) -> Written:
    """Of an .npz, an archive or any other file that a job takes. A copy is `CLASS/ROW.png`, and a repeat has none."""
    from uapforge.datasets.pack import Dataset, pack_path  # here, as a folder needs no pyarrow
    from uapforge.datasets.readers.image_files import LONE_FOLDER
    from uapforge.datasets.tags import Tags

    def write(position: int) -> None:
        row, label, index = dataset.row(position), dataset.labels[position], dataset.indices[position]
        named = label and not label.startswith(LONE_FOLDER) and not Tags.of_label(label)
        folder = re.sub(r"^\.|[/\\\0]", "_", str(label))[:60] if named else "" if index is None else str(index)
        applier.write(dataset.picture(position), f"image {row}", row, out / folder / f"{row}.png")

    _check_apart(source, out)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as threads:
        pack_path(source, pack := Path(scratch, "pack"), choices)
        dataset = Dataset(pack)
        list(threads.map(write, range(len(dataset))))
    repeats = [Skipped(f"{dataset.repeats:,} images", "exact repeats of others")] * bool(dataset.repeats)
    return len(dataset), dataset.skipped + repeats
