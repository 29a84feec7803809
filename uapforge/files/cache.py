"""A folder of things that can be rebuilt, kept within a size by dropping the least recently used."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_ABANDONED_AFTER_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Cache:
    root: Path
    max_bytes: int

    def entry(self, key: object, build: Callable[[Path], object]) -> Path:
        """The folder for `key`. On a miss `build` fills it, and other processes see it only whole."""
        folder = self.root / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        with contextlib.suppress(FileNotFoundError):
            os.utime(folder)
            return folder
        self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=self.root, prefix="building-") as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another process built it first
                    raise
        self.trim(keep=folder)
        return folder

    def trim(self, keep: Path | None = None) -> None:
        entries = []
        for folder in self.root.iterdir():
            with contextlib.suppress(FileNotFoundError):
                used = folder.stat().st_mtime
                if not folder.name.startswith("building-"):
                    # Blocks, not length: decoded images are sparse files.
                    size = sum(file.stat().st_blocks * 512 for file in folder.rglob("*"))
                    entries.append((used, size, folder))
                elif time.time() - used > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)
        excess = sum(size for _, size, _ in entries) - self.max_bytes
        for _, size, folder in sorted(entries):
            if excess > 0 and folder != keep:
                shutil.rmtree(folder, ignore_errors=True)
                excess -= size
