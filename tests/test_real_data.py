"""Real models and images, against the values of an independent scorer."""

import subprocess

import numpy as np
import pytest
import torch

import uapforge
from benchmarks import forms
from testbed.stack import UAPFORGE
from uapforge.core.cost import CostCounter
from uapforge.core.inputs import load_dataset
from uapforge.core.models.probes import agree
from uapforge.core.runtime import batching
from uapforge.datasets.decoded import Decoded
from uapforge.local.jobs import load_local_model
from uapforge.settings import Settings


def test_a_short_job_fools_most_of_cifar10(shared):
    data = shared / "data"
    fields = {"eval_images": data / "cifar10-test.npz", "budget": {"gradients": 2048}}
    result = uapforge.attack(shared / "models/cifar10-resnet20", data / "cifar10-train.npz", **fields).result
    assert result.clean_accuracy == pytest.approx(0.916, abs=0.005)
    assert result.controls.noise == pytest.approx(0.28, abs=0.05)
    assert result.fooling_rate > 0.82 and result.controls.delta > result.controls.pattern > 0.7


def test_resnet18_has_its_reference_accuracy_on_photos(shared, hub):
    model, cache = load_local_model(hub("timm/resnet18.tv_in1k")), Settings().cache()
    dataset = load_dataset(shared / "data/nips2017", cache)
    pixels = torch.from_numpy(Decoded(dataset, model.transform, cache)[np.arange(len(dataset))])
    answers = batching.forward(model.reference, pixels, CostCounter()).argmax(1).numpy()
    assert (answers == model.classes.match(dataset.labels, dataset.indices)).mean() == pytest.approx(0.815, abs=0.005)


def test_resnet18_is_one_model_in_every_form(shared, hub, tmp_path):
    hub(forms.NAME)
    cache, models = Settings().cache(), [load_local_model(form) for form in forms.forms_in(tmp_path).values()]
    photos = load_dataset(shared / "data/nips2017", cache)
    pixels = [torch.from_numpy(Decoded(photos, model.transform, cache)[np.arange(8)]) for model in models]
    logits = [
        batching.forward(model.reference, images, CostCounter()) for model, images in zip(models, pixels, strict=True)
    ]
    assert all(agree(each, logits[0], 1e-4) for each in logits)


def test_the_demo_leaves_delta_and_a_picture(hub, tmp_path):
    hub("timm/resnet18.tv_in1k")
    printed = subprocess.run([*UAPFORGE, "demo"], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "random noise" in printed and (tmp_path / "uapforge-demo/before-after.png").exists()
    assert 0 < np.abs(np.load(tmp_path / "uapforge-demo/perturbation.npy")).max() <= np.float32(10 / 255)
