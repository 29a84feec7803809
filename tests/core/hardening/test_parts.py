import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from uapforge.core.hardening import distillation, head, job, muon
from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.pipelines.checks import OUTDONE
from uapforge.schemas.results import Diagnostic


@given(st.integers(1, 24), st.integers(0, 99), st.booleans())
def test_a_step_is_near_the_nearest_orthogonal_matrix(rows, seed, tall):
    matrix = torch.randn(rows, 3 * rows, generator=torch.Generator().manual_seed(seed))
    matrix = (matrix.T if tall else matrix) / matrix.square().mean().sqrt()
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    step = muon.orthogonalised(matrix)
    assert torch.cosine_similarity(step.flatten(), (left @ right).flatten(), 0) > 0.95
    assert step.square().mean().sqrt() == pytest.approx(1, abs=0.35)


def test_the_matched_layers_end_each_third_of_the_blocks():
    images = torch.zeros(2, 3, 32, 32)
    resnet = ARCHITECTURES["cifar_resnet20"](10, 3)
    assert distillation.matched_layers(resnet, images) == ["layer1.2", "layer2.2", "layer3.2"]
    vit = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=6)
    assert distillation.matched_layers(vit, images) == ["blocks.1", "blocks.3", "blocks.5"]
    assert distillation.matched_layers(nn.Sequential(nn.Flatten(), nn.Linear(3072, 2)), images) == []


def test_the_head_makes_up_for_features_that_have_shrunk():
    torch.manual_seed(0)
    original = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).requires_grad_(False)
    student, (seen, unseen) = copy.deepcopy(original), torch.randn(2, 2000, 8)
    student[0].weight *= 0.5
    before = (student(unseen) - original(unseen)).norm()
    head.refit(student, original, seen.split(500))
    assert (student(unseen) - original(unseen)).norm() < before / 10


@pytest.mark.parametrize(
    ("found", "budgets", "reported"),
    [
        ([(0.1, False)], [None], (0.1, False)),
        ([(0.1, True), (0.2, False)], [None, 128], (0.2, False)),
        ([(0.1, True), (0.05, False), (0.08, True)], [None, 128, 256], (0.1, True)),
    ],
)
def test_an_attack_on_the_copy_that_a_control_outdoes_is_run_again_and_the_strongest_counts(
    attack, found, budgets, reported
):
    usual, asked, done = attack(gradients=64).result, [], {}

    def again(budget):
        rate, outdone = found[len(asked)]
        asked.append(budget)
        return usual.model_copy(
            update={"fooling_rate": rate, "diagnostics": [Diagnostic.of(OUTDONE, "", "")] * outdone}
        )

    for _ in range(2):  # the second time as a resumed job, which repeats none
        result = job._with_retries(again, done)
        assert asked == budgets and (result.fooling_rate, result.has(OUTDONE)) == reported
