"""The file store for uploads: a folder, or anything else that fsspec reaches, such as S3."""

import contextlib
import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from uapforge import outages
from uapforge.errors import InputError, LostFileError, OutageError
from uapforge.files.stored import StoredFile
from uapforge.settings import Settings

log = logging.getLogger(__name__)
_NAME = "the file store"


class FileStore:
    """Its methods raise `OutageError` while it is unavailable."""

    def __init__(self, settings: Settings) -> None:
        url = settings.storage_url or str(settings.made_home() / "store")
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")  # jobs and clients retry for longer, without holding a thread
        try:
            self.files, self.root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"UAPFORGE_STORAGE_URL cannot be used: {error}") from error
        self.is_local, self.cache = isinstance(self.files, LocalFileSystem), settings.cache()
        self._may_be_unmounted = self.is_local and bool(settings.storage_url)

    def check(self) -> None:
        """As a process starts. What may mend itself, or may be only a right that is not needed, is a warning."""
        try:
            with outages.of(_NAME):
                self.files.info(self.root.partition("/")[0] or "/")
        except (OutageError, OSError) as error:
            log.warning(
                "UAPFORGE_STORAGE_URL cannot be read now: %s: %s", type(error).__name__, outages.with_cause(error)
            )
        except Exception as error:  # such as a lack of credentials, for which each kind of store has its own class
            raise InputError(f"UAPFORGE_STORAGE_URL cannot be used: {error}") from error

    @outages.of(_NAME)
    def put(self, file: StoredFile, source: Path) -> None:
        """Returns once the bytes are safe. A damaged file under that key is replaced in one step."""
        if self.is_local:
            _copy_durably(source, Path(self._path(file.key)))
        else:
            self.files.put_file(str(source), self._path(file.key))
        self._sha256(file.key, lambda: file.sha256 or "")

    @outages.of(_NAME)
    def is_whole(self, file: StoredFile) -> bool:
        def read_through() -> str:
            with self.files.open(self._path(file.key)) as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        try:
            same_size = self.files.size(self._path(file.key)) == file.size
            return same_size and (not file.sha256 or file.sha256 == self._sha256(file.key, read_through))
        except FileNotFoundError:
            return False

    def local_path(self, file: StoredFile, what: str) -> Path:
        """`what` names it for the user, if it is lost."""
        lost = LostFileError(
            f"{what} is missing or damaged in the server's file store; upload it again. If that does not help, "
            "the API and the worker have different UAPFORGE_STORAGE_URL"
        )

        @outages.of(_NAME)
        def download(folder: Path) -> None:
            try:
                self.files.get_file(self._path(file.key), str(folder / file.key))
            except FileNotFoundError:
                if folder.exists():
                    raise lost from None
                raise
            found = StoredFile.of(folder / file.key)
            if found.size != file.size or file.sha256 not in (None, found.sha256):
                raise lost

        if not self.is_local:
            return self.cache.files(file, download, lambda folder: (folder / file.key).resolve(strict=True))
        if self._may_be_unmounted and not Path(self.root).is_dir():
            raise OutageError(f"{_NAME} is unavailable, as its folder is not there")
        if not self.is_whole(file):
            raise lost
        return Path(self._path(file.key))

    @outages.of(_NAME)
    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.files.rm_file(self._path(key))
        if self.is_local:
            for draft in Path(self.root).glob(f"{key}.*"):  # of a process that was killed as it copied
                draft.unlink(missing_ok=True)

    def _path(self, key: str) -> str:
        return f"{self.root}/{key}"

    def _sha256(self, key: str, compute: Callable[[], str]) -> str:
        """Computed only if the file has changed."""
        version = self._path(key), self.files.ukey(self._path(key))
        return self.cache.value(("stored sha256", version), lambda: compute().encode()).decode()


def _copy_durably(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(f".{uuid.uuid4().hex}")
    try:
        shutil.copyfile(source, draft)
        with draft.open("rb") as file:
            os.fsync(file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
