"""Models, datasets and perturbations: the same routes for each."""

import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ConfigDict

from uapforge.api import uploads
from uapforge.api.context import FILES, POLLS, WRITES, Admin, Id, Parts, Reader, Service, Submitter
from uapforge.api.problems import problems
from uapforge.datasets.choices import Choices
from uapforge.db import assets
from uapforge.errors import ConflictError, LostFileError, NotFoundError, OutageError
from uapforge.schemas.bodies import Asset, Page
from uapforge.schemas.fields import AssetKind, Name

_FORMS: dict[AssetKind, str] = {
    "model": "a zip or tar of a model folder, or of a checkpoint or ONNX file with a `conversion.json`",
    "dataset": "a zip or tar of images, an .npz, a Parquet file, or a CIFAR-10 binary batch",
    "perturbation": "an .npy or safetensors file",
}
RAW_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
_Version = Annotated[int, Path(ge=1, lt=2**31)]


class Naming(BaseModel):
    name: Name


class NamingAndChoices(Naming, Choices):
    model_config = ConfigDict(extra="ignore")


def router_for(kind: AssetKind) -> APIRouter:
    router = APIRouter(prefix=f"/v1/{kind}s", tags=[f"{kind}s"])
    query_type = NamingAndChoices if kind == "dataset" else Naming

    @router.post(
        "",
        name=f"add_{kind}",
        description=f"The body is {_FORMS[kind]}. A used name gets a new version, which changes no submitted job.",
        status_code=201,
        responses=problems(403, 408, 413),
        openapi_extra={"requestBody": RAW_BODY},
        max_body_size=2**62,  # `receive` applies the operator's limit, with a message
    )
    async def add(
        query: Annotated[query_type, Query()],  # type: ignore[valid-type]
        request: Request,
        service: Service,
        caller: Submitter,
    ) -> Asset:
        given: dict[str, Any] = dict(query)
        name, choices = given.pop("name"), Choices(**given)
        return await uploads.receive(request, service, caller.project, kind, name, choices)

    @router.put("/{name}", name=f"name_{kind}", responses=problems(403, 404), dependencies=FILES)
    def name_existing(
        name: Name,
        sha256: Annotated[str, Body(embed=True, pattern="^[0-9a-f]{64}$")],
        service: Service,
        caller: Submitter,
        choices: Annotated[Choices | None, Body()] = None,
    ) -> Asset:
        """Give a name to bytes that this project has already uploaded, in place of sending them again.

        With `choices`, even empty, only bytes that were read as an upload with those would be read now.
        """
        if asset := uploads.name_known(service, caller.project, kind, name, sha256, choices):
            return asset
        raise NotFoundError(f"the project has no {kind} with that hash; upload it")

    @router.get("", name=f"list_{kind}s", dependencies=POLLS)
    def list_all(service: Service, caller: Reader) -> Page[Asset]:
        """All of the project's, by name."""
        with service.database.reading() as connection:
            return Page[Asset](items=assets.list_all(connection, caller.project, kind))

    @router.get("/{name}", name=f"show_{kind}", responses=problems(404), dependencies=POLLS)
    def show(name: Id, service: Service, caller: Reader) -> Asset:
        """Its hash, size and what was found in it."""
        with service.database.reading() as connection:
            return assets.get(connection, caller.project, kind, name)

    @router.delete(
        "/{name}", name=f"delete_{kind}", status_code=204, responses=problems(403, 404, 409), dependencies=FILES
    )
    def delete(name: Id, service: Service, caller: Admin) -> None:
        """With all its versions. Refused while an unfinished job needs it. The bytes go with their last name."""
        with service.database.writing() as connection:
            assets.delete(connection, caller.project, kind, name)
        _free_space(service)

    _add_versions(router, kind)
    if kind == "model":
        zipped: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}
        router.get(
            "/{name}/download", response_class=Response, responses=zipped | problems(403, 404, 409), dependencies=FILES
        )(download_model)
    return router


def download_model(name: Id, service: Service, caller: Submitter) -> Response:
    """The folder of a model that a hardening job made, as a zip."""
    with service.database.reading() as connection:
        file = assets.made_by_job(connection, caller.project, name)
    try:
        path = service.file_store.local_path(file, f"the model {name!r}")
    except LostFileError:
        raise ConflictError(f"the model {name!r} is missing or damaged in the file store; harden it again") from None
    return FileResponse(path, media_type="application/zip", filename=f"{name}.zip")


def _free_space(service: Parts) -> None:
    with contextlib.suppress(OutageError):  # the name is gone, and the reconciler will remove the bytes
        service.reconciler.free_space()


def _add_versions(router: APIRouter, kind: AssetKind) -> None:
    @router.get("/{name}/versions", name=f"list_{kind}_versions", responses=problems(404), dependencies=POLLS)
    def list_versions(name: Id, service: Service, caller: Reader) -> Page[Asset]:
        """All that the name has meant, newest first."""
        with service.database.reading() as connection:
            return Page[Asset](items=assets.versions(connection, caller.project, kind, name))

    @router.post(
        "/{name}/versions/{version}/restore", name=f"restore_{kind}", responses=problems(403, 404), dependencies=WRITES
    )
    def restore(name: Id, version: _Version, service: Service, caller: Submitter) -> Asset:
        """Make the name mean that content again, as a new version."""
        with service.database.writing() as connection:
            return assets.restore(connection, caller.project, kind, name, version)

    @router.delete(
        "/{name}/versions/{version}",
        name=f"delete_{kind}_version",
        status_code=204,
        responses=problems(403, 404, 409),
        dependencies=FILES,
    )
    def delete_version(name: Id, version: _Version, service: Service, caller: Admin) -> None:
        """Remove an earlier version."""
        with service.database.writing() as connection:
            assets.delete_version(connection, caller.project, kind, name, version)
        _free_space(service)
