import io

import numpy as np
import pytest
import timm.data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from uapforge.datasets.pictures import Transform, decode, pages
from uapforge.errors import InputError
from uapforge.schemas.model_config import Preprocessing

COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[255, 255, 255], [0, 0, 0], [255, 255, 0]]], np.uint8)
RGB = Image.fromarray(COLOURS)


def reread(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    (packed,), _ = pages(buffer.getvalue())
    assert np.array_equal(packed, decode(buffer.getvalue()))
    return np.asarray(packed)


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")])
def test_other_modes_show_the_same_colours(mode, format):
    assert np.array_equal(reread(RGB.convert(mode), format), COLOURS)


def test_sixteen_bits_are_scaled_not_clipped():
    assert reread(Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)))[0, :, 0].tolist() == [0, 128, 255]


def test_transparent_pixels_show_white():
    assert reread(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).tolist() == [[[255, 255, 255]]]


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(reread(RGB.transpose(Image.Transpose.ROTATE_90), exif=exif), COLOURS)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused():
    with pytest.raises(InputError, match="pixels"):
        reread(Image.new("1", (12_000, 11_000)))


@given(
    st.tuples(st.integers(20, 300), st.integers(20, 300)),
    st.sampled_from([(32, 32), (57, 57), (40, 64)]),
    st.sampled_from([1.0, 0.95, 0.9, 0.875]),
    st.sampled_from(["center", "squash", "border"]),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_the_transform_equals_timms(size, shape, crop_pct, crop_mode, interpolation):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8))
    config = {"input_size": (3, *shape), "mean": (0.4, 0.5, 0.6), "std": (1, 1, 1), "interpolation": interpolation}
    config |= {"crop_pct": crop_pct, "crop_mode": crop_mode}
    theirs = timm.data.create_transform(**config, normalize=False)(picture)
    assert np.array_equal(Transform.of(Preprocessing(**config))(picture), theirs)
