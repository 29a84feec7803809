"""The quick zoo and two races on a warm process. Writes the GPU section of docs/benchmarks.md."""

import re
import statistics
import time
from dataclasses import replace

import torch

from benchmarks import speed, tasks, zoo
from uapforge.core.attacks import recipes

PAGE = tasks.PICTURES.parent / "benchmarks.md"
RACES = {name: replace(speed.TASKS[name], ours=1, theirs=5) for name in ("resnet50", "vit")}


def quick_zoo(data):
    references, rows = tasks.Log("zoo-references"), []
    zoo.fit(data, zoo.QUICK[0], budget={"gradients": 256})  # loads CUDA's libraries
    for name in zoo.QUICK:
        zoo.arena_of(data, name)
        began = time.perf_counter()
        rates = [zoo.fit(data, name, seed=seed)["rate"] for seed in range(zoo.QUICK_SEEDS)]
        seconds = (time.perf_counter() - began) / len(rates)
        best = max(row["rate"] for row in references.rows(task=name))
        rows.append(
            [f"`{name}`", *(f"{100 * r:.1f}" for r in (best, min(rates), statistics.fmean(rates))), f"{seconds:.1f}"]
        )
    return tasks.markdown(["Task", "Reference", "Worst seed", "Mean", "Seconds a job"], rows)


def main():
    arguments, log, device = tasks.parser(__doc__).parse_args(), tasks.Log("gpu"), torch.cuda.get_device_name()
    log.file.unlink(missing_ok=True)
    speed.complete(log, arguments.data, RACES, ("uapforge", *speed.LOOPS), arguments.seeds)
    heading = f"On an {device} with torch {torch.__version__}, version {recipes.VERSION} of the recipe:"
    section = "\n\n".join([heading, speed.table(log, device, speed.METHODS[:-1]), quick_zoo(arguments.data)])
    marked = re.compile(r"(?<=<!-- make gpu -->\n).*?(?=<!-- end -->)", re.S)
    PAGE.write_text(marked.sub(section + "\n", PAGE.read_text("utf-8")), "utf-8")
    print(section)


if __name__ == "__main__":
    main()
