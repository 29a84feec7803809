"""Errors as HTTP responses."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from uapforge.db.database import UNAVAILABLE
from uapforge.errors import (
    ChoiceError,
    ConflictError,
    InputError,
    LimitError,
    NotFoundError,
    QueueFullError,
    UapforgeError,
    field_errors,
    printable,
)

log = logging.getLogger(__name__)
_STATUS = {NotFoundError: 404, ConflictError: 409, LimitError: 413, QueueFullError: 429}
_MEANING = {
    401: "No valid token",
    403: "The token's role is too low",
    404: "Not in the caller's project",
    409: "Not possible in the present state",
    413: "Past a limit on size",
    429: "The project's queue is full",
    503: "The database or file store is unavailable; try again",
}


class Problem(BaseModel):
    detail: str


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`."""
    return {status: {"model": Problem, "description": _MEANING[status]} for status in statuses}


def install(app: FastAPI) -> None:
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(UapforgeError, _refused)
    for kind in (*UNAVAILABLE, OSError):
        app.add_exception_handler(kind, _unavailable)


async def _invalid(request: Request, error: Any) -> JSONResponse:
    errors = field_errors(error.errors())
    if isinstance(error.body, bytes):
        errors[0]["msg"] = "send JSON, with the header `Content-Type: application/json`"
    return JSONResponse({"detail": errors}, 422)


async def _refused(request: Request, error: Exception) -> JSONResponse:
    message = printable(str(error))
    if isinstance(error, ChoiceError):
        problem = {"loc": ["query", error.option], "msg": message, "type": "choice_needed", "choices": error.choices}
        return JSONResponse({"detail": [problem]}, 422)
    if type(error) is InputError:
        location = ["body", *(error.field.split(".") if error.field else ())]
        return JSONResponse({"detail": [{"loc": location, "msg": message, "type": "value_error"}]}, 422)
    return JSONResponse({"detail": message}, _STATUS.get(type(error), 503))


async def _unavailable(request: Request, error: Exception) -> JSONResponse:
    log.warning("a request could not be served: %s", getattr(error, "orig", error))
    return JSONResponse({"detail": _MEANING[503]}, 503, {"Retry-After": "1"})
