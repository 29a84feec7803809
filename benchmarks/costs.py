"""What a job costs besides its steps: scoring, and the start and memory on 50,000 images. Needs Linux."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
from PIL import Image

from benchmarks import tasks
from uapforge.core.callbacks import Callbacks
from uapforge.datasets.items import Item
from uapforge.datasets.pack import pack_items
from uapforge.local.jobs import load_local_model, run_local
from uapforge.schemas.spec import JobSpec

LIGHT = "timm/mobilenetv3_small_100.lamb_in1k"


def afresh(function, *arguments):
    """In a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as home, ProcessPoolExecutor(1, get_context("spawn")) as process:
        os.environ["UAPFORGE_HOME"] = home
        return process.submit(function, *arguments).result()


def scoring(data, model, seed):
    """In float32 passes over the held-out images."""
    photos = "/" in model
    names = {"dataset": "nips2017"} if photos else {"dataset": "cifar10-train.npz", "eval_dataset": "cifar10-test.npz"}
    arena = tasks.Arena.of(data, model, 300 if photos else 5000)  # which also decodes them
    paths = {field: str(data / "data" / name) for field, name in names.items()}
    result = run_local(JobSpec(model=arena.reference, seed=seed, budget={"gradients": 256}, **paths)).result
    began = time.perf_counter()
    arena.answers(0)
    return result.cost.scoring_seconds / (time.perf_counter() - began)


def shifted_photos(data, count):
    """Different 224-px windows of the same photos, as JPEG files."""
    photos = [
        Image.open(path).convert("RGB").resize((256, 256)) for path in sorted(data.glob("data/nips2017/**/*.jpg"))
    ]
    for number in range(count):
        top, left = (4 * shift for shift in divmod(number // len(photos), 8))
        photos[number % len(photos)].crop((left, top, left + 224, top + 224)).save(file := io.BytesIO(), "JPEG")
        yield Item(f"{number}.jpg", file.getvalue())


class FirstStep(Callbacks):
    def point(self, point, fraction, delta):
        raise StopIteration


def start(dataset, seed):
    """Seconds to the first step of a short job, with its images still to be decoded."""
    load_local_model(LIGHT)
    began = time.perf_counter()
    try:
        run_local(JobSpec(model=LIGHT, dataset=dataset, seed=seed, budget={"gradients": 512}), callbacks=FirstStep())
    except StopIteration:
        return time.perf_counter() - began


def private_memory(dataset):
    """The most, in GB, of a whole job whose budget would fill the largest pool of fitting images."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.01):
            memory = psutil.Process().memory_info()
            samples.append(memory.rss - memory.shared)

    threading.Thread(target=watch, daemon=True).start()
    run_local(JobSpec(model=LIGHT, dataset=dataset, budget={"gradients": 100_000, "seconds": 10}))
    done.set()
    return max(samples) / 1e9


def help_seconds():
    began = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("uapforge"), "--help"], capture_output=True, check=True)
    return time.perf_counter() - began


def show(name, values):
    print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})", flush=True)


def main():
    arguments = tasks.parser(__doc__).parse_args()
    data, seeds = arguments.data, range(arguments.seeds)
    show("seconds for --help", [help_seconds() for _ in range(5)])
    for model in ("cifar10-resnet20", "timm/resnet18.tv_in1k"):
        show(f"passes to score {model}", [afresh(scoring, data, model, seed) for seed in seeds])
    with tempfile.TemporaryDirectory() as scratch:
        for count in (500, 50_000):
            pack_items(shifted_photos(data, count), pack := Path(scratch, str(count)))
            show(f"seconds to the first step on {count:,} images", [afresh(start, str(pack), seed) for seed in seeds])
        show("GB of private memory on 50,000 images", [afresh(private_memory, str(pack))])


if __name__ == "__main__":
    main()
