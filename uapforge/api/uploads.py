"""Takes an upload: to disk, through its check, into the file store. Whatever fails, nothing is left."""

import asyncio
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
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anyio.to_thread
from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from uapforge.api.context import Parts
from uapforge.datasets.choices import Choices
from uapforge.db import assets, projects
from uapforge.errors import ChoiceError, InputError, LimitError, UapforgeError
from uapforge.files.stored import StoredFile
from uapforge.schemas.bodies import Asset
from uapforge.schemas.fields import AssetKind
from uapforge.service.storing import store_new
from uapforge.settings import Settings

_DISK_THREADS = anyio.CapacityLimiter(4)
_CHECK_SECONDS = 3600
_LARGE_FROM_BYTES = 2**25


async def receive(
    request: Request, service: Parts, project: str, kind: AssetKind, name: str, choices: Choices
) -> Asset:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("send the file itself as the body (`curl -T FILE -X POST`), not a multipart form")
    async with _workspace(service.settings.made_home() / "incoming") as folder:
        sha256, size = await _write_body(request, service.settings, folder / "upload")
        if not size:
            raise InputError(f"the body is empty; send the {kind}'s file")
        async with service.queues["large checks" if size >= _LARGE_FROM_BYTES else "small checks"].turn(project):
            return await run_in_threadpool(_keep, service, folder, project, kind, name, sha256, choices)


async def _write_body(request: Request, settings: Settings, path: Path) -> tuple[str, int]:
    """Gives its hash and size."""
    digest, chunks, silence = hashlib.sha256(), request.stream(), settings.upload_silence_seconds
    too_large = LimitError(f"an upload may have {settings.max_upload_bytes:,} bytes at most")
    if int(request.headers.get("content-length", 0)) > settings.max_upload_bytes:
        raise too_large
    with path.open("wb") as file:

        def write(chunk: bytes) -> None:
            digest.update(chunk)
            file.write(chunk)

        try:
            while chunk := await asyncio.wait_for(anext(chunks), silence):
                if file.tell() + len(chunk) > settings.max_upload_bytes:
                    raise too_large
                await anyio.to_thread.run_sync(write, chunk, limiter=_DISK_THREADS)
        except ClientDisconnect:
            raise InputError("the upload was interrupted") from None
        except TimeoutError:
            raise HTTPException(408, f"the upload was silent for {silence:g} s", {"Connection": "close"}) from None
        return digest.hexdigest(), file.tell()


def name_known(
    service: Parts, project: str, kind: AssetKind, name: str, sha256: str, choices: Choices | None
) -> Asset | None:
    """Points `name` at that content, if the project has it and the store has kept it whole."""
    with service.database.reading() as connection:
        file = assets.with_content(connection, project, kind, sha256, choices)
    if not (file and service.file_store.is_whole(file)):
        return None
    with service.database.writing() as connection:
        return assets.name_existing(connection, project, kind, name, file)


def _keep(
    service: Parts, folder: Path, project: str, kind: AssetKind, name: str, sha256: str, choices: Choices
) -> Asset:
    if asset := name_known(service, project, kind, name, sha256, choices):
        return asset
    (folder / "choices.json").write_text(choices.model_dump_json(), "utf-8")
    summary, stored, database = _check(kind, folder), folder / "stored", service.database
    with database.reading() as connection:
        damaged = assets.with_content(connection, project, kind, sha256, choices)
    if damaged and not service.file_store.is_whole(damaged):
        # Under its old key, which mends every name, version and queued job that has it.
        service.file_store.put(file := StoredFile.of(stored, damaged.key), stored)
        with database.writing() as connection:
            if asset := assets.name_existing(connection, project, kind, name, file):
                return asset
        service.file_store.delete(file.key)
    key = store_new(service.settings, database, project, kind, stored, summary, (sha256, choices))
    with database.writing() as connection:
        projects.lock(connection, project)
        if twin := assets.with_content(connection, project, kind, sha256, choices):  # an upload that ended meanwhile
            assets.abandon(connection, key)
            asset = assets.name_existing(connection, project, kind, name, twin)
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


@contextlib.asynccontextmanager
async def _workspace(incoming: Path) -> AsyncIterator[Path]:
    incoming.mkdir(exist_ok=True)
    with _locked(folder := Path(tempfile.mkdtemp(dir=incoming))):
        try:
            yield folder
        finally:  # freeing a large file takes a while
            await anyio.to_thread.run_sync(partial(shutil.rmtree, folder, ignore_errors=True), limiter=_DISK_THREADS)


def clear_leftovers(home: Path) -> None:
    """Of an API process that was killed during an upload."""
    for folder in home.glob("incoming/*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > 1:  # a new one is not locked yet
                with _locked(folder):
                    shutil.rmtree(folder)
