"""Each prior steers the draws as the manual says."""

from typing import get_args

import pytest
import timm
import torch
from torch.nn import functional

from testbed import toy
from uapforge.local.jobs import load_local_model
from uapforge.schemas.options import LossName, PriorName

PRIORS = [name for name in get_args(PriorName) if name != "ensemble"]
IMAGES, LABELS = toy.stripes(200)
INPUTS = (toy.unit(IMAGES) - 0.5) / 0.25


@pytest.fixture
def drawn(attack, cnn):
    """δ, and which of `IMAGES` went through a gradient, in order, as the model itself saw them."""

    def run(prior, gradients=1024, **fields):
        seen = []

        def note(inputs):
            if inputs.requires_grad and len(inputs) > 1:  # and not preflight's single image
                seen.append(torch.cdist(inputs.detach().flatten(1), INPUTS.flatten(1)).argmin(1))
            return inputs

        fields = {"recipe": "classic", "stop_at": None, "tuning": {"precision": "float32", "batch_size": 32}} | fields
        model, scored = toy.Then(cnn, note), toy.stripes(40, seed=1)
        outcome = attack(model, IMAGES, LABELS, gradients, eval_images=scored, prior=prior, xi="6/255", **fields)
        return torch.from_numpy(outcome.delta), torch.cat(seen)[:gradients]  # any more are the per-image attack's

    return run


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def margins(network, delta):
    """By how much each image keeps its clean answer under δ."""
    logits, answers = network(INPUTS + delta / 0.25), functional.one_hot(network(INPUTS).argmax(1), 4).bool()
    return logits[answers] - logits.masked_fill(answers, -torch.inf).amax(1)


def distance_to_boundary(network):
    logits, weights = network(INPUTS), network[-1].weight
    top, answers = logits.max(1)
    distances = (top[:, None] - logits) / (weights[answers][:, None] - weights).norm(dim=2)
    return distances.nan_to_num(torch.inf).amin(1)


ORACLES = {
    "entropy": lambda network: entropy(network(INPUTS)),
    "margin": lambda network: network(INPUTS).softmax(1).topk(2).values.diff()[:, 0],
    "confidence": lambda network: -network(INPUTS).softmax(1).amax(1),
    "boundary": lambda network: -distance_to_boundary(network),
}


@pytest.mark.parametrize("prior", ORACLES)
@pytest.mark.parametrize("weighting", ["sampling", "gradient"])
def test_draws_come_from_the_top_quarter_by_the_priors_own_score(drawn, cnn, prior, weighting):
    _, ids = drawn({"type": prior, "weighting": weighting})
    assert set(ids.tolist()) == set(ORACLES[prior](cnn).topk(50).indices.tolist())


def test_the_ensemble_prior_goes_by_the_mean_entropy_of_its_models(drawn, cnn, toy_model):
    _, ids = drawn({"type": "ensemble", "models": [str(toy_model)]})
    both = entropy(cnn(INPUTS)) + entropy(load_local_model(str(toy_model)).reference(toy.unit(IMAGES)))
    assert set(ids.tolist()) == set(both.topk(50).indices.tolist()) != set(ORACLES["entropy"](cnn).topk(50)[1].tolist())


def test_draws_are_in_proportion_to_the_scores(drawn, cnn):
    _, ids = drawn({"type": "entropy", "topk_ratio": 1, "weight_cap": 1000}, 4096)
    scores = entropy(cnn(INPUTS)).detach()
    expected = 4096 * scores / scores.sum()
    assert ((ids.bincount(minlength=200) - expected).abs() < 5 * expected.sqrt() + 2).all()
    assert expected.max() > 3 * expected.mean()


def test_dropout_finds_the_images_that_the_model_is_unsure_of(drawn, cnn):
    _, ids = drawn({"type": "mc_dropout"})
    assert entropy(cnn(INPUTS))[ids].median() > entropy(cnn(INPUTS)).quantile(0.7)


@pytest.mark.parametrize("prior", ["history", "hybrid"])
def test_history_draws_the_images_that_are_not_yet_fooled(drawn, cnn, prior):
    delta, ids = drawn({"type": prior, "topk_ratio": 1}, 4096)
    fooled = (margins(cnn, delta) < 0).float()
    assert fooled.mean() > 0.1 and fooled[ids[-1024:]].mean() < fooled.mean() / 2


def test_the_surrogate_draws_the_images_that_delta_leaves_near_the_boundary(drawn, cnn):
    delta, ids = drawn({"type": "surrogate"}, 4096)
    distances = margins(cnn, delta).abs()
    assert distances[ids[-1024:]].mean() < distances.mean() / 2


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(
    "options", [{}, {"topk_ratio": 0.5, "refresh_every": 16, "subset": 200, "weighting": "gradient", "weight_cap": 3}]
)
def test_every_prior_takes_every_option(attack, prior, options):
    result = attack(prior={"type": prior, "passes": 3} | options, smoke=True).result
    assert result.fooling_rate > result.controls.noise + 0.1
    assert result.loss_fell and not result.has("prior_uninformative")


def test_a_priors_own_passes_are_counted(attack):
    costs = [attack(prior={"type": name, "passes": 4}).result for name in ("entropy", "mc_dropout")]
    samples = costs[0].provenance.plan["samples"]
    assert costs[1].cost.forward_images - costs[0].cost.forward_images > 3 * samples


@pytest.mark.parametrize("prior", ["boundary", "mc_dropout"])
def test_layer_priors_rank_images_on_a_vit(attack, prior):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1, "num_heads": 2, "num_classes": 4}
    torch.manual_seed(0)
    vit = timm.create_model("vit_tiny_patch16_224", **shape)
    result = attack(toy.rugged(vit, vit.head), labels=None, prior={"type": prior, "passes": 4}).result
    assert result.fooling_rate > result.controls.noise
    assert not result.has("prior_uninformative")


def test_several_models_and_the_ensemble_prior(attack, toy_model):
    result = attack(extra_models=[str(toy_model)], prior="ensemble", gradients=2048).result
    assert result.extra_models[str(toy_model)] > 0.3 and result.fooling_rate > 0.3
    assert result.cost.gradient_images == 2048


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_few_classes_work_with_every_prior_and_loss(attack, outputs, classes):
    model, data = toy.trained(lambda: toy.small_cnn(outputs), classes), toy.stripes(300, classes=classes)
    choices = [{"prior": {"type": name, "passes": 2}} for name in PRIORS]
    choices += [{"tuning": {"loss": name}} for name in get_args(LossName)]
    for fields in choices:
        result = attack(model, *data, gradients=512, xi="20/255", **fields).result
        assert result.fooling_rate > result.controls.noise + 0.1, fields
