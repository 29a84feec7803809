import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import uapforge
from testbed import toy
from uapforge.core.threats import pasting
from uapforge.core.threats.patch import Pasted
from uapforge.errors import InputError, parsed
from uapforge.schemas.patch import Patch
from uapforge.schemas.spec import JobSpec

patches = st.builds(
    Patch,
    size=st.integers(1, 12),
    shape=st.sampled_from(["square", "circle"]),
    place=st.sampled_from(["anywhere", "centre", "bottom_left", (0.2, 0.2, 0.2, 0.9)]),
    rotation=st.sampled_from([0, 20, 180]),
    scale=st.sampled_from([1, (0.5, 1.5)]),
    brightness=st.sampled_from([1, (0.6, 1.4)]),
    blur=st.sampled_from([0, (0, 1.2)]),
)


def white_on_black(patch, count=200, seed=0, shape=(40, 48)):
    images, white = np.zeros((count, 1, *shape), np.uint8), np.ones((1, patch.size, patch.size), np.float32)
    return pasting.paste_8bit(images, white, patch, np.arange(count), seed)[:, 0] / 255


@given(patches, st.integers(0, 100))
@settings(max_examples=40)
def test_a_patch_is_fitted_on_the_pixels_that_are_scored(patch, seed):
    threat = Pasted((3, patch.size, patch.size), patch, 24 * 30, seed)
    images, keys = np.random.default_rng(seed).integers(0, 256, (18, 3, 24, 30), np.uint8), np.arange(18) * 7
    delta = threat.quantise(threat.noise(seed))
    fitted = threat.apply(torch.from_numpy(images) / 255, delta, keys).numpy() * 255
    assert np.abs(fitted - threat.apply_8bit(images, delta.numpy(), keys)).max() < 0.501


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_black_or_white_pixel_still_has_a_gradient(value):
    delta = torch.full((1, 2, 2), value, requires_grad=True)
    Pasted((1, 2, 2), Patch(size=2), 16, 0).apply(torch.zeros(1, 1, 4, 4), delta).sum().backward()
    assert (delta.grad == 1).all()


def test_a_plain_patch_is_pasted_exactly_and_reaches_every_place():
    delta = np.random.default_rng(0).integers(1, 256, (3, 5, 5), np.uint8)
    pasted = pasting.paste_8bit(np.zeros((400, 3, 9, 11), np.uint8), delta / 255, Patch(size=5), np.arange(400), 0)
    corners = [tuple(np.argwhere(image[0])[0]) for image in pasted]
    assert len(set(corners)) == 5 * 7
    for image, (top, left) in zip(pasted, corners, strict=True):
        assert (image[:, top : top + 5, left : left + 5] == delta).all() and np.count_nonzero(image) == delta.size


@pytest.mark.parametrize(
    ("fields", "least", "most"),
    [
        ({"rotation": 180}, 144, 144),
        ({"shape": "circle", "rotation": 90}, 112, 112),
        ({"scale": (0.5, 2)}, 36, 576),
        ({"brightness": (0.5, 1)}, 72, 144),
        ({"blur": (0, 2), "place": "centre"}, 144, 144),
    ],
)
def test_the_whole_patch_stays_in_the_image_over_all_of_a_range(fields, least, most):
    light = white_on_black(Patch(size=12, **fields)).sum((1, 2))
    assert (light.min(), light.max()) == pytest.approx((least, most), rel=0.06)


def test_a_patch_is_turned_and_blurred():
    widths = white_on_black(Patch(size=12, rotation=45)).round().any(1).sum(1)
    assert widths.min() == 12 and widths.max() >= 16
    blurred = white_on_black(Patch(size=1, blur=2, place="centre"))
    assert blurred.max() == pytest.approx(1 / (2 * np.pi * 2**2), abs=0.003)


def test_a_corner_holds_the_patch_and_the_seed_moves_it():
    pasted = white_on_black(corner := Patch(size=8, place="top_right"))
    assert pasted[:, :14, 32:].sum() == pasted.sum() and pasted[:, 0, -1].any()
    assert (white_on_black(corner) == pasted).all() and (white_on_black(corner, seed=1) != pasted).any()


def test_a_patch_job_beats_its_controls_and_an_independent_scorer_agrees(attack, cnn):
    images, labels = toy.stripes(200, seed=5)
    patch = {"size": 0.25, "place": [0.25, 0.75, 0.25, 0.75]}
    outcome = attack(eval_images=(images, labels), patch=patch, target=2)
    result, clean = outcome.result, toy.unit(images)
    assert (outcome.delta.shape, outcome.delta.dtype) == ((3, 8, 8), np.float32)
    assert (result.patch.size, result.patch_area, result.linf) == (8, 0.25, None)
    pasted = clean.clone()
    pasted[..., 8:, :8] = torch.from_numpy(outcome.delta)
    before, after = (cnn((x - 0.5) / 0.25).argmax(1).numpy() for x in (clean, pasted))
    assert result.targeted_success == pytest.approx((after == 2)[(before != 2) & (labels != 2)].mean())
    assert result.targeted_success > 0.9 and result.controls.pattern < result.controls.delta
    assert result.controls.pattern_name == "grey patch"


def test_a_stored_patch_is_scored_as_it_was_fitted(attack, cnn):
    images, patch = toy.stripes(200, seed=5)[0], {"size": 7, "shape": "circle", "rotation": 30, "blur": [0, 1]}
    fields = {"eval_images": images, "processing": {"jpeg_quality": 90}, "gradients": 128}
    outcome, again = attack(patch=patch, **fields), attack(patch=patch, **fields)
    assert (outcome.delta == again.delta).all()
    usual = {"mean": 0.5, "std": 0.25, "task": "single_label", "processing": fields["processing"]}
    assert uapforge.evaluate(cnn, images, outcome.delta, **usual).evidence.fooled == outcome.evidence.fooled
    assert uapforge.evaluate(cnn, images, outcome.delta, patch={"scale": 2}, **usual).result.patch.shape == "circle"
    with pytest.raises(InputError, match=r"set patch\.size to 7"):
        uapforge.evaluate(cnn, images, outcome.delta[:, ::-1], **usual)
    with pytest.raises(InputError, match="a δ to add"):
        uapforge.evaluate(cnn, images, outcome.delta - 0.5, patch={}, **usual)


def test_a_transformer_ends_on_whole_images(attack, many_classes, brief_default):
    torch.manual_seed(0)
    vit = timm.create_model("test_vit", num_classes=60, img_size=128, depth=1)
    result = attack(toy.rugged(vit, vit.head, many_classes[1]), *many_classes[1:], patch={"size": 24}, budget={}).result
    assert (result.provenance.plan["crop"], result.cost.gradient_images) == (0, 32)
    assert "crops" not in result.provenance.fallbacks.get("VisionTransformer", {})


def test_on_photos_a_patch_is_fitted_on_crops(attack, many_classes):
    result = attack(*many_classes, patch={"size": 24}, gradients=64).result
    assert result.provenance.plan["crop"] == 96 and result.fooling_rate > 0.5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"patch": {"size": 17}}, r"larger than the 16×16 image .* set patch\.size to 16"),
        ({"patch": {"size": 12, "scale": [1, 2]}}, r"scaled by 2, is larger .* to 8 pixels"),
        ({"patch": {"size": 4}, "xi": "10/255"}, "remove xi"),
        ({"patch": {"size": 4}, "min_psnr": 30}, "remove min_psnr"),
        ({"patch": {"size": 4.5}}, "a side in pixels"),
        ({"patch": {}}, "a side in pixels"),
        ({"patch": {"size": 4, "place": "left"}}, "one of anywhere, centre"),
    ],
)
def test_a_wrong_patch_is_told_its_fix(attack, fields, message):
    with pytest.raises(InputError, match=message):
        attack(**fields)


def test_a_stored_spec_with_a_patch_has_no_xi_and_reads_back():
    spec = JobSpec(model="m", dataset="d", patch={"size": 48, "scale": [2, 1]})
    assert (stored := spec.model_dump(mode="json"))["xi"] is None
    assert parsed(JobSpec, stored) == spec and spec.patch.scale == (1, 2)
