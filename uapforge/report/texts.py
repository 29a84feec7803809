"""Findings as sentences, Markdown and JUnit."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any
from xml.etree import ElementTree

from uapforge.errors import printable, sample_of
from uapforge.pipelines.checks import Check
from uapforge.pipelines.sweeps import SIZE, Sweep, shown_value
from uapforge.schemas.bodies import ListedJob
from uapforge.schemas.fields import shown_xi
from uapforge.schemas.options import Processing
from uapforge.schemas.results import GradientSource, Result, ScoredOn
from uapforge.schemas.tasks import TaskName

CAVEAT = (
    "A fooling rate is a lower bound on weakness, not a proof of robustness: "
    "a stronger attack or a larger budget may fool more."
)
SIMULATION = "This is a simulation on digital images, not a test in print."
IMAGES: dict[ScoredOn | None, str] = {
    "held_out": "held-out images",
    "synthetic": "synthetic images",
    "dataset": "images",
    None: "images",
}
_ACCURACY: dict[TaskName, str] = {
    "single_label": "Accuracy",
    "multi_label": "All tags right",
    "embedding": "Nearest-neighbour accuracy",
}
_GRADIENTS: dict[GradientSource | None, str] = {
    "straight_through": "passed straight through the model's rounding",
    "fit_on": "from {fit_on}",
    "search": "none: δ was found by forward passes alone",
}


def percent(rate: float | None) -> str:
    return "–" if rate is None else f"{rate:.1%}"


def finding(result: Result) -> str:
    spec, controls, is_partial = result.provenance.spec, result.controls, result.has("partial_perturbation")
    images = f"{result.images:,} {IMAGES[result.scored_on]} {Processing(**spec['processing']).shown()}".strip()
    images += ", including some that it was fitted on" * result.has("scored_on_fitting_images")
    if patch := result.patch:
        delta = f"One {'partial ' * is_partial}{patch.shown()}{',' * (',' in patch.shown())}"
        control = f"a grey patch fools {percent(controls.pattern)}, and one of noise {percent(controls.noise)}"
    else:
        size = f"L∞ {shown_xi(result.linf or 0)}" if spec["norm"] == "linf" else f"L2 {result.l2:.3g}"
        delta = f"One {'partial ' * is_partial}δ of {size}"
        control = f"random noise of that size changes {percent(controls.noise)}"
    sent = "" if result.targeted_success is None else f", and {_sent(result)}"
    found = f"{delta} {_changes(result)} on {percent(result.fooling_rate)} of {images}{sent}; {control}."
    if each := result.per_image:
        found += f" A {'patch' if patch else 'δ'} fitted to each image changes {percent(each.fooling_rate)}."
    return f"{found} {SIMULATION}" if patch else found


def _changes(result: Result) -> str:
    model = result.provenance.spec["model"]
    if not (found := result.retrieval):
        return f"changes the {'tags' if result.tagging else 'answer'} of {model}"
    if found.threshold is None:
        return f"keeps {model} from finding the image itself first, in a gallery of {found.gallery:,},"
    return f"keeps {model} from matching the image itself, at a cosine of {found.threshold:g},"


def _sent(result: Result) -> str:
    spec, rate = result.provenance.spec, percent(result.targeted_success)
    if not result.tagging:
        return f"sends {rate} to class {spec['target']}"
    change, state = ("adds", "lack") if spec["target_present"] else ("removes", "have")
    return f"{change} the tag {spec['target']} on {rate} of those that {state} it"


def listed_rate(job: ListedJob) -> str:
    """To stand beside the job's `threat`."""
    if not job.result:
        return ""
    if job.hardens:
        after = "not hardened" if (rate := job.result.hardened_rate) is None else f"{percent(rate)} once hardened"
        return f"{percent(job.result.fooling_rate)}, {after}"
    caveat = "by a partial δ" * ("partial_perturbation" in job.result.diagnostics)
    sent = "" if job.result.targeted_success is None else f"({percent(job.result.targeted_success)} sent to the target)"
    return " ".join(filter(None, (percent(job.result.fooling_rate), sent, caveat)))


def understood(summary: dict[str, Any]) -> str:
    """Of a dataset."""
    parts = [f"{summary['images']:,} images"]
    parts += [f"split {summary['split']}"] if "split" in summary else []
    source = (
        " from " + re.sub(r"^folders:\d+$", "folder names", summary["labels_from"]) if "labels_from" in summary else ""
    )
    parts.append(f"{summary['classes']:,} classes{source}" if summary["classes"] else "no labels")
    names = [entry["name"] for entry in summary["unused"]]
    return ", ".join(parts) + (f"; not used: {sample_of(names)}" if names else "")


def figures(result: Result) -> list[tuple[str, str]]:
    controls, cost, (low, high) = result.controls, result.cost, result.ci95
    spec = result.provenance.spec
    processing = Processing(**spec["processing"]).shown()
    rate = f"{percent(result.fooling_rate)} (95%: {percent(low)} to {percent(high)}) {processing}"
    rows = [("Fooling rate", rate.strip())]
    rows += [(f"Fooling rate on {name}", percent(rate)) for name, rate in result.extra_models.items()]
    if result.targeted_success is not None:
        goal = ("Tag added" if spec["target_present"] else "Tag removed") if result.tagging else "Sent to the target"
        rows.append((f"{goal}, {spec['target']}", percent(result.targeted_success)))
    noise = f"{percent(controls.noise)} of {controls.images:,} images"
    if result.patch:
        rows += [("Control: a patch of noise", noise), ("Control: a grey patch", percent(controls.pattern))]
    else:
        best = f"{percent(controls.pattern)} ({controls.pattern_name})"
        rows += [("Control: random noise", noise), ("Control: best fixed pattern", best)]
    if controls.self_flip:
        rows.append(("Control: no δ at all", percent(controls.self_flip)))
    if each := result.per_image:
        rows.append(("With a δ for each image (PGD)", f"{percent(each.fooling_rate)} of {each.images} images"))
    rows += _of_task(result)
    if patch := result.patch:
        size = f"{patch.size} px, {percent(result.patch_area)} of the image"
    else:
        size = f"L∞ {shown_xi(result.linf or 0)}, L2 {result.l2:.3g}"
    rows.append(("Size of δ", f"{size}, PSNR {result.psnr_db:.1f} dB"))
    if result.provenance.spec["smoke"]:
        rows.append(("The loss falls", "yes" if result.loss_fell else "no"))
    if way := _GRADIENTS.get(result.gradients_from):
        rows.append(("Gradients", way.format(**result.provenance.spec)))
    if result.stop_reason != "evaluated":
        work = f"{cost.gradient_images:,} gradient and {cost.forward_images:,} forward images"
        rows.append(("Cost", f"{work} in {cost.seconds:.1f} s"))
    return rows + _inputs(result)


def _of_task(result: Result) -> list[tuple[str, str]]:
    rows = []
    if result.clean_accuracy is not None:
        both = f"{percent(result.clean_accuracy)} → {percent(result.perturbed_accuracy)}"
        both += f" of {result.accuracy_images:,} images whose label another has" if result.retrieval else ""
        rows.append((f"{_ACCURACY[result.task]}, clean → with δ", both))
    if (tagging := result.tagging) and (before := tagging.clean_f1) and (after := tagging.perturbed_f1):
        both = f"{before.micro:.3f} → {after.micro:.3f} (mean over tags: {before.macro:.3f} → {after.macro:.3f})"
        rows.append(("F1, clean → with δ", both))
    if found := result.retrieval:
        rows.append(("Gallery", f"{found.gallery:,} embeddings of {found.dimensions:,} numbers"))
        spreads = {
            "Cosine with δ to its own clean one": found.to_own,
            "Clean cosine to the nearest other": found.to_nearest,
            "Clean cosine to any other": found.to_others,
        }
        rows += [(name, f"{s.median:.2f} (90%: {s.low:.2f} to {s.high:.2f})") for name, s in spreads.items() if s]
    return rows


def _inputs(result: Result) -> list[tuple[str, str]]:
    provenance, rows = result.provenance, []
    if (source := result.perturbation) and source.models:
        scored = source.processing.shown()
        job = f"{'a job' if source.finished else 'an unfinished job'} on {', '.join(source.models)}"
        rows.append(("The stored δ is from", job + (scored and f", scored {scored}")))
    for field, title in (("dataset", "Dataset"), ("eval_dataset", "Scored dataset")):
        if summary := provenance.datasets.get(provenance.spec[field]):
            rows.append((title, understood(summary)))
    return rows + [
        (f"SHA-256 of {file}", sha256) for files in provenance.files.values() for file, sha256 in files.items()
    ]


def sweep_finding(sweep: Sweep) -> str:
    if sweep.status != "succeeded":
        done = sum(len(cell.rates) for cell in sweep.cells)
        return f"The sweep's status is {sweep.status}: {done} of {sweep.jobs} jobs have a result."
    sentence = {"robustness": _smallest_bound, "transfer": _transfer, "grid": _best_cells}[sweep.request.form]
    doubts = sorted({code for cell in sweep.cells for code in cell.diagnostics})
    varied = any(path.startswith("processing") for path in sweep.request.grid)  # and so in each cell's label
    processing = "" if varied else Processing(**sweep.request.spec.get("processing") or {}).shown()
    scored = f" Scored on {scored_images(sweep)} {processing}".rstrip()
    scored += f", with δ held to {floor} dB" if (floor := sweep.request.spec.get("min_psnr")) else ""
    paths = (sweep.request.bound, *sweep.request.grid, *(key for key, given in sweep.request.spec.items() if given))
    scored += f". {SIMULATION[:-1]}" * any(path.startswith("patch") for path in paths)
    return sentence(sweep) + f"{scored}." + (f" Some jobs have diagnostics: {', '.join(doubts)}." if doubts else "")


def scored_images(sweep: Sweep) -> str:
    places = {cell.scored_on for cell in sweep.cells if cell.rates}
    if len(places) > 1:
        return "images that differ by cell"
    return "images not known to be held out" if places == {"dataset"} else IMAGES[next(iter(places), None)]


def _smallest_bound(sweep: Sweep) -> str:
    best = max(sweep.cells, key=lambda cell: cell.attacked_rate or 0)
    goal = "sends half the images to the target" if best.targeted_success is not None else "fools half the images"
    if best.half < 0.495:
        goal = f"fools {best.half:.0%} of the images, half the ceiling for {best.classes} classes,"
    path = sweep.request.bound
    shown = partial(shown_value, path, norm=sweep.request.spec.get("norm"))
    bound, enough = ("patch", sweep.size_for_half) if path == SIZE else ("ξ", sweep.xi_for_half)
    if enough is not None:
        return f"The smallest {bound} tried that {goal} is {shown(enough)}."
    most = f"the most is {percent(best.attacked_rate)}, at {shown(best.values[path])}"
    return f"No {bound} tried, up to {shown(sweep.cells[-1].values[path])}, {goal.rstrip(',')}; {most}."


def _transfer(sweep: Sweep) -> str:
    crossed = [cell for cell in sweep.cells if cell.values["model"] != cell.values["scored_on"]]
    rates = [cell.attacked_rate or 0 for cell in crossed]
    verb = "fools" if crossed[0].targeted_success is None else "sends to the target"
    return f"A δ fitted on one model {verb} {percent(min(rates))} to {percent(max(rates))} on the others."


def _best_cells(sweep: Sweep) -> str:
    best = max(sweep.cells, key=lambda cell: cell.mean or 0)
    sentence = f"The highest mean fooling rate is {percent(best.mean)}, for {best.label}."
    if targeted := [cell for cell in sweep.cells if cell.targeted_success is not None]:
        best = max(targeted, key=lambda cell: cell.targeted_success or 0)
        return f"The most sent to a target is {percent(best.targeted_success)}, for {best.label}. {sentence}"
    return sentence


def sweep_rows(sweep: Sweep) -> list[list[str]]:
    """A table for a terminal, without the columns that would be empty."""
    rows = [
        [
            cell.label,
            percent(cell.mean),
            percent(cell.spread),
            "" if cell.targeted_success is None else percent(cell.targeted_success),
            IMAGES[cell.scored_on] if cell.rates else "",
            "; ".join(cell.errors + cell.diagnostics),
        ]
        for cell in sweep.cells
    ]
    header = ["CELL", "FOOLED", "SPREAD", "TO THE TARGET", "SCORED ON", "NOTES"]
    kept = [any(column) for column in zip(*rows, strict=True)]
    return [list(compress(row, kept)) for row in (header, *rows)]


def escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#!&~@$]|:(?![\s\d])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def junit(suite_name: str, checks: Sequence[Check]) -> str:
    """An inconclusive check is an error, not a skip: CI systems show a skip as green."""
    verdicts = [check.verdict for check in checks]
    counts = {
        "tests": len(checks),
        "failures": verdicts.count("failed"),
        "errors": verdicts.count("inconclusive"),
    }
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", {k: str(n) for k, n in counts.items()}, name=printable(suite_name)
    )
    several = len({check.threat for check in checks} - {None}) > 1
    for check in checks:
        name = f"{check.name} {check.threat}" if several and check.threat else check.name
        case = ElementTree.SubElement(suite, "testcase", classname="uapforge", name=printable(name))
        tag = {"passed": "system-out", "failed": "failure", "inconclusive": "error"}[check.verdict]
        reason = printable(check.reason)
        ElementTree.SubElement(case, tag, {} if check.verdict == "passed" else {"message": reason}).text = reason
    return ElementTree.tostring(suites, "unicode", xml_declaration=True) + "\n"
