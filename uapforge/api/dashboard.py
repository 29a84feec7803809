"""Serves the dashboard's static files. It has no routes of its own: it uses the public API."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_PACKAGE = Path(__file__).parent.parent
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_ASK_FIRST = {"Cache-Control": "no-cache"}
"""Or after an upgrade a browser would mix old modules with new ones."""


class _Modules(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        (response := super().file_response(*arguments, **options)).headers.update(_ASK_FIRST)
        return response


def install(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        headers = _ASK_FIRST | {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
        return FileResponse(_PACKAGE / "dashboard/index.html", headers=headers)

    @app.get("/report.css", include_in_schema=False)
    async def shared_style() -> Response:
        return FileResponse(_PACKAGE / "report/templates/report.css", headers=_ASK_FIRST)

    app.mount("/static", _Modules(directory=_PACKAGE / "dashboard/static"))
