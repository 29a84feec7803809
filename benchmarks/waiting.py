"""Whole commands from the shell, in-process and through a server, beside the same commands of a release."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks import tasks
from benchmarks.zoo_tasks import R18
from testbed.stack import UAPFORGE, Stack

ROOT = Path(__file__).parents[1]
RELEASE = "e040350"
PHOTOS = f"--model {R18} --dataset data/nips2017"
PAIR = "--model models/cifar10-resnet20-hardened --baseline models/cifar10-resnet20 --dataset data/cifar10-train.npz"
BOUNDS = " ".join(f"--xi {levels}/255" for levels in (4, 6, 8, 12))
COMMANDS = {
    # the command, its policy, its exit code, and how often it runs on one cache
    "failing gate": (f"gate {PHOTOS}", "max_fooling_rate: 0.3", 1, 2),
    "run": (f"run {PHOTOS} --budget-gradients 1024", None, 0, 2),
    "passing gate": (f"gate {PAIR}", "max_regression: 0.02", 0, 2),
    "sweep": (f"sweep {PHOTOS} --robustness {BOUNDS} --budget-gradients 256", None, 0, 1),
}
PLACES = ("in-process", "server")


@contextlib.contextmanager
def released():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "uapforge"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        subprocess.run([UAPFORGE[0], "-m", "compileall", "-q", folder], check=True)
        yield folder


def seconds(data, source, name, place, seed):
    """Of each time that the command runs. The cache is empty at first, and a server has already started."""
    command, policy, code, times = COMMANDS[name]
    environment = {"PYTHONPATH": str(source), "OMP_NUM_THREADS": str(os.cpu_count())}
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, environment),
        Stack(scratch, "embedded") as stack,
    ):
        words = [*UAPFORGE, *command.split(), "--out", f"{scratch}/out", "--set", f"split_seed={seed}"]
        if policy:
            Path(scratch, "policy.yaml").write_text(policy)
            words += ["--policy", f"{scratch}/policy.yaml"]
        if place == "server":
            words += ["--url", stack.start("serve").url]
            time.sleep(5)  # its worker imports torch
        for _ in range(times):
            began = time.perf_counter()
            ended = subprocess.run(words, cwd=data, env=stack.environment(), capture_output=True, text=True)
            assert ended.returncode == code, ended.stdout + ended.stderr
            yield round(time.perf_counter() - began, 1)


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--places", nargs="*", choices=PLACES, default=PLACES)
    arguments, log = parser.parse_args(), tasks.Log("waiting")
    keys = [{"command": name, "place": place} for name in arguments.commands for place in arguments.places]
    with released() as release:
        for key in keys:
            for seed in range(arguments.seeds):
                if not log.rows(**key, seed=seed):
                    given = key["command"], key["place"], seed
                    then, now = (list(seconds(arguments.data, source, *given)) for source in (release, ROOT))
                    log.add(key | {"seed": seed, "release": then, "now": now})
    rows = []
    for key in keys:
        runs = log.rows(**key)
        for number, cache in enumerate(("empty", "filled")[: len(runs[0]["now"])]):
            then, now = (statistics.fmean(run[side][number] for run in runs) for side in ("release", "now"))
            rows.append([*key.values(), cache, f"{then:.1f}", f"{now:.1f}", f"{then / now:.2f}"])
    print(tasks.markdown(["Command", "Where", "Cache", f"{RELEASE}, s", "Now, s", "Times as fast"], rows))


if __name__ == "__main__":
    main()
