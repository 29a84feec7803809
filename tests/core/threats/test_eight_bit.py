import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from uapforge.core.threats import eight_bit


@given(arrays(np.uint8, (2, 1, 3, 3)), arrays(np.int16, (1, 3, 3), elements=st.integers(-255, 255)))
def test_adding_delta_clips_and_never_wraps_around(images, levels):
    before = images.copy()
    assert (eight_bit.add(images, (levels / 255).astype(np.float32)) == (before + levels).clip(0, 255)).all()
    assert (images == before).all()
