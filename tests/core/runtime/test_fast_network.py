"""The tuned copy is the model, only faster; and what it goes without is recorded."""

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

from tests.core.models.forms import NORMALISATION, assembled, converted, same_outputs
from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.core.models.probes import agree, probe_images
from uapforge.core.runtime import fast_network, packed_weights
from uapforge.report import pages


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_the_tuned_copy_has_no_batch_norm_and_the_same_outputs(tmp_path, name):
    network = timm.create_model(name, num_classes=5)
    network(torch.randn(8, 3, 64, 64))  # moves the running statistics off their start
    classifier = converted(tmp_path, network.state_dict(), name, NORMALISATION | {"input_size": [64, 64]})
    probes = probe_images(classifier.shape)
    tuned = fast_network.accelerate(classifier, probes, "float32")
    assert not any(isinstance(module, nn.BatchNorm2d) for module in tuned.module.modules())
    assert agree(tuned(probes), classifier.reference(probes)) and same_outputs(classifier, network)


@pytest.mark.parametrize("images", [1, 160])  # on both sides of the size up to which a 1×1 convolution is a product
def test_the_tuned_copy_has_the_same_gradients_and_leaves_the_weights_alone(tmp_path, images):
    network = timm.create_model("mobilenetv3_small_050", num_classes=5).eval()
    size = {"input_size": [64, 64]}
    classifier = converted(tmp_path, network.state_dict(), "mobilenetv3_small_050", NORMALISATION | size)
    probes = probe_images(classifier.shape, images).requires_grad_()
    models = fast_network.accelerate(classifier, probes.detach(), "float32"), classifier.reference
    fast_network.accelerate(classifier, probes.detach(), "bfloat16")
    assert models[0].module is not models[1]
    assert agree(*(torch.autograd.grad(model(probes)[:, 0].sum(), probes)[0] for model in models), 0.01)
    weights = zip(classifier.reference.network.parameters(), network.parameters(), strict=True)
    assert all(kept.dtype == torch.float32 and torch.equal(kept, given) for kept, given in weights)


def test_a_model_that_bfloat16_spoils_is_fitted_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_network, "has_fast_bfloat16", lambda device: True)
    weights = ARCHITECTURES["cifar_resnet20"](10, 3).state_dict()
    probes = probe_images((3, 32, 32))
    tuned = fast_network.accelerate(converted(tmp_path, weights, "cifar_resnet20"), probes, None)
    assert tuned.module.dtype == torch.bfloat16 and "bfloat16" not in tuned.fallbacks
    weights["linear.bias"] += 1000
    tuned = fast_network.accelerate(converted(tmp_path, weights, "cifar_resnet20"), probes, None)
    assert tuned.module.dtype == torch.float32 and "within 5%" in tuned.fallbacks["bfloat16"]


@pytest.mark.parametrize(("stride", "dtype"), [(1, torch.bfloat16), (2, torch.float32)])
def test_a_cpu_fits_a_strided_depthwise_network_in_float32(monkeypatch, stride, dtype):
    monkeypatch.setattr(fast_network, "has_fast_bfloat16", lambda device: True)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 3, 3, stride, groups=3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    assert fast_network.accelerate(assembled(network, 16), probe_images((3, 16, 16)), None).module.dtype == dtype


@pytest.mark.parametrize(
    ("cpu", "fast"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, True),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False}, False),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, True),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, False),
    ],
)
def test_bfloat16_is_the_default_only_on_a_cpu_that_is_faster_in_it(monkeypatch, cpu, fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    tuned = fast_network.accelerate(assembled(network, 16), probe_images((3, 16, 16)), None)
    assert (tuned.module.dtype == torch.bfloat16) == fast


def test_the_tuned_copy_of_a_swin_takes_crops_and_gives_the_same_outputs():
    swin = timm.models.SwinTransformer(112, embed_dim=8, depths=(2, 2), num_heads=(1, 2), num_classes=5)
    classifier, probes = assembled(swin, 112), probe_images((3, 112, 112))
    tuned = fast_network.accelerate(classifier, probes, "float32")
    assert tuned.takes_crops(96) and agree(tuned(probes), classifier.reference(probes))


def hugging_face_vit():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))


@pytest.mark.parametrize(
    "vit", [lambda: timm.models.VisionTransformer(32, embed_dim=32, depth=1, num_heads=2), hugging_face_vit]
)
def test_a_cpu_does_not_fuse_attention_in_bfloat16_but_the_reference_still_does(vit, monkeypatch):
    classifier, probes = assembled(vit(), 32), probe_images((3, 32, 32))
    halved, fused, calls = (
        fast_network.accelerate(classifier, probes, "bfloat16"),
        functional.scaled_dot_product_attention,
        [],
    )
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    logits = halved(probes)
    assert not calls
    assert agree(logits, classifier.reference(probes), 0.05) and calls


def test_bfloat16_fits_but_float32_scores(attack):
    halved, plain = attack(tuning={"precision": "bfloat16"}, gradients=256).result, attack(gradients=256).result
    assert halved.provenance.plan["precision"] == "bfloat16"
    assert halved.breakdown.calibration_error == plain.breakdown.calibration_error
    assert halved.fooling_rate > halved.controls.noise + 0.1


class SharedNorm(nn.Module):
    """One batch norm after two convolutions, which cannot be folded into either alone."""

    def __init__(self, network):
        super().__init__()
        self.network, self.again = network, nn.Conv2d(12, 12, 1)

    def forward(self, x):
        features = self.network[:2](x)
        return self.network[2:](features + self.network[1](self.again(features)) / 10)


def test_a_model_that_cannot_be_folded_is_attacked_as_it_is_and_the_report_says_so(attack, cnn):
    torch.manual_seed(0)
    plain, shared = (attack(model, gradients=256, tuning={"precision": "float32"}) for model in (cnn, SharedNorm(cnn)))
    assert plain.result.provenance.fallbacks == {}
    assert list(shared.result.provenance.fallbacks["SharedNorm"]) == ["rewriting"]
    assert shared.result.fooling_rate > shared.result.controls.noise + 0.1
    assert "SharedNorm: a copy with folded batch norm" in pages.job_page(shared)


def test_a_torch_without_the_private_operators_is_recorded(monkeypatch):
    network = nn.Sequential(nn.Conv2d(3, 80, 15), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    monkeypatch.setattr(packed_weights, "_works", lambda dtype: False)
    assert list(fast_network.accelerate(assembled(network, 16), probe_images((3, 16, 16)), "float32").fallbacks) == [
        "packed_weights"
    ]
