"""A typed client for a uapforge server. Needs no torch."""

import hashlib
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel

from uapforge.datasets.choices import Choices
from uapforge.errors import (
    ConflictError,
    InputError,
    LimitError,
    NotFoundError,
    UapforgeError,
    describe_fields,
    parsed,
)
from uapforge.files import archives
from uapforge.pipelines.decision import Gate, GateSpec, ListedGate
from uapforge.pipelines.history import History
from uapforge.pipelines.sweeps import Sweep, SweepSpec
from uapforge.schemas.bodies import ENDED, Asset, Event, Job, ListedJob, Page, Worker
from uapforge.schemas.fields import NAME_FORM, NAME_PATTERN, AssetKind
from uapforge.schemas.results import CurvePoint, Evidence
from uapforge.schemas.spec import JobSpec
from uapforge.service import home
from uapforge.settings import Settings

if TYPE_CHECKING:
    from uapforge.files.perturbations import Delta

_REFUSALS = {400: InputError, 404: NotFoundError, 409: ConflictError, 413: LimitError, 422: InputError}
_RETRIED = (502, 503, 504)
_RECONNECT_SECONDS = 0.2


class Client:
    """`url` and `token` default to `UAPFORGE_URL` and `UAPFORGE_TOKEN`, then to the server running on this machine.

    Once the server has answered, an outage of up to `patience` seconds is waited out. Retries are
    safe, as every submission carries an `Idempotency-Key`.
    """

    def __init__(self, url: str | None = None, token: str | None = None, patience: float = 120) -> None:
        settings = Settings()
        local = home.local_url(settings)
        if not (url := url or settings.url or local):
            raise UapforgeError("no server is running here; start one with `uapforge serve`, or give its URL")
        self.url, self.patience, self._answered = url.rstrip("/"), patience, False
        if not self.url.startswith(("http://", "https://")):
            raise InputError(f"the server's URL must start with http:// or https://, unlike {url!r}")
        is_local = self.url.replace("//localhost:", "//127.0.0.1:") == local
        if not token and not (settings.token or is_local):  # the home's token goes to no other server
            raise InputError(f"set UAPFORGE_TOKEN to a token for {self.url}")
        if not re.fullmatch("[ -~]+", token := (token or home.own_token(settings)).strip()):
            raise InputError("the token has a character that no token has, such as a curly quote; copy it again")
        secure = self.url.startswith("https")  # loading certificates takes a tenth of a second
        self._http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=httpx2.Timeout(60, connect=5),
            verify=secure,
            trust_env=not is_local,
        )

    def submit(self, spec: JobSpec | Mapping[str, Any], idempotency_key: str | None = None) -> Job:
        return Job.model_validate_json(self._submit("/v1/jobs", spec, idempotency_key))

    def job(self, job_id: str) -> Job:
        return Job.model_validate_json(self._get("jobs", job_id))

    def jobs(self, page_size: int = 100, **filters: str | list[str] | None) -> Iterator[ListedJob]:
        """Newest first. Filters are `status`, `model`, `dataset`, `prior`, `tag`, `sweep`, `gate` and `search`."""
        return self._pages(Page[ListedJob], "jobs", page_size, filters)

    def stream(self, job_id: str) -> Iterator[Event]:
        """Every event once, from the first to the job's end, across lost connections."""
        last = "0"
        while True:
            response = self._send("GET", _path("jobs", job_id, "events"), stream=True, headers={"Last-Event-ID": last})
            try:
                for sent in httpx2.EventSource(response, max_event_size=None):
                    event, last = Event.model_validate_json(sent.data), sent.id
                    yield event
                    if event.status in ENDED:
                        return
            except httpx2.TransportError:
                time.sleep(_RECONNECT_SECONDS)
            finally:
                response.close()

    def wait(self, job_id: str, timeout: float | None = None, on_change: Callable[[Job], None] | None = None) -> Job:
        """The job once it has ended, whether it succeeded or not. `on_change` sees it on the way."""
        began = time.monotonic()
        while not (job := self.job(job_id)).ended:
            if on_change:
                on_change(job)
            _pause(began, timeout, f"job {job_id} is still {job.status}{f' ({job.notice})' if job.notice else ''}")
        return job

    def cancel(self, job_id: str) -> Job:
        return Job.model_validate_json(self._send("POST", _path("jobs", job_id, "cancel")).content)

    def perturbation(self, job_id: str) -> "Delta":
        """float32 C×H×W on the [0, 1] scale."""
        from uapforge.files import perturbations  # here, as NumPy would slow the start of every command

        return perturbations.decode(self.download(job_id, "perturbation"))

    def curve(self, job_id: str) -> list[CurvePoint]:
        return [CurvePoint(**point) for point in self._send("GET", _path("jobs", job_id, "curve")).json()]

    def evidence(self, job_id: str) -> Evidence:
        return Evidence.model_validate_json(self.download(job_id, "evidence"))

    def download(self, job_id: str, what: str, format: str | None = None) -> bytes:
        """A job's `perturbation`, `origin`, `curve`, `evidence` or `report`, as a file's bytes."""
        return self._get("jobs", job_id, what, **({"format": format} if format else {}))

    def download_model(self, name: str, folder: str | Path) -> None:
        """Write the model that a hardening job stored under this name."""
        with tempfile.TemporaryDirectory() as scratch:
            (archive := Path(scratch, "model.zip")).write_bytes(self._get("models", name, "download"))
            archives.unpack(archive, Path(folder))

    def submit_sweep(self, sweep: SweepSpec | Mapping[str, Any], idempotency_key: str | None = None) -> Sweep:
        return Sweep.model_validate_json(self._submit("/v1/sweeps", sweep, idempotency_key))

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep.model_validate_json(self._get("sweeps", sweep_id))

    def sweep_report(self, sweep_id: str) -> bytes:
        return self._get("sweeps", sweep_id, "report")

    def submit_gate(self, gate: GateSpec | Mapping[str, Any], idempotency_key: str | None = None) -> Gate:
        return Gate.model_validate_json(self._submit("/v1/gates", gate, idempotency_key))

    def gate(self, gate_id: str) -> Gate:
        return Gate.model_validate_json(self._get("gates", gate_id))

    def wait_for_gate(self, gate_id: str, timeout: float | None = None) -> Gate:
        """The gate once it has ended. Only the status `passed` is a pass."""
        began = time.monotonic()
        while (gate := self.gate(gate_id)).status == "running":
            _pause(began, timeout, f"gate {gate_id} is still running")
        return gate

    def gates(self, page_size: int = 100, **filters: str | None) -> Iterator[ListedGate]:
        """Newest first. Filters are `model` and `status`."""
        return self._pages(Page[ListedGate], "gates", page_size, filters)

    def gate_report(self, gate_id: str, format: str = "html") -> bytes:
        return self._get("gates", gate_id, "report", format=format)

    def cancel_gate(self, gate_id: str) -> Gate:
        return Gate.model_validate_json(self._send("POST", _path("gates", gate_id, "cancel")).content)

    def history(self, model: str) -> History:
        return History.model_validate_json(self._get("history", model))

    def histories(self) -> Iterator[History]:
        return self._pages(Page[History], "history", 50, {})

    def add(
        self,
        kind: AssetKind,
        name: str | None,
        path: str | Path,
        on_sent: Callable[[int, int], None] | None = None,
        **choices: str | None,
    ) -> Asset:
        """Upload a file or folder, unless the project has its bytes. Without a name, its hash makes one.

        `choices` say how to read a dataset that can be read in several ways: `split`, `images_from`, `labels_from`.
        """
        if name and not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"give {NAME_FORM}, unlike {name!r}")
        if (made := parsed(Choices, choices).made()) and kind != "dataset":
            raise InputError(f"only a dataset takes {next(iter(made))}")
        with tempfile.TemporaryDirectory() as scratch:
            file = _one_file(kind, Path(path), Path(scratch, "upload"))
            sha256 = archives.sha256_of(file)
            suffix = hashlib.sha256(f"{sha256}{made}".encode()).hexdigest() if made else sha256
            name = name or f"{_plain_name(Path(path))}-{suffix[:8]}"
            try:
                response = self._send("PUT", _path(f"{kind}s", name), json={"sha256": sha256, "choices": made})
            except NotFoundError:
                response = self._send(
                    "POST",
                    f"/v1/{kind}s",
                    params={"name": name} | made,
                    content=_Chunks(file, on_sent),
                    headers={
                        "Content-Length": str(file.stat().st_size),
                        "Content-Type": "application/octet-stream",
                    },
                    timeout=httpx2.Timeout(3700, connect=5),  # the server decodes every image before it answers
                )
        return Asset.model_validate_json(response.content)

    def assets(self, kind: AssetKind) -> list[Asset]:
        return Page[Asset].model_validate_json(self._get(f"{kind}s")).items

    def asset(self, kind: AssetKind, name: str) -> Asset:
        return Asset.model_validate_json(self._get(f"{kind}s", name))

    def versions(self, kind: AssetKind, name: str) -> list[Asset]:
        """All that the name has meant, newest first."""
        return Page[Asset].model_validate_json(self._get(f"{kind}s", name, "versions")).items

    def restore(self, kind: AssetKind, name: str, version: int) -> Asset:
        path = _path(f"{kind}s", name, "versions", str(version), "restore")
        return Asset.model_validate_json(self._send("POST", path).content)

    def delete(self, kind: str, name: str, version: int | None = None) -> None:
        """A `model`, `dataset` or `perturbation`, or an earlier `version` of one; or a `job`, `sweep` or `gate`."""
        self._send("DELETE", _path(f"{kind}s", name, *(() if version is None else ("versions", str(version)))))

    def workers(self) -> list[Worker]:
        return Page[Worker].model_validate_json(self._get("workers")).items

    def _pages[Item](self, kind: type[Page[Item]], path: str, size: int, filters: Mapping[str, Any]) -> Iterator[Item]:
        query = {key: value for key, value in filters.items() if value} | {"limit": size}
        while True:
            page = kind.model_validate_json(self._get(path, **query))
            yield from page.items
            if page.next is None:
                return
            query["cursor"] = page.next

    def _submit(self, path: str, body: BaseModel | Mapping[str, Any], key: str | None) -> bytes:
        values = body.model_dump(mode="json") if isinstance(body, BaseModel) else dict(body)
        return self._send("POST", path, json=values, headers={"Idempotency-Key": key or uuid.uuid4().hex}).content

    def _get(self, *parts: str, **query: Any) -> bytes:
        return self._send("GET", _path(*parts), params=query).content

    def _send(self, method: str, path: str, stream: bool = False, **options: Any) -> httpx2.Response:
        pause, failed_at = 0.1, None
        while True:
            try:
                response = self._http.send(self._http.build_request(method, path, **options), stream=stream)
                self._answered = True
                if response.is_success:
                    return response
                failure = _failure(response)
                if response.status_code not in _RETRIED:
                    raise failure
            except httpx2.TransportError as error:
                failure = UapforgeError(f"cannot reach {self.url}: {error}")
            failed_at = failed_at or time.monotonic()
            if time.monotonic() - failed_at >= (self.patience if self._answered else min(self.patience, 3)):
                raise failure
            time.sleep(pause)
            pause = min(2, pause * 2)


class _Chunks:
    """A file's bytes, from the start again on each retry."""

    def __init__(self, file: Path, on_sent: Callable[[int, int], None] | None) -> None:
        self.file, self.on_sent = file, on_sent

    def __iter__(self) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            while chunk := stream.read(2**20):
                yield chunk
                if self.on_sent:
                    self.on_sent(stream.tell(), self.file.stat().st_size)


def _pause(began: float, timeout: float | None, state: str) -> None:
    """Between two polls: longer as the wait grows."""
    waited = time.monotonic() - began
    if timeout is not None and waited > timeout:
        raise TimeoutError(f"{state} after {timeout:g} s")
    time.sleep(min(1, max(0.1, waited / 100)))


def _one_file(kind: AssetKind, path: Path, scratch: Path) -> Path:
    """A folder as a zip, and a δ together with the origin that lies beside it."""
    if path.is_dir():
        archives.zip_folder(path, scratch)
        return scratch
    if kind == "perturbation":
        # Here, as NumPy would slow the start of every command.
        from uapforge.files import origins, perturbations

        has_room = perturbations.format_of(path) == "safetensors"
        if not has_room and (origin := origins.read(path, delta := perturbations.read(path))):
            scratch.write_bytes(origins.as_safetensors(delta, origin))
            return scratch
    return path


def _plain_name(path: Path) -> str:
    return "-".join(re.findall(r"[A-Za-z0-9]+", path.resolve().stem))[:60] or "upload"


def _path(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


def _failure(response: httpx2.Response) -> UapforgeError:
    response.read()
    is_json = response.headers.get("content-type") == "application/json"
    detail = (is_json and response.json().get("detail")) or f"{response.status_code} {response.reason_phrase}"
    message = describe_fields(detail) if isinstance(detail, list) else str(detail)
    return _REFUSALS.get(response.status_code, UapforgeError)(message)
