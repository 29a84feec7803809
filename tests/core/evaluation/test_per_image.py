import pytest
import torch
from torch import nn

import uapforge
from uapforge.report import texts


@pytest.mark.parametrize(("norm", "xi"), [("linf", 2 / 255), ("l2", 0.15)])
def test_on_a_linear_model_it_fools_the_images_within_reach_on_both_sides(norm, xi):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 1))
    weight = model[1].weight.data.normal_()
    model[1].bias.data.fill_(-weight.sum() / 2)
    images = (torch.rand(464, 3, 8, 8) * 100 + 78).round() / 255
    fields = {"norm": norm, "xi": xi, "task": "single_label", "budget": {"gradients": 512}}
    result = uapforge.attack(model, images[64:], eval_images=images[:64], **fields).result
    within_reach = (model(images[:64]).abs() < xi * weight.norm(1 if norm == "linf" else 2)).float().mean()
    assert result.per_image.fooling_rate == pytest.approx(float(within_reach), abs=0.05)
    assert result.per_image.fooling_rate > result.fooling_rate + 0.1 and "each image" in texts.finding(result)


def test_a_model_that_is_mostly_fooled_is_spared_it(attack):
    result = attack(xi="16/255").result
    assert result.fooling_rate > 0.5 and result.per_image is None
