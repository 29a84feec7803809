"""`jobs …`."""

import itertools
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from uapforge.cli import display, options, output_folder

if TYPE_CHECKING:
    from uapforge.schemas.bodies import Job, ListedJob

app = Typer(help="List, follow, cancel and download a server's jobs.", no_args_is_help=True)
_Id = Annotated[str, Argument(help="The job's id.")]


@app.command("list")
def list_jobs(
    status: Annotated[str | None, Option(help="queued, running, succeeded, failed or cancelled.")] = None,
    model: Annotated[str | None, Option(help="Only jobs on this model.")] = None,
    dataset: Annotated[str | None, Option(help="Only jobs on this dataset.")] = None,
    tag: Annotated[list[str] | None, Option(help="Only jobs with this tag.")] = None,
    search: Annotated[str | None, Option(help="Parts of names, tags or an id, in any letter case.")] = None,
    limit: Annotated[int, Option(min=1, help="How many to list.")] = 20,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """List jobs, newest first."""
    from uapforge.report import texts

    found = options.connect(url).jobs(
        min(limit, 500), status=status, model=model, dataset=dataset, tag=tag, search=search
    )
    jobs = list(itertools.islice(found, limit))
    if as_json:
        return display.print_json(jobs)
    rows = [(*_named(job), texts.listed_rate(job)) for job in jobs]
    return display.print_table([("ID", "DATE", "STATUS", "MODEL", "DATASET", "THREAT", "FOOLED"), *rows])


def _named(job: "Job | ListedJob") -> tuple[str, ...]:
    return job.id, display.date(job.created_at), job.status, job.spec["model"], job.spec["dataset"] or "–", job.threat


@app.command()
def show(job_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Show a job's status, and its result if it has one."""
    _print(options.connect(url).job(job_id), as_json)


@app.command()
def watch(job_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Follow a job to its end. Ctrl-C leaves it running."""
    from uapforge.cli.remote_runner import Remote, result_of
    from uapforge.schemas.hardening import HardeningResult

    job = Remote(options.connect(url)).follow(job_id)
    if as_json or job.result:
        _print(job, as_json)
    if isinstance(result := result_of(job), HardeningResult) and not result.hardened:  # or it raises, for its exit code
        raise Exit(1)


@app.command()
def cancel(job_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Cancel a job. It keeps its δ so far."""
    _print(options.connect(url).cancel(job_id), as_json)


@app.command()
def download(job_id: _Id, out: options.Out, url: options.Url = None, as_json: options.Json = False) -> None:
    """Write a job's δ or model, result, curve and report into a folder."""
    from uapforge.cli.remote_runner import Remote, result_of

    client = options.connect(url)
    job = client.job(job_id)
    output_folder.clear_for_model(out, job.spec["model"]) if job.hardens else output_folder.clear(out)
    Remote(client).download(job, out)
    if job.error:
        result_of(job)
    names = output_folder.FILES | ({output_folder.MODEL} if job.hardens else set())
    files = [str(out / name) for name in sorted(names) if (out / name).exists()]
    display.print_json(files) if as_json else print(*files, sep="\n")


@app.command()
def delete(job_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Delete an ended job with all that it left."""
    options.connect(url).delete("job", job_id)
    display.print_json({"deleted": job_id}) if as_json else print(f"Deleted job {job_id}")


def _print(job: "Job", as_json: bool) -> None:
    if as_json:
        return display.print_json(job)
    if job.result:
        return display.print_result(job.result, as_json=False)
    detail = job.error.message if job.error else job.notice
    if job.status == "running" and job.progress:
        detail = f"{job.progress.fraction:.0%}, {display.describe(job.progress)}"
    return display.print_table([(*_named(job), detail or "")])
