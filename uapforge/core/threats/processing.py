"""What a pipeline may do to an image, perturbed or not, before the model sees it."""

import io

import numpy as np
from PIL import Image

from uapforge.files.perturbations import Pixels, picture_of, pixels_of
from uapforge.schemas.options import Processing


def process(images: Pixels, processing: Processing) -> Pixels:
    """N×C×H×W images after what a pipeline may do to them before the model."""
    if processing == Processing():
        return images
    return np.stack([pixels_of(_process_one(picture_of(image), processing)) for image in images])


def _process_one(picture: Image.Image, processing: Processing) -> Image.Image:
    if factor := processing.resize:
        scaled = (max(1, round(picture.width * factor)), max(1, round(picture.height * factor)))
        picture = picture.resize(scaled, Image.Resampling.BILINEAR).resize(picture.size, Image.Resampling.BILINEAR)
    if processing.bit_depth:
        spacing = 255 / (2**processing.bit_depth - 1)
        picture = picture.point(lambda value: round(round(value / spacing) * spacing))
    if processing.jpeg_quality:
        buffer = io.BytesIO()
        picture.save(buffer, "JPEG", quality=processing.jpeg_quality)
        picture = Image.open(buffer)
    return picture
