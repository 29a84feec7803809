"""Networks in each form that a user may bring."""

import numpy as np
import torch
from PIL import Image

from uapforge.core.models import checkpoint
from uapforge.core.models.classifier import assemble
from uapforge.core.models.folder import load_folder
from uapforge.core.models.probes import agree, probe_images
from uapforge.files import onnx_files
from uapforge.schemas.model_config import Description, Preprocessing

NORMALISATION = {"mean": [0.5], "std": [0.25]}


def converted(tmp_path, content, architecture, given=NORMALISATION):
    torch.save(content, tmp_path / "trained.pth")
    checkpoint.convert(tmp_path / "trained.pth", tmp_path, architecture, Description(given))
    return load_folder("model", tmp_path)


def assembled(network, side):
    return assemble("model", network, Preprocessing(input_size=(3, side, side), **NORMALISATION), [], "")


def same_outputs(classifier, network):
    probes = probe_images(classifier.shape, 3)
    return agree(classifier.reference(probes), network.eval()((probes - 0.5) / 0.25))


def exported(folder, network, shape, free_batch=False, **options):
    example = torch.zeros(2 if free_batch else 1, *shape)
    free = {"dynamic_shapes": ({0: "batch"},)} if free_batch else {}
    torch.onnx.export(network.eval(), (example,), folder / "net.onnx", verbose=False, **free, **options)
    (folder / "model").mkdir()
    onnx_files.convert(folder / "net.onnx", folder / "model", Description(NORMALISATION))
    return folder / "model"


def photo(width=333, height=251):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (9, 9, 3), np.uint8)).resize((width, height))
