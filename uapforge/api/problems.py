"""Errors as HTTP responses."""

import logging
import os
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from uapforge import outages
from uapforge.errors import (
    ChoiceError,
    ConflictError,
    FieldsError,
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
_RETRY = {"Retry-After": "2"}
_MEANING = {
    401: "No valid token",
    403: "The token's role is too low",
    404: "Not in the caller's project",
    408: "The upload went silent",
    409: "Not possible in the present state",
    413: "Past a limit on size",
    429: "The project's queue is full",
    503: "The database or file store is unavailable, or the server is busy; try again after `Retry-After`",
}


class Problem(BaseModel):
    detail: str


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`."""
    return {status: {"model": Problem, "description": _MEANING[status]} for status in statuses}


def install(app: FastAPI) -> None:
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(UapforgeError, _refused)
    app.add_exception_handler(OSError, _unavailable)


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
    if isinstance(error, FieldsError):
        return JSONResponse({"detail": [each | {"loc": ["body", *each["loc"]]} for each in error.problems]}, 422)
    if type(error) is InputError:
        location = ["body", *(error.field.split(".") if error.field else ())]
        return JSONResponse({"detail": [{"loc": location, "msg": message, "type": "value_error"}]}, 422)
    if (status := _STATUS.get(type(error), 503)) == 503:
        log.warning("a request could not be served: %s", outages.with_cause(error))
    return JSONResponse({"detail": message}, status, _RETRY if status in (429, 503) else None)


async def _unavailable(request: Request, error: Exception) -> JSONResponse:
    """The server's own disk or its rights. The message names no path."""
    log.warning("a request could not be served: %s", error)
    cause = os.strerror(number) if (number := getattr(error, "errno", None)) else "its log has the cause"
    return JSONResponse({"detail": f"the server could not read or write a file: {cause}"}, 503, _RETRY)
