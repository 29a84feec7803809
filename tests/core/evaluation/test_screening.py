import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from testbed import toy
from uapforge.core.evaluation import screening
from uapforge.core.runtime.fast_network import FastNetwork
from uapforge.core.tasks.single_label.task import SingleLabel


def screen(exact, rough):
    """The classes, and how many images the model itself had to see."""
    seen = []

    def confirm(rows):
        seen.extend(rows)
        return exact[rows]

    answers = screening.screened(SingleLabel(None), len(exact), lambda rows: rough[rows], confirm)
    assert len(seen) == len(set(seen))
    return None if answers is None else answers["class"], len(seen)


def logits(seed, classes=10):
    return torch.randn(1000, classes, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 1000), st.sampled_from([2, 10, 100]), st.floats(1e-4, 0.01))
def test_the_answers_are_the_models_own_for_a_part_of_its_work(seed, classes, noise):
    exact = 3 * logits(seed, classes)
    found, seen = screen(exact, exact + noise * logits(seed + 1, classes))
    assert np.array_equal(found, exact.argmax(1)) and seen < 300


def test_the_margin_widens_when_a_later_image_shows_a_larger_error():
    exact = 3 * logits(0)
    rough = exact + logits(1) * torch.where(torch.arange(1000) < 32, 0.01, 0.5)[:, None]
    assert (rough.argmax(1) != exact.argmax(1)).sum() > 50
    assert np.array_equal(screen(exact, rough)[0], exact.argmax(1))


def test_an_overflow_in_the_copy_is_left_to_the_model():
    exact = 3 * logits(0)
    rough = exact.clone()
    rough[500, exact[500].argmin()] = torch.inf
    assert np.array_equal(screen(exact, rough)[0], exact.argmax(1))


def test_a_copy_that_is_too_rough_is_given_up_after_the_first_images():
    assert screen(logits(0), logits(1)) == (None, 32)


@pytest.mark.parametrize("processing", [{}, {"jpeg_quality": (60, 90)}])
def test_a_job_has_the_same_evidence_with_the_screen_as_without(attack, monkeypatch, processing):
    images, labels = toy.stripes(1500)
    fields = {"images": images, "labels": labels, "gradients": 64, "xi": "6/255", "processing": processing}
    used, screened = [], screening.screened
    monkeypatch.setattr(screening, "screened", lambda *given: used.append(screened(*given)) or used[-1])
    with_it = attack(**fields, tuning={"precision": "bfloat16"})
    monkeypatch.setattr(FastNetwork, "screen", lambda self: None)
    without = attack(**fields, tuning={"precision": "bfloat16"})
    assert len(used) == 1 and used[0] is not None
    assert with_it.evidence == without.evidence and with_it.result.breakdown == without.result.breakdown
