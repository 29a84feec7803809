import contextlib
import shutil
import sqlite3
import subprocess

import pytest
import sqlalchemy as sa
from kombu.exceptions import OperationalError

from testbed.stack import free_port, listening
from uapforge.service.broker import Broker
from uapforge.settings import Settings


def test_two_processes_may_declare_the_embedded_queue_at_once(tmp_path):
    raced = []

    def run(statement, *parameters):
        with contextlib.closing(sqlite3.connect(tmp_path / "broker.db", isolation_level=None)) as other:
            return other.execute(statement, *parameters).fetchall()

    def get_there_first(connection, cursor, statement, parameters, *_):
        if statement.startswith("INSERT INTO kombu_queue"):
            raced.append(run(statement, parameters))

    broker = Broker(Settings(home=tmp_path))
    sa.event.listen(sa.Engine, "before_cursor_execute", get_there_first)
    try:
        broker.declare()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", get_there_first)
    broker.top_up(2)
    assert len(raced) == 1 and run("SELECT count(*) FROM kombu_message") == [(2,)]


def test_the_embedded_queue_polls_often_and_keeps_no_delivered_messages(tmp_path):
    broker = Broker(Settings(home=tmp_path))
    with broker.app.connection_for_read() as connection:
        assert connection.transport.polling_interval == 0.1
        for _ in range(3):
            broker.top_up(1)
            assert connection.default_channel.basic_get("uapforge", no_ack=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "broker.db")) as database:
        assert database.execute("SELECT count(*) FROM kombu_message").fetchall() == [(1,)]


def test_a_redis_certificate_is_verified_with_its_host_name(tmp_path):
    if missing := next((name for name in ("redis-server", "openssl") if not shutil.which(name)), None):
        pytest.skip(f"{missing} is not installed")
    port, key, certificate = free_port(), tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = f"--port 0 --bind 127.0.0.1 --tls-port {port} --tls-auth-clients no"
    command = ["redis-server", *options.split(), "--tls-cert-file", certificate, "--tls-key-file", key, "--save", ""]

    def connect(url):
        Broker(Settings(home=tmp_path, broker_url=url)).top_up(1)

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            listening(port)
            connect(f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}")
            connect(f"rediss://localhost:{port}/0?ssl_cert_reqs=none")
            for url in (f"rediss://localhost:{port}/0", f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}"):
                with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
                    connect(url)
        finally:
            server.kill()
