"""A whole deployment as real processes on loopback, which a test can stop, start and harm."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import httpx2
import psutil

from testbed import outside
from uapforge.client import Client
from uapforge.db import projects
from uapforge.db.database import Database
from uapforge.settings import Settings

TOKEN = "token-for-tests"
UAPFORGE = [sys.executable, "-m", "uapforge"]
HUB_MODEL = "someone/toy"
JOB = {"model": "toy", "dataset": "stripes", "budget": {"gradients": 512}}
HARDENING = JOB | {"harden": {}, "max_scored": 100}
LONG_JOB = JOB | {"budget": {"gradients": 5_000_000}, "tuning": {"batch_size": 32}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError, ConnectionError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"waited {seconds} s for {condition}")


def listening(port):
    return eventually(lambda: socket.create_connection(("127.0.0.1", port)).close() is None)


def postgres_programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and Path(found[-1]).parent


def missing_for_teams():
    return "Postgres" if not postgres_programs() else None if shutil.which("redis-server") else "Redis"


class Postgres:
    def __init__(self):
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="uapforge-postgres-"))
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        self.url = f"postgresql://uapforge@127.0.0.1:{self.port}/postgres"
        self.run("initdb", "-D", self.folder, "-U", "uapforge", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def run(self, program, *arguments, check=True):
        command = [postgres_programs() / program, *arguments]
        return subprocess.run(command, user=self.user, cwd="/", stdout=subprocess.DEVNULL, check=check)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.folder}"
        self.run("pg_ctl", "start", "-D", self.folder, "-o", options, "-l", self.folder / "log")

    def crash(self):
        self.run("pg_ctl", "stop", "-D", self.folder, "-m", "immediate", check=False)

    def processes(self):
        first = psutil.Process(int((self.folder / "postmaster.pid").read_text().split()[0]))
        return [first, *first.children()]

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)


class Stack:
    """`embedded` is SQLite with the SQL broker; `teams` is Postgres with Redis."""

    def __init__(self, folder, kind, **settings):
        self.folder, self.kind, self.port = Path(folder), kind, free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url, self.processes = f"http://127.0.0.1:{self.port}", {}
        self.settings = {"home": self.folder / "home", "token": TOKEN, "device": "cpu"} | settings
        self.variables = {}
        """For the processes' environment, beside the settings."""
        self.s3 = None
        self.postgres = Postgres() if kind == "teams" else None
        if self.postgres:
            self.redis_port = free_port()
            self.start("redis")
            self.settings = {"storage_url": str(self.folder / "store")} | self.settings
            self.settings |= {"database_url": self.postgres.url, "broker_url": f"redis://127.0.0.1:{self.redis_port}"}
        self.client = Client(self.url, TOKEN)
        self.http = self.http_as(TOKEN)

    def with_s3(self):
        """Before any process starts. `s3` is then the relay before it, and `bucket` reaches it directly."""
        port = free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        self.adopt("s3", command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        listening(port)
        self.s3, self.settings["storage_url"] = outside.Relay(port), "s3://bucket/uapforge"
        self.variables |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")
        self.variables |= {"AWS_ENDPOINT_URL": self.s3.url, "AWS_EC2_METADATA_DISABLED": "true"}
        direct = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
        self.bucket = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, **direct)
        self.bucket.mkdir("bucket")
        return self

    def with_hub(self, model):
        """Before any process starts. `HUB_MODEL` then names that folder, behind the relay `hub`."""
        self.hub = outside.hub(HUB_MODEL, model)
        self.variables |= {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(self.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        self.variables |= {"HF_HUB_CACHE": str(self.folder / "hub/cache"), "HF_TOKEN": ""}
        return self

    def other_project(self, name):
        """The token of its admin."""
        with self.database().writing() as connection:
            return projects.create_token(connection, name, "admin", "admin").token

    def http_as(self, token):
        return httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=120)

    def silent_upload(self):
        """The connection of an upload, `cut`, that has sent a part of its body."""
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST /v1/datasets?name=cut HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        connection.sendall(f"{head}Content-Length: 900000\r\n\r\n".encode() + bytes(100_000))
        return connection

    def database(self):
        return Database(Settings(**self.settings))

    def environment(self, **changes):
        own = {f"UAPFORGE_{key.upper()}": str(value) for key, value in (self.settings | changes).items()}
        return os.environ | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} | self.variables | own

    def start(self, name, **changes):
        """`serve`, `api`, `redis`, or `worker` with any suffix."""
        if name == "redis":
            command = ["redis-server", "--port", str(self.redis_port), "--bind", "127.0.0.1", "--save", ""]
        elif name.startswith("worker"):
            command = [*UAPFORGE, "worker"]
            if self.postgres:  # as on another machine: it shares only the three URLs
                changes = {"home": self.folder / name, "token": ""} | changes
        else:
            command = [*UAPFORGE, name, "--port", str(self.port)]
        with (self.folder / f"{name}.log").open("a") as log:
            environment = self.environment(**changes)
            self.processes[name] = psutil.Popen(command, env=environment, stdout=log, stderr=log, cwd=self.folder)
        if name == "redis":
            listening(self.redis_port)
        elif not name.startswith("worker"):
            eventually(lambda: self.http.get("/readyz").is_success)
        return self

    def adopt(self, name, command, **options):
        """Any other server, to be killed with the rest."""
        self.processes[name] = psutil.Popen(command, **options)

    @contextlib.contextmanager
    def second_api(self, **changes):
        port = free_port()
        self.adopt("second", [*UAPFORGE, "api", "--port", str(port)], env=self.environment(**changes))
        listening(port)
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            self.kill("second")

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def stop(self, name):
        process = self.processes.pop(name)
        process.terminate()
        return process.wait(30)

    def family(self, name):
        return [self.processes[name], *self.processes[name].children(recursive=True)]

    def job_process(self, name="worker"):
        def find():
            with contextlib.suppress(psutil.Error):
                return next((p for p in self.family(name) if "uapforge.worker.job_process" in p.cmdline()), None)

        return eventually(find)

    def logs(self):
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.log")))

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:
            print(self.logs()[-6000:])
        for name in list(self.processes):
            with contextlib.suppress(psutil.Error):
                for process in self.family(name):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            self.processes[name].wait()
        if self.postgres:
            self.postgres.close()


def stocked(stack, toy_model, toy_data):
    """With the names that `JOB` uses."""
    stack.client.add("model", "toy", toy_model)
    stack.client.add("dataset", "stripes", toy_data)
    stack.dataset = toy_data
    return stack
