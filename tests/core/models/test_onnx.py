import onnx
import pytest
import timm
import torch
import torchvision
from torch import nn

import uapforge
from testbed import toy
from tests.core.models.forms import exported, same_outputs
from uapforge.core.models.folder import load_folder
from uapforge.core.models.probes import agree, probe_images
from uapforge.core.runtime import fast_network
from uapforge.errors import InputError
from uapforge.files import onnx_files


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
    tuned = fast_network.accelerate(classifier, probes.detach(), "float32")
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


def test_an_unsupported_operator_is_named_and_the_model_is_searched(tmp_path, cnn, attack):
    class Odd(nn.Sequential):
        def forward(self, x):
            return super().forward(x + x.sin() / 100)

    folder = exported(tmp_path, Odd(cnn), (3, 16, 16))
    result = attack(folder).result
    assert result.gradients_from == "search" and "operator Sin" in result.provenance.fallbacks[str(folder)]["gradients"]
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


def test_a_location_that_onnx_has_not_checked_is_never_followed(tmp_path, cnn):
    toy.export(cnn, file := tmp_path / "model.onnx")
    model = onnx.load(file)
    model.graph.initializer[0].external_data.add(key="location", value="../elsewhere/secret")
    file.write_bytes(model.SerializeToString())
    assert onnx_files.read_onnx(file) and onnx_files.data_files(file) == []
