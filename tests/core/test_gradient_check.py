"""A model whose gradients are missing or mislead is attacked all the same, and the result says how."""

import numpy as np
import pytest
import torch
from onnxruntime import quantization

import uapforge
from testbed import toy
from testbed.toy import Then
from uapforge.errors import InputError, SetupError
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description

IMAGES, LABELS = toy.stripes(600)


class SideBranch(Then):
    def forward(self, x):
        return self.network((x * 64).round() / 64) + 1e-4 * x.flatten(1)[:, :4]


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy())


@pytest.fixture(scope="module")
def unmasked(attack):
    result = attack().result
    assert result.gradients_from == "model" and not result.has("no_own_gradients")
    return result.fooling_rate


@pytest.mark.parametrize(
    "masked",
    [
        lambda cnn: Then(cnn, lambda x: (x * 64).round() / 64),
        lambda cnn: Then(cnn, lambda x: (x * 64).floor_() / 64),
        lambda cnn: Then(cnn, torch.detach),
        lambda cnn: Then(cnn, after=lambda logits: (1000 * logits).softmax(1)),
        SideBranch,
    ],
)
def test_gradients_pass_straight_through_steps(attack, cnn, unmasked, masked):
    result = attack(masked(cnn)).result
    assert result.gradients_from == "straight_through" and result.fooling_rate > unmasked - 0.05


@pytest.mark.parametrize(
    "before",
    [through_numpy, lambda x: (x * 64).int() / 64, lambda x: x + (x * 0).sqrt(), lambda x: x + (2e5 * x).sin() / 500],
)
def test_missing_or_misleading_gradients_lead_to_a_search(attack, cnn, before):
    result = attack(Then(cnn, before), gradients=2000).result
    assert result.gradients_from == "search" and result.has("no_own_gradients")
    assert result.cost.gradient_images == 0 and result.fooling_rate > result.controls.noise + 0.1


def test_a_random_model_keeps_its_gradients(attack, cnn, unmasked):
    torch.manual_seed(0)
    result = attack(Then(cnn, lambda x: x + 0.1 * torch.randn_like(x))).result
    assert result.gradients_from == "model" and result.fooling_rate > unmasked - 0.1


@pytest.mark.parametrize("queries", [1000, 8000])
def test_any_function_is_searched_within_its_queries(attack, cnn, queries):
    asked, phases = [], []

    def remote(images):
        asked.append(len(images))
        phases.append(images.requires_grad)
        return cnn(torch.tensor(np.asarray(images).tolist())).numpy(force=True).tolist()

    result = attack(remote, budget={"queries": queries}).result
    assert 0.9 * queries < result.cost.forward_images <= queries < sum(asked) and not any(phases)
    assert result.gradients_from == "search" and result.provenance.spec["model"] == "remote"
    assert queries == 1000 or result.fooling_rate > max(result.controls.noise, result.controls.pattern) + 0.1


def test_a_function_with_gradients_gives_them(attack, cnn, unmasked):
    result = attack(lambda images: cnn(images)).result
    assert result.gradients_from == "model" and result.fooling_rate > unmasked - 0.05


def test_another_model_can_give_the_gradients(attack, cnn, unmasked):
    shifted = Then(cnn, through_numpy, lambda logits: logits.roll(1, 1))
    result = attack(shifted, labels=(LABELS + 1) % 4, fit_on=cnn).result
    assert result.gradients_from == "fit_on" and result.has("no_own_gradients")
    assert result.clean_accuracy > 0.9 and result.fooling_rate > unmasked - 0.05


def test_a_model_to_fit_on_must_suit(attack, cnn):
    with pytest.raises(SetupError, match="to fit on has no usable gradients"):
        attack(fit_on=Then(cnn, through_numpy))
    with pytest.raises(InputError, match="use models that agree"):
        attack(fit_on=toy.small_cnn(5))


def test_an_int8_model_is_fooled_as_its_float_form_is(cnn, unmasked, tmp_path):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": ((toy.unit(IMAGES[:64]) - 0.5) / 0.25).contiguous().numpy()}])

        def get_next(self):
            return next(self.batches, None)

    file = tmp_path / "int8.onnx"
    quantization.quantize_static(toy.export(cnn, tmp_path / "float.onnx"), file, Calibration(), per_channel=True)
    (folder := tmp_path / "model").mkdir()
    onnx_files.convert(file, folder, Description({"mean": 0.5, "std": 0.25}))
    result = uapforge.attack(folder, IMAGES, LABELS, budget={"gradients": 768}).result
    assert result.gradients_from == "straight_through" and result.fooling_rate > unmasked - 0.05


def test_a_function_may_give_only_its_answer_but_not_as_a_number(attack, cnn):
    with pytest.raises(InputError, match="one-hot"):
        attack(lambda images: cnn(images).argmax(1))
    result = attack(lambda images: torch.eye(4)[cnn(images).argmax(1)], gradients=4000).result
    assert result.gradients_from == "search" and result.fooling_rate > result.controls.noise
