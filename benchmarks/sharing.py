"""Two whole commands on the same cores against one alone, beside the same of a release."""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import tasks
from benchmarks.waiting import RELEASE, ROOT, released
from benchmarks.zoo_tasks import R18
from testbed.stack import UAPFORGE

JOBS = {
    "ResNet-20": "--model models/cifar10-resnet20 --dataset data/cifar10-test.npz --budget-gradients 2048",
    "ResNet-18": f"--model {R18} --dataset data/nips2017 --budget-gradients 256",
}


def seconds(data, source, name, seed, count):
    """Until the last has ended. Each has an empty cache of its own, as on a CI runner."""
    with tempfile.TemporaryDirectory() as scratch:
        began, commands = time.perf_counter(), []
        for number in range(count):
            home = Path(scratch, str(number))
            words = [*UAPFORGE, "run", *JOBS[name].split(), "--set", f"seed={seed}", "--out", home / "out"]
            environment = os.environ | {"PYTHONPATH": str(source), "UAPFORGE_HOME": str(home)}
            commands.append(
                subprocess.Popen(words, cwd=data, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)
            )
        assert [command.wait() for command in commands] == [0] * count
        took = time.perf_counter() - began
        return round(took, 1), {file.read_bytes() for file in Path(scratch).glob("*/out/perturbation.npy")}


def main():
    arguments, log, rows = tasks.parser(__doc__).parse_args(), tasks.Log("sharing"), []
    with released() as release:
        for name in JOBS:
            for version, source in ((RELEASE, release), ("now", ROOT)):
                key = {"job": name, "version": version}
                for seed in range(arguments.seeds):
                    if not log.rows(**key, seed=seed):
                        (one, alone), (two, together) = (seconds(arguments.data, source, name, seed, n) for n in (1, 2))
                        log.add(key | {"seed": seed, "one": one, "two": two, "same_delta": alone == together})
                one, two = (statistics.fmean(run[side] for run in log.rows(**key)) for side in ("one", "two"))
                rows.append([name, version, f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}"])
    print(tasks.markdown(["Job", "Version", "One, s", "Two at once, s", "Ratio"], rows))


if __name__ == "__main__":
    main()
