"""One ResNet-18 given in four forms: the same answers, the same strength of δ, and the time beside the first's."""

import shutil
import statistics
import tempfile
from pathlib import Path

import huggingface_hub
import safetensors.torch
import timm
import torch

import uapforge
from benchmarks import tasks
from uapforge.core.models import checkpoint
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description

NAME = "timm/resnet18.tv_in1k"


def forms_in(scratch):
    """The hub name, and a model folder made from each other form."""
    folders = {form: scratch / form for form in ("folder", "pth", "onnx")}
    for folder in folders.values():
        folder.mkdir()
    for file in ("config.json", "model.safetensors"):
        shutil.copy(huggingface_hub.hf_hub_download(NAME, file), folders["folder"])
    network = timm.create_model("resnet18").eval()
    network.load_state_dict(safetensors.torch.load_file(folders["folder"] / "model.safetensors"))
    given = Description({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "crop_pct": 0.875})
    torch.save(network.state_dict(), scratch / "net.pth")
    checkpoint.convert(scratch / "net.pth", folders["pth"], "resnet18", given)
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), scratch / "net.onnx", verbose=False)
    onnx_files.convert(scratch / "net.onnx", folders["onnx"], given)
    return {"name": NAME} | {form: str(folder) for form, folder in folders.items()}


def main():
    arguments, rows, first = tasks.parser(__doc__).parse_args(), [], None
    with tempfile.TemporaryDirectory() as scratch:
        for form, model in forms_in(Path(scratch)).items():
            fields = {"budget": {"gradients": 256}, "holdout": 0.1}
            runs = [
                uapforge.attack(model, arguments.data / "data/nips2017", seed=s, **fields)
                for s in range(arguments.seeds)
            ]
            seconds = statistics.fmean(run.result.cost.seconds + run.result.cost.scoring_seconds for run in runs)
            first = first or (seconds, runs[0].evidence.correct_clean)
            rate = tasks.mean_and_spread([run.result.fooling_rate for run in runs])
            rows.append([form, runs[0].evidence.correct_clean == first[1], rate, f"{seconds / first[0]:.2f}"])
    print(tasks.markdown(["Form", "Same images right", "Fooled, %", "Time"], rows))


if __name__ == "__main__":
    main()
