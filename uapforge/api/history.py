"""How each model has fared, version by version."""

from typing import Annotated

from fastapi import APIRouter, Query

from uapforge.api.context import DOWNLOADS, Id, Reader, Service
from uapforge.api.problems import problems
from uapforge.db import history
from uapforge.pipelines.history import History
from uapforge.schemas.bodies import Page

router = APIRouter(prefix="/v1/history", tags=["history"])


@router.get("", dependencies=DOWNLOADS)
def list_histories(
    service: Service,
    caller: Reader,
    cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[History]:
    """Of every model, the last changed first. A hardened copy is in the history of its original."""
    with service.database.reading() as connection:
        return history.page(connection, caller.project, cursor, limit)


@router.get("/{name:path}", responses=problems(404), dependencies=DOWNLOADS)
def show_history(name: Id, service: Service, caller: Reader) -> History:
    """Each version's fooling rate, accuracy and verdict, from the stored results on its content."""
    with service.database.reading() as connection:
        return history.get(connection, caller.project, name)
