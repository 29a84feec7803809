"""How a server on this machine and the CLI find each other: a token and an address in the home."""

import contextlib
import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from uapforge.settings import Settings


def own_token(settings: Settings) -> str:
    """`UAPFORGE_TOKEN`, or else the one kept in the home, made on first use with mode 0600."""
    if settings.token:
        return settings.token.get_secret_value()
    file = settings.made_home() / "token"
    if not file.exists():
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, contextlib.suppress(FileExistsError):
            print("uap_" + secrets.token_urlsafe(32), file=draft, flush=True)
            os.link(draft.name, file)  # whole or not at all, if two servers start at once
    return file.read_text().strip()


@contextlib.contextmanager
def serving_at(settings: Settings, url: str) -> Iterator[None]:
    """Records the address under a lock that dies with the server, as someone else may get its port next."""
    with _address_file(settings).open("a") as file:
        with contextlib.suppress(BlockingIOError):  # a second API in this home leaves the first one's address
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            print(url, file=file, flush=True)
        yield


def local_url(settings: Settings) -> str | None:
    """Of the server that runs from this home now."""
    with contextlib.suppress(FileNotFoundError), _address_file(settings).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


def _address_file(settings: Settings) -> Path:
    return settings.home / "address"
