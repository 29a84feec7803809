"""One poller a process reads new events for every open stream."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi.sse import format_sse_event
from sqlalchemy import Row
from sqlalchemy.exc import DBAPIError

from uapforge.db import jobs, projects
from uapforge.db.database import Database
from uapforge.errors import OutageError
from uapforge.schemas.bodies import ENDED

_POLL_SECONDS = 0.1
_KEEP_ALIVE_SECONDS = 10


@dataclass
class _Log:
    """A watched job's events, formatted once. Event n is at n − 1."""

    events: list[bytes] = field(default_factory=list)
    ended: bool = False
    watchers: int = 0
    grown: asyncio.Event = field(default_factory=asyncio.Event)


class Feed:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._logs: dict[str, _Log] = {}
        self._tokens = Counter[str]()
        """The open streams of each token, by its hash."""
        self._revoked = set[str]()

    async def stream(self, job_id: str, after: int, token_hash: str | None) -> AsyncIterator[bytes]:
        """`token_hash` is None for the operator's token, which cannot be revoked."""
        tokens = Counter([token_hash] if token_hash else [])
        self._tokens += tokens
        entry = self._logs.setdefault(job_id, _Log())
        entry.watchers += 1
        try:
            while token_hash not in self._revoked:
                if fresh := entry.events[after:]:
                    after += len(fresh)
                    yield b"".join(fresh)
                elif entry.ended:
                    return
                else:
                    try:
                        async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                            await entry.grown.wait()
                    except TimeoutError:
                        yield format_sse_event(comment="waiting")
        finally:
            self._tokens -= tokens
            entry.watchers -= 1
            if not entry.watchers:
                del self._logs[job_id]

    async def poll_forever(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if watched := {job_id: entry for job_id, entry in self._logs.items() if not entry.ended}:
                with contextlib.suppress(OutageError, DBAPIError):  # streams stay open until it is back
                    seen = {job_id: len(entry.events) for job_id, entry in watched.items()}
                    fresh, self._revoked = await asyncio.to_thread(self._read, seen, list(self._tokens))
                    for job_id, rows in fresh.items():
                        _extend(watched[job_id], rows)
                    for entry in watched.values() if self._revoked else ():
                        _wake(entry)

    def _read(self, seen: dict[str, int], tokens: list[str]) -> tuple[dict[str, Sequence[Row[Any]]], set[str]]:
        """New events by job, with none at all for a job that has been deleted; and which tokens are revoked."""
        with self._database.reading() as connection:
            last = jobs.last_events(connection, seen)
            changed = [job_id for job_id, count in seen.items() if last.get(job_id) != count]
            fresh = {job_id: jobs.events_after(connection, job_id, seen[job_id]) for job_id in changed}
            return fresh, projects.revoked(connection, tokens) if tokens else set()


def _extend(entry: _Log, rows: Sequence[Row[Any]]) -> None:
    entry.events += [format_sse_event(data_str=row.data, event=row.name, id=str(row.seq)) for row in rows]
    entry.ended = not rows or rows[-1].name in ENDED
    _wake(entry)


def _wake(entry: _Log) -> None:
    entry.grown.set()
    entry.grown = asyncio.Event()
