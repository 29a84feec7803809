"""A frozen network with its preprocessing and classes, whatever it was loaded from."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uapforge.core.models import outputs
from uapforge.core.models.outputs import Head
from uapforge.core.models.probes import probe_images
from uapforge.datasets.classes import Classes
from uapforge.datasets.pictures import Transform
from uapforge.errors import InputError
from uapforge.schemas.model_config import Preprocessing, evident_output, which_output
from uapforge.schemas.tasks import TaskName

Network = Callable[[Tensor], Any]
_LEAST = 1e-36
SATURATED_LEAD = -math.log(_LEAST) - 1
"""A probability that was too small to tell from 0 leaves this lead at least, and no gradient."""


class Logits(nn.Module):
    """RGB images in [0, 1] to N×K float32 logits or embeddings, K ≥ 2, whatever the network ends in."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Network, preprocessing: Preprocessing, head: Head = "logits") -> None:
        super().__init__()
        self.network, self.head, self.output = network, head, "0"
        self.preprocessing, self.takes_bgr = preprocessing, preprocessing.channel_order == "bgr"
        mean, std = preprocessing.unit_mean_and_std()
        self.dtype = torch.float32
        self.takes_channels_last = True
        modules = network.modules() if isinstance(network, nn.Module) else ()
        self.depthwise = any(isinstance(m, nn.Conv2d) and 1 < m.groups == m.in_channels for m in modules)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    @property
    def layout(self) -> torch.memory_format:
        # cuDNN compiles for seconds at each new shape of a channels-last depthwise convolution.
        suits = self.takes_channels_last and not (self.depthwise and self.mean.is_cuda)
        return torch.channels_last if suits else torch.contiguous_format

    @property
    def has_weights(self) -> bool:
        return isinstance(self.network, nn.Module)

    def returned(self, images: Tensor) -> Any:
        inputs = ((images.flip(1) if self.takes_bgr else images) - self.mean) / self.std
        return self.network(inputs.to(self.dtype).contiguous(memory_format=self.layout))

    def raw(self, images: Tensor) -> Tensor:
        output = self.returned(images)
        if not isinstance(output, Tensor):
            output = outputs.named(output)[self.output]
        scores: Tensor = output.reshape(len(images), -1).float()
        return scores

    def forward(self, images: Tensor) -> Tensor:
        scores = self.raw(images)
        if self.head == "softmax":
            return scores.clamp_min(_LEAST).log()
        if self.head == "sigmoid":
            scores = scores.clamp_min(_LEAST).log() - (1 - scores).clamp_min(_LEAST).log()
        return scores if scores.shape[1] > 1 else torch.cat([torch.zeros_like(scores), scores], 1)


@dataclass(eq=False)
class Classifier:
    name: str
    reference: Logits
    """The untouched float32 model, which alone gives reported numbers."""
    differentiable: Logits | str
    """What gradients come from, or why there can be none."""
    transform: Transform
    classes: Classes
    sha256: str
    """Of the weights and the preprocessing."""
    files: dict[str, str]
    """The SHA-256 of each file that its owner ships, by name."""
    task: TaskName | None
    """As stated, published or shown by its outputs; None where nothing confirms any."""
    rival_outputs: list[str]
    """All outputs, if nothing says which holds the scores. `reference` then gives the first."""
    derived: dict[str, Logits] = field(default_factory=dict)
    """Tuned copies, kept for the next job."""
    save: Callable[[nn.Module, str, Path], "Classifier"] | None = None
    """Writes a fine-tuned copy of its network into a folder, as this one came, and loads that under a name.
    None if it is not made of PyTorch weights."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.transform.shape

    @property
    def device(self) -> torch.device:
        return self.reference.mean.device

    def derive(self, name: str, make: Callable[[], Logits]) -> Logits:
        if name not in self.derived:
            self.derived[name] = make()
        return self.derived[name]

    def check_output_is_clear(self) -> None:
        if self.rival_outputs:
            raise InputError(which_output(self.name, self.rival_outputs), "output")

    def class_index(self, given: int | str, field: str) -> int:
        """Of a class or tag that the spec's `field` names."""
        index, last = given if isinstance(given, int) else self.classes.find(given), self.classes.count - 1
        if index is None or index > last:
            raise InputError(f"{self.name} has no class {given!r}; give a class's name or 0 to {last}", field)
        return index

    def unconfirmed(self) -> str | None:
        """What only its owner can say, or labels that it agrees with."""
        if self.rival_outputs:
            return which_output(self.name, self.rival_outputs)
        if self.task:
            return None
        return (
            f"nothing confirms that {self.name} gives the scores of {self.classes.count:,} classes that exclude each "
            "other, and not tags, a regression or an embedding. Set task (--task) to single_label if it does, or "
            "else to multi_label or embedding"
        )

    def summary(self) -> dict[str, Any]:
        return {
            "input_size": self.shape,
            "outputs": self.classes.count,
            "task": self.task,
            "classes": self.classes.count if self.task in ("single_label", "multi_label") else None,
            "unconfirmed": self.unconfirmed(),
            "cannot_be_attacked": self.differentiable if isinstance(self.differentiable, str) else None,
            "files": self.files,
        }

    def to(self, device: torch.device) -> None:
        before = self.device
        for module in (self.reference, self.differentiable):
            if isinstance(module, Logits):
                module.to(device)
        if self.device != before:
            self.derived.clear()


def assemble(
    name: str,
    network: Network,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    weights_sha256: str,
    *,
    files: dict[str, str] | None = None,
    task: TaskName | None = None,
    published_as_classifier: bool = False,
    output: str | int | None = None,
    transform: Transform | None = None,
) -> Classifier:
    """Freeze `network`, and run it once to learn what it gives. A stated `task` goes before what that shows."""
    reference = Logits(frozen(network) if isinstance(network, nn.Module) else network, preprocessing)
    try:
        found = _outputs(reference, preprocessing.input_size)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(f"{name} does not run on an input of {preprocessing.input_size}: {error}") from error
    evident = evident_output(list(found), output)
    reference.output = evident or next(iter(found))
    if not outputs.is_vector(scores := found[reference.output], 2):
        shape = "×".join(map(str, scores.shape[1:]))
        wrong = f"{name} gives {shape} numbers an image, as a detector or a feature map does, and not one vector"
        raise InputError(wrong if evident else which_output(name, list(found)))
    reference.head, shown = _head_and_task(reference, scores.reshape(2, -1).float(), preprocessing.input_size)
    count = max(2, scores[0].numel())
    if class_names and len(class_names) != count:
        raise InputError(f"{name} has {count} outputs but {len(class_names)} class names")
    identity = f"{weights_sha256}{preprocessing.identity()}{'' if output is None else reference.output}"
    return Classifier(
        name=name,
        reference=reference,
        differentiable=reference,
        transform=transform or Transform.of(preprocessing),
        classes=_classes(count, class_names),
        sha256=hashlib.sha256(identity.encode()).hexdigest(),
        files=files or {},
        task=task or shown or ("single_label" if published_as_classifier and scores[0].numel() > 1 else None),
        rival_outputs=[] if evident else list(found),
    )


def frozen(module: nn.Module) -> nn.Module:
    with contextlib.suppress(NotImplementedError):  # what torch.export gives has no modes
        module.eval()
    for parameter in module.parameters():  # TorchScript modules lack `requires_grad_`
        parameter.requires_grad_(False)
    return module.float().cpu()


@torch.no_grad()
def _outputs(model: Logits, shape: tuple[int, int, int]) -> dict[str, Tensor]:
    try:
        return outputs.named(model.returned(probe_images(shape)))
    except RuntimeError:  # a network that calls `view` on its feature maps
        model.takes_channels_last = False
        return outputs.named(model.returned(probe_images(shape)))


@torch.no_grad()
def _head_and_task(model: Logits, scores: Tensor, shape: tuple[int, int, int]) -> tuple[Head, TaskName | None]:
    if not outputs.lie_in_unit_range(scores):
        return outputs.head_and_task(scores, None)
    return outputs.head_and_task(scores, torch.cat([model.raw(probe_images(shape) * far) for far in (200, -200)]))


@cache
def _imagenet() -> Classes:
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    return Classes(1000, info.label_descriptions(), info.label_names())


def _classes(count: int, names: Sequence[str]) -> Classes:
    # Hub configs leave out ImageNet's names, or list them without their WordNet ids.
    if count == 1000 and (not names or [n[:5] for n in names[:3]] == [n[:5] for n in _imagenet().names[:3]]):
        return _imagenet()
    return Classes(count, names)
