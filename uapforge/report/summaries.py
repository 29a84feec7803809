"""A result of either kind as a sentence, a table and its doubts; and those as Markdown and JUnit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from uapforge.pipelines.checks import Check
from uapforge.report import texts
from uapforge.report.texts import percent
from uapforge.schemas.bodies import Job
from uapforge.schemas.hardening import HardeningResult
from uapforge.schemas.results import Diagnostic, Result
from uapforge.schemas.spec import shown_threat

_COMPARED: dict[str, Callable[[Result], float | None]] = {
    "Fooling rate": lambda result: result.fooling_rate,
    "Accuracy, clean": lambda result: result.clean_accuracy,
    "Accuracy with δ": lambda result: result.perturbed_accuracy,
    "Calibration error": lambda result: result.breakdown.calibration_error,
    "Control: random noise": lambda result: result.controls.noise,
    "Control: best fixed pattern": lambda result: result.controls.pattern,
    "With a δ for each image (PGD), not defended": lambda result: getattr(result.per_image, "fooling_rate", None),
}


@dataclass(frozen=True)
class Summary:
    finding: str
    rows: Sequence[tuple[str, str]]
    diagnostics: Sequence[Diagnostic]


def summary_of(result: Result | HardeningResult) -> Summary:
    if isinstance(result, Result):
        return Summary(texts.finding(result), texts.figures(result), result.diagnostics)
    return Summary(_finding(result), _figures(result), [*result.faults, *result.after.diagnostics])


def _finding(result: HardeningResult) -> str:
    before, after, faults = result.before, result.after, ", ".join(fault.code for fault in result.faults)
    kept = f"{percent(result.changed_answers)} of the clean answers have changed"
    if before.clean_accuracy is not None:
        kept = f"accuracy went from {percent(before.clean_accuracy)} to {percent(after.clean_accuracy)}"
    return (
        f"{'Hardened' if result.hardened else f'Not hardened ({faults})'}: {shown_threat(result.spec)}, a fresh δ "
        f"fools the copy of {result.spec['model']} on {percent(after.fooling_rate)} of {after.images:,} held-out "
        f"images, against {percent(before.fooling_rate)} for the original; {kept}."
    )


def _figures(result: HardeningResult) -> list[tuple[str, str]]:
    pairs = {name: (read(result.before), read(result.after)) for name, read in _COMPARED.items()}
    rows = {name: " → ".join(map(percent, pair)) for name, pair in pairs.items() if pair != (None, None)}
    rows["Fooling rate"] += " (95%: {} to {})".format(*map(percent, result.after.ci95))
    rows["The original's δ on the copy"] = percent(result.transferred_rate)
    rows["Clean answers changed"] = percent(result.changed_answers)
    rows["Training"] = "{gradients:,} gradient images from {images:,}, in {seconds:.0f} s".format(**result.plan)
    for files in result.after.provenance.files.values():
        rows |= {f"SHA-256 of the copy's {file}": sha256 for file, sha256 in files.items()}
    return [*rows.items(), *([("Stored as", result.stored_as)] if result.stored_as else [])]


def job_markdown(result: Result | HardeningResult) -> str:
    summary, escaped = summary_of(result), texts.escaped
    notes = "\n".join(f"- `{d.code}`: {escaped(d.message)} {escaped(d.remedy)}" for d in summary.diagnostics)
    parts = (escaped(summary.finding), texts.table(("Measure", "Value"), summary.rows), notes, texts.CAVEAT)
    return "\n\n".join(filter(None, parts)) + "\n"


def job_junit(job: Job) -> str:
    """Says whether the job gave a result, and any copy has no fault. Judging a rate is the gate's work."""
    ending = job.error.message if job.error else f"the job was {job.status}"
    reason = summary_of(job.result).finding if job.result else ending
    checks = [Check(name="job_ran", verdict="passed" if job.result else "inconclusive", reason=reason)]
    faults = job.result.faults if isinstance(job.result, HardeningResult) else ()
    checks += [Check(name=fault.code, verdict="failed", reason=fault.message) for fault in faults]
    return texts.junit(job.spec["model"], checks)
