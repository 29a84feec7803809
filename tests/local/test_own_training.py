import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import uapforge
from testbed import toy
from uapforge.errors import InputError


def test_three_lines_harden_a_loop_of_ones_own(cnn, attack):
    images, labels = toy.stripes(1024, seed=3, contrast=(12, 16))
    inputs, labels, rates = (toy.unit(images) - 0.5) / 0.25, torch.from_numpy(labels), []
    for pool in (None, uapforge.PerturbationPool(mean=0.5, std=0.25, xi="6/255")):
        torch.manual_seed(0)
        model = toy.brittle(cnn)
        optimizer = torch.optim.Adam(model.parameters(), 0.001)
        for rows in torch.randint(len(inputs), (300, 32)):
            optimizer.zero_grad()
            batch = pool.perturb(inputs[rows]) if pool else inputs[rows]
            functional.cross_entropy(model(batch), labels[rows]).backward()
            optimizer.step()
            pool and pool.step()
        rates.append(attack(model, *toy.stripes(600, contrast=(12, 16)), 2048, xi="6/255").result.fooling_rate)
    assert rates[1] < rates[0] * 0.75


@given(
    st.integers(1, 9), st.sampled_from([1, 3]), st.integers(1, 70), st.sampled_from(["linf", "l2"]), st.integers(0, 9)
)
def test_every_image_stays_in_its_place_and_within_the_bound(count, channels, side, norm, seed):
    pool, xi = uapforge.PerturbationPool(norm=norm, xi=8 / 255, seed=seed), 8 / 255
    images = torch.rand(count, channels, side, 8, generator=torch.Generator().manual_seed(seed))
    for _ in range(3):
        perturbed = pool.perturb(images)
        size = torch.linalg.vector_norm((perturbed - images).flatten(1), 2 if norm == "l2" else torch.inf, 1)
        assert size.max() <= xi * (1.3 if norm == "l2" else 1.001)  # a tile that does not divide the image is cut
        assert perturbed.min() >= 0 and perturbed.max() <= 1
        perturbed.square().sum().backward()
        pool.step()


def test_mistakes_are_named():
    with pytest.raises(InputError, match="give the mean and std"):
        uapforge.PerturbationPool().perturb(torch.randn(4, 3, 8, 8))
    with pytest.raises(InputError, match="after backward"):
        uapforge.PerturbationPool().step()
    with pytest.raises(InputError, match="did you mean"):
        uapforge.PerturbationPool(xi=8)
    with pytest.raises(InputError, match="not eps"):
        uapforge.PerturbationPool(eps=0.1)
