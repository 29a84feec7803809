"""Folders to and from archives, within limits, and the hash that names their bytes."""

import contextlib
import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from uapforge import limits
from uapforge.errors import InputError, LimitError

_UTF8_FLAG = 0x800
_LITTER = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "__pycache__"}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path, hidden: bool = False, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file in a fixed order, through links, without what desktops leave behind.

    With `hidden`, a file or folder whose name starts with a dot is given too, but never entered.
    """
    real = folder.resolve()
    if real in _above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.lower() in _LITTER or path.name.startswith("._"):
            continue
        if path.name.startswith("."):
            yield from [path] if hidden else ()
        elif path.is_dir():
            yield from files_under(path, hidden, _above | {real})
        else:
            yield path


def stamp_of(path: Path) -> str:
    """A key that changes when a local file or folder does, without reading it."""
    digest = hashlib.sha256()
    for file in files_under(path.resolve()) if path.is_dir() else [path.resolve()]:
        status = file.stat() if file.exists() else file.lstat()
        digest.update(repr((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def zip_folder(folder: Path, archive: Path) -> None:
    """Equal folders give equal bytes, so that a second upload can be skipped by its hash.

    What is hidden may be secret, and goes as an empty file: enough for a reply to name it as not used.
    """
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in files_under(folder, hidden=True):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            if path.name.startswith("."):
                zipped.writestr(entry, b"")
                continue
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, zipped.open(entry, "w") as target:
                shutil.copyfileobj(source, target)


def is_archive(path: Path) -> bool:
    try:
        return zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    except (EOFError, zlib.error):
        return True  # a damaged one, which `unpack` reports


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    # Tar first: a plain tar that ends in an .npz also looks like a zip.
    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    yield member.name, member.size, stream
                elif not member.isdir():
                    raise InputError(f"{member.name!r} is a link or device; pack with `tar --dereference`")
        return
    with zipfile.ZipFile(archive) as zipped:
        entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
        _check_size(len(entries), sum(entry.file_size for entry in entries), archive)
        for entry in entries:
            with zipped.open(entry) as stream:
                yield _name_of(entry), entry.file_size, stream


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without setting the flag that says so."""
    with contextlib.suppress(UnicodeError):
        if not entry.flag_bits & _UTF8_FLAG:
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _check_size(files: int, size: int, archive: Path) -> None:
    if files > limits.FILES:
        raise LimitError(f"the archive holds more than {limits.FILES:,} files; send a sample of them")
    if size > (most := limits.unpacked_bytes(archive.stat().st_size)):
        raise LimitError(f"the archive expands past {most:,} bytes; send it uncompressed")


def unpack(archive: Path, folder: Path) -> list[str]:
    """Write a zip's or tar's plain files under `folder`, and nowhere else. Gives the names that came twice."""
    total, replaced = 0, []
    try:
        for count, (name, size, stream) in enumerate(_members(archive), 1):
            total += size
            _check_size(count, total, archive)
            relative = PurePosixPath(name.replace("\\", "/"))
            if relative.is_absolute() or ".." in relative.parts:
                raise InputError(f"{name!r} points outside the archive; pack it with relative paths")
            if len(relative.parent.parts) > limits.FOLDERS_DEEP or any(
                len(os.fsencode(p)) > 255 for p in relative.parts
            ):
                raise LimitError(f"{name[:80]!r} is over {limits.FOLDERS_DEEP} folders deep, or a name over 255 bytes")
            target = folder / relative
            target.parent.mkdir(parents=True, exist_ok=True)
            replaced += [name] if target.is_file() else []
            with target.open("wb") as file:
                shutil.copyfileobj(stream, file)
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise InputError(f"the archive is damaged or encrypted ({error}); pack it again") from error
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError("the archive uses one name for a file and a folder; pack it again") from error
    return replaced
