"""`models history`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from uapforge.cli import display, options

if TYPE_CHECKING:
    from uapforge.pipelines.history import History, Series, Version

_TRENDS = {"better": "better than before", "worse": "worse than before", "unclear": "no clear change", None: ""}


def history(
    name: Annotated[str | None, Argument(help="Without it, how every model stands now.")] = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Show each version's fooling rate, accuracy and verdict, from the results that are stored."""
    client = options.connect(url)
    found = client.history(name) if name else list(client.histories())
    if as_json:
        display.print_json(found)
    elif isinstance(found, list):
        _print_all(found)
    else:
        _print_one(found)


def _figures(version: "Version", series: "Series | None") -> tuple[str, str, str]:
    from uapforge.report.texts import percent

    verdict = version.gate.status if version.gate else "–"
    if not (measured := series and version.measurements.get(series.id)):
        return "–", "–", verdict
    rate = percent(measured.fooling_rate) + " or more" * (not measured.thorough)
    return rate, percent(measured.clean_accuracy), verdict


def _print_all(histories: list["History"]) -> None:
    rows: list[tuple[object, ...]] = [("MODEL", "VERSION", "FOOLED", "ACCURACY", "LAST GATE", "THREAT", "TREND")]
    for each in histories:
        series, now = next(iter(each.series), None), each.versions[-1]
        about = (series.threat, _TRENDS[series.trend]) if series else ("", "")
        rows.append((each.name, now.version or "–", *_figures(now, series), *about))
    display.print_table(rows)


def _print_one(history: "History") -> None:
    each_series: list[Series | None] = [*history.series] or [None]
    for series in each_series:
        trend = series and series.trend and f": {_TRENDS[series.trend]}"
        title = f"{history.name} {series.threat}, on {series.images}{trend or ''}" if series else "No results yet."
        display.print_table([(title,)])
        rows: list[tuple[object, ...]] = [("VERSION", "DATE", "FOOLED", "ACCURACY", "LAST GATE")]
        for version in (*history.versions, *history.copies):
            label = (version.version or "–") if version.name == history.name else version.name
            rows.append((label, display.date(version.created_at), *_figures(version, series)))
        display.print_table(rows)
        print()
