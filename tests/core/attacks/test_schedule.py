import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed import toy
from uapforge.core.attacks.schedule import Hyperparameters


@given(st.integers(0, 1000), st.floats(0, 1), st.sampled_from([0, 0.5, 1]))
def test_a_schedule_decays_and_keeps_reporting(number, progress, warm_up):
    def step(number, progress):
        return Hyperparameters("margin", 16, 2, 256, warm_up=warm_up).step(number, progress, 16)

    now, later = step(number, progress), step(number + 4, (1 + progress) / 2)
    assert 0 < later.size <= now.size and 1 <= later.delta_scale <= now.delta_scale
    assert step(number, 0.5).delta_scale == 1  # `late_gain` needs all steps of the second half
    assert any(step(number + ahead, progress).unaltered for ahead in range(4))
    assert warm_up or now.unaltered


@pytest.fixture
def timed(attack, cnn, monkeypatch):
    """Attacks on a clock that only the model moves: by 1 ms an image, and 3 ms with its gradient."""
    now = [0.0]

    def tick(images):
        now[0] += len(images) * (0.003 if images.requires_grad else 0.001)
        return images

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return lambda **budget: attack(toy.Then(cnn, tick), budget=budget).result


@pytest.mark.parametrize("seconds", [2, 6])
def test_a_time_budget_is_used_up_by_a_schedule_that_ends_with_it(timed, seconds, monkeypatch):
    step, sizes = Hyperparameters.step, []
    monkeypatch.setattr(Hyperparameters, "step", lambda *given: (sizes.append(step(*given).size), step(*given))[1])
    cost = timed(seconds=seconds).cost
    assert cost.seconds == pytest.approx(seconds, abs=0.1) and 0.003 * cost.gradient_images > 0.6 * seconds
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < 0.03 * sizes[0]


def test_the_first_limit_to_be_reached_ends_the_job(timed):
    by_gradients, by_clock = timed(seconds=60, gradients=256).cost, timed(seconds=1, gradients=100_000).cost
    assert by_gradients.gradient_images == 256 and by_gradients.seconds < 2
    assert by_clock.gradient_images < 333 and by_clock.seconds == pytest.approx(1, abs=0.1)
