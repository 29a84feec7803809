"""The file store for uploads: a folder, or anything else that fsspec reaches, such as S3."""

import contextlib
import os
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from uapforge.settings import Settings


class FileStore:
    def __init__(self, settings: Settings) -> None:
        self.files, self.root = fsspec.url_to_fs(settings.storage_url or str(settings.made_home() / "store"))
        self.cache = settings.cache()

    def put(self, key: str, source: Path) -> None:
        """Returns once the bytes are safe."""
        local = isinstance(self.files, LocalFileSystem)
        if local:
            self.files.makedirs(self.root, exist_ok=True)
        self.files.put_file(str(source), f"{self.root}/{key}")
        if local:
            with Path(self.root, key).open("rb") as file:
                os.fsync(file)

    def local_path(self, key: str) -> Path:
        if isinstance(self.files, LocalFileSystem):
            return Path(self.root, key)
        return (
            self.cache.entry(("stored", key), lambda new: self.files.get_file(f"{self.root}/{key}", str(new / key)))
            / key
        )

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.files.rm_file(f"{self.root}/{key}")
