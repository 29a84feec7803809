from typing import get_args

import numpy as np
import pytest
import timm
import torch
from torch import nn

import uapforge
from testbed import toy
from uapforge.core.inputs import Inputs
from uapforge.core.job import run_job
from uapforge.core.objective import Objective
from uapforge.core.watcher import Watcher
from uapforge.local.jobs import locate
from uapforge.schemas.options import LossName, PriorName
from uapforge.schemas.spec import JobSpec
from uapforge.settings import Settings

PRIORS = [name for name in get_args(PriorName) if name != "ensemble"]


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


def test_in_a_ball_delta_starts_at_the_centre_and_in_a_box_everywhere(attack):
    def central_share(**fields):
        energy = attack(gradients=16, **fields).delta ** 2
        return energy[:, 4:12, 4:12].sum() / energy.sum()

    assert central_share(norm="l2", xi=1.0) > 0.9 and central_share() == pytest.approx(0.25, abs=0.02)


def test_the_rate_is_that_of_plain_pytorch_on_8_bit_images(attack, cnn):
    images, labels = toy.stripes(300, seed=5)
    outcome = attack(eval_images=(images, labels))
    clean = toy.unit(images)
    saved = ((clean + torch.from_numpy(outcome.delta)).clamp(0, 1) * 255).round() / 255
    before, after = (cnn((x - 0.5) / 0.25).argmax(1).numpy() for x in (clean, saved))
    result = outcome.result
    assert result.fooling_rate == (before != after).mean() > result.controls.noise + 0.2
    assert (result.clean_accuracy, result.perturbed_accuracy) == ((before == labels).mean(), (after == labels).mean())
    assert result.psnr_db == pytest.approx(-10 * np.log10((saved - clean).square().mean().item()), abs=1e-3)
    assert result.cost.gradient_images == 768
    assert sum(row.images * row.rate for row in result.breakdown.by_class) == pytest.approx((before != after).sum())


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(
    "options", [{}, {"topk_ratio": 0.5, "refresh_every": 16, "subset": 200, "weighting": "gradient", "weight_cap": 3}]
)
def test_every_prior_beats_noise_with_every_option(attack, prior, options):
    result = attack(prior={"type": prior, "passes": 3} | options, smoke=True).result
    assert result.fooling_rate > result.controls.noise + 0.1
    assert result.loss_fell


def test_a_priors_own_passes_are_counted(attack):
    costs = [attack(prior={"type": name, "passes": 4}).result for name in ("entropy", "mc_dropout")]
    views = costs[0].provenance.plan["views"]
    assert costs[1].cost.forward_images - costs[0].cost.forward_images > 3 * views


@pytest.mark.parametrize("prior", ["boundary", "mc_dropout"])
def test_layer_priors_rank_images_on_a_vit(attack, prior):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2, "num_classes": 4}
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", **shape)
    result = attack(toy.rugged(vit, vit.head), labels=None, prior={"type": prior, "passes": 4}).result
    assert result.fooling_rate > result.controls.noise
    assert not result.has("prior_uninformative")


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_few_classes_work_with_every_prior_and_loss(attack, outputs, classes):
    model, data = toy.trained(lambda: toy.small_cnn(outputs), classes), toy.stripes(300, classes=classes)
    choices = [{"prior": {"type": name, "passes": 2}} for name in PRIORS]
    choices += [{"tuning": {"loss": name}} for name in get_args(LossName)]
    for fields in choices:
        result = attack(model, *data, gradients=512, xi="20/255", **fields).result
        assert result.fooling_rate > result.controls.noise + 0.1, fields


def test_one_seed_repeats_exactly_and_another_differs(attack):
    first, again, other = (attack(seed=seed) for seed in (3, 3, 4))
    assert np.array_equal(first.delta, again.delta) and not np.array_equal(first.delta, other.delta)
    assert first.result.provenance.hashes["scored"] == other.result.provenance.hashes["scored"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"prior": "surrogate", "validate_every": 200},
        {"recipe": "classic", "stop_at": 1.0},
        {"recipe": "transfer"},
        {"budget": {"gradients": 8000}},  # with a race
    ],
)
def test_a_resumed_job_ends_with_the_same_delta(toy_model, toy_data, fields):
    class Keeper(Watcher):
        def __init__(self):
            self.checkpoints = []

        def resumable(self, step, checkpoint):
            self.checkpoints.append(checkpoint())

    def run(watcher, checkpoint=None):
        load = lambda: Inputs().load_missing(spec, locate, cache)  # noqa: E731
        return run_job(spec, load, cache, torch.device("cpu"), watcher, checkpoint)

    spec = JobSpec(model=str(toy_model), dataset=str(toy_data), **{"budget": {"gradients": 768}} | fields)
    cache, keeper = Settings().cache(), Keeper()
    whole = run(keeper)
    resumed = run(Watcher(), keeper.checkpoints[len(keeper.checkpoints) // 2])
    assert np.array_equal(whole.delta, resumed.delta)
    assert [p.loss for p in whole.curve] == [p.loss for p in resumed.curve]
    assert whole.result.cost.forward_images == resumed.result.cost.forward_images


def test_the_curve_never_reports_an_oversized_delta(attack, monkeypatch):
    gradient, sizes = Objective.gradient, []

    def fooled_only_out_of_bounds(self, delta, *rest):
        sizes.append(float(delta.abs().max()) * 255)
        direction, losses, margins, growth = gradient(self, delta, *rest)
        return direction, losses, torch.full_like(margins, 10.001 - sizes[-1]), growth

    monkeypatch.setattr(Objective, "gradient", fooled_only_out_of_bounds)
    curve = attack().curve
    assert max(sizes) > 15 and curve[-1].gradient_images == 768
    assert {point.fooling_rate for point in curve} == {0}


def test_a_psnr_floor_holds_on_the_scored_images(attack):
    result = attack(min_psnr=33).result
    assert 33 <= result.psnr_db < 33.3 and result.linf <= 10 / 255


def test_a_targeted_delta_pushes_toward_its_class(attack):
    result = attack(target="rising", class_names=toy.CLASSES, xi="24/255").result
    assert result.targeted_success > 0.7
    assert result.breakdown.pushed_toward[0].name == "rising"


def test_an_early_stop_is_decided_apart_from_the_scored_images(attack):
    outcome = attack(stop_at=0.2, gradients=20_000)
    assert outcome.result.stop_reason == "stop_at" and outcome.result.cost.gradient_images < 5000
    assert outcome.curve[-1].validation_rate >= 0.2
    assert outcome.result.provenance.plan["fitting_images"] + 84 + outcome.result.images == 600


def test_several_models_and_the_ensemble_prior(attack, toy_model):
    result = attack(extra_models=[str(toy_model)], prior="ensemble", gradients=2048).result
    assert result.extra_models[str(toy_model)] > 0.3 and result.fooling_rate > 0.3
    assert result.cost.gradient_images == 2048


def test_a_job_can_start_from_a_stored_delta(attack):
    strong = attack(gradients=2048)
    continued = attack(start_from=strong.delta, gradients=16).result
    assert continued.fooling_rate > strong.result.fooling_rate - 0.1


def test_a_data_free_job_scores_real_images_or_says_that_it_has_none(attack):
    result = attack(data_free=True, xi="24/255").result
    assert result.images == 600 and result.fooling_rate > result.controls.noise
    alone = attack(images=None, labels=None, data_free=True, input_size=(3, 16, 16)).result
    assert alone.scored_on == "synthetic" and alone.has("scored_on_synthetic")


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
    assert outcome.result.fooling_rate > outcome.result.controls.noise + 0.2


def test_a_longer_job_ends_on_whole_images_and_frees_a_transformers_tile(attack, cnn):
    images, _ = toy.stripes(200, shape=(128, 128))
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", img_size=128, embed_dim=24, depth=1, num_heads=2, num_classes=4)
    vit = toy.rugged(vit, vit.head, images)
    for model, gradients, tiles in ((cnn, 2000, (64, 128)), (vit, 1000, (0,))):
        result = attack(model, images, None, gradients=gradients, xi="16/255").result
        plan = result.provenance.plan
        assert plan["crop"] == 0 and plan["tile"] in tiles and result.cost.gradient_images == gradients
        assert result.fooling_rate > result.controls.noise + 0.2


def test_one_channel_and_non_square_inputs_work(attack):
    model = toy.trained(lambda: toy.small_cnn(channels=1), channels=1, shape=(12, 20))
    images, labels = toy.stripes(400, shape=(12, 20))
    outcome = attack(model, images[..., 0], labels, xi="16/255")
    assert outcome.delta.shape == (1, 12, 20) and outcome.result.fooling_rate > 0.3


def test_bfloat16_fits_but_float32_scores(attack):
    halved, plain = attack(tuning={"precision": "bfloat16"}, gradients=256).result, attack(gradients=256).result
    assert halved.provenance.plan["precision"] == "bfloat16"
    assert halved.breakdown.calibration_error == plain.breakdown.calibration_error
    assert halved.fooling_rate > halved.controls.noise + 0.1


def test_a_time_budget_alone_ends_the_job(attack):
    result = attack(budget={"seconds": 0.5}).result
    assert result.stop_reason == "budget" and result.cost.gradient_images > 0


def test_tensors_datasets_and_loaders_give_the_same_delta(attack):
    images, labels = toy.stripes(600)
    dataset = torch.utils.data.TensorDataset(toy.unit(images), torch.from_numpy(labels))
    sources = (dataset, torch.utils.data.DataLoader(dataset, 64, shuffle=True))
    expected = attack(gradients=128)
    for source in sources:
        outcome = attack(images=source, labels=None, gradients=128)
        assert np.array_equal(outcome.delta, expected.delta)
        assert outcome.result.clean_accuracy == expected.result.clean_accuracy
