"""Seeded faults against both deployments at once, while jobs run. Fails if any job is lost, doubled or changed."""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed import toy
from testbed.stack import Stack, eventually, stocked
from tests.faults import harm


def soak(stack, count, seed):
    chance, client, tally = random.Random(seed), stack.client, Counter()
    specs = [harm.SPEC | {"seed": number} for number in range(2)]
    expected = [harm.delta_hash(client.wait(client.submit(spec).id)) for spec in specs]
    submitted, cancelled = {}, set()

    def unfinished():
        return [job for job in client.jobs() if not job.ended][::-1]

    for _ in range(count):
        for _ in range(2 - len(unfinished())):
            number = chance.randrange(len(specs))
            submitted[client.submit(specs[number]).id] = expected[number]
        if chance.random() < 0.5:  # half the faults hit a job that has a checkpoint to lose
            eventually(lambda: all(job.progress and job.progress.step > 1 for job in unfinished()[:1]))
        time.sleep(chance.uniform(0, 1))
        # A third lost attempt rightly fails a job, so one that is on its last is left to finish.
        eventually(lambda: all(job.attempt + (job.status == "queued") < 3 for job in unfinished()))
        fault = chance.choice([*harm.FAULTS[stack.kind], None])
        if fault:
            fault(stack)
        elif waiting := unfinished():
            cancelled.add(victim := chance.choice(waiting).id)
            stack.http.post(f"/v1/jobs/{victim}/cancel")
        tally[fault.__name__ if fault else "cancel"] += 1
    jobs = [harm.audit(stack, job_id, digest, job_id in cancelled) for job_id, digest in submitted.items()]
    return tally, Counter(job.status for job in jobs) + Counter(resumed=sum(bool(j.resumed_from_step) for j in jobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        model, data = toy.write_model(Path(scratch, "model")), toy.write_npz(Path(scratch, "data.npz"))

        def run(kind):
            with Stack(Path(scratch, kind), kind, **harm.QUICK) as stack:
                stocked(stack.start("api").start("worker"), model, data)
                faults, jobs = soak(stack, arguments.faults // 2, arguments.seed)
            print(f"{kind}: {faults.total()} faults {dict(faults)}; jobs {dict(jobs)}; none lost", flush=True)

        list(threads.map(run, harm.FAULTS))


if __name__ == "__main__":
    main()
