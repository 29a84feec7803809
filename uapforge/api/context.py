"""What routes are given: the service's parts, and the caller behind the token."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, get_args

from anyio import BrokenWorkerProcess, CapacityLimiter, to_process
from fastapi import Depends, Header, HTTPException, Path, Request, params
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import StringConstraints

from uapforge.api import rendering
from uapforge.api.feed import Feed
from uapforge.api.queues import QueueName, make_queues
from uapforge.db import ids, projects
from uapforge.db.database import Database
from uapforge.errors import OutageError
from uapforge.schemas.bodies import Caller, Role
from uapforge.schemas.fields import described_as
from uapforge.service.broker import Broker
from uapforge.service.file_store import FileStore
from uapforge.service.reconciler import Reconciler
from uapforge.settings import Settings


class Parts:
    """Routes open connections themselves: one held by a dependency can deadlock the pool under load."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database, self.file_store = Database(settings), FileStore(settings)
        self.reconciler = Reconciler(settings, self.database, Broker(settings))
        self.feed, self.queues = Feed(self.database), make_queues()
        self._children = CapacityLimiter(self.queues["reports"].slots + self.queues["photos"].slots)

    def caller_of(self, token: str) -> Caller | None:
        with self.database.reading() as connection:
            return projects.caller_of(connection, token)

    async def render(self, page: Callable[..., str], project: str, *arguments: object) -> str:
        """One of `rendering`'s, in its turn."""
        where = self.settings.home, self.settings.database_url
        async with self.queues["reports"].turn(project):
            return str(await self.in_process("uapforge.api.rendering:run", *where, page, project, *arguments))

    async def in_process(self, function: str, *arguments: object) -> Any:
        """In a child that stays warm. The function is named, so that this process need not import it."""
        try:
            return await to_process.run_sync(
                rendering.call, function, *arguments, cancellable=True, limiter=self._children
            )
        except BrokenWorkerProcess as error:
            raise OutageError("the server's process for this request has died; try again") from error


async def _parts(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    return parts


Service = Annotated[Parts, Depends(_parts)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_OPERATOR = Caller(name="operator", project=projects.DEFAULT_PROJECT, role="admin")


async def _authenticate(request: Request, service: Service, bearer: _Bearer) -> Caller:
    caller, own, revocable = None, service.settings.token, None
    if bearer and own and secrets.compare_digest(bearer.credentials.encode(), own.get_secret_value().encode()):
        caller = _OPERATOR
    elif bearer:
        async with service.queues["tokens"].turn(revocable := projects.hashed(bearer.credentials)):
            caller = await run_in_threadpool(service.caller_of, bearer.credentials)
    if not caller:
        message = "send a valid token as `Authorization: Bearer TOKEN`; `uapforge token` prints a local server's"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
    request.state.project, request.state.token_hash = caller.project, revocable
    return caller


_Authenticated = Annotated[Caller, Depends(_authenticate)]


def _needing(role: Role) -> Callable[..., Awaitable[Caller]]:
    async def authorise(caller: _Authenticated) -> Caller:
        if get_args(Role).index(caller.role) < get_args(Role).index(role):
            raise HTTPException(403, f"this needs a token with the role {role}, and yours has {caller.role}")
        return caller

    return authorise


def _waiting_in(name: QueueName) -> list[params.Depends]:
    async def take_turn(service: Service, caller: _Authenticated) -> AsyncIterator[None]:
        async with service.queues[name].turn(caller.project):
            yield

    return [params.Depends(take_turn, scope="function")]  # a slow client's download holds no slot


# For a route's `dependencies`. Every route that runs on a thread has one.
POLLS, WRITES, DOWNLOADS = _waiting_in("polls"), _waiting_in("writes"), _waiting_in("downloads")
FILES = _waiting_in("files")

Reader = Annotated[Caller, Depends(_needing("read"))]
Submitter = Annotated[Caller, Depends(_needing("submit"))]
Admin = Annotated[Caller, Depends(_needing("admin"))]

_Plain = Annotated[str, StringConstraints(pattern="^[ -~]{1,200}$"), described_as("up to 200 ASCII characters")]
Id = Annotated[_Plain, Path()]
IdempotencyKey = Annotated[
    _Plain | None, Header(description="A repeat of a request with this key gives the first one's answer.")
]


def _id_of(kind: ids.Kind) -> params.Depends:
    def look_up(database: Database, project: str, short: str) -> str:
        with database.reading() as connection:
            return ids.in_full(connection, project, kind, short)

    in_path = Path(alias=f"{kind}_id", description="Its id, or the first eight characters of that.")

    async def in_full(given: Annotated[_Plain, in_path], service: Service, caller: _Authenticated) -> str:
        if not ids.is_short(given):
            return given
        async with service.queues["ids"].turn(caller.project):
            return await run_in_threadpool(look_up, service.database, caller.project, given)

    return params.Depends(in_full)


JobId = Annotated[str, _id_of("job")]
SweepId = Annotated[str, _id_of("sweep")]
GateId = Annotated[str, _id_of("gate")]
