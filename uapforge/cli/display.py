"""What commands print: results on standard output, progress on standard error. Users' text is never markup."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from uapforge.errors import printable

if TYPE_CHECKING:
    from uapforge.schemas.bodies import Asset, Progress
    from uapforge.schemas.hardening import HardeningResult
    from uapforge.schemas.results import Result

Update = Callable[[str, float], None]


def print_json(value: Any) -> None:
    import pydantic_core

    print(pydantic_core.to_json(value, indent=2, ensure_ascii=True).decode())


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def date(moment: datetime | None) -> str:
    """In this machine's time zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if moment else "–"


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def note_what_is_left(asset: "Asset") -> None:
    summary = asset.summary
    for entry in (*summary.get("skipped", ()), *summary.get("unused", ())):
        note(f"not used: {entry['name']} ({entry['reason']})")
    if doubt := summary.get("unconfirmed"):
        note(f"jobs on this model need images with labels, as {doubt}")
    if reason := summary.get("cannot_be_attacked"):
        note(f"this model has no gradients, so jobs will search by forward passes, which is weaker: {reason}")


def describe(progress: "Progress") -> str:
    if progress.phase in ("preflight", "scoring") or progress.fooling_rate is None:
        return progress.phase + f": {progress.seconds:.0f} s since the start" * (progress.seconds >= 5)
    left = "" if progress.eta_seconds is None else f", {progress.eta_seconds:.0f} s left"
    return f"{progress.phase}: {progress.fooling_rate:.0%} of the latest batches fooled{left}"


def print_result(result: "Result | HardeningResult", as_json: bool) -> None:
    from uapforge.report.summaries import summary_of

    if as_json:
        print_json(result)
        return
    summary = summary_of(result)
    print(printable(summary.finding), end="\n\n")
    print_table(summary.rows)
    for diagnostic in summary.diagnostics:
        print(printable(f"\n{diagnostic.code}: {diagnostic.message} {diagnostic.remedy}"))


@contextlib.contextmanager
def progress_bar() -> Iterator[Update]:
    """A bar on a terminal. In a CI log, a line whenever the first word changes or a fifth more is done."""
    if not sys.stderr.isatty():
        seen = set()

        def log(text: str, fraction: float) -> None:
            if (stage := (text.partition(":")[0], int(fraction * 5))) not in seen:
                seen.add(stage)
                note(f"{fraction:4.0%} {text}")

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn
    from rich.progress import Progress as Bar

    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Bar(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda text, fraction: bar.update(task, description=printable(text), completed=fraction)
