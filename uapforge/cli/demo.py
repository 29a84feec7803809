"""The demo: a real job through a service of its own, on crops of the photos that ship with scikit-image."""

import base64
import contextlib
import importlib.util
import io
import os
import random
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from uapforge.cli import display, output_folder
from uapforge.cli.remote_runner import Remote
from uapforge.client import Client
from uapforge.errors import UapforgeError
from uapforge.schemas.options import Budget
from uapforge.schemas.results import Example
from uapforge.schemas.spec import JobSpec

_MODEL = "timm/resnet18.tv_in1k"
# Split by photo: crops of one photo overlap, and would leak from fitting into scoring.
_FITTING = (
    "astronaut.png",
    "ihc.png",
    "hubble_deep_field.jpg",
    "retina.jpg",
    "brick.png",
    "coins.png",
    "rocket.jpg",
)
_SCORED = ("chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png")


def run_demo(out: Path, as_json: bool) -> None:
    output_folder.clear(out)
    with tempfile.TemporaryDirectory() as scratch, _service(Path(scratch)) as client:
        display.note(f"A service is running at {client.url}. Attacking {_MODEL} at L∞ 10/255.")
        fitting, scored = (
            _crops(_FITTING, 24, Path(scratch, "fitting")),
            _crops(_SCORED, 30, Path(scratch, "scored")),
        )
        spec = JobSpec(model=_MODEL, dataset=str(fitting), eval_dataset=str(scored), budget=Budget(gradients=768))
        run = Remote(client).run(spec, out)
    _before_and_after(run.evidence.examples).save(out / "before-after.png")
    display.print_result(run.result, as_json)
    display.note(
        f"\nThe scored images are crops of {len(_SCORED)} photos, so the interval is narrower than it should be."
    )
    display.note(f"See {out / 'before-after.png'} and {out / 'report.html'}; δ is {out / 'perturbation.npy'}.")


@contextlib.contextmanager
def _service(home: Path) -> Iterator[Client]:
    token = secrets.token_urlsafe()
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("UAPFORGE_") or k == "UAPFORGE_DEVICE"}
    environment = inherited | {"UAPFORGE_HOME": str(home), "UAPFORGE_TOKEN": token}
    command = [sys.executable, "-P", "-m", "uapforge", "serve", "--port", "0"]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            assert server.stdout
            if not (address := re.search(r"http://[\d.]+:\d+", server.stdout.readline())):
                raise UapforgeError(f"the service did not start: {(home / 'log').read_text()}")
            yield Client(address[0], token)
        finally:
            server.terminate()


def _crops(photos: Sequence[str], each: int, folder: Path) -> Path:
    package = importlib.util.find_spec("skimage")
    if not package or not package.origin:
        raise ModuleNotFoundError(name="scikit-image")
    folder.mkdir()
    chance = random.Random(0)
    for name in photos:
        photo = Image.open(Path(package.origin).parent / "data" / name).convert("RGB")
        for number in range(each):
            side = min(photo.size) * chance.uniform(0.55, 1)
            left, top = (chance.uniform(0, length - side) for length in photo.size)
            crop = photo.resize((256, 256), box=(left, top, left + side, top + side))
            crop.save(folder / f"{name}-{number}.jpg", quality=95)
    return folder


def _before_and_after(examples: Sequence[Example]) -> Image.Image:
    side, caption, gap = 224, 26, 8
    sheet = Image.new("RGB", (len(examples) * (side + gap) + gap, 2 * (side + caption) + gap), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for column, example in enumerate(examples):
        halves = (
            (example.clean_png, f"before: {example.clean_answer}"),
            (example.perturbed_png, f"after: {example.perturbed_answer}"),
        )
        for row, (png, text) in enumerate(halves):
            left, top = gap + column * (side + gap), gap + row * (side + caption)
            sheet.paste(Image.open(io.BytesIO(base64.b64decode(png))), (left, top))
            draw.text((left, top + side + 3), text, "black", font)
    return sheet
