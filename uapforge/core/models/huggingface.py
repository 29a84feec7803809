"""An image classifier or backbone in the `transformers` layout, without remote code."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from uapforge.core.models import probes
from uapforge.core.models.classifier import Classifier, assemble
from uapforge.core.models.folder import hashes_of, read_json, weights_files
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError, parsed, sample_of
from uapforge.files import archives
from uapforge.schemas.model_config import Preprocessing
from uapforge.schemas.tasks import TaskName

# Other keys can point `transformers` at further repositories, files or kernels.
_REFUSED_KEYS = ("auto_map", "backbone", "quantization_config", "transformers_weights", "attn_implementation")


def load(name: str, folder: Path, values: dict[str, Any]) -> Classifier:
    files = hashes_of(weights_files(folder))
    refused = [key for key in values if key.lstrip("_") in _REFUSED_KEYS and values[key]]
    if refused or str(values["model_type"]).startswith("timm") or (folder / "adapter_config.json").exists():
        raise InputError(f"{name} asks for code or files from elsewhere ({sample_of(refused)}); send it as ONNX")
    read_json(folder / "preprocessor_config.json")
    kinds = [str(kind) for kind in values.get("architectures") or ()]
    is_backbone = bool(kinds) and all(kind.endswith(("Model", "ModelWithProjection")) for kind in kinds)
    network, processor = _loaded(
        name, folder, _loader(kinds[0]) if is_backbone else transformers.AutoModelForImageClassification
    )
    config = getattr(network.config, "vision_config", network.config)
    names = [] if is_backbone else [config.id2label[index] for index in range(config.num_labels)]
    preprocessing, transform = _preprocessing(name, processor, getattr(config, "num_channels", 3))
    problem = getattr(config, "problem_type", None)
    task: TaskName | None = "multi_label" if problem == "multi_label_classification" else None
    return assemble(
        name,
        _Embedder(network) if is_backbone else network,
        preprocessing,
        names if len(names) > 1 and names[0] != "LABEL_0" else [],
        "".join(files.values()) + archives.sha256_of(folder / "config.json") + repr(transform),
        files=files,
        task=task if names else "embedding",
        published_as_classifier=problem != "regression",
        transform=transform,
    )


class _Embedder(nn.Module):
    """A backbone's projection if it has one, or else its pooled output, or else its class token."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Any:
        outputs = getattr(self.network, "get_image_features", self.network)(pixel_values=images)
        pooled = outputs.get("image_embeds", outputs.get("pooler_output"))
        return outputs["last_hidden_state"][:, 0] if pooled is None else pooled


def _loader(backbone: str) -> Any:
    """A config may not name the class itself, as some fetch other models."""
    projected = backbone == "CLIPVisionModelWithProjection"
    return transformers.CLIPVisionModelWithProjection if projected else transformers.AutoModel


def _loaded(name: str, folder: Path, loader: Any) -> tuple[Any, Any]:
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    local = {"local_files_only": True, "trust_remote_code": False}
    try:
        network, loaded = loader.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True, **local
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, **local)
    except (ValueError, OSError, KeyError, SafetensorError) as error:
        raise InputError(
            f"{name} is not an image classifier or backbone that transformers can load: {error}"
        ) from error
    wrong = [key for each in ("missing_keys", "unexpected_keys", "mismatched_keys") for key in loaded[each]]
    only_pooler = {key for key in loaded["missing_keys"] if key.startswith("pooler.")}.issuperset(map(str, wrong))
    if wrong and only_pooler and loader is transformers.AutoModel:  # a backbone that was published without it
        network.pooler = None
    elif wrong:
        raise InputError(f"the weights do not fit {type(network).__name__}: {sample_of(wrong)}")
    return network, processor


def _preprocessing(name: str, processor: Any, channels: int) -> tuple[Preprocessing, Transform]:
    """Measured on the processor itself, as each family reads the same settings in a way of its own."""

    def theirs(picture: Image.Image, **options: bool) -> Tensor:
        given = picture.convert("L") if channels == 1 else picture
        try:
            inputs: Tensor = processor(given, return_tensors="pt", **options)["pixel_values"][0].float()
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(f"the image processor of {name} does not run: {error}") from error
        if inputs.ndim != 3:
            raise InputError(f"the image processor of {name} gives no image, but a tensor of {tuple(inputs.shape)}")
        return inputs

    stated = dict(processor.size or {})
    height, width = (stated.get(side) or stated.get("shortest_edge") or 224 for side in ("height", "width"))
    untouched = not processor.do_resize and not getattr(processor, "do_center_crop", False)
    photos = [probes.photo(width, height)] if untouched else probes.photos(max(height, width))
    preprocessing = parsed(Preprocessing, _normalisation(theirs, photos[0].size), "preprocessor_config.json")
    uncropped = [theirs(photo, do_center_crop=False).shape[1:] for photo in photos]
    expected = [theirs(photo) for photo in photos]
    for transform in _transforms(processor, preprocessing.input_size, uncropped):
        transform = replace(transform, mode="exact") if untouched else transform
        if probes.same_inputs(preprocessing, transform, photos, expected):
            return preprocessing, transform
    raise InputError(
        f"{type(processor).__name__} prepares images for {name} in a way that cannot be repeated here; "
        "send the model as ONNX, and the images at its input size"
    )


def _normalisation(theirs: Any, size: tuple[int, int]) -> dict[str, Any]:
    """From what becomes of a black, a white and a red picture."""
    black, white, red = (theirs(Image.new("RGB", size, colour)) for colour in ("black", "white", "red"))
    low, high, reds = (x[:, x.shape[1] // 2, x.shape[2] // 2].double().numpy() for x in (black, white, red))
    std = 1 / np.maximum(high - low, 1e-12)
    return {
        "input_size": tuple(black.shape),
        "mean": [float(f"{value:.6g}") for value in -low * std + 0.0],
        "std": [float(f"{value:.6g}") for value in std],
        "channel_order": "bgr" if len(reds) == 3 and reds[2] > low[2] else "rgb",
    }


def _transforms(processor: Any, shape: tuple[int, int, int], uncropped: list[Any]) -> Iterator[Transform]:
    """Those that it may be, given the sizes that a wide and a tall photo have before the crop."""
    resampling = Image.Resampling(int(processor.resample or 0)).name.lower()
    crop = Transform(shape, shape[1:], "crop", resampling, floor=True)
    if not processor.do_resize:
        yield crop
    elif uncropped[0] != uncropped[-1]:
        yield replace(crop, mode="center", resize=(min(uncropped[0]),) * 2)
    else:
        yield replace(crop, mode="squash", resize=tuple(uncropped[0]))
        if share := getattr(processor, "crop_pct", None):  # ConvNeXt crops as a part of resizing
            yield replace(crop, mode="center", resize=(int(shape[1] / share),) * 2)
