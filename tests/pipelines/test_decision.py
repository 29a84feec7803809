"""A whole gate with several threats, its record, and a first policy."""

import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from uapforge.errors import InputError, SetupError, parsed
from uapforge.pipelines.checks import Attacks, Run
from uapforge.pipelines.decision import GateSpec, verdict_of
from uapforge.pipelines.gate import decide
from uapforge.pipelines.gating import run_gate
from uapforge.pipelines.policy import Policy
from uapforge.pipelines.suggestion import commented_policy, suggested_policy
from uapforge.report import gates, pages, texts

THREATS = [{"xi": "4/255", "max_fooling_rate": "20%"}, {"processing": {"jpeg_quality": 75}}, {"patch": {"size": 6}}]


@pytest.fixture
def gate(run):
    """`rate` is a function of the spec. Gives the decision, whose `attacks` are in order."""

    def of(policy, rate, earlier=(), **request):
        def attack(spec, _):
            made = run(rate(spec), spec.model, spec.seed, images=spec.max_scored or 2000)
            provenance = made.result.provenance
            hashes = provenance.hashes | {f"model {spec.model}": f"hash-of-{spec.model}"}
            changes = {"spec": spec.model_dump(mode="json"), "hashes": hashes}
            return Run(
                made.result.model_copy(update={"provenance": provenance.model_copy(update=changes)}), made.evidence
            )

        policy = policy | {"spec": {"dataset": "dataset"} | policy.get("spec", {})}
        (checked := parsed(GateSpec, {"model": "new", "policy": policy} | request)).check()
        of.attack = attack
        return run_gate(checked, earlier, attack)

    return of


def test_a_pass_needs_every_threat_in_full_and_each_has_its_own_limit(gate):
    decision = gate({"threats": THREATS, "max_fooling_rate": 0.5}, lambda spec: 0.1)
    assert decision.verdict == "passed" and [check.limit for check in decision.checks] == [0.2, 0.5, 0.5]
    assert [each.name for each in decision.attacks[:3]] == [f"threat-{n}/model-brief" for n in (1, 2, 3)]
    assert sum(each.name.endswith("budget-x2") for each in decision.attacks) == 3
    assert texts.junit("new", decision.checks).count('name="max_fooling_rate ') == 3


def test_a_weakness_under_the_last_threat_is_found_before_any_long_attack(gate):
    decision = gate({"threats": THREATS, "max_fooling_rate": 0.5}, lambda spec: 0.9 if spec.patch else 0.1)
    assert [check.verdict for check in decision.checks] == ["inconclusive", "inconclusive", "failed"]
    assert len(decision.attacks) == 3 and gates.hardening_spec(decision) is None  # which cannot help with a patch


def test_a_failure_outlasts_a_later_job_that_is_cancelled(gate):
    def rate(spec):
        if spec.patch:
            raise SetupError("cancelled")
        return 0.9

    assert gate({"threats": THREATS, "max_fooling_rate": 0.5}, rate).verdict == "failed"
    assert gate({"threats": THREATS[::-1], "max_fooling_rate": 0.5}, rate).verdict == "inconclusive"


def test_earlier_runs_are_compared_under_their_own_threat_and_every_threat_needs_some(gate):
    policy = {"threats": [{"xi": "4/255"}, {"xi": "8/255"}], "max_regression": 0.05}
    gate(policy, rate := lambda spec: 10 * spec.xi, baseline="old")
    threats = Policy(**policy, spec={"dataset": "dataset"}).for_each_threat()
    earlier = [gate.attack(spec, "") for each in threats for spec in each.specs("old")]
    assert gate(policy, rate, earlier, baseline_jobs=["x"]).verdict == "passed"
    assert [c.verdict for c in gate(policy, rate, earlier[:3], baseline_jobs=["x"]).checks] == [
        "passed",
        "inconclusive",
    ]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"spec": {"xi": "10/255"}, "threats": [{"patch": {"size": 6}}], "max_fooling_rate": 0.5}, "go untested"),
        ({"threats": [{"xi": "4/255"}], "min_clean_accuracy": 0.5}, "no limit applies"),
        ({"threats": [{"xi": None}], "max_fooling_rate": 0.5}, "threats.0.xi is empty"),
        ({"threats": [{"max_fooling_rate": None}], "max_fooling_rate": 0.5}, "has no number"),
        ({"threats": [{}, {"xi": 10}], "max_fooling_rate": 0.5}, 'threats.1.xi: .* "10/255"'),
        ({"threats": [{"recipe": "classic"}], "max_fooling_rate": 0.5}, "unknown field"),
    ],
)
def test_a_threat_that_would_not_be_tested_as_written_is_refused(gate, policy, message):
    with pytest.raises(InputError, match=message):
        gate(policy, None)


@given(st.integers(0, 1000))
def test_a_percentage_is_its_share_and_a_policy_survives_being_stored(tenths):
    policy = Policy(threats=[{"xi": "4/255", "max_fooling_rate": f"{tenths / 10}%"}])
    assert policy.threats[0].max_fooling_rate == tenths / 1000
    assert Policy.model_validate_json(policy.model_dump_json()).for_each_threat() == policy.for_each_threat()


@pytest.mark.parametrize("render", [gates.markdown, pages.gate_page])
def test_the_record_stands_alone(gate, render):
    decision = gate({"spec": {"xi": "6/255"}, "max_regression": 0.02}, lambda spec: 0.3, baseline="old")
    text, (check,) = render(decision), decision.checks
    assert (check.limit, round(check.allowance, 3)) == (0.02, 0.024)
    wanted = ["new passed", "at most 2.0%", "2.4 points", "L∞ 6/255", "hash-of-new", "hash-of-old", "600 images"]
    wanted += [f"{decision.decided_at:%Y-%m-%d}", "1,024", "over 3 seeds", "sets no limit on that rate", "Release the"]
    assert [part for part in wanted if part not in text] == []


def test_after_a_failure_the_next_step_is_a_command_and_names_stay_text(gate):
    name, spec = "<b>a; `rm` $(x)", {"xi": "6/255", "processing": {"jpeg_quality": [60, 90]}, "split_seed": 4}
    decision = gate({"spec": spec, "max_fooling_rate": 0.3}, lambda spec: 0.9, model=name)
    assert shlex.split(gates.statement_of(decision).command) == [
        *("uapforge", "harden", "--model", name, "--dataset", "dataset", "--xi", "6/255"),
        *("--set", "processing.jpeg_quality=[60, 90]", "--set", "split_seed=4", "--out", "hardened"),
    ]
    prose = [line for line in gates.markdown(decision).splitlines() if not line.startswith("    ")]
    assert "<b>" not in pages.gate_page(decision) + "".join(prose)


@pytest.mark.parametrize(("rate", "expected"), [(0.1, "passed"), (0.3, "passed"), (0.7, "failed")])
def test_suggested_limits_hold_a_sturdy_model_and_fail_a_weak_one(run, rate, expected):
    results = [run(rate).result]
    policy = parsed(Policy, yaml.safe_load(commented_policy(results)))
    runs = [run(rate + 0.02, seed=1)]
    assert policy == suggested_policy(results) and policy.min_clean_accuracy > 0.8
    assert verdict_of(decide(policy.for_each_threat()[0], Attacks(runs, runs, runs), [])) == expected


def test_the_per_image_rate_is_given_whatever_the_command_calls_the_model(gate):
    """Through a server, the attacks have an upload's name and the decision has the user's path."""
    decision = gate({"max_fooling_rate": 0.5}, lambda spec: 0.1)
    attacks = [each.model_copy(update={"per_image": 0.97}) for each in decision.attacks]
    assert "up to 97.0%" in gates.markdown(decision.model_copy(update={"model": "build/model", "attacks": attacks}))
