import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from testbed import toy
from testbed.toy import Then
from uapforge.core.models.folder import load_folder
from uapforge.core.models.probes import agree, probe_images
from uapforge.core.tasks.embedding import gallery
from uapforge.core.tasks.embedding.task import Embedding
from uapforge.errors import InputError, SetupError

IMAGES, LABELS = toy.stripes(150, seed=3)


@pytest.fixture
def embedded(attack, cnn):
    def run(after=lambda x: x, **fields):
        return attack(Then(cnn[:-1], after=after), **{"task": "embedding", "gradients": 128, "xi": "2/255"} | fields)

    return run


@pytest.mark.parametrize("threshold", [None, 0.995])
def test_an_independent_scorer_gives_every_figure(embedded, cnn, threshold):
    outcome = embedded(eval_images=(IMAGES, LABELS), threshold=threshold)
    clean, result = toy.unit(IMAGES), outcome.result
    before, after = (
        functional.normalize(cnn[:-1]((x - 0.5) / 0.25).detach().double()).numpy()
        for x in (clean, (clean + torch.from_numpy(outcome.delta)).clamp(0, 1))
    )
    cosines, others = after @ before.T, ~np.eye(150, dtype=bool)
    fooled = cosines.diagonal() < (threshold or cosines.max(1) - 1e-5)
    assert result.fooling_rate == pytest.approx(fooled.mean()) and result.controls.delta > result.controls.noise
    assert result.perturbed_accuracy == pytest.approx((LABELS[(cosines * others).argmax(1)] == LABELS).mean())
    assert (result.retrieval.gallery, result.retrieval.dimensions, result.gradients_from) == (150, 12, "model")
    assert result.retrieval.to_others.high == pytest.approx(np.percentile((before @ before.T)[others], 95), abs=1e-3)


def test_a_subsample_is_searched_for_in_the_whole_gallery():
    task = Embedding(model=None, rule=None)
    clean = task.answers(torch.eye(3))
    after = task.answers(torch.tensor([[0.4, 0.1, 0.9]]))
    assert task.among(clean).fooled(clean[:1], after) and not task.among(clean[:2]).fooled(clean[:1], after)


def test_accuracy_leaves_out_images_that_no_other_shares_a_label_with(embedded):
    labels = np.where(np.arange(150) < 100, LABELS, np.arange(150))
    outcome = embedded(eval_images=(IMAGES, labels))
    assert outcome.result.accuracy_images == 150 - outcome.evidence.correct_clean.count("-") == 100


@given(st.integers(2, 40), st.integers(1, 200))
def test_a_search_in_blocks_finds_the_nearest_other(count, at_once):
    units = functional.normalize(torch.randn(count, 5, generator=torch.Generator().manual_seed(count))).numpy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "_COSINES_AT_ONCE", at_once)
        found, _ = gallery.nearest(units, units, others=True)
    assert (found == (units @ units.T - 3 * np.eye(count)).argmax(1)).all()


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"after": lambda x: x + 100}, SetupError, "nearly the same embedding"),
        ({"after": lambda x: x * (x[:, :1] * 1000).sin().relu()}, SetupError, "zeros"),
        ({"threshold": 0.01}, SetupError, "a distance and not a cosine"),
        ({"labels": np.random.default_rng(0).permutation(600) % 4}, SetupError, "where chance is"),
        ({"max_scored": 1}, SetupError, "always finds itself"),
        ({"after": lambda x: x.softmax(1)}, InputError, "cannot be taken off"),
        ({"target": 1}, InputError, "does not apply"),
        ({"threshold": [0.5, 0.6]}, InputError, "one number"),
    ],
)
def test_a_broken_set_up_is_refused(embedded, fields, error, message):
    with pytest.raises(error, match=message):
        embedded(**fields)


@pytest.mark.parametrize(
    "fields", [{"prior": "entropy"}, {"recipe": "classic", "gradients": 1280}, {"patch": {"size": 4}, "xi": None}]
)
def test_the_other_attacks_run(embedded, fields):
    assert embedded(**fields).result.fooling_rate > 0.2


def test_a_classifier_gives_the_features_before_its_head(attack, toy_model):
    assert attack(toy_model, task="embedding", gradients=16).result.retrieval.dimensions == 64


def test_a_timm_backbone_loads(tmp_path):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    preprocessing = {"input_size": [3, 32, 32], "mean": 0, "std": 1}
    config = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": preprocessing}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, probes = load_folder("backbone", tmp_path), probe_images((3, 32, 32))
    assert model.task == "embedding" and agree(model.reference(probes), network(probes))


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = SMALL | {"image_size": 32, "patch_size": 16}


@pytest.mark.parametrize(
    ("build", "read"),
    [
        (
            lambda: transformers.ViTModel(transformers.ViTConfig(**VISION), add_pooling_layer=False),
            lambda network, x: network(x).last_hidden_state[:, 0],
        ),
        (
            lambda: transformers.CLIPModel(transformers.CLIPConfig(vision_config=VISION, text_config=SMALL)),
            lambda network, x: network.visual_projection(network.vision_model(x).pooler_output),
        ),
        (
            lambda: transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VISION)),
            lambda network, x: network(x).image_embeds,
        ),
    ],
)
def test_a_hugging_face_backbone_gives_its_usual_embedding(tmp_path, build, read):
    (network := build().eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    model, probes = load_folder("backbone", tmp_path), probe_images((3, 32, 32))
    assert model.task == "embedding" and agree(model.reference(probes), read(network, probes * 2 - 1))
