import json
import shutil

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.nn import functional

import uapforge
from testbed import toy
from uapforge.core import runtime
from uapforge.core.models import checkpoint
from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.core.models.classifier import assemble
from uapforge.core.models.folder import load_folder
from uapforge.core.models.hub import load_hub
from uapforge.core.models.probes import agree, probe_images
from uapforge.errors import InputError, SetupError
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description, Preprocessing

NORMALISATION = {"mean": [0.5], "std": [0.25]}


def converted(tmp_path, content, architecture, given=NORMALISATION):
    torch.save(content, tmp_path / "trained.pth")
    checkpoint.convert(tmp_path / "trained.pth", tmp_path, architecture, Description(given))
    return load_folder("model", tmp_path)


def assembled(network, side):
    return assemble("model", network, Preprocessing(input_size=(3, side, side), **NORMALISATION), [], "")


def same_outputs(classifier, network):
    probes = probe_images(classifier.shape, 3)
    return agree(classifier.reference(probes), network.eval()((probes - 0.5) / 0.25))


def exported(folder, network, shape, free_batch=False, **options):
    example = torch.zeros(2 if free_batch else 1, *shape)
    free = {"dynamic_shapes": ({0: "batch"},)} if free_batch else {}
    torch.onnx.export(network.eval(), (example,), folder / "net.onnx", verbose=False, **free, **options)
    (folder / "model").mkdir()
    onnx_files.convert(folder / "net.onnx", folder / "model", Description(NORMALISATION))
    return folder / "model"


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
    (info / "entry_points.txt").write_text("[uapforge.architectures]\nhouse_net = tests.support.toy:small_cnn\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert same_outputs(
        converted(tmp_path, cnn.state_dict(), "house_net", NORMALISATION | {"input_size": [16, 16]}), cnn
    )


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_the_tuned_copy_has_no_batch_norm_and_the_same_outputs(tmp_path, name):
    network = timm.create_model(name, num_classes=5)
    network(torch.randn(8, 3, 64, 64))  # moves the running statistics off their start
    classifier = converted(tmp_path, network.state_dict(), name, NORMALISATION | {"input_size": [64, 64]})
    probes = probe_images(classifier.shape)
    tuned = runtime.tuned(classifier, probes, "float32")
    assert not any(isinstance(module, nn.BatchNorm2d) for module in tuned.modules())
    assert agree(tuned(probes), classifier.reference(probes)) and same_outputs(classifier, network)


@pytest.mark.parametrize("images", [1, 160])  # on both sides of the size up to which a 1×1 convolution is a product
def test_the_tuned_copy_has_the_same_gradients_and_leaves_the_weights_alone(tmp_path, images):
    network = timm.create_model("mobilenetv3_small_050", num_classes=5).eval()
    size = {"input_size": [64, 64]}
    classifier = converted(tmp_path, network.state_dict(), "mobilenetv3_small_050", NORMALISATION | size)
    probes = probe_images(classifier.shape, images).requires_grad_()
    models = runtime.tuned(classifier, probes.detach(), "float32"), classifier.reference
    runtime.tuned(classifier, probes.detach(), "bfloat16")
    assert models[0] is not models[1]
    assert agree(*(torch.autograd.grad(model(probes)[:, 0].sum(), probes)[0] for model in models), 0.01)
    weights = zip(classifier.reference.network.parameters(), network.parameters(), strict=True)
    assert all(kept.dtype == torch.float32 and torch.equal(kept, given) for kept, given in weights)


@pytest.mark.parametrize("fields", [{"mean": 0.4}, {"std": [0.25, 0.25]}, {"input_size": (3, 32, 32)}])
def test_preprocessing_that_contradicts_a_model_folder_is_refused(attack, toy_model, fields):
    with pytest.raises(InputError, match=f"has its own {next(iter(fields))}"):
        attack(toy_model, **fields)


def test_class_names_that_contradict_a_model_folder_are_refused(attack, toy_model):
    with pytest.raises(InputError, match="names its classes otherwise"):
        attack(toy_model, class_names=toy.CLASSES[::-1])
    assert attack(toy_model, gradients=32, class_names=[name.upper() for name in toy.CLASSES]).delta.any()


def test_a_model_that_bfloat16_spoils_is_fitted_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    weights = ARCHITECTURES["cifar_resnet20"](10, 3).state_dict()
    probes = probe_images((3, 32, 32))
    assert runtime.tuned(converted(tmp_path, weights, "cifar_resnet20"), probes, None).dtype == torch.bfloat16
    weights["linear.bias"] += 1000
    assert runtime.tuned(converted(tmp_path, weights, "cifar_resnet20"), probes, None).dtype == torch.float32


@pytest.mark.parametrize(("stride", "dtype"), [(1, torch.bfloat16), (2, torch.float32)])
def test_a_cpu_fits_a_strided_depthwise_network_in_float32(monkeypatch, stride, dtype):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 3, 3, stride, groups=3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    assert runtime.tuned(assembled(network, 16), probe_images((3, 16, 16)), None).dtype == dtype


def hugging_face_vit():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))


@pytest.mark.parametrize(
    "vit", [lambda: timm.models.VisionTransformer(32, embed_dim=32, depth=1, num_heads=2), hugging_face_vit]
)
def test_a_cpu_does_not_fuse_attention_in_bfloat16_but_the_reference_still_does(vit, monkeypatch):
    classifier, probes = assembled(vit(), 32), probe_images((3, 32, 32))
    halved, fused, calls = runtime.tuned(classifier, probes, "bfloat16"), functional.scaled_dot_product_attention, []
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    logits = halved(probes)
    assert not calls
    assert agree(logits, classifier.reference(probes), 0.05) and calls


class FromChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


SMALL_VIT = {"patch_size": 16, "num_layers": 1, "num_heads": 2, "hidden_dim": 16, "mlp_dim": 16, "num_classes": 5}
FAMILIES = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=5),
    "mobilenetv3": lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=5),
    "vit": lambda: timm.create_model("test_vit", num_classes=5, img_size=64, depth=1),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(64, **SMALL_VIT),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("free_batch", [False, True])
def test_an_onnx_export_has_the_originals_gradients(tmp_path, family, free_batch):
    torch.manual_seed(0)
    network = FAMILIES[family]()
    for parameter in network.parameters():
        parameter.data += torch.randn_like(parameter) / 50  # some heads and scales start at zero
    for _ in range(20):
        network(torch.randn(4, 3, 64, 64))
    classifier = load_folder("onnx", exported(tmp_path, network, (3, 64, 64), free_batch))
    probes = probe_images((3, 64, 64), 5).requires_grad_()
    tuned = runtime.tuned(classifier, probes.detach(), "float32")
    ours, theirs = (
        torch.autograd.grad(y[:, 0].sum(), probes)[0] for y in (tuned(probes), network((probes - 0.5) / 0.25))
    )
    assert theirs.any() and agree(ours, theirs, 0.02) and same_outputs(classifier, network)


def test_an_nhwc_onnx_model_is_attacked_like_its_original(tmp_path, cnn, attack):
    folder = exported(tmp_path, FromChannelsLast(cnn), (16, 16, 3))
    assert (folder / "net.onnx.data").exists()
    ours, theirs = attack(folder).result, attack(cnn).result
    assert ours.clean_accuracy == theirs.clean_accuracy
    assert ours.fooling_rate == pytest.approx(theirs.fooling_rate, abs=0.05)


def test_an_unsupported_operator_is_named_and_the_model_can_still_be_scored(tmp_path, cnn, attack):
    class Odd(nn.Sequential):
        def forward(self, x):
            return super().forward(x + x.sin() / 100)

    folder = exported(tmp_path, Odd(cnn), (3, 16, 16))
    with pytest.raises(SetupError, match="operator Sin"):
        attack(folder)
    assert (
        uapforge.evaluate(folder, toy.stripes(100)[0], attack(cnn).delta, task="single_label").result.fooling_rate > 0.3
    )


@pytest.mark.parametrize("absolute", [False, True])
def test_onnx_external_data_is_not_read_from_outside_the_folder(tmp_path, cnn, absolute):
    folder = exported(tmp_path, cnn, (3, 16, 16))
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in (e for tensor in model.graph.initializer for e in tensor.external_data if e.key == "location"):
        entry.value = str(tmp_path / entry.value) if absolute else f"../{entry.value}"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="not a readable ONNX model"):
        load_folder("onnx", folder)


def photo(width=333, height=251):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9, 3), np.uint8)).resize((width, height))


def test_a_hugging_face_model_gives_the_logits_of_its_own_pipeline(hub):
    import transformers

    name = hub("microsoft/resnet-50")
    classifier = load_hub(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photo(), return_tensors="pt")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name).eval()(**inputs).logits
    assert agree(classifier.reference(torch.tensor(classifier.transform(photo()))[None] / 255), theirs, 0.02)
    assert classifier.classes.find("n01443537") == classifier.classes.find("Goldfish") == 1


def test_torchvisions_weights_by_name_equal_timms_copy(hub, tmp_path, monkeypatch):
    ours = load_hub(hub("timm/resnet18.tv_in1k"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # as if torchvision had downloaded them
    file = tmp_path / "hub/checkpoints" / torchvision.models.ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(ours.reference.network.state_dict(), file)
    theirs = load_hub("torchvision/resnet18")
    probes = probe_images(ours.shape, 1)
    assert theirs.transform == ours.transform and agree(theirs.reference(probes), ours.reference(probes))


def test_a_damaged_weights_file_is_named(tmp_path, toy_model):
    folder = shutil.copytree(toy_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(safetensors.torch.save({"a": torch.ones(99)})[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read"):
        load_folder("model", folder)
