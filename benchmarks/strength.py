"""Whole jobs through HTTP, scored on every held-out image: the defaults, and published perturbations."""

import os
import tempfile

from benchmarks import tasks
from testbed.stack import Stack

CIFAR = {"model": "cifar10-resnet20", "dataset": "cifar10-train", "eval_dataset": "cifar10-test"}
PHOTOS = {"model": "timm/resnet50.tv_in1k", "dataset": "nips2017"}
LONG = CIFAR | {"budget": {"gradients": 32768}}
JOBS = {
    "ResNet-50, defaults": PHOTOS,
    "ResNet-20, defaults": CIFAR,
    "ResNet-20, `min_psnr` 33": LONG | {"min_psnr": 33},
    **{f"ResNet-20, target {target}": LONG | {"target": target} for target in (0, 3, 6)},
    "ResNet-50, published δ, all photos": PHOTOS | {"perturbation": "resnet50-linf10"},
    "ResNet-50, published δ, held-out photos": PHOTOS | {"perturbation": "resnet50-linf10", "held_out_only": True},
    "ResNet-50, published δ toward 611": PHOTOS | {"perturbation": "resnet50-linf10-target611", "target": 611},
}
UPLOADS = {
    "model": ["models/cifar10-resnet20"],
    "dataset": ["data/cifar10-train.npz", "data/cifar10-test.npz", "data/nips2017"],
    "perturbation": ["perturbations/resnet50-linf10.npy", "perturbations/resnet50-linf10-target611.npy"],
}
KEPT = {"fooling_rate", "images", "clean_accuracy", "perturbed_accuracy", "targeted_success", "psnr_db", "cost"}


def main():
    data, log = tasks.parser(__doc__).parse_args().data, tasks.Log("strength")
    with tempfile.TemporaryDirectory() as scratch, Stack(scratch, "embedded", device="auto") as stack:
        client = stack.start("api").client
        for kind, paths in UPLOADS.items():
            for path in paths:
                client.add(kind, (data / path).stem, data / path)
        for number in range(min(4, os.cpu_count())):  # on a thread each
            stack.start(f"worker{number}")
        submitted = {client.submit(spec).id: name for name, spec in JOBS.items() if not log.rows(job=name)}
        for job_id in reversed(submitted):
            result = client.wait(job_id).result
            more = {"noise": result.controls.noise, "diagnostics": [each.code for each in result.diagnostics]}
            log.add({"job": submitted[job_id]} | result.model_dump(include=KEPT) | more)
    columns = ("fooling_rate", "noise", "clean_accuracy", "perturbed_accuracy", "targeted_success")
    rows = [
        [
            name,
            row["images"],
            *("" if row[c] is None else f"{100 * row[c]:.1f}" for c in columns),
            f"{row['psnr_db']:.1f}",
        ]
        for name in JOBS
        for row in log.rows(job=name)
    ]
    print(tasks.markdown(["Job", "Images", "Fooled", "Noise", "Clean", "With δ", "To target", "PSNR"], rows))


if __name__ == "__main__":
    main()
