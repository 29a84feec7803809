"""Seeded faults against both deployments at once, while jobs run. Fails if any job is lost, doubled or changed."""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed import toy
from testbed.stack import HARDENING, HUB_MODEL, Stack, eventually, stocked
from tests.faults import harm

# Each with how often it is drawn. A hardening job lasts as long as ten of the others.
JOBS = {
    "attack": (harm.FIRST, 8),
    "hub": (harm.SPEC | {"model": HUB_MODEL, "seed": 1}, 5),
    "patch": (harm.SPEC | {"patch": {"size": 6}}, 6),
    "hardening": (HARDENING, 2),
}


def soak(stack, count, seed):
    chance, client, tally = random.Random(seed), stack.client, Counter()
    undisturbed = {
        name: client.submit(spec, "first" if spec is harm.FIRST else None) for name, (spec, _) in JOBS.items()
    }
    expected = {name: harm.delta_hash(client.wait(job.id)) for name, job in undisturbed.items()}
    submitted, cancelled, spared = {}, set(), set()

    def unfinished():
        return [job for status in ("running", "queued") for job in list(client.jobs(status=status))[::-1]]

    for number in range(1, count + 1):
        for name in chance.choices(list(JOBS), [weight for _, weight in JOBS.values()], k=2 - len(unfinished())):
            submitted[job_id := client.submit(JOBS[name][0] | {"tags": [name]}).id] = name
            if Counter(submitted.values())[name] % 2:  # never cancelled, or no long job would ever end
                spared.add(job_id)
        if chance.random() < 0.5:  # half the faults hit a job that has a checkpoint to lose
            eventually(lambda: all(job.progress and job.progress.step > 1 for job in unfinished()[:1]), 600)
        time.sleep(chance.uniform(0, 1))
        # A third lost attempt rightly fails a job, so one that is on its last gets only faults that must cost none.
        on_last = any(job.attempt + (job.status == "queued") >= 3 for job in unfinished())
        waiting = [job for job in unfinished() if job.id not in spared]
        cancel = [None] if waiting else []
        fault = chance.choice([*(f for f in harm.FAULTS[stack.kind] if not (on_last and f in harm.COSTLY)), *cancel])
        if fault:
            fault(stack)
        else:
            cancelled.add(victim := chance.choice(waiting).id)
            stack.http.post(f"/v1/jobs/{victim}/cancel")
        tally[fault.__name__ if fault else "cancel"] += 1
        if number % 100 == 0:
            print(f"{stack.kind}: {number} faults so far", flush=True)
    ends = Counter()
    for job_id, name in submitted.items():
        job = harm.audit(stack, job_id, expected[name], job_id in cancelled)
        waited = any("waits for it" in (event.message or "") for event in client.stream(job_id))
        ends += Counter({f"{name} {job.status}": 1, "resumed": bool(job.resumed_from_step), "waited": waited})
    assert {job.id for job in client.jobs()} == {*submitted, *(job.id for job in undisturbed.values())}
    models = [model.summary["job"] for model in client.assets("model") if "job" in model.summary]
    assert sorted(models) == sorted(job.id for job in client.jobs(status="succeeded") if job.hardens)
    return tally, ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        model, data = toy.write_model(Path(scratch, "model")), toy.write_npz(Path(scratch, "data.npz"))

        def run(kind):
            with Stack(Path(scratch, kind), kind, **harm.QUICK) as stack:
                if stack.postgres:
                    stack.with_s3()
                stocked(stack.with_hub(model).start("api").start("worker"), model, data)
                faults, jobs = soak(stack, arguments.faults // 2, arguments.seed)
            print(f"{kind}: {faults.total()} faults {dict(faults)}; jobs {dict(jobs)}; none lost", flush=True)

        list(threads.map(run, harm.FAULTS))


if __name__ == "__main__":
    main()
