"""Decides which failures of the database, the file store or a model hub may pass by themselves."""

import contextlib
import errno
import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Iterator

from uapforge.errors import OutageError, UapforgeError

log = logging.getLogger(__name__)

# By package and name, so that no library is imported to ask.
_TRANSIENT = {
    "builtins": {"ConnectionError", "TimeoutError"},
    "socket": {"gaierror"},
    "http": {"IncompleteRead"},
    "sqlalchemy": {"OperationalError", "InterfaceError", "InternalError", "TimeoutError"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "httpx2": {"TimeoutException", "NetworkError", "RemoteProtocolError"},
}
_LASTING = {"ssl": {"SSLCertVerificationError"}, "huggingface_hub": {"OfflineModeIsEnabled"}}
_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ESTALE}
# A database that refuses a connection gives no error code, only its words.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|(role|database) \S+ does not exist"
    r"|no such (database|user)|unsupported startup parameter|certificate verify failed|readonly database"
)


def is_transient(error: BaseException) -> bool:
    """Libraries wrap one another's errors, so every cause counts."""
    causes = list(_causes(error))
    if any(_is_among(cause, _LASTING) or _REFUSED.search(_first_line(cause)) for cause in causes):
        return False
    return any(
        _is_among(cause, _TRANSIENT) or getattr(cause, "errno", None) in _UNREACHABLE or _asks_to_retry(cause)
        for cause in causes
    )


@contextlib.contextmanager
def of(service: str) -> Iterator[None]:
    """Raises a transient failure within as an `OutageError` that names `service`."""
    try:
        yield
    except UapforgeError:
        raise
    except Exception as error:
        if is_transient(error):
            raise OutageError(f"{service} is unavailable") from error
        raise


def with_cause(error: BaseException) -> str:
    """For a log. Users get the message alone, as the cause may name the operator's hosts and paths."""
    return f"{error} ({_first_line(error.__cause__)})" if error.__cause__ else str(error)


def patiently[T](
    action: Callable[[], T], seconds: float = math.inf, give_up: Callable[[], bool] = lambda: False, pause: float = 0.5
) -> T:
    """Waits out an outage, and raises it after so many `seconds` or once told to give up."""
    deadline, tries = time.monotonic() + seconds, itertools.count()
    while True:
        try:
            return action()
        except OutageError as error:
            if next(tries) % 20 == 0:
                log.warning("waiting, as %s", with_cause(error))
            if give_up() or time.monotonic() >= deadline:
                raise
        time.sleep(pause)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):  # a chain may loop
        if error:
            yield error
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _is_among(error: BaseException, names: dict[str, set[str]]) -> bool:
    return any(kind.__name__ in names.get(kind.__module__.partition(".")[0], ()) for kind in type(error).__mro__)


def _asks_to_retry(error: BaseException) -> bool:
    """By the HTTP status, as botocore, httpx and urllib each keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status in (408, 429, 500, 502, 503, 504)


def _first_line(error: BaseException) -> str:
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
