import json

import numpy as np
import pytest
import torch
from PIL import Image

import uapforge
from testbed import toy
from testbed.toy import Then
from uapforge.errors import InputError, SetupError

NAMES = ["straight", "rising", "not down"]
OF_CLASS = np.array([[1, 0, 1], [1, 0, 0], [0, 1, 1], [0, 0, 1]], bool)
IMAGES, CLASSES = toy.stripes(400)
TAGS = OF_CLASS[CLASSES]


def tag_logits(logits):
    return torch.stack([logits[:, on].logsumexp(1) - logits[:, ~on].logsumexp(1) for on in OF_CLASS.T], 1)


@pytest.fixture
def tagged(attack, cnn):
    def run(images=IMAGES, labels=TAGS, after=tag_logits, **fields):
        usual = {"task": "multi_label", "class_names": NAMES, "gradients": 256}
        return attack(Then(cnn, after=after), images, labels, **usual | fields)

    return run


@pytest.mark.parametrize("after", [tag_logits, lambda logits: tag_logits(logits).sigmoid()])
def test_rates_follow_the_thresholds_whatever_the_model_ends_in(tagged, cnn, after):
    images, classes = toy.stripes(200, seed=3)
    outcome = tagged(after=after, eval_images=(images, OF_CLASS[classes]), threshold={"rising": 0.9}, xi="4/255")
    clean, result = toy.unit(images), outcome.result
    before, now = (
        (tag_logits(cnn((x - 0.5) / 0.25)).sigmoid() > torch.tensor([0.5, 0.9, 0.5])).numpy()
        for x in (clean, (clean + torch.from_numpy(outcome.delta)).clamp(0, 1))
    )
    assert result.fooling_rate == pytest.approx((before != now).any(1).mean())
    assert result.clean_accuracy == pytest.approx((before == OF_CLASS[classes]).all(1).mean())
    assert [tag.images for tag in result.tagging.by_tag] == before.sum(0).tolist()
    assert result.tagging.perturbed_f1.macro < result.tagging.clean_f1.macro
    assert result.controls.delta > result.controls.noise


@pytest.mark.parametrize("present", [True, False])
def test_a_tag_is_forced_on_or_off(tagged, present):
    result = tagged(target="rising", target_present=present, gradients=512).result
    rising = result.tagging.by_tag[1]
    assert result.targeted_success == (rising.added if present else rising.removed) > 0.8
    assert result.targeted_images == (result.images - rising.images if present else rising.images)
    assert not result.has("overfitted")


def write_table(folder, form):
    for number, image in enumerate(IMAGES[:60]):
        Image.fromarray(image).save(folder / f"{number}.png")
    named = [[name for name, on in zip(NAMES, row, strict=True) if on] for row in TAGS[:60]]
    if form == "columns":  # in another order than the model's
        rows = [f"{n}.png,{','.join(str(int(on)) for on in row[::-1])}" for n, row in enumerate(TAGS[:60])]
        (folder / "labels.csv").write_text("\n".join([f"file,{','.join(NAMES[::-1])}", *rows]))
    elif form == "text":
        (folder / "labels.csv").write_text(
            "\n".join(["file,tags", *(f"{n}.png,{';'.join(t)}" for n, t in enumerate(named))])
        )
    else:
        cells = {"names": named, "indices": [np.flatnonzero(row).tolist() for row in TAGS[:60]]}.get(
            form, TAGS[:60].tolist()
        )
        lines = (json.dumps({"file_name": f"{n}.png", "labels": cell}) for n, cell in enumerate(cells))
        (folder / "metadata.jsonl").write_text("\n".join(lines))
    return folder


@pytest.mark.parametrize("form", ["columns", "text", "names", "indices", "multi-hot"])
def test_tags_in_a_table_read_as_an_array_does(tagged, tmp_path, form):
    fields = {"perturbation": np.full((3, 16, 16), 0.02), "input_size": (3, 16, 16)}
    expected = tagged(IMAGES[:60], TAGS[:60], **fields).result.tagging
    assert tagged(write_table(tmp_path, form), None, **fields).result.tagging == expected
    assert expected.clean_f1.micro > 0.9


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"labels": TAGS[:, :2]}, InputError, "2 columns, but the model has 3 tags. Give N×3"),
        ({"labels": TAGS.T}, InputError, "give one row an image"),
        ({"labels": CLASSES}, InputError, "Give N×3 zeros and ones"),
        ({"labels": TAGS * 2}, InputError, "nothing but 0 and 1"),
        ({"task": "single_label"}, InputError, "set task .* to multi_label"),
        ({"threshold": [0.5, 0.5]}, InputError, "one for each"),
        ({"threshold": {"sideways": 0.5}}, InputError, "no class 'sideways'"),
        ({"prior": "boundary"}, InputError, "does not apply"),
        ({"labels": None, "after": lambda z: z[:, :3].softmax(1)}, InputError, "sum to 1"),
        ({"labels": TAGS[:, [1, 0, 2]]}, SetupError, "another order"),
        ({"labels": None, "after": lambda z: tag_logits(z) - 100}, SetupError, "answers 'no tag' for 100%"),
        ({"labels": None, "after": lambda z: tag_logits(z) * 255}, SetupError, "absurdly sure"),
        (
            {"labels": None, "threshold": {"rising": 1 - 1e-12}, "target": 1, "target_present": False},
            SetupError,
            "without δ",
        ),
    ],
)
def test_a_broken_set_up_is_refused(tagged, fields, error, message):
    with pytest.raises(error, match=message):
        tagged(**fields)


def test_a_tagger_is_not_hardened(cnn):
    with pytest.raises(InputError, match="only single-label"):
        uapforge.harden(Then(cnn, after=torch.sigmoid), IMAGES)


@pytest.mark.parametrize(
    "fields", [{"prior": "entropy"}, {"recipe": "classic", "gradients": 1280}, {"budget": {"queries": 1000}}]
)
def test_the_other_attacks_run(tagged, fields):
    assert tagged(**fields).result.fooling_rate > 0
