import contextlib
import sqlite3

import sqlalchemy as sa

from uapforge.broker import Broker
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
