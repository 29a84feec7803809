"""What the database knows of a file in the store: enough to tell whether it is still whole."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from uapforge.files import archives


@dataclass(frozen=True)
class StoredFile:
    key: str
    size: int
    sha256: str | None
    """None for a dataset that was stored before hashes were kept."""

    @classmethod
    def of(cls, source: Path, key: str | None = None) -> Self:
        return cls(key or uuid.uuid4().hex, source.stat().st_size, archives.sha256_of(source))
