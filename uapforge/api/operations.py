"""Health, workers and metrics."""

import functools
import time

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from uapforge.api.context import POLLS, Reader, Service
from uapforge.api.problems import problems
from uapforge.db import jobs, queue, workers
from uapforge.schemas.bodies import ENDED, Page, Worker

public = APIRouter(tags=["operations"])
router = APIRouter(tags=["operations"])


@functools.cache
def _requests_of(project: str) -> Histogram:
    """One for each project, so that none learns what another does."""
    meaning = "Time to a response's first byte"
    return Histogram("uapforge_http_request_seconds", meaning, ["route", "status"], registry=None)


@public.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@public.get("/readyz", responses=problems(503))
async def readiness(service: Service) -> dict[str, str]:
    """The database answers. The broker and the file store are left out, as submissions and polls need neither."""

    def ask() -> None:
        with service.database.reading() as connection:
            queue.claimable(connection, 1)

    async with service.queues["polls"].turn(""):
        await run_in_threadpool(ask)
    return {"status": "ok"}


@router.get("/v1/workers", dependencies=POLLS)
def list_workers(service: Service, caller: Reader) -> Page[Worker]:
    """Who is alive, on which device."""
    with service.database.reading() as connection:
        return Page[Worker](items=workers.list_alive(connection, caller.project))


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}, dependencies=POLLS)
def metrics(service: Service, caller: Reader) -> Response:
    """For Prometheus: the project's jobs by status, the workers, and the times of its requests to this process."""
    with service.database.reading() as connection:
        counts, alive = (
            jobs.counts(connection, caller.project),
            workers.list_alive(connection, caller.project),
        )
    registry = CollectorRegistry()
    registry.register(_requests_of(caller.project))
    by_status = Gauge("uapforge_jobs", "Stored jobs", ["project", "status"], registry=registry)
    for status in ("queued", "running", *ENDED):
        by_status.labels(caller.project, status).set(counts.get(status, 0))
    by_state = Gauge("uapforge_workers", "Live workers", ["state"], registry=registry)
    for state in ("idle", "busy"):
        by_state.labels(state).set(sum(worker.busy == (state == "busy") for worker in alive))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class Timing:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start" and (project := scope.get("state", {}).get("project")):
                route = getattr(scope.get("route"), "name", "other")  # never the path, which holds users' names
                _requests_of(project).labels(route, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        await self.app(scope, receive, timed)
