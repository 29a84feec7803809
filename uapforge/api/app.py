"""Assembles the API."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import get_args

from fastapi import FastAPI

from uapforge.api import (
    assets,
    dashboard,
    downloads,
    gates,
    history,
    jobs,
    operations,
    photos,
    problems,
    sweeps,
    tokens,
    uploads,
)
from uapforge.api.context import Parts
from uapforge.schemas.fields import AssetKind
from uapforge.service.reconciler import Repeater
from uapforge.settings import Settings

_DESCRIPTION = """
Fit one small perturbation δ that changes most of an image classifier's answers, and score it on held-out images.

Add a dataset, submit a job, follow its events, and download δ and the report; or submit a gate, and poll for its
verdict. Every route under `/v1` needs
`Authorization: Bearer TOKEN`, and shows only that token's project.
"""


def create_app(settings: Settings) -> FastAPI:
    parts = Parts(settings)
    parts.file_store.check()
    parts.database.open(settings.outage_seconds)

    def clear_leftovers() -> None:
        uploads.clear_leftovers(settings.home)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        chores = [*parts.reconciler.threads, Repeater(clear_leftovers, settings.lease_seconds)]
        for chore in chores:
            chore.start()
        polling = asyncio.create_task(parts.feed.poll_forever())
        yield
        polling.cancel()
        for chore in chores:
            chore.stop()

    app = FastAPI(
        title="uapforge",
        version=version("uapforge"),
        description=_DESCRIPTION,
        lifespan=lifespan,
        max_body_size=2**20,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.parts = parts
    routers = [jobs.router, downloads.router, photos.router, gates.router, history.router, sweeps.router]
    routers += map(assets.router_for, get_args(AssetKind))
    for router in (*routers, tokens.router, operations.router):
        app.include_router(router, responses=problems.problems(401, 503))
    app.include_router(operations.public)
    app.add_middleware(operations.Timing)
    problems.install(app)
    dashboard.install(app)
    return app
