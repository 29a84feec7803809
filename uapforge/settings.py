"""Every setting, read from `UAPFORGE_*` environment variables."""

from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from uapforge.files.cache import Cache

Seconds = Annotated[float, Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="UAPFORGE_", env_ignore_empty=True, use_attribute_docstrings=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_data_path("uapforge"))
    """Holds the embedded database, broker, file store, cache and token."""
    url: str | None = None
    """The server that the CLI and client talk to."""
    token: SecretStr | None = None
    """The client's token, and on a server the admin token of the project `default`."""
    database_url: str | None = None
    """SQLAlchemy URL, such as `postgresql://user:password@host/uapforge`. SQLite in the home without it."""
    broker_url: str | None = None
    """Celery broker, such as `redis://host:6379/0`. SQLite in the home without it."""
    storage_url: str | None = None
    """Where uploads are kept: a folder or `s3://bucket/prefix`. In the home without it."""
    device: str = "auto"
    """`cpu`, `cuda:N`, or for a worker several between commas. `auto` is every GPU, or else the CPU."""
    cache_bytes: ByteSize = ByteSize(20 * 2**30)
    """Bound on the cache of unpacked models, decoded images and clean answers."""
    hub_downloads: bool = True
    """Whether jobs may name models on a public hub."""
    job_memory_bytes: ByteSize | None = None
    """Bound on the private memory of a CPU job or an upload's check. 80% of the machine's or container's without it."""
    max_upload_bytes: ByteSize = ByteSize(50 * 2**30)
    """Of one upload."""
    upload_silence_seconds: Seconds = 60
    """An upload that sends nothing for this long is dropped."""
    max_project_bytes: ByteSize = ByteSize(500 * 2**30)
    """Of all of a project's models, datasets and perturbations."""
    max_queued_jobs: int = 10_000
    """Of one project."""
    max_gradients: int = 10_000_000
    """The largest `budget.gradients` or `budget.queries`."""
    max_seconds: Seconds = 86_400
    """The largest `budget.seconds`."""
    retention_days: Seconds | None = None
    """Delete ended jobs after this many days. Without it they are kept."""
    lease_seconds: Seconds = 30
    """How long a silent worker keeps its job."""
    outage_seconds: Seconds = 1800
    """How long a job waits for the file store or a model hub, and a starting process for the database."""
    checkpoint_seconds: Seconds = 10
    """Between a running job's checkpoints. One with a model's weights waits a second for every 2 MiB, if longer."""
    stall_seconds: Seconds = 900
    """A job that does no work for this long is killed, and fails."""

    def cache(self) -> Cache:
        return Cache(self.home / "cache", self.cache_bytes)

    def made_home(self) -> Path:
        self.home.mkdir(parents=True, exist_ok=True, mode=0o700)
        return self.home.resolve()
