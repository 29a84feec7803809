"""A model gives what its own library gives, and nothing about it is guessed."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional

from testbed import toy
from testbed.toy import Then
from tests.core.models.forms import NORMALISATION, photo, same_outputs
from uapforge.cli import conversion
from uapforge.core.models import checkpoint
from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.core.models.folder import load_folder
from uapforge.core.models.hub import load_hub
from uapforge.core.models.probes import agree, probe_images
from uapforge.errors import InputError, SetupError
from uapforge.schemas.model_config import Description
from uapforge.settings import Settings

UNLABELLED = {"labels": None, "task": None, "gradients": 32}


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda x: x, "nothing confirms that .* the scores of 4 classes"),
        (lambda x: x.softmax(1).max(1), "nothing confirms"),
        (lambda x: x[:, :, None] * x[:, None], "gives 4×4 numbers an image"),
    ],
)
@pytest.mark.parametrize("as_onnx", [False, True])
def test_a_vector_is_not_taken_for_class_scores(attack, cnn, tmp_path, after, message, as_onnx):
    model = Then(cnn, after=after)
    with pytest.raises(InputError, match=message):
        attack(toy.write_onnx(tmp_path / "model", model) if as_onnx else model, **UNLABELLED)


def test_labels_a_softmax_or_the_user_confirm_class_scores(attack, cnn, toy_model, tmp_path):
    stated = toy.write_onnx(tmp_path / "model", cnn, task="single_label")
    softened = [Then(cnn, after=lambda x: x.softmax(1)), Then(cnn, after=lambda x: x.log_softmax(1))]
    for model in (stated, toy_model, *softened):
        assert attack(model, **UNLABELLED).result.classes == 4
    assert attack(task=None, gradients=32).result.clean_accuracy > 0.9
    assert attack(Then(cnn, after=torch.sigmoid), gradients=32).result.clean_accuracy > 0.9
    with pytest.raises(SetupError, match="nothing confirms"):
        attack(cnn[:-1], task=None)


@pytest.mark.parametrize(("after", "task"), [(torch.sigmoid, "multi_label"), (functional.normalize, "embedding")])
@pytest.mark.parametrize("as_onnx", [False, True])
def test_sigmoids_and_unit_vectors_show_their_own_task(attack, cnn, tmp_path, after, task, as_onnx):
    model = Then(cnn, after=after)
    result = attack(toy.write_onnx(tmp_path / "model", model) if as_onnx else model, **UNLABELLED).result
    assert (result.task, result.classes, result.gradients_from) == (task, None, "model")


class Both(nn.Sequential):
    def __init__(self, cnn, pack):
        super().__init__(cnn)
        self.pack = pack

    def forward(self, x):
        features = self[0][:-1](x)
        return self.pack(features, self[0][-1](features))


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (lambda f, y: (f, y), 1),
        (lambda f, y: {"f": f, "y": y}, "y"),
        (namedtuple("Outputs", "pooled scores"), "scores"),
    ],
)
def test_the_user_names_one_of_several_outputs(attack, cnn, pack, output):
    with pytest.raises(InputError, match=f"several outputs.*'{output}'"):
        attack(Both(cnn, pack))
    assert np.array_equal(attack(Both(cnn, pack), output=output, gradients=32).delta, attack(gradients=32).delta)


def test_an_output_named_logits_or_alone_in_being_scores_is_evident(attack, cnn):
    for pack in (lambda f, y: {"f": f, "logits": y}, lambda f, y: (y.argmax(1), y, None)):
        assert attack(Both(cnn, pack), gradients=32).result.classes == 4


def test_the_user_names_one_of_an_onnx_files_outputs(cnn, tmp_path):
    with pytest.raises(InputError, match="several outputs"):
        toy.write_onnx(tmp_path / "unsaid", Both(cnn, lambda f, y: (f, y)))
    classifier = load_folder(
        "model", toy.write_onnx(tmp_path / "said", Both(cnn, lambda f, y: (f.sin(), y)), output="1")
    )
    probes = probe_images(classifier.shape)
    assert same_outputs(classifier, cnn) and agree(classifier.differentiable(probes), classifier.reference(probes))


@pytest.mark.parametrize(
    ("before", "options"),
    [
        (lambda x: x.flip(1), {"mean": "0.5", "std": "0.25", "channel_order": "BGR"}),
        (lambda x: (x / 255 - 0.5) / 0.25, {"pixel_range": 255}),
        (lambda x: (x / 255 - 0.5) / 0.25, {"mean": "0", "std": "1/255"}),
        (
            lambda x: ((x.flip(1) + torch.tensor([123, 117, 104]).view(3, 1, 1)) / 255 - 0.5) / 0.25,
            {"mean": "104,117,123", "pixel_range": 255, "channel_order": "bgr"},
        ),
    ],
)
def test_bgr_and_pixels_up_to_255_can_be_said(cnn, tmp_path, before, options):
    conversion.convert(toy.export(Then(cnn, before), tmp_path / "net.onnx"), tmp_path / "model", options)
    assert same_outputs(load_folder("model", tmp_path / "model"), cnn)


@pytest.mark.parametrize("options", [{"mean": "104,117,123", "std": "1"}, {"mean": "0.5", "pixel_range": 255}])
def test_a_mean_on_the_other_scale_is_refused(cnn, tmp_path, options):
    with pytest.raises(InputError, match="this mean is for pixels in"):
        conversion.convert(toy.export(cnn, tmp_path / "net.onnx"), tmp_path / "model", options)
    assert not (tmp_path / "model").exists()


def converted(folder, content, architecture, size=32, **described):
    torch.save(content, folder / "trained.pth")
    given = Description(NORMALISATION | {"input_size": [size, size]}, **described)
    left_out = checkpoint.convert(folder / "trained.pth", folder, architecture, given)
    return load_folder("model", folder), left_out


@pytest.mark.parametrize("architecture", ["convnext_atto", "levit_128s", "torchvision/mnasnet0_5"])
def test_the_order_of_a_files_tensors_does_not_decide_its_channels_or_classes(tmp_path, architecture):
    library, _, name = architecture.rpartition("/")
    network = (torchvision.models.get_model if library else timm.create_model)(name, num_classes=7)
    classifier, _ = converted(tmp_path, dict(sorted(network.state_dict().items())), architecture, 224)
    assert classifier.classes.count == 7 and same_outputs(classifier, network)


def test_averaged_weights_in_a_list_are_asked_about_but_an_optimizers_state_is_not(tmp_path):
    network = ARCHITECTURES["cifar_resnet20"](10, 3)
    moments = {"state": {number: {"exp_avg": p * 0} for number, p in enumerate(network.parameters())}}
    content = {"model": network.state_dict(), "optimizers": [moments], "best": np.float64(0.9), "out": tmp_path}
    assert same_outputs(converted(tmp_path, content, "cifar_resnet20")[0], network)
    with pytest.raises(InputError, match=r"ema\.shadow_params.*--weights model"):
        converted(
            tmp_path, content | {"ema": {"shadow_params": [p / 2 for p in network.parameters()]}}, "cifar_resnet20"
        )


def prefixed(prefix, network):
    return {prefix + key: tensor for key, tensor in network.state_dict().items()}


@pytest.mark.parametrize(
    ("pack", "weights"),
    [
        (lambda a, b: {"state_dict": a.state_dict(), "state_dict_ema": b.state_dict()}, "state_dict_ema"),
        (lambda a, b: {"state_dict": prefixed("model.", a) | prefixed("ema.module.", b)}, "ema"),
    ],
)
def test_the_user_chooses_among_a_checkpoints_weights(tmp_path, pack, weights):
    last, averaged = (ARCHITECTURES["cifar_resnet20"](10, 3) for _ in range(2))
    with pytest.raises(InputError, match=f"several sets of weights.*{weights}"):
        converted(tmp_path, pack(last, averaged), "cifar_resnet20")
    assert same_outputs(converted(tmp_path, pack(last, averaged), "cifar_resnet20", weights=weights)[0], averaged)
    assert same_outputs(converted(tmp_path, pack(last, last), "cifar_resnet20")[0], last)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_trainers_tensors_are_left_out_by_name_but_a_layer_is_not(tmp_path, prefix):
    network = ARCHITECTURES["cifar_resnet20"](10, 3)
    classifier, left_out = converted(
        tmp_path, prefixed(prefix, network) | {"criterion.weight": torch.ones(10)}, "cifar_resnet20"
    )
    assert same_outputs(classifier, network) and left_out == ["criterion.weight"]
    with_head = prefixed(prefix, network) | prefixed("head.", nn.Linear(10, 3))
    with pytest.raises(InputError, match=r"has no place for: head\.weight"):
        converted(tmp_path, with_head, "cifar_resnet20")


@pytest.mark.parametrize(
    ("name", "auxiliary", "transform"),
    [("googlenet", True, False), ("googlenet", False, True), ("inception_v3", False, True)],
)
def test_inception_gives_torchvisions_logits_with_or_without_auxiliary_heads(tmp_path, name, auxiliary, transform):
    network = torchvision.models.get_model(name, aux_logits=auxiliary, transform_input=transform, init_weights=False)
    network.fc = nn.Linear(network.fc.in_features, 3)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)  # or the input would fade before the head
    with pytest.raises(InputError, match="--transform-input"):
        converted(tmp_path, network.state_dict(), name, 80)
    classifier, _ = converted(tmp_path, network.state_dict(), name, 80, model_args={"transform_input": transform})
    assert same_outputs(classifier, network)
    network.transform_input = not transform
    assert not same_outputs(classifier, network)


def test_weights_that_timm_has_to_translate_give_timms_logits(hub):
    name = hub("timm/swin_tiny_patch4_window7_224.ms_in1k")
    ours, theirs = load_hub(name, Settings().cache()), timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    inputs = timm.data.create_transform(**timm.data.resolve_data_config(model=theirs))(photo())[None]
    assert agree(ours.reference(torch.tensor(ours.transform(photo()))[None] / 255), theirs(inputs), 1e-4)


def test_a_checkpoint_is_not_resized_to_another_input(tmp_path):
    with pytest.raises(InputError, match="of another shape: pos_embed"):
        converted(tmp_path, timm.create_model("test_vit", img_size=64).state_dict(), "test_vit", 32)


OWN_CODE = """
from torch import nn
from layers import body

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = body(), nn.Linear(12, num_classes)

    def forward(self, x):
        features = self.body(x)  # a private remark
        return features, self.head(features)
"""


def test_the_users_own_class_becomes_a_model_that_needs_no_code(tmp_path, cnn, attack):
    (code := tmp_path / "code").mkdir()
    (code / "my_file.py").write_text(OWN_CODE)
    (code / "layers.py").write_text("from testbed import toy\nbody = lambda: toy.small_cnn()[:-1]\n")
    converted(
        tmp_path, prefixed("body.", cnn[:-1]) | prefixed("head.", cnn[-1]), f"{code}/my_file.py:Net", 16, output="1"
    )
    shutil.rmtree(code)
    assert b"private remark" not in (tmp_path / "model.onnx").read_bytes()
    assert list(load_folder("model", tmp_path).files) == ["trained.pth"]
    assert attack(tmp_path).result.fooling_rate == pytest.approx(attack().result.fooling_rate, abs=0.06)


def hugging_face(folder, processor, **saving):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3)
    (network := transformers.ResNetForImageClassification(config).eval()).save_pretrained(folder, **saving)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return network


def sized(height, width):
    return {"height": height, "width": width}


PROCESSORS = {
    "EfficientNet": {"size": sized(40, 40), "include_top": True, "resample": 0},
    "EfficientNet, offset": {
        "size": sized(40, 40),
        "rescale_offset": True,
        "rescale_factor": 1 / 127.5,
        "do_normalize": False,
    },
    "Levit": {"size": {"shortest_edge": 56}, "crop_size": sized(56, 56)},
    "PoolFormer": {"size": {"shortest_edge": 48}, "crop_size": sized(48, 48), "crop_pct": 0.9},
    "ConvNext": {"size": {"shortest_edge": 48}, "crop_pct": 0.875},
    "MobileViT": {"size": {"shortest_edge": 56}, "crop_size": sized(48, 48)},
    "Bit, without resizing": {"do_resize": False, "crop_size": sized(48, 48)},
    "Bit, with a wide crop": {"size": {"shortest_edge": 64}, "crop_size": sized(40, 56)},
    "DeiT, with a tall crop": {"size": sized(64, 64), "crop_size": sized(56, 40)},
    "ViT, with one mean": {"size": sized(40, 48), "image_mean": 0.4, "image_std": 0.3},
}


@pytest.mark.parametrize("case", PROCESSORS)
def test_a_hugging_face_processors_own_inputs_are_given(tmp_path, case):
    hugging_face(tmp_path, PROCESSORS[case] | {"image_processor_type": f"{case.partition(',')[0]}ImageProcessor"})
    classifier, inputs = load_folder("model", tmp_path), []
    classifier.reference.network.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    for picture in (photo(), photo(90, 131)):
        classifier.reference(torch.tensor(classifier.transform(picture))[None] / 255)
        theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(picture, return_tensors="pt").pixel_values
        assert agree(inputs[-1], theirs, 0.01)


def test_images_that_a_processor_leaves_at_their_size_must_have_the_models(tmp_path):
    hugging_face(tmp_path, {"image_processor_type": "ViTImageProcessor", "size": sized(32, 32), "do_resize": False})
    transform = load_folder("model", tmp_path).transform
    assert np.array_equal(transform(photo(32, 32)).transpose(1, 2, 0), photo(32, 32))
    with pytest.raises(InputError, match="32×32 as they are"):
        transform(photo())


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 32}, "do_center_crop": False},
        {"size": {"shortest_edge": 32, "longest_edge": 72}, "crop_size": sized(32, 32)},
    ],
)
def test_a_processor_that_cannot_be_repeated_is_refused(tmp_path, settings):
    hugging_face(tmp_path, {"image_processor_type": "BitImageProcessor"} | settings)
    with pytest.raises(InputError, match="cannot be repeated"):
        load_folder("model", tmp_path)


def test_sharded_weights_load_and_may_not_point_elsewhere(tmp_path):
    processor = {"image_processor_type": "ViTImageProcessor", "size": sized(32, 32), "image_std": 0.25}
    network = hugging_face(tmp_path, processor, max_shard_size="3KB")
    classifier = load_folder("model", tmp_path)
    assert len(classifier.files) > 1 and same_outputs(classifier, Then(network, after=lambda output: output.logits))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="files beside it"):
        load_folder("model", tmp_path)


def test_a_folder_of_two_models_is_refused(tmp_path, toy_model):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(toy_model, tmp_path / name)
    with pytest.raises(InputError, match="several models"):
        load_folder("model", tmp_path)
