import json
import shutil

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from testbed import toy
from tests.core.models.forms import NORMALISATION, converted, photo, same_outputs
from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.core.models.folder import load_folder
from uapforge.core.models.hub import load_hub
from uapforge.core.models.probes import agree, probe_images
from uapforge.errors import InputError
from uapforge.settings import Settings


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("cifar_resnet18", "layer2.0.shortcut.0.weight"),
        ("cifar_vgg11", "features.25.weight"),
        ("cifar_resnet32", "linear.bias"),
    ],
)
@pytest.mark.parametrize(("wrapper", "prefix"), [("state_dict", "module."), ("net", "model.")])
def test_a_wrapped_checkpoint_loads(tmp_path, name, key, wrapper, prefix):
    network = ARCHITECTURES[name](7, 3)
    assert key in network.state_dict()
    classifier = converted(
        tmp_path, {wrapper: {prefix + k: v for k, v in network.state_dict().items()}, "epoch": 3}, name
    )
    assert classifier.classes.count == 7 and same_outputs(classifier, network)


@pytest.mark.parametrize("library", [timm.create_model, torchvision.models.get_model])
def test_a_name_that_two_libraries_share_goes_by_the_weights(tmp_path, library):
    network = library("efficientnet_b0", num_classes=5)
    assert same_outputs(
        converted(tmp_path, network.state_dict(), "efficientnet_b0", NORMALISATION | {"input_size": [64, 96]}), network
    )


def test_weights_that_do_not_fit_are_refused_by_key(tmp_path):
    with pytest.raises(InputError, match=r"missing: layer1\.3\.conv1\.weight"):
        converted(tmp_path, ARCHITECTURES["cifar_resnet20"](10, 3).state_dict(), "cifar_resnet32")


def test_normalisation_is_never_guessed(tmp_path):
    with pytest.raises(InputError, match="--mean and --std"):
        converted(tmp_path, ARCHITECTURES["cifar_resnet20"](10, 3).state_dict(), "cifar_resnet20", {})


def test_a_pickled_module_is_not_run(tmp_path):
    with pytest.raises(InputError, match="without running code"):
        converted(tmp_path, toy.small_cnn(), "cifar_resnet20")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnet18", "model_args": {"checkpoint_path": "other.pth"}}, "may not set checkpoint_path"),
        ({"architecture": "hf-hub:owner/name"}, "unknown architecture"),
        ({"pretrained_cfg": {"input_size": [3, 16, 16]}}, "pretrained_cfg.mean"),
        ({"label_names": ["one", "two"]}, "4 outputs but 2 class names"),
        ({"model_type": "vit", "auto_map": {"AutoModel": "own.Model"}}, "code or files from elsewhere"),
    ],
)
def test_a_config_cannot_reach_elsewhere_or_leave_things_out(tmp_path, toy_model, change, message):
    config = shutil.copytree(toy_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        load_folder("model", config.parent)


def test_an_operators_architecture_comes_from_an_entry_point(tmp_path, monkeypatch, cnn):
    (info := tmp_path / "house-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: house\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[uapforge.architectures]\nhouse_net = testbed.toy:small_cnn\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert same_outputs(
        converted(tmp_path, cnn.state_dict(), "house_net", NORMALISATION | {"input_size": [16, 16]}), cnn
    )


def test_a_hugging_face_model_gives_the_logits_of_its_own_pipeline(hub):
    import transformers

    name = hub("microsoft/resnet-50")
    classifier = load_hub(name, Settings().cache())
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photo(), return_tensors="pt")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name).eval()(**inputs).logits
    assert agree(classifier.reference(torch.tensor(classifier.transform(photo()))[None] / 255), theirs, 0.02)
    assert classifier.classes.find("n01443537") == classifier.classes.find("Goldfish") == 1


def test_torchvisions_weights_by_name_equal_timms_copy(hub, tmp_path, monkeypatch):
    ours = load_hub(hub("timm/resnet18.tv_in1k"), Settings().cache())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # as if torchvision had downloaded them
    file = tmp_path / "hub/checkpoints" / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(ours.reference.network.state_dict(), file)
    theirs = load_hub("torchvision/resnet18", Settings().cache())
    probes = probe_images(ours.shape, 1)
    assert theirs.transform == ours.transform and agree(theirs.reference(probes), ours.reference(probes))


def test_a_damaged_weights_file_is_named(tmp_path, toy_model):
    folder = shutil.copytree(toy_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(safetensors.torch.save({"a": torch.ones(99)})[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read"):
        load_folder("model", folder)
