"""The gate's decisions, on real results whose figures are then set to the case at hand; and on real attacks."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed import toy
from uapforge.core.attacks.recipes import Plan
from uapforge.errors import InputError, parsed
from uapforge.local.jobs import run_local
from uapforge.pipelines.checks import OUTDONE, Attacks, Run
from uapforge.pipelines.decision import verdict_of
from uapforge.pipelines.gate import decide, judge
from uapforge.pipelines.policy import Policy


def verdict(runs, baseline=(), **limits):
    """As if a doubled budget gave the first run again."""
    return verdict_of(decide(Policy(**limits), Attacks(runs, runs, runs[:1]), baseline))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rate": 0.4}, "passed"),
        ({"rate": 0.6}, "failed"),
        ({"rate": 0.49}, "inconclusive"),
        ({"rate": 0.4, "images": 20}, "inconclusive"),
        ({"rate": 0.1, "noise": 0.7}, "failed"),
        ({"rate": 0.1, "noise": 0.3, "code": "no_better_than_controls"}, "inconclusive"),
        ({"rate": 0.1, "code": "nan_gradients"}, "inconclusive"),
        ({"rate": 0.1, "code": "no_own_gradients"}, "inconclusive"),
        ({"rate": 0.6, "code": "no_own_gradients"}, "failed"),
        ({"rate": 0.1, "code": "overfitted"}, "inconclusive"),
        ({"rate": 0.1, "code": "low_accuracy"}, "inconclusive"),
    ],
)
def test_a_limit_is_decided_on_intervals_and_a_weak_attack_passes_nothing(run, fields, expected):
    assert verdict([run(**fields)], max_fooling_rate=0.5) == expected


@pytest.mark.parametrize(
    ("rates", "expected", "doublings"),
    [
        ((0.3, 0.3), "passed", 1),
        ((0.1, 0.14), "passed", 1),  # it rises, but the limit is far
        ((0.3, 0.36, 0.365), "passed", 2),
        ((0.3, 0.4, 0.6), "failed", 2),
        ((0.2, 0.27, 0.34, 0.41), "inconclusive", 3),
    ],
)
def test_a_pass_waits_until_a_doubled_budget_no_longer_raises_the_rate(run, rates, expected, doublings):
    budgets = []

    @functools.cache
    def attack(spec, name):
        budgets.append(spec.budget.gradients)
        return run(rates[len(list(filter(None, budgets[1:])))])

    (check,) = judge(Policy(spec={"dataset": "d"}, max_fooling_rate=0.5), "model", (), attack)
    assert check.verdict == expected and budgets == [256] + [None] * 3 + [2048, 4096, 8192][:doublings]


def scripted(policy, runs, baseline=()):
    """The checks, and the attacks that were asked for."""
    asked, runs = [], iter(runs)

    @functools.cache
    def attack(spec, name):
        asked.append((name, spec))
        return next(runs)

    return judge(Policy(spec={"dataset": "d"}, **policy), "model", baseline, attack), asked


@pytest.mark.parametrize(("rates", "attacks"), [((0.9,), 1), ((0.55, 0.6), 2), ((0.3, 0.4, 0.6), 3)])
def test_a_gate_ends_at_the_first_attack_that_fails_the_model(run, rates, attacks):
    runs = [run(rates[0], images=100), *map(run, rates[1:])]
    checks, asked = scripted({"max_fooling_rate": 0.5, "max_regression": 0}, runs, "released")
    assert [check.verdict for check in checks] == ["failed", "inconclusive"] and len(asked) == attacks
    assert ("(99.9%: " in checks[0].reason) == (attacks == 1)


@pytest.mark.parametrize(("fooled", "expected"), [(52, "passed"), (63, "inconclusive")])
def test_no_pass_overlooks_a_brief_attack_that_was_over_the_limit(run, fooled, expected):
    brief = run(0, images=100, fooling_rate=fooled / 100)
    (check,), _ = scripted({"max_fooling_rate": 0.5}, [brief, *[run(0.3)] * 4])
    assert check.verdict == expected


@pytest.mark.parametrize("limit", [0.1, 0.3, 0.6])
def test_the_brief_attack_keeps_the_rate_of_false_failures(run, limit):
    """The worst case: every δ is right at the limit, and the brief one fools other images than the rest."""
    random, usual = np.random.default_rng(0), run(0)

    def drawn(images):
        changes = {"fooling_rate": random.binomial(images, limit) / images, "images": images}
        return Run(usual.result.model_copy(update=changes), usual.evidence)

    gates = [scripted({"max_fooling_rate": limit}, [drawn(100), *[drawn(300)] * 6]) for _ in range(1500)]
    failed_after = [len(asked) for (check,), asked in gates if check.verdict == "failed"]
    assert failed_after.count(1) <= 6 and 20 < len(failed_after) < 60


def test_the_doubled_budget_is_beyond_what_a_default_attack_took(run):
    usual = run(0.3)
    longer = run(0.3, cost=usual.result.cost.model_copy(update={"gradient_images": 2056}))
    _, asked = scripted({"max_fooling_rate": 0.5}, [usual, usual, longer, usual, usual])
    assert asked[-1][0] == "model-budget-x4" and asked[-1][1].budget.gradients == 4096


def test_only_the_baselines_runs_may_be_reused(run):
    runs = [run(0.3, weights, seed) for weights in ("new", "old") for seed in range(3)] + [run(0.3)]
    (check,), asked = scripted({"max_regression": 0.05}, runs, "released")
    assert check.verdict == "passed" and [name for name, spec in asked if spec.reuse] == [
        f"baseline-seed{n}" for n in range(3)
    ]


@pytest.mark.parametrize(
    ("retries", "expected"),
    [
        ([None], "passed"),
        ([OUTDONE, None], "passed"),
        ([OUTDONE] * 2, "inconclusive"),
        (["overfitted"], "inconclusive"),
    ],
)
def test_a_seed_that_a_control_outdoes_must_beat_it_with_a_larger_budget(run, retries, expected):
    seeds = [run(0.2, seed=seed, code=OUTDONE if seed == 1 else None) for seed in range(3)]
    again = [run(0.2, seed=1, code=code) for code in retries]
    (check,), asked = scripted({"max_fooling_rate": 0.5}, [run(0.2), *seeds, *again, run(0.2)])
    assert check.verdict == expected and (asked[4][1].seed, asked[4][1].budget.gradients) == (1, 2048)


def test_a_retry_can_fail_the_model_and_a_doubled_attack_must_beat_the_controls_too(run):
    seeds = [run(0.2, seed=seed) for seed in range(3)]
    outdone = run(0.2, code=OUTDONE)
    assert scripted({"max_fooling_rate": 0.5}, [seeds[0], outdone, *seeds[1:], run(0.7)])[0][0].verdict == "failed"
    assert scripted({"max_fooling_rate": 0.5}, [seeds[0], *seeds, *[outdone] * 3])[0][0].verdict == "inconclusive"


def test_the_strongest_seed_counts(run):
    assert verdict([run(0.2), run(0.2), run(0.6)], max_fooling_rate=0.5) == "failed"


@pytest.mark.parametrize(("accuracy", "expected"), [(0.9, "passed"), (0.7, "failed"), (None, "inconclusive")])
@pytest.mark.parametrize("name", ["clean_accuracy", "perturbed_accuracy"])
def test_accuracy_floors(run, name, accuracy, expected):
    assert verdict([run(0.1, **{name: accuracy})], **{f"min_{name}": 0.8}) == expected


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((0.51, 0.49, 0.505), "passed"),
        ((0.3, 0.31, 0.3), "passed"),
        ((0.56, 0.57, 0.56), "failed"),
        ((0.35, 0.5, 0.65), "inconclusive"),
    ],
)
def test_a_regression_is_told_from_seed_noise(run, rates, expected):
    baseline = [run(rate, "old", 10 + seed) for seed, rate in enumerate((0.5, 0.49, 0.51))]
    assert verdict([run(rate, seed=seed) for seed, rate in enumerate(rates)], baseline, max_regression=0) == expected


@settings(max_examples=25)
@given(st.integers(50, 500), st.floats(0.05, 0.95))
def test_a_model_at_its_limit_is_seldom_passed_and_seldom_failed(run, images, limit):
    """Summed over every count of fooled images that could come up."""
    chances = torch.distributions.Binomial(images, torch.tensor(limit)).log_prob(torch.arange(images + 1.0)).exp()
    usual = run(0, images=images)

    def of(fooled):
        result = usual.result.model_copy(update={"fooling_rate": fooled / images})
        return verdict([Run(result, usual.evidence)], max_fooling_rate=limit)

    verdicts = np.array([of(fooled) for fooled in range(images + 1)])
    assert chances[verdicts == "passed"].sum() < 0.04 and chances[verdicts == "failed"].sum() < 0.05
    assert chances[verdicts == "inconclusive"].sum() < 0.985


@settings(max_examples=6)
@given(st.integers(0, 2**20), st.floats(0.2, 0.7), st.floats(-0.1, 0.1), st.floats(0.02, 0.5))
def test_a_regressions_interval_covers_the_true_difference(run, seed, rate, difference, disagreement):
    """Two models find the same 200 images hard, but for a share on which they disagree."""
    random, usual = np.random.default_rng(seed), {name: run(0, name) for name in ("new", "old")}

    def attacked(name, fooled):
        result = usual[name].result.model_copy(update={"fooling_rate": fooled.mean()})
        return [Run(result, usual[name].evidence.model_copy(update={"fooled": "".join(map(str, fooled * 1))}))]

    def covered():
        hardness = random.random(200)
        theirs = np.where(random.random(200) < disagreement, random.random(200), hardness)
        new, old = attacked("new", hardness < rate + difference), attacked("old", theirs < rate)
        (check,) = decide(Policy(max_regression=0), Attacks(new, new), old)
        return check.interval[0] <= difference <= check.interval[1]

    coverage = np.mean([covered() for _ in range(300)])
    assert coverage > 0.91 and (coverage < 0.995 or disagreement < 0.2)  # on few differences it is wide on purpose


def test_a_model_passes_against_itself(run):
    assert verdict([run(0.55, seed=1)], [run(0.5)], max_regression=0) == "passed"


def test_a_baseline_on_other_images_is_not_compared(run):
    other = run(0.9, "old")
    other.result.provenance.hashes["scored"] = "other"
    assert verdict([run(0.5)], [other], max_regression=0) == "inconclusive"


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({}, "could never fail"),
        ({"max_fooling_rate": 50}, "did you mean 50%"),
        ({"max_fooling_rate": 0.5, "spec": {"dataset": "d", "budget": {"seconds": 9}}}, "budget of gradients"),
        ({"max_fooling_rate": 0.5, "spec": {"dataset": "d", "stop_at": 0.1}}, "remove stop_at"),
        ({"max_fooling_rate": None, "min_clean_accuracy": 0.5}, "max_fooling_rate: this limit has no number"),
        ({"max_regression": True}, "max_regression: this limit has no number"),
        ({"max_fooling_rate": 0.5, "spec": {"dataset": "d", "processing": {"resize": None}}}, "resize is empty"),
        ({"min_perturbed_accuracy": 0.5, "spec": {"dataset": "d", "target": 1}}, "a threat without one"),
    ],
)
def test_a_policy_that_cannot_be_trusted_is_refused(policy, message):
    with pytest.raises(InputError, match=message):
        parsed(Policy, policy).specs("model")


def test_nothing_passes_on_the_policys_own_attack_alone(run):
    checks = decide(Policy(max_fooling_rate=0.5, min_clean_accuracy=0.5), Attacks([run(0.1)]), [])
    assert [check.verdict for check in checks] == ["inconclusive", "passed"]


def test_a_limit_above_the_ceiling_says_so(run):
    (check,) = decide(Policy(max_fooling_rate=0.6), Attacks([run(0.45, classes=2)]), [])
    assert "only about 50%" in check.reason


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda provenance: {"spec": provenance.spec | {"xi": 0.1}}, "xi"),
        (lambda provenance: {"hashes": provenance.hashes | {"dataset dataset": "other"}}, "the fitting images"),
        (lambda provenance: {"recipe_version": 0}, "the recipe's version"),
        (lambda provenance: {"hashes": provenance.hashes | {"model Sequential": "third"}}, "different models"),
    ],
)
def test_every_run_of_a_baseline_is_checked(run, change, named):
    first, second = run(0.5, "old"), run(0.9, "old", 1)
    provenance = second.result.provenance.model_copy(update=change(second.result.provenance))
    second = Run(second.result.model_copy(update={"provenance": provenance}), second.evidence)
    (check,) = decide(Policy(max_regression=0.02), Attacks([run(0.5)], [run(0.5)]), [first, second])
    assert check.verdict == "inconclusive" and named in check.reason


@functools.cache
def attacked(spec):
    outcome = run_local(spec)
    return Run(outcome.result, outcome.evidence)


def judged(model, spec, baseline=(), **policy):
    """The checks, and the names of the attacks that were run."""
    names = []

    @functools.cache
    def attack(spec, name):
        names.append(name)
        return attacked(spec)

    return judge(Policy(spec=spec, seeds=1, **policy), str(model), baseline, attack), names


@pytest.mark.parametrize(
    "weakening",
    [
        {"tuning": {"step_size": 1e-6}},
        {"tuning": {"step_size": 0.02}},
        {"recipe": "classic", "prior": {"type": "entropy", "topk_ratio": 0.1}},
        {"seed": 5},
    ],
)
def test_no_weak_attack_passes_a_hardened_model(shared, weakening, monkeypatch):
    """A plain loop fools it 33%. Each policy's own attack stays clear under the limit."""
    monkeypatch.setattr(Plan, "following_progress", lambda plan: plan)  # the default must fail it without doubling
    spec = {"dataset": str(shared / "data/cifar10-train.npz"), "budget": {"gradients": 1024}} | weakening
    model = shared / "models/cifar10-resnet20-hardened"
    (check,), names = judged(model, spec, max_fooling_rate=0.27)
    assert attacked(Policy(spec=spec, max_fooling_rate=0.27).specs(str(model))[0]).result.ci95[1] < 0.27
    assert check.verdict == "failed" and check.value > 0.28 and names[-1].startswith("model-default-seed")


@pytest.fixture(scope="module")
def light_files(tmp_path_factory, cnn):
    folder = tmp_path_factory.mktemp("light")
    return toy.write_onnx(folder / "model", cnn), {"dataset": str(toy.write_npz(folder / "data.npz", 3000))}


@pytest.fixture
def light(light_files, short_default):
    """A model folder whose default attack takes a second, with its spec."""
    return light_files


def test_a_model_passes_once_three_default_attacks_stay_under_the_limit(light):
    model, spec = light
    (check,), names = judged(model, spec | {"xi": "4/255"}, max_fooling_rate=0.5)
    assert check.verdict == "passed" and names[:4] == ["model-brief", "model-seed0", "model-seed1", "model-seed2"]
    assert names[4].startswith("model-budget-x")
    assert "fooled at L∞ 4/255" in check.reason


def test_a_weak_attack_on_both_sides_hides_no_regression(light, tmp_path):
    model, spec = light
    steadier = toy.write_onnx(tmp_path / "steadier", toy.trained(toy.small_cnn, seed=1, steps=400))
    weak = spec | {"xi": "4/255", "budget": {"gradients": 64}, "tuning": {"step_size": 1e-6}}
    forth, back = (
        judged(new, weak, str(old), max_regression=0)[0][0] for new, old in ((model, steadier), (steadier, model))
    )
    assert forth.value == pytest.approx(-back.value) and abs(forth.value) > 0.05
    assert {forth.verdict, back.verdict} == {"passed", "failed"}


def test_a_policy_with_a_target_is_judged_on_the_share_sent_there(light):
    model, spec = light
    spec = spec | {"target": 1, "xi": "16/255", "budget": {"gradients": 1024}}
    (check,), _ = judged(model, spec, max_fooling_rate=0.8)
    result = attacked(Policy(spec=spec, max_fooling_rate=0.8).specs(str(model))[0]).result
    assert result.ci95[1] < 0.8 < result.targeted_success
    assert (check.verdict, check.value) == ("failed", result.targeted_success) and "sent to the target" in check.reason


def test_a_model_can_pass_behind_processing(light):
    model, spec = light
    policy = Policy(
        spec=spec | {"xi": "4/255", "processing": {"bit_depth": 7}, "budget": {"gradients": 1024}}, max_fooling_rate=0.5
    )
    runs = [attacked(policy.specs(str(model))[0])]
    (check,) = decide(policy, Attacks(runs, runs, runs), [])
    assert check.verdict == "passed" and "after reducing to 7 bits" in check.reason


def test_a_policy_cannot_pass_a_model_on_a_search_or_another_models_gradients():
    for weaker in ({"budget": {"queries": 10**6}}, {"fit_on": "other"}):
        policy = Policy(spec={"dataset": "d"} | weaker, max_fooling_rate=0.5)
        assert not any(spec.searches or spec.fit_on for spec in policy.default_specs("model", 4096))


@pytest.mark.parametrize("fields", [{"ignore_labels": True}, {"single_class": True}])
def test_a_policy_that_turns_the_set_ups_checks_off_passes_nothing(light, fields):
    model, spec = light
    if "single_class" in fields:
        spec = {"dataset": spec["dataset"] + "#labels_from=none"}
    (check,), _ = judged(model, spec | fields | {"xi": "4/255", "task": "single_label"}, max_fooling_rate=0.5)
    assert check.verdict == "inconclusive" and "label" in check.reason


def test_a_baseline_that_is_set_up_wrongly_excuses_nothing(run):
    assert verdict([run(0.5)], [run(0.7, "old", code="low_accuracy")], max_regression=0) == "inconclusive"
