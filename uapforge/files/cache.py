"""Things that can be computed again, kept within a size by dropping the least recently used.

Nothing in it is trusted: what is missing or does not match its checksum is computed again.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from uapforge.errors import DiskError
from uapforge.files import archives

_ABANDONED_AFTER_SECONDS = 24 * 3600
_CHECKSUMS_UP_TO_BYTES = 2**26
_TRIES = 4
_DRAFT = "building-"


class Slots:
    """Numbered values of one size in a sparse file, each behind its checksum.

    Processes may share the file, as they write the same bytes to the same place. It is not memory-mapped, where a full
    disk or a truncation would kill the process.
    """

    def __init__(self, descriptor: int | None, size: int, make_room: Callable[[], object]) -> None:
        self._descriptor, self._size = descriptor, size + 8
        self._make_room: Callable[[], object] | None = make_room

    def get(self, number: int) -> bytes | None:
        try:
            stored = os.pread(self._descriptor, self._size, number * self._size) if self._descriptor else b""
        except OSError:
            return None
        return _verified(stored, number)

    def put(self, number: int, value: bytes) -> None:
        try:
            if self._descriptor:
                os.pwrite(self._descriptor, _with_checksum(value, number), number * self._size)
        except OSError as error:
            if _is_full(error) and (make_room := self._make_room):
                self._make_room = None
                make_room()

    def __del__(self) -> None:
        if self._descriptor:
            os.close(self._descriptor)


@dataclass(frozen=True)
class Cache:
    root: Path
    max_bytes: int

    def value(self, key: object, compute: Callable[[], bytes]) -> bytes:
        """Needs no disk: what cannot be kept is computed each time."""
        file = self._path("value", key)
        with contextlib.suppress(OSError):
            if (value := _verified(file.read_bytes())) is not None:
                os.utime(file)
                return value
        value = compute()
        with contextlib.suppress(OSError, DiskError):
            self._store(file, lambda draft: draft.write_bytes(_with_checksum(value)))
        return value

    def slots(self, key: object, size: int) -> Slots:
        """For values of `size` bytes that are computed a few at a time. Needs no disk either."""
        file, descriptor = self._path("slots", key), None
        with contextlib.suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
            os.utime(descriptor)
            if not os.fstat(descriptor).st_size:
                self._trim(self.max_bytes, keep=file)
        return Slots(descriptor, size, lambda: self._trim(0, keep=file))

    def files[T](self, key: object, build: Callable[[Path], object], load: Callable[[Path], T]) -> T:
        """What `load` makes of the folder that `build` fills. The folder may go at any time after that."""
        entry = self._path("files", key)

        def build_entry(draft: Path) -> None:
            (draft / "files").mkdir(parents=True)
            build(draft / "files")
            (draft / "manifest").write_bytes(_manifest(draft / "files"))

        failed_before = False
        for _ in range(_TRIES):
            stamp = _stamp(entry)
            if not _is_intact(entry):
                self._store(entry, build_entry)
                stamp = _stamp(entry)
            try:
                loaded = load(entry / "files")
            except Exception:
                undisturbed = stamp and _is_intact(entry) and _stamp(entry) == stamp
                shutil.rmtree(entry, ignore_errors=True)  # it may have lost a file before its manifest was written
                if undisturbed and failed_before:
                    raise
                failed_before = failed_before or bool(undisturbed)
            else:
                if stamp and _stamp(entry) == stamp:
                    return loaded
        raise DiskError(f"something keeps changing the files in the cache, {self.root}, as they are read")

    def sha256_of(self, file: Path) -> str:
        """Reads a file only if it has changed."""
        return self.value(("sha256", archives.stamp_of(file)), lambda: archives.sha256_of(file).encode()).decode()

    def _path(self, kind: str, key: object) -> Path:
        return self.root / hashlib.sha256(repr((kind, key)).encode()).hexdigest()[:32]

    def _store(self, entry: Path, build: Callable[[Path], object]) -> None:
        try:
            self._build(entry, build)
        except OSError as error:
            if not (_is_full(error) or isinstance(error, FileNotFoundError)):  # the second, if the draft was removed
                raise
            self._trim(0 if _is_full(error) else self.max_bytes)
            try:
                self._build(entry, build)
            except OSError as again:
                if not _is_full(again):
                    raise
                message = f"the disk of the cache, {self.root}, is too full even with the cache emptied"
                raise DiskError(f"{message}; free some of it, or set UAPFORGE_HOME to a larger one") from again
        self._trim(self.max_bytes, keep=entry)

    def _build(self, entry: Path, build: Callable[[Path], object]) -> None:
        """Other processes see the entry only whole."""
        self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=self.root, prefix=_DRAFT) as scratch:
            build(draft := Path(scratch, "new"))
            if entry.exists() and not _is_intact(entry):
                with contextlib.suppress(FileNotFoundError):
                    entry.rename(Path(scratch, "old"))
            try:
                draft.rename(entry)
            except OSError:
                if not entry.is_dir():  # otherwise another process built it first
                    raise

    def _trim(self, most: int, keep: Path | None = None) -> None:
        entries = []
        for entry in self.root.glob("*"):
            with contextlib.suppress(OSError):
                status = entry.stat()
                if not entry.name.startswith(_DRAFT):
                    blocks = status.st_blocks + sum(file.stat().st_blocks for file in entry.rglob("*"))
                    entries.append((status.st_mtime, blocks * 512, entry))  # not lengths, as slots are sparse
                elif time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(entry)
        excess = sum(size for _, size, _ in entries) - most
        for _, size, entry in sorted(entries):
            if excess > 0 and entry != keep:
                with contextlib.suppress(OSError):
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                excess -= size


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _with_checksum(value: bytes, number: int = 0) -> bytes:
    """It is never all zeros, as the holes of a sparse file are."""
    return (zlib.crc32(value) + (number + 1 << 32)).to_bytes(8) + value


def _verified(stored: bytes, number: int = 0) -> bytes | None:
    return stored[8:] if int.from_bytes(stored[:8]) == zlib.crc32(memoryview(stored)[8:]) + (number + 1 << 32) else None


def _manifest(folder: Path) -> bytes:
    """A large file would take too long to read for each job. It is flushed instead, and known by its last change."""
    lines = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if is_large := status.st_size > _CHECKSUMS_UP_TO_BYTES:
                os.fsync(file)
            mark = status.st_ctime_ns if is_large else zlib.crc32(file.read())
        lines.append((path.relative_to(folder).as_posix(), status.st_size, mark))
    return ascii(lines).encode()


def _is_intact(entry: Path) -> bool:
    try:
        os.utime(entry)
        return (entry / "manifest").read_bytes() == _manifest(entry / "files")
    except OSError:
        return False


def _stamp(entry: Path) -> str | None:
    try:
        return archives.stamp_of(entry)
    except OSError:
        return None
