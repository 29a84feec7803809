"""The service under load, with 100,000 stored jobs, and its delay around one job. Needs wrk, Redis and Postgres."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import sqlalchemy as sa

from testbed import toy
from testbed.stack import JOB, LONG_JOB, TOKEN, UAPFORGE, Stack, stocked
from uapforge.client import Client
from uapforge.db import jobs, tables

# Three polls to one listing, from 20 connections that each pause between requests.
SCRIPT = """
paths = {%s}
count = 0
request = function() count = count + 1; return wrk.format(nil, paths[count %% #paths + 1]) end
delay = function() return math.random(80) end
"""


def store_copies(stack, count):
    job_id = stack.client.wait(stack.client.submit(JOB).id).id
    with stack.database().writing() as connection:
        row = dict(jobs.row_of(connection, "default", job_id)._mapping)
        del row["seq"], row["idempotency_key"]
        for _ in range(count // 5000):
            connection.execute(tables.jobs.insert(), [row | {"id": str(uuid.uuid4())} for _ in range(5000)])
        labels = sa.select(tables.jobs.c.id, sa.literal("tag:stored"), tables.jobs.c.seq, tables.jobs.c.project)
        connection.execute(tables.labels.insert().from_select(["job_id", "label", "seq", "project"], labels))
        if stack.postgres:  # as its autovacuum soon would
            connection.exec_driver_sql("ANALYZE")


def polling(stack):
    job_id = stack.client.wait(stack.client.submit(JOB).id).id
    token = stack.http.post("/v1/tokens", json={"name": "load", "role": "read"}).json()["token"]
    lists = ("", "?status=succeeded", "?tag=stored&cursor=50000")
    paths = [path for query in lists for path in (*[f"/v1/jobs/{job_id}"] * 3, f"/v1/jobs{query}")]
    (script := stack.folder / "load.lua").write_text(SCRIPT % json.dumps(paths)[1:-1])
    command = ["wrk", "-t1", "-c20", "-d10s", "--latency", "-s", script, "-H", f"Authorization: Bearer {token}"]
    report = subprocess.check_output([*command, stack.url], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return dict(re.findall(r"(99%|Requests/sec):?\s+(\S+)", report))


def watchers(stack, count=500):
    return asyncio.run(_watch_together(stack, count))


async def _watch_together(stack, count):
    """Each event's delay, from when a tight loop on the database first sees it to each watcher."""
    job_id, database, written, delays = stack.client.submit(LONG_JOB).id, stack.database(), {}, []
    request = f"GET /v1/jobs/{job_id}/events HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()

    async def watch():
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
        writer.write(request)
        return [(int(line[4:]), time.monotonic()) async for line in reader if line.startswith(b"id: ")]

    def note_writes():
        time.sleep(5)  # for all to connect
        end = time.monotonic() + 10
        while time.monotonic() < end:
            with database.reading() as connection:
                written.setdefault(jobs.last_events(connection, [job_id])[job_id], time.monotonic())
            time.sleep(0.01)
        stack.client.cancel(job_id)

    _, *streams = await asyncio.gather(asyncio.to_thread(note_writes), *(watch() for _ in range(count)))
    for stream in streams:
        assert [seq for seq, _ in stream] == list(range(1, len(streams[0]) + 1))
        delays += [at - written[seq] for seq, at in stream if seq in written and seq > min(written)]
    return {"events": len(delays), "worst delay": round(max(delays), 2)}


def burst(stack, count=1000):
    began, spec = time.monotonic(), JOB | {"dataset": "few", "budget": {"gradients": 16}, "tags": ["burst"]}
    stack.client.add("dataset", "few", toy.write_npz(stack.folder / "few.npz", 24))
    with ThreadPoolExecutor(50) as threads:
        replies = list(threads.map(lambda _: stack.http.post("/v1/jobs", json=spec).status_code, range(count)))
    accepted = time.monotonic() - began
    while any(next(stack.client.jobs(1, status=status), None) for status in ("queued", "running")):
        time.sleep(1)
    succeeded = sum(1 for _ in stack.client.jobs(tag="burst", status="succeeded"))
    return {
        "accepted": replies.count(202),
        "in": round(accepted, 1),
        "succeeded": succeeded,
        "after": round(time.monotonic() - began),
    }


def around_a_job(stack):
    def first_step():
        began = time.monotonic()
        job_id = stack.client.submit(JOB).id
        next(event for event in stack.client.stream(job_id) if event.points)
        waited = time.monotonic() - began
        stack.client.wait(job_id)
        return waited

    def listing():
        began = time.monotonic()
        subprocess.run(
            [*UAPFORGE, "jobs", "list", "--url", stack.url], env=stack.environment(), capture_output=True, check=True
        )
        return time.monotonic() - began

    found = {each.__name__: round(statistics.median(each() for _ in range(5)), 2) for each in (first_step, listing)}
    began = time.monotonic()
    cost = stack.client.wait(stack.client.submit(JOB | {"budget": {"seconds": 10}}).id).result.cost
    return found | {"added to a 10 s job": round(time.monotonic() - began - cost.seconds - cost.scoring_seconds, 2)}


def neighbours(stack):
    """Another project polls a finished job 50 times a second, while this one loads the server and a job runs."""
    token = stack.other_project("neighbour")
    theirs = stocked(SimpleNamespace(client=Client(stack.url, token)), stack.folder.parent / "model", stack.dataset)
    polled = theirs.client.wait(theirs.client.submit(JOB).id).id
    done = stack.client.wait(stack.client.submit(JOB).id).id
    own = stack.http.post("/v1/tokens", json={"name": "crowd", "role": "submit"}).json()["token"]
    files = [stack.folder / f"large{seed}.npz" for seed in range(2)]
    for seed, file in enumerate(files):
        np.savez(file, images=np.random.default_rng(seed).integers(256, size=(20_000, 128, 128, 3), dtype=np.uint8))
    body = json.dumps(JOB | {"tags": ["crowd"]}).encode()
    running = stack.client.submit(LONG_JOB).id

    def upload(file):
        return stack.client.add("dataset", file.stem, file).size

    loads = {
        "nothing": lambda: [asyncio.sleep(3)],
        "60 reports": lambda: [_request(stack, own, f"GET /v1/jobs/{done}/report") for _ in range(60)],
        "300 submits": lambda: [_request(stack, own, "POST /v1/jobs", body) for _ in range(300)],
        "2 uploads": lambda: [asyncio.to_thread(upload, file) for file in files],
    }
    found = {name: asyncio.run(_polled_during(stack, token, polled, load)) for name, load in loads.items()}
    for job in [*stack.client.jobs(tag="crowd"), stack.client.job(running)]:
        stack.client.cancel(job.id)
    return found | {"MB an upload": files[0].stat().st_size // 10**6}


async def _request(stack, token, line, body=b""):
    """On a new connection. Gives the seconds that it took."""
    began = time.monotonic()
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
    headers = f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{line} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 20"), reply[:300]
    return time.monotonic() - began


async def _polled_during(stack, token, job_id, load):
    """Polls start on the clock, so a stall delays many of them and not one."""
    began, polls, loading = time.monotonic(), [], asyncio.gather(*load())
    while not loading.done():
        polls.append(asyncio.create_task(_request(stack, token, f"GET /v1/jobs/{job_id}")))
        await asyncio.sleep(0.02)
    await loading
    took, times = time.monotonic() - began, sorted(await asyncio.gather(*polls))
    return {"took": round(took, 1), "p99": round(times[len(times) * 99 // 100], 3), "worst": round(times[-1], 3)}


MEASURES = {"one-job": around_a_job, "polling": polling, "watchers": watchers, "neighbours": neighbours, "burst": burst}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", nargs="*", default=["embedded", "teams"])
    parser.add_argument("--measures", nargs="*", choices=MEASURES, default=list(MEASURES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, data = toy.write_model(Path(scratch, "model")), toy.write_npz(Path(scratch, "data.npz"))
        for kind in arguments.on:
            with Stack(Path(scratch, kind), kind) as stack:
                stocked(stack.start("api").start("worker"), model, data)
                store_copies(stack, 100_000)
                for name in arguments.measures:
                    print(kind, name, MEASURES[name](stack), flush=True)


if __name__ == "__main__":
    main()
