"""A gate's record in words, for its Markdown and its page alike."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from uapforge.pipelines.checks import Check
from uapforge.pipelines.decision import Attacked, Decision, TestedModel
from uapforge.pipelines.gate import BRIEF, any_failed
from uapforge.report import texts
from uapforge.report.texts import escaped, percent
from uapforge.schemas.options import Processing
from uapforge.schemas.spec import JobSpec

CHECK_HEADER = ("Check", "Threat", "Verdict", "Limit", "Allowance", "Found")
ATTACK_HEADER = ("Attack", "Threat", "Gradient images", "Scored images", "Rate", "Best control", "Accuracy", "Notes")
_FOR_HARDENING = ("model", "dataset", "eval_dataset", "norm", "xi")
_ALSO_FOR_HARDENING = ("min_psnr", "processing", "holdout", "split_seed", "task", "single_class")


@dataclass(frozen=True)
class Statement:
    finding: str
    tested: list[tuple[str, str]]
    checks: list[tuple[str, ...]]
    explanations: list[tuple[str, str]]
    attacks: list[tuple[str, ...]]
    not_covered: list[str]
    next_step: str
    command: str | None


def statement_of(decision: Decision) -> Statement:
    return Statement(
        finding(decision),
        list(_tested(decision)),
        [_check_row(check) for check in decision.checks],
        _explanations(decision.checks),
        [_attack_row(attack) for attack in decision.attacks],
        list(_not_covered(decision)),
        *_next_step(decision),
    )


def _named(model: TestedModel) -> str:
    return f"{model.name} (version {model.version})" if model.version else model.name


def finding(decision: Decision) -> str:
    model = _named(decision.tested) if decision.tested else decision.model
    verb = "has no verdict from" if decision.verdict == "inconclusive" else decision.verdict
    return f"{model} {verb} the robustness gate: {decision.cause}."


def _tested(decision: Decision) -> Iterator[tuple[str, str]]:
    yield "Date", f"{decision.decided_at:%Y-%m-%d %H:%M} UTC"
    if decision.id:
        yield "Gate", decision.id
    if not decision.tested:
        yield "Model", decision.model
    for role, model in (("Model", decision.tested), ("Baseline", decision.baseline)):
        if model:
            yield role, _named(model)
            hashes = model.files or {"its weights and preprocessing": model.sha256}
            yield from ((f"SHA-256 of {file}", sha256) for file, sha256 in hashes.items())
    for images in decision.datasets:
        version = f" (version {images.version})" if images.version else ""
        yield "Images", f"{images.name}{version}: {texts.understood(images.summary)}; {images.use}"
        if images.upload_sha256:
            yield "SHA-256 of their upload", images.upload_sha256
        yield "SHA-256 of their pixels", images.sha256
    yield from (("Threat", f"One perturbation for all images, {threat}") for threat in decision.threats)
    if decision.software:
        yield "Software", decision.software


def _check_row(check: Check) -> tuple[str, ...]:
    limit = (
        "–" if check.limit is None else f"at {'most' if check.name.startswith('max') else 'least'} {check.limit:.1%}"
    )
    found = percent(check.value)
    if check.interval:
        found += f" ({100 * check.confidence:g}%: {percent(check.interval[0])} to {percent(check.interval[1])})"
    allowance = f"{100 * check.allowance:.1f} points, for seed noise" if check.allowance else "none"
    return check.name, check.threat or "–", check.verdict, limit, allowance, found


def _explanations(checks: Sequence[Check]) -> list[tuple[str, str]]:
    """Checks with the same reason share one."""
    names: dict[str, dict[str, None]] = {}
    for check in checks:
        run = f" The run is {check.attack}." if check.attack else ""
        source = f"{check.source or ''}{run}" * (check.verdict != "inconclusive" or not any_failed(checks))
        names.setdefault(f"{check.reason.rstrip('.')}. {source}".strip(), {})[check.name] = None
    return [(", ".join(each), text) for text, each in names.items()]


def _attack_row(attack: Attacked) -> tuple[str, ...]:
    notes = ["a brief first look"] * attack.name.endswith(BRIEF) + ["from an identical earlier job"] * attack.reused
    notes += ["given by the submitter"] * (attack.name == "baseline-given") + attack.diagnostics
    both = attack.clean_accuracy, attack.perturbed_accuracy
    return (
        attack.name,
        attack.threat,
        f"{attack.gradient_images:,}",
        f"{attack.images:,}",
        percent(attack.rate),
        percent(attack.control),
        "–" if attack.clean_accuracy is None else " → ".join(map(percent, both)),
        ", ".join(notes),
    )


def _not_covered(decision: Decision) -> Iterator[str]:
    specs, names = decision.threats.values(), {check.name for check in decision.checks}
    rates = [each.per_image or 0 for each in decision.attacks if "model-" in each.name]
    seen = f" In these runs, such an attack fooled up to {percent(max(rates))}." if any(rates) else ""
    yield f"An attacker who fits a perturbation to each image.{seen}"
    others = (
        ["a larger bound", "another norm"]
        if any(spec["xi"] for spec in specs)
        else ["a δ added to whole images", "a larger patch"]
    )
    others += ["a printed patch"] if any(spec["patch"] for spec in specs) else ["a patch"]
    yield f"Any threat but those listed, such as {', '.join(others[:-1])} or {others[-1]}."
    if all(Processing(**spec["processing"]).shown() for spec in specs):
        yield "Images that reach the model without the processing that is listed."
    if all(spec["target"] is not None for spec in specs):
        yield "Wrong answers other than the target."
    if not names & {"max_fooling_rate", "min_perturbed_accuracy", "set_up"}:
        yield "How easily the model is fooled: the policy sets no limit on that rate itself."
    yield "Images unlike these, and the same model after it is quantised, converted or trained further."
    yield f"Attacks yet to be found. {texts.CAVEAT}"


def hardening_spec(decision: Decision) -> dict[str, Any] | None:
    """For the first failed threat that hardening can help with."""
    is_onnx = any(file.endswith(".onnx") for file in (decision.tested.files if decision.tested else ()))
    for check in decision.checks:
        spec = decision.threats.get(check.threat or "")
        if spec and check.verdict == "failed" and check.name != "min_clean_accuracy" and not spec["patch"]:
            kept = JobSpec.model_validate(spec).as_typed((*_FOR_HARDENING, *_ALSO_FOR_HARDENING))
            return kept if decision.task == "single_label" and not is_onnx else None
    return None


def _command(spec: dict[str, Any], on_server: bool) -> str:
    words = ["uapforge", "harden"]
    for field, value in spec.items():
        if field in _FOR_HARDENING:
            words += [f"--{field.replace('_', '-')}", str(value)]
        else:
            inner = (
                {f"{field}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {field: value}
            )
            words += [word for path, each in inner.items() for word in ("--set", f"{path}={each}")]
    return shlex.join([*words, "--out", "hardened"]) + ' --url "$UAPFORGE_URL"' * on_server


def _next_step(decision: Decision) -> tuple[str, str | None]:
    failed = {check.name for check in decision.checks if check.verdict == "failed"}
    if decision.verdict == "passed":
        return (
            "Release the very file whose hash is on record. Gate it again after any change to its weights or format.",
            None,
        )
    if not failed:
        return "Do not release on this gate. Mend what the inconclusive checks name, and run it again.", None
    if "min_clean_accuracy" in failed:
        advice = "Check the model's preprocessing and the labels, or train it further."
        return f"{advice} `uapforge harden` does not raise clean accuracy.", None
    if spec := hardening_spec(decision):
        return "Harden a copy of the model, and gate the copy by the same policy.", _command(spec, bool(decision.id))
    needs = "a single-label classifier's PyTorch weights, and a δ that is added to whole images"
    return (
        f"Train the model against the threat that it failed under, and gate it again. `uapforge harden` needs {needs}.",
        None,
    )


def _list(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def markdown(decision: Decision) -> str:
    said = statement_of(decision)
    parts = [
        f"## Robustness gate for {escaped(decision.model)}: {decision.verdict}",
        escaped(said.finding),
        "### Checks",
        texts.table(CHECK_HEADER, said.checks),
        _list([f"**{escaped(name)}**: {escaped(text)}" for name, text in said.explanations]),
        "### Next step",
        said.next_step,
        said.command and f"    {said.command}",
        "### What was tested",
        texts.table(("", ""), said.tested),
        *(("### The attacks", texts.table(ATTACK_HEADER, said.attacks)) if said.attacks else ()),
        "### What a pass does not cover",
        _list([escaped(text) for text in said.not_covered]),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
