"""What routes are given: the service's parts, and the caller behind the token."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, get_args

from anyio import BrokenWorkerProcess, CapacityLimiter, to_process
from fastapi import Depends, Header, HTTPException, Path, Request, params
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from uapforge.api import rendering
from uapforge.api.feed import Feed
from uapforge.api.queues import QueueName, make_queues
from uapforge.db import projects
from uapforge.db.database import Database
from uapforge.errors import OutageError
from uapforge.schemas.bodies import Caller, Role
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
        self._renderers = CapacityLimiter(self.queues["reports"].slots)

    def caller_of(self, token: str) -> Caller | None:
        with self.database.reading() as connection:
            return projects.caller_of(connection, token)

    async def render(self, page: Callable[..., str], project: str, *arguments: object) -> str:
        """One of `rendering`'s, in its turn."""
        where = self.settings.home, self.settings.database_url
        async with self.queues["reports"].turn(project):
            try:
                return await to_process.run_sync(
                    rendering.run, *where, page, project, *arguments, limiter=self._renderers
                )
            except BrokenWorkerProcess as error:
                raise OutageError("the process that draws reports has died; try again") from error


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

_PLAIN = r"^[ -~]{1,200}$"
Id = Annotated[str, Path(pattern=_PLAIN)]
IdempotencyKey = Annotated[
    str | None,
    Header(pattern=_PLAIN, description="A repeat of a request with this key gives the first one's answer."),
]
