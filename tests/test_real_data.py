"""Real models and images, against the values of an independent scorer."""

import subprocess

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import uapforge
from benchmarks import forms, tasks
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


def test_an_independent_scorer_gives_the_rates_of_five_tags(shared):
    data = np.load(shared / "data/cifar10-test.npz")
    images, groups = data["images"][:1000], ([2, 3, 4, 5, 6, 7], [0, 1, 8, 9], [0, 2], [3, 5], [1, 9])
    labels = np.stack([np.isin(data["labels"][:1000], group) for group in groups], 1)
    scored, truth = images[700:], labels[700:]
    fields = {"eval_images": (scored, truth), "budget": {"gradients": 512}}
    outcome = uapforge.attack(tasks.model_reference(shared, "five-tags"), images[:700], labels[:700], **fields)

    file, mean, std = tasks.ONNX["five-tags"]
    session = onnxruntime.InferenceSession(shared / file)

    def tags(pixels):
        inputs = ((pixels - mean) / std).transpose(0, 3, 1, 2).astype(np.float32)
        return session.run(None, {session.get_inputs()[0].name: inputs})[0] > 0.5

    before, after = tags(scored / 255), tags((scored / 255 + outcome.delta.transpose(1, 2, 0)).clip(0, 1))
    result = outcome.result
    assert result.fooling_rate == pytest.approx((before != after).any(1).mean()) and result.fooling_rate > 0.6
    assert [tag.added for tag in result.tagging.by_tag] == pytest.approx((after & ~before).sum(0) / (~before).sum(0))
    assert [tag.removed for tag in result.tagging.by_tag] == pytest.approx((before & ~after).sum(0) / before.sum(0))
    assert result.tagging.perturbed_f1.micro == pytest.approx(2 * (after & truth).sum() / (after.sum() + truth.sum()))


def test_an_independent_scorer_gives_the_rate_of_dinov2(shared, hub):
    name, files = hub("facebook/dinov2-small"), sorted((shared / "data/nips2017").rglob("*.jpg"))[:12]
    photos = np.stack([Image.open(file).resize((256, 256)) for file in files])  # so that nothing is left but a crop
    noise = np.random.default_rng(0).choice([-0.8, 0.8], (3, 224, 224))  # as fooling it with less would take minutes
    fields = {"start_from": noise, "xi": 0.8, "budget": {"gradients": 4}}
    outcome = uapforge.attack(name, photos[:4], eval_images=photos[4:], **fields)

    network = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    clean = processor(list(photos[4:]), return_tensors="pt", do_normalize=False)["pixel_values"]
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (processor.image_mean, processor.image_std))
    with torch.no_grad():
        before, after = (
            torch.nn.functional.normalize(network((x - mean) / std).pooler_output)
            for x in (clean, (clean + torch.from_numpy(outcome.delta)).clamp(0, 1))
        )
    cosines, result = after @ before.T, outcome.result
    assert result.fooling_rate == pytest.approx(float((cosines.argmax(1) != torch.arange(8)).float().mean()))
    assert result.retrieval.to_own.median == pytest.approx(float(cosines.diag().quantile(0.5)), abs=1e-3)
    assert result.gradients_from == "model" and result.fooling_rate > 0
