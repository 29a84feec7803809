"""Each kind of request has a queue of its own, in which projects take turns. A request waits there without a thread."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from uapforge.errors import BusyError

QueueName = Literal[
    "tokens", "ids", "polls", "writes", "downloads", "reports", "photos", "files", "small checks", "large checks"
]


@dataclass
class _Line:
    slots: asyncio.Semaphore
    length: int = 0


class FairQueue:
    """Runs `slots` requests at once, and `share` of one project's, so that one project never has them all.

    Only a project's share waits for the common slots, so they are given round in turn.
    """

    def __init__(self, slots: int, share: int, longest: int = 2000, seconds: float = 30) -> None:
        self.slots, self.share, self.longest, self.seconds = slots, share, longest, seconds
        self._common, self._lines = asyncio.Semaphore(slots), dict[str, _Line]()

    @contextlib.asynccontextmanager
    async def turn(self, project: str) -> AsyncIterator[None]:
        line = self._lines.setdefault(project, _Line(asyncio.Semaphore(self.share)))
        if line.length >= self.longest:
            raise BusyError(f"the project has {self.longest:,} such requests waiting already; try again")
        line.length += 1
        try:
            async with contextlib.AsyncExitStack() as held:
                try:
                    async with asyncio.timeout(self.seconds):
                        await held.enter_async_context(line.slots)
                        await held.enter_async_context(self._common)
                except TimeoutError:
                    raise BusyError(f"the request had no turn within {self.seconds:g} s; try again") from None
                yield
        finally:
            line.length -= 1
            if not line.length:
                del self._lines[project]


def make_queues() -> dict[QueueName, FairQueue]:
    """Together they take fewer than AnyIO's 40 threads, so none can starve another."""
    return {
        "tokens": FairQueue(4, 1),  # by token, as its project is what is looked up
        "ids": FairQueue(2, 1),  # short ones are looked up while a request holds its turn in another queue
        "polls": FairQueue(6, 2),
        "writes": FairQueue(4, 1),  # a project's writes wait for its lock anyway
        "downloads": FairQueue(3, 1),
        "reports": FairQueue(3, 1, longest=500, seconds=50),
        "photos": FairQueue(2, 1, longest=10, seconds=60),
        "files": FairQueue(4, 2, seconds=50),  # all that waits for the file store
        "small checks": FairQueue(3, 2, longest=200, seconds=1800),
        "large checks": FairQueue(2, 1, longest=20, seconds=1800),
    }
