"""A project's tokens."""

from fastapi import APIRouter

from uapforge.api.context import POLLS, WRITES, Admin, Id, Reader, Service
from uapforge.api.problems import problems
from uapforge.db import projects
from uapforge.schemas.bodies import Caller, NewToken, Page, TokenRequest

router = APIRouter(prefix="/v1", tags=["tokens"])


@router.get("/me")
async def show_caller(caller: Reader) -> Caller:
    """The name, project and role of the token that was sent."""
    return caller


@router.post("/tokens", status_code=201, responses=problems(403, 409), dependencies=WRITES)
def create_token(request: TokenRequest, service: Service, caller: Admin) -> NewToken:
    """A token for the caller's own project."""
    with service.database.writing() as connection:
        return projects.create_token(connection, caller.project, request.name, request.role)


@router.get("/tokens", responses=problems(403), dependencies=POLLS)
def list_tokens(service: Service, caller: Admin) -> Page[Caller]:
    """Names and roles; the tokens themselves are not kept."""
    with service.database.reading() as connection:
        return Page[Caller](items=projects.list_tokens(connection, caller.project))


@router.delete("/tokens/{name}", status_code=204, responses=problems(403, 404), dependencies=WRITES)
def revoke_token(name: Id, service: Service, caller: Admin) -> None:
    """It is refused from the next request on."""
    with service.database.writing() as connection:
        projects.revoke_token(connection, caller.project, name)
