"""Surroundings in which a process works, or says at its start why it cannot."""

import os
import shutil
import sqlite3
import subprocess
import sys

import pytest
import sqlalchemy as sa
import torch

from testbed.stack import JOB, UAPFORGE, Postgres, Stack, free_port, listening, postgres_programs, stocked
from uapforge.db import queue, workers
from uapforge.db.database import Database
from uapforge.errors import InputError, OutageError
from uapforge.files.stored import StoredFile
from uapforge.service.broker import Broker
from uapforge.service.file_store import FileStore
from uapforge.settings import Settings

SPAWN = """
import billiard, multiprocessing
for library in (billiard, multiprocessing):
    library.set_start_method("spawn", force=True)
from uapforge.cli import main
main()
"""


@pytest.fixture(scope="module")
def postgres():
    if not postgres_programs():
        pytest.skip("Postgres is not installed")
    server = Postgres()
    yield server
    server.close()


def used(url):
    """Each query often enough for psycopg to prepare it."""
    (database := Database(Settings(database_url=url))).open()
    for _ in range(8):
        with database.writing() as connection:
            workers.announce(connection, "worker", "cpu", 30)
        with database.reading() as connection:
            assert workers.any_alive(connection) and not queue.claimable(connection, 1)
    return database


def test_a_worker_runs_jobs_under_spawn_a_ulimit_celerys_variables_and_a_gpu_that_torch_cannot_use(
    tmp_path, toy_model, toy_data
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: X (UUID: GPU-1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    with Stack(tmp_path, "embedded", device="auto") as stack:
        stack.variables = {"CELERY_BROKER_URL": f"redis://127.0.0.1:{free_port()}", "CELERY_RESULT_BACKEND": "none://"}
        stack.variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "99"}
        limited = ["sh", "-c", 'ulimit -d 4000000 && exec "$@"', "sh", sys.executable, "-c", SPAWN]
        with (tmp_path / "worker.log").open("w") as log:
            stack.adopt("worker", [*limited, "worker"], env=stack.environment(), stderr=log)
        stack.adopt("api", [*limited, "api", "--port", str(stack.port)], env=stack.environment())
        listening(stack.port)
        stocked(stack, toy_model, toy_data)
        job = stack.client.wait(stack.client.submit(JOB).id, 120)
        assert (job.status, job.attempt) == ("succeeded", 1)
        assert [worker.device for worker in stack.client.workers()] == ["cpu"]
        assert "nvidia-smi lists a GPU, but the device cuda:0 cannot be used: " in stack.logs()


def test_a_server_whose_device_does_not_work_stops_and_says_why(tmp_path):
    environment = os.environ | {"UAPFORGE_HOME": str(tmp_path), "UAPFORGE_DEVICE": f"cuda:{torch.cuda.device_count()}"}
    ended = subprocess.run([*UAPFORGE, "serve", "--port", "0"], env=environment, capture_output=True, timeout=90)
    assert ended.returncode == 2 and b"this worker cannot run jobs: the device cuda:" in ended.stderr


def test_a_worker_without_credentials_for_s3_takes_no_job(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {"HOME": str(tmp_path), "UAPFORGE_STORAGE_URL": "s3://bucket", "AWS_EC2_METADATA_DISABLED": "true"}
    environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    ended = subprocess.run([*UAPFORGE, "worker"], env=environment, capture_output=True, timeout=90)
    assert ended.returncode == 2 and b"Unable to locate credentials" in ended.stderr


def test_a_shared_folder_that_is_not_mounted_is_an_outage_and_not_a_loss(tmp_path):
    with pytest.raises(OutageError, match="its folder is not there"):
        FileStore(Settings(storage_url=str(tmp_path / "share"))).local_path(StoredFile("key", 1, None), "it")


def test_an_old_sqlite_is_refused(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(InputError, match=r"needs 3\.35"):
        Database(Settings())


@pytest.mark.parametrize(
    ("part", "setting", "message"),
    [
        (Broker, {"broker_url": "sentinel://:secret@127.0.0.1:1/0"}, "Redis Sentinel"),
        (Broker, {"broker_url": "redsi://:secret@127.0.0.1:1"}, "UAPFORGE_BROKER_URL"),
        (Database, {"database_url": "mysql://me:secret@127.0.0.1:1/db"}, "UAPFORGE_DATABASE_URL"),
        (Database, {"database_url": "secret"}, "UAPFORGE_DATABASE_URL"),
        (FileStore, {"storage_url": "s4://bucket"}, "UAPFORGE_STORAGE_URL"),
    ],
)
def test_a_url_that_cannot_work_is_refused_by_name(part, setting, message):
    with pytest.raises(InputError, match=message) as refusal:
        part(Settings(**setting))
    assert "secret" not in str(refusal.value)


def test_a_refusal_by_postgres_is_not_waited_out_and_an_outage_is(postgres):
    with pytest.raises(InputError, match='database "typo" does not exist'):
        Database(Settings(database_url=postgres.url.replace("/postgres", "/typo"))).open(patience=60)
    with pytest.raises(OutageError, match="Connection refused"):
        Database(Settings(database_url=f"postgresql://127.0.0.1:{free_port()}/db")).open(patience=0.1)


def test_tables_go_to_the_schema_that_the_url_names(postgres):
    with Database(Settings(database_url=postgres.url)).writing() as connection:
        connection.exec_driver_sql("CREATE SCHEMA mine")
    with used(f"{postgres.url}?options=-csearch_path%3Dmine").reading() as connection:
        assert sa.inspect(connection).has_table("jobs", "mine")
        assert connection.exec_driver_sql("SHOW search_path").scalar() == "mine"


def test_pgbouncer_may_pool_by_transaction(postgres):
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    port, config = free_port(), postgres.folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\npooled = host=127.0.0.1 port={postgres.port} dbname=postgres user=uapforge\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 1\n"
    )
    with subprocess.Popen([program, "-q", config], user=postgres.user) as bouncer:
        try:
            listening(port)
            for _ in range(2):
                used(f"postgresql://uapforge@127.0.0.1:{port}/pooled")
        finally:
            bouncer.kill()
