import pytest
import timm
import torch
from torch import nn

import uapforge
from testbed import toy
from uapforge.core.attacks.descent import Descent
from uapforge.core.attacks.objective import Objective


@pytest.mark.parametrize("recipe", ["auto", "classic"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_on_a_linear_model_the_known_optimum_is_found(recipe, norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 1))
    weight = model[1].weight.data.normal_().view(3, 8, 8)
    model[1].bias.data.fill_(12 - weight.sum() / 2)
    images = torch.rand(400, 3, 8, 8) * 0.2 + 0.4
    xi = {"linf": 10 / 255, "l2": 1.0}[norm]
    fields = {"recipe": recipe, "stop_at": None, "single_class": True, "budget": {"gradients": 4096}}
    delta = torch.from_numpy(uapforge.attack(model, images, norm=norm, xi=xi, task="single_label", **fields).delta)
    best = -xi * (weight.sign() if norm == "linf" else weight / weight.norm())
    assert (delta - best).abs().max() < (1e-6 if norm == "linf" else 1.5 / 255)


def test_in_a_ball_delta_starts_at_the_centre_and_in_a_box_everywhere(attack, monkeypatch):
    monkeypatch.setattr(
        Descent, "delivered", lambda self: starts.append(self.delta) or self.threat.quantise(self.delta)
    )
    starts = []

    def central_share(**fields):
        attack(gradients=16, tuning={"step_size": 1e-6}, **fields)
        energy = starts[-1] ** 2
        return energy[:, 4:12, 4:12].sum() / energy.sum()

    assert central_share(norm="l2", xi=1.0) > 0.9 and central_share() == pytest.approx(0.25, abs=0.02)


def test_the_curve_never_reports_an_enlarged_delta(attack, monkeypatch):
    gradient, sizes = Objective.gradient, []

    def fooled_only_out_of_bounds(self, delta, batch, step):
        sizes.append(float(delta.abs().max()) * 255 * step.delta_scale)
        direction, losses, margins = gradient(self, delta, batch, step)
        return direction, losses, torch.full_like(margins, 10.001 - sizes[-1])

    monkeypatch.setattr(Objective, "gradient", fooled_only_out_of_bounds)
    curve = attack().curve
    assert max(sizes) > 15 and curve[-1].gradient_images == 768
    assert {point.fooling_rate for point in curve} == {0}


def test_an_early_stop_is_decided_apart_from_the_scored_images(attack):
    outcome = attack(stop_at=0.2, gradients=20_000)
    assert outcome.result.stop_reason == "stop_at" and outcome.result.cost.gradient_images < 5000
    assert outcome.curve[-1].validation_rate >= 0.2
    assert outcome.result.provenance.plan["fitting_images"] + 84 + outcome.result.images == 600


def test_a_batch_that_does_not_fit_is_accumulated_into_the_same_step(attack, cnn):
    class Cramped(nn.Sequential):
        def forward(self, x):
            if len(x) > 5 and x.requires_grad:
                torch.empty(2**58)
            return super().forward(x)

    roomy, cramped = (attack(model, gradients=64, tuning={"update_on_cpu": True}) for model in (cnn, Cramped(cnn)))
    assert cramped.result.has("batch_split") and not roomy.result.has("batch_split")
    assert (cramped.delta == roomy.delta).mean() > 0.99


class Rigid(nn.Sequential):
    """Takes one input size, calls `view`, and branches on values, so it cannot be traced."""

    def forward(self, x):
        assert x.shape[-1] == 128
        return super().forward(x.view(len(x), -1).view(x.shape) if x.sum() < 1e9 else -x)


@pytest.mark.parametrize("rigid", [False, True])
def test_large_images_get_a_tile_on_crops_where_the_model_allows(attack, cnn, rigid):
    outcome = attack(Rigid(cnn) if rigid else cnn, *toy.stripes(120, shape=(128, 128)), gradients=200, xi="16/255")
    plan = outcome.result.provenance.plan
    assert plan["tile"] == 16 and bool(plan["crop"]) != rigid
    assert ("crops" in outcome.result.provenance.fallbacks.get("Rigid", {})) == rigid
    assert outcome.result.fooling_rate > outcome.result.controls.noise + 0.2


def test_a_longer_job_ends_on_whole_images_and_frees_the_tile(attack, cnn):
    images, _ = toy.stripes(200, shape=(128, 128))
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=128, embed_dim=24, depth=1, num_heads=2, num_classes=4)
    vit = toy.rugged(vit, vit.head, images)
    for model, gradients in ((cnn, 2000), (vit, 1000)):
        result = attack(model, images, None, gradients=gradients, xi="16/255").result
        plan = result.provenance.plan
        assert plan["crop"] == plan["tile"] == 0 and result.cost.gradient_images == gradients
        assert result.fooling_rate > result.controls.noise + 0.2


def test_a_model_that_resizes_its_input_gets_no_crops(attack, cnn):
    resizing = toy.Then(cnn, lambda images: nn.functional.interpolate(images, (128, 128)))
    result = attack(resizing, *toy.stripes(120, shape=(128, 128)), gradients=16).result
    assert not result.provenance.plan["crop"] and "resizes" in result.provenance.fallbacks["Then"]["crops"]


def test_a_prior_that_keeps_a_share_is_given_more_images(attack):
    plans = [
        attack(gradients=64, prior={"type": "entropy", "topk_ratio": share}).result.provenance.plan
        for share in (1, 0.5)
    ]
    assert plans[1]["samples"] == 2 * plans[0]["samples"]
