"""A task small enough to train for each test run: four classes of faint stripes under noise."""

import copy
import json
import warnings

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from uapforge.core.models.cifar import ARCHITECTURES
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description

CLASSES = ["across", "down", "rising", "falling"]
SIDE = 16


def stripes(count, seed=0, classes=4, shape=(SIDE, SIDE), contrast=(6, 16)):
    """N×H×W×3 uint8 images, and their labels."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    down, across = np.array([(1, 0), (0, 1), (1, 1), (1, -1)])[labels].T[..., None, None]
    phase = random.uniform(0, 2 * np.pi, (count, 1, 1))
    waves = np.sin(np.pi / 2.5 * (down * np.arange(shape[0])[:, None] + across * np.arange(shape[1])) + phase)
    # In red against blue, which no control pattern has: only the optimizer can find this weakness.
    colour = (waves * random.uniform(*contrast, (count, 1, 1)))[..., None] * [1, 0, -1]
    return (colour + random.uniform(90, 160, (count, 1, 1, 1)) + random.normal(0, 10, (count, *shape, 3))).clip(
        0, 255
    ).astype(np.uint8), labels


def unit(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def trained(build, classes=4, seed=0, steps=150, channels=3, shape=(SIDE, SIDE)):
    """`build()` trained on (x − 0.5) / 0.25."""
    torch.manual_seed(seed)
    network = build()
    images, labels = stripes(1024, 100 + seed, classes, shape)
    inputs, labels = (unit(images)[:, :channels] - 0.5) / 0.25, torch.from_numpy(labels)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (32,))
        logits = network(inputs[rows])
        logits = torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def small_cnn(outputs=4, channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 12, 3, 1, 1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.Conv2d(12, 12, 3, 2, 1),
        nn.BatchNorm2d(12),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(12, outputs),
    )


def rugged(network, head, images=None):
    """An untrained network whose `head` is scaled to give varied, sure answers. Each image has its own gradient."""
    with torch.no_grad():
        logits = network.eval()((unit(stripes(300)[0] if images is None else images) - 0.5) / 0.25)
        head.weight *= 4 / logits.std(0)[:, None]
        head.bias.copy_((head.bias - logits.mean(0)) * 4 / logits.std(0))
    return network


def brittle(cnn):
    """A `small_cnn` that also takes green stripes, which no image has, for red ones: a weakness that can be mended."""
    network = copy.deepcopy(cnn)
    weight = network[0].weight.data
    weight += (weight[:, :1] - weight[:, 2:]) / 2 * torch.tensor([-0.5, 1, -0.5]).view(1, 3, 1, 1)
    return network


def write_model(folder, seed=0, network=None, architecture="cifar_resnet20"):
    network = network or trained(lambda: ARCHITECTURES[architecture](4, 3), seed=seed, steps=80)
    folder.mkdir(parents=True)
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    preprocessing = {"input_size": [3, SIDE, SIDE], "mean": [0.5], "std": [0.25]}
    config = {"architecture": architecture, "num_classes": 4, "label_names": CLASSES}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))
    return folder


def export(network, file, shape=(3, SIDE, SIDE), **options):
    """With torch's older exporter, which takes a hundredth of the time."""
    with warnings.catch_warnings(action="ignore"):
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(network.eval(), (torch.zeros(1, *shape),), file, dynamo=False, **free | options)
    return file


def write_onnx(folder, network, **described):
    folder.mkdir(parents=True)
    description = Description({"mean": 0.5, "std": 0.25}, **described)
    onnx_files.convert(export(network, folder.with_suffix(".onnx")), folder, description)
    return folder


def write_npz(path, count=600, seed=0):
    images, labels = stripes(count, seed)
    np.savez(path, images=images, labels=labels)
    return path


def write_class_folders(folder, images, labels, names=CLASSES):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{number}.png")
    return folder


class Then(nn.Module):
    """A network with a function before it, or after it."""

    def __init__(self, network, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.network, self.before, self.after = network, before, after

    def forward(self, x):
        return self.after(self.network(self.before(x)))
