"""Runs the API, alone or with a worker beside it."""

import contextlib
import gc
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator

import uvicorn
from pydantic import SecretStr

from uapforge.api.app import create_app
from uapforge.errors import InputError, UapforgeError
from uapforge.service import home, logs
from uapforge.service.broker import Broker
from uapforge.service.reconciler import Repeater
from uapforge.settings import Settings

_OPEN_FILES = 10_240


def serve(settings: Settings, host: str, port: int, with_worker: bool) -> None:
    logs.configure()
    settings.made_home()
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except OSError as error:
        raise UapforgeError(f"cannot listen on {host}:{port}: {error.strerror}; choose another --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    reachable = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url = f"http://{reachable}:{listener.getsockname()[1]}"
    app = create_app(settings.model_copy(update={"token": SecretStr(home.own_token(settings))}))
    _prepare_process()
    gc.freeze()  # or each full collection walks every imported module, and stalls all requests
    # Without a timeout, open event streams would hold up a shutdown for ever.
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped
    server = uvicorn.Server(config)
    with home.serving_at(settings, url), _worker(settings, server) if with_worker else contextlib.nullcontext():
        print(
            f"uapforge is at {url}. Sign in with the token that `uapforge token` prints. API reference: {url}/docs",
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def _prepare_process() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each waiting request has a socket
    if 0 < soft < (wanted := _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    sys.setswitchinterval(0.001)  # a poll waits this long for the GIL after each of its dozens of system calls
    os.environ["PYTHONSAFEPATH"] = "1"  # the processes that draw reports must import nothing from the working folder


@contextlib.contextmanager
def _worker(settings: Settings, server: uvicorn.Server) -> Iterator[None]:
    """Restarted if it dies, unless it says that it cannot work, which stops the server too.

    It stops when its input closes, so it cannot outlive a server that is killed.
    """
    if (broker := Broker(settings)).embedded:
        broker.top_up(0)

    def start() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "uapforge", "worker", "--stop-with-input"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    process = start()

    def restart_worker() -> None:
        nonlocal process
        if process.poll() == InputError.exit_code:
            server.should_exit = True
        elif process.returncode is not None:
            process = start()

    keeper = Repeater(restart_worker, 2)
    keeper.start()
    try:
        yield
    finally:
        keeper.stop()
        keeper.join()
        process.communicate(timeout=30)
    if process.returncode == InputError.exit_code:
        raise InputError("the server has stopped, as its worker cannot run jobs")
