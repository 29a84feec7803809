"""The Celery app. Its messages carry no job, only "look for work", so losing or repeating one is harmless."""

import contextlib
import os
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu import Queue
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import sqlalchemy as sql_transport
from sqlalchemy.exc import IntegrityError
from sqlalchemy.pool import NullPool

from uapforge import outages
from uapforge.errors import InputError
from uapforge.settings import Settings

WAKE_UP = "uapforge.look_for_work"
_QUEUE = Queue("uapforge")


class SqlTransport(sql_transport.Transport):  # type: ignore[misc]
    """kombu hands this transport's options on to SQLAlchemy, so the interval cannot be one of them."""

    polling_interval = 0.1


def _verified(url: str) -> str:
    """kombu takes any certificate unless it is told otherwise. What the URL itself says still goes first."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    options = {"ssl_cert_reqs": "required"} | dict(parse_qsl(parts.query))
    if options["ssl_cert_reqs"] not in ("none", "CERT_NONE"):
        options = {"ssl_check_hostname": "true"} | options
    return parts._replace(query=urlencode(options)).geturl()


class Broker:
    def __init__(self, settings: Settings) -> None:
        url = settings.broker_url or f"sqlite:///{settings.made_home() / 'broker.db'}"
        self.embedded = url.startswith(("sqlite", "sqla"))
        scheme = url.partition("://")[0].partition("+")[0]
        if scheme == "sentinel" or scheme not in {"sqlite", *TRANSPORT_ALIASES}:
            kind = "Redis Sentinel" if scheme == "sentinel" else "this kind of URL"
            raise InputError(f"UAPFORGE_BROKER_URL does not take {kind}; give one like redis://host:6379/0")
        # Celery reads these at any time, and before its settings. They are meant for another application.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        sql_options = {"poolclass": NullPool}
        redis_options = {"socket_timeout": 2, "socket_connect_timeout": 2}
        self.app = Celery("uapforge", broker=_verified(url), set_as_current=False)
        self.app.conf.update(
            task_queues=[_QUEUE],
            task_default_queue=_QUEUE.name,
            task_ignore_result=True,
            task_publish_retry=False,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            broker_transport=f"{__name__}:SqlTransport" if self.embedded else None,
            broker_transport_options=sql_options if self.embedded else redis_options,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            worker_redirect_stdouts=False,
            worker_cancel_long_running_tasks_on_connection_loss=False,
            # On Redis a busy worker leaves messages to idle ones. The SQL transport sends its
            # acknowledgements up to 2 s late, which would hold back the next job.
            task_acks_late=not self.embedded,
            worker_prefetch_multiplier=0 if self.embedded else 1,
        )

    @outages.of("the broker")
    def declare(self) -> None:
        with contextlib.suppress(IntegrityError):  # another process has just done so
            self.top_up(0)

    def top_up(self, wanted: int) -> None:
        """Have at least `wanted` wake-ups waiting. Also declares the queue."""
        with self.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel = connection.default_channel
            waiting = channel.queue_declare(_QUEUE.name, durable=True, auto_delete=False).message_count
            if self.embedded and wanted and not waiting:  # it would keep delivered messages for ever
                channel.queue_purge(_QUEUE.name)
            for _ in range(wanted - waiting):
                self.app.send_task(WAKE_UP, connection=connection, ignore_result=True)
