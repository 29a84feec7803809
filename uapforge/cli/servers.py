"""`demo`, `serve`, `api`, `worker` and `backup`."""

import os
import signal
import threading
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uapforge.cli import options

_Host = Annotated[str, Option(help="The address to bind. Put TLS in front of any but loopback.")]
_Port = Annotated[int, Option(help="0 takes any free port.", min=0, max=65535)]


def demo(out: options.Out = Path("uapforge-demo"), as_json: options.Json = False) -> None:
    """Start a service, attack a pretrained ImageNet model through it, and show the result."""
    from uapforge.cli.demo import run_demo

    run_demo(out, as_json)


def serve(host: _Host = "127.0.0.1", port: _Port = 8000) -> None:
    """Run the API, the dashboard and one worker. Needs nothing else."""
    _serve(host, port, with_worker=True)


def api(host: _Host = "127.0.0.1", port: _Port = 8000) -> None:
    """Run the API and the dashboard alone."""
    _serve(host, port, with_worker=False)


def worker(
    check: Annotated[bool, Option("--check", help="Only check that this host has a live worker.")] = False,
    stop_with_input: Annotated[bool, Option("--stop-with-input", hidden=True)] = False,
) -> None:
    """Run jobs: one at a time on each GPU, or else on the CPU."""
    from uapforge.settings import Settings
    from uapforge.worker.app import check_worker, run_worker

    def stop_at_end_of_input() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if stop_with_input:
        threading.Thread(target=stop_at_end_of_input, daemon=True).start()
    (check_worker if check else run_worker)(Settings())


def backup(folder: Annotated[Path, Argument(help="A new folder.")]) -> None:
    """Copy the embedded home, even while it is served. To restore, make the copy UAPFORGE_HOME."""
    from uapforge.service.backup import back_up
    from uapforge.settings import Settings

    back_up(Settings(), folder)


def _serve(host: str, port: int, with_worker: bool) -> None:
    from uapforge.api import serving
    from uapforge.settings import Settings

    serving.serve(Settings(), host, port, with_worker)
