"""The `uapforge` command. Each command imports what it needs when it runs, so that all start quickly."""

import io
import sys
from typing import Annotated

import typer
from pydantic import ValidationError

from uapforge.cli import assets, gates, hardening, history, jobs, runs, servers, sweeps, tokens
from uapforge.errors import InputError, UapforgeError, describe_fields, field_errors

app = typer.Typer(
    help="Test image classifiers against universal adversarial perturbations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (servers.demo, runs.run, runs.evaluate, runs.apply, sweeps.sweep, hardening.harden):
    app.command()(command)
for server in (servers.serve, servers.api, servers.worker, servers.backup):
    app.command()(server)
assets.models.command()(history.history)
app.add_typer(gates.app, name="gate")
app.add_typer(jobs.app, name="jobs")
app.add_typer(assets.models, name="models")
app.add_typer(assets.datasets, name="datasets")
app.add_typer(assets.perturbations, name="perturbations")
app.add_typer(tokens.app, name="token")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"uapforge {version('uapforge')}")
        raise typer.Exit


@app.callback()
def _common_options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    """No crash may exit with 1, which a pipeline reads as a failed gate."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # results hold δ and ∞, which not every console has
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="uapforge")
    except Exception as error:
        known = _explained(error)
        if known is None:
            sys.excepthook(*sys.exc_info())
        else:
            print(f"error: {known}", file=sys.stderr)
        sys.exit((known or UapforgeError()).exit_code)


def _explained(error: Exception) -> UapforgeError | None:
    if isinstance(error, UapforgeError):
        return error
    if isinstance(error, ModuleNotFoundError):
        extra = "onnx" if str(error.name).startswith("onnx") else "service"
        return UapforgeError(
            f'this needs {error.name}; install uapforge with its extra: pip install "uapforge[{extra}]"'
        )
    if isinstance(error, ValidationError) and error.title == "Settings":
        return InputError("UAPFORGE_" + describe_fields(field_errors(error.errors())))
    if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | FileExistsError):
        return InputError(f"{error.filename}: {error.strerror}")
    return UapforgeError(str(error)) if isinstance(error, OSError) else None
