"""Takes an upload: to disk, through its check, into the file store. Whatever fails, nothing is left."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio.to_thread
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from uapforge.api.context import Parts
from uapforge.datasets.choices import Choices
from uapforge.db import assets
from uapforge.errors import ChoiceError, InputError, LimitError, UapforgeError
from uapforge.schemas.bodies import Asset
from uapforge.schemas.fields import AssetKind

_CHECKS_AT_ONCE = anyio.CapacityLimiter(2)
_CHECK_SECONDS = 3600


async def receive(
    request: Request, service: Parts, project: str, kind: AssetKind, name: str, choices: Choices
) -> Asset:
    most = service.settings.max_upload_bytes
    too_large = LimitError(f"an upload may have {most:,} bytes at most")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("send the file itself as the body (`curl -T FILE -X POST`), not a multipart form")
    with _workspace(service.settings.made_home() / "incoming") as folder:
        digest = hashlib.sha256()
        with (folder / "upload").open("wb") as file:
            try:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > most:
                        raise too_large
                    digest.update(chunk)
                    await run_in_threadpool(file.write, chunk)
            except ClientDisconnect:
                raise InputError("the upload was interrupted") from None
            if not file.tell():
                raise InputError(f"the body is empty; send the {kind}'s file")
        arguments = (service, folder, project, kind, name, digest.hexdigest(), choices)
        return await anyio.to_thread.run_sync(_keep, *arguments, limiter=_CHECKS_AT_ONCE)


def _keep(
    service: Parts, folder: Path, project: str, kind: AssetKind, name: str, sha256: str, choices: Choices
) -> Asset:
    database = service.database
    with database.writing() as connection:
        if asset := assets.name_existing(connection, project, kind, name, sha256, choices):
            return asset
    (folder / "choices.json").write_text(choices.model_dump_json(), "utf-8")
    summary, stored = _check(kind, folder), folder / "stored"
    with database.writing() as connection:
        quota = service.settings.max_project_bytes
        key = assets.reserve(connection, project, kind, sha256, choices, stored.stat().st_size, summary, quota)
    try:
        service.file_store.put(key, stored)
    except Exception:
        with database.writing() as connection:
            assets.abandon(connection, key)
        raise
    with database.writing() as connection:
        # Another upload of the same bytes may have ended meanwhile.
        if asset := assets.name_existing(connection, project, kind, name, sha256, choices):
            assets.abandon(connection, key)
        return asset or assets.name_reserved(connection, project, kind, name, key)


def _check(kind: AssetKind, folder: Path) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "uapforge.service.upload_check", kind, str(folder)]
    try:
        status = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, timeout=_CHECK_SECONDS).returncode
    except subprocess.TimeoutExpired:
        raise LimitError(f"the {kind} could not be read within {_CHECK_SECONDS} s; send a smaller one") from None
    if status < 0:
        raise InputError(f"reading the {kind} crashed its reader (signal {-status}); it is damaged or too large")
    if status:
        raise UapforgeError("the server could not check the upload; its log has the cause")
    verdict = json.loads((folder / "verdict.json").read_bytes())
    if "question" in verdict:
        raise ChoiceError(*verdict["question"])
    if "refusal" in verdict:
        raise (LimitError if verdict["past_limit"] else InputError)(verdict["refusal"])
    summary: dict[str, Any] = verdict["summary"]
    return summary


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when its process dies, which tells a live upload from a leftover."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _workspace(incoming: Path) -> Iterator[Path]:
    incoming.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=incoming) as folder, _locked(Path(folder)):
        yield Path(folder)


def clear_leftovers(home: Path) -> None:
    """Of an API process that was killed during an upload."""
    for folder in home.glob("incoming/*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > 1:  # a new one is not locked yet
                with _locked(folder):
                    shutil.rmtree(folder)
