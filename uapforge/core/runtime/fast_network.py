"""The fast copy of a model that δ is fitted on. A trick is kept only if the outputs stay the same."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from uapforge.core.models import features, straight_through
from uapforge.core.models.classifier import Classifier, Logits
from uapforge.core.models.probes import agree
from uapforge.core.runtime import batch_norm, crops, module_copies, packed_weights, pointwise
from uapforge.core.runtime.cuda_graphs import CudaGraph
from uapforge.core.runtime.devices import has_fast_bfloat16
from uapforge.core.runtime.precision import exact_float32
from uapforge.errors import printable

_BFLOAT16_TOLERANCE = 0.05


@dataclass
class FastNetwork:
    """One job's fast form of a model: images in [0, 1] to N×K float32 outputs."""

    name: str
    module: Logits
    probe: Tensor
    """One real image."""
    fallbacks: dict[str, str]
    """Each trick that the model goes without, and why. It grows as the job runs."""
    straight_through: bool = False
    before: Callable[[Tensor], Tensor] | None = None
    """What happens to the images first."""
    _packed: packed_weights.Store | None = field(default_factory=dict)

    def __call__(self, images: Tensor) -> Tensor:
        images = self.before(images) if self.before else images
        with packed_weights.kept_in(self._packed):
            return straight_through.outputs(self.module, images) if self.straight_through else self.module(images)

    def unpacked(self) -> "FastNetwork":
        """The same without packed weights, for passes too few to repay packing them."""
        return replace(self, _packed=None)

    def with_log_energy(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the logarithm of each image's mean square pooled feature; or 0, if it has none."""
        outputs, energy = features.with_log_energy(self, images)
        if energy is None:
            self.fallbacks["pooled_features"] = "no layer takes a batch of pooled features"
        return outputs, outputs.new_zeros(len(images)) if energy is None else energy

    @torch.no_grad()
    def takes_crops(self, side: int) -> bool:
        if not self.module.has_weights:  # a function may do anything with its input
            return False

        def runs() -> bool:
            with crops.WidestImage() as widest:
                return bool(self.module(self.probe[..., :side, :side]).isfinite().all()) and widest.width <= side

        if failure := _failure(runs, "it resizes its input, or its outputs are not finite"):
            self.fallbacks["crops"] = f"on a crop of {side} px, {failure}"
        return not failure

    def cuda_graph(self, under_patch: bool = False) -> CudaGraph | None:
        """For one function that runs this network again and again."""
        if self.probe.is_cuda and (self.before or self.straight_through or under_patch):
            self.fallbacks["cuda_graph"] = (
                "processing, patches and straight-through gradients read values back from the GPU"
            )
        elif self.probe.is_cuda:
            return CudaGraph(self.fallbacks)
        return None


@exact_float32()
@torch.no_grad()
def accelerate(classifier: Classifier, probes: Tensor, precision: str | None) -> FastNetwork:
    """Folded batch norm, fast layouts and kernels, and bfloat16 if asked for or if it is faster and faithful.

    `probes` are a few real images in [0, 1].
    """
    original, fallbacks = classifier.differentiable, {}
    if isinstance(original, str):
        return FastNetwork(classifier.name, classifier.reference, probes[:1], {"gradients": original})
    if not original.has_weights:
        return FastNetwork(classifier.name, original, probes[:1], {"rewriting": "the model is a plain function"})
    model = classifier.derive("rewritten", lambda: _rewritten(original, probes[:1]))
    if model is original:
        fallbacks["rewriting"] = "a copy with folded batch norm and faster layers does not give the same outputs"
    if model.layout != torch.channels_last:
        fallbacks["channels_last"] = (
            "cuDNN is slow to prepare depthwise convolutions" if model.takes_channels_last else "the model fails on it"
        )

    def bfloat16_copy() -> Logits:
        return classifier.derive("bfloat16", lambda: _in_bfloat16(classifier.derived["rewritten"]))

    if precision is None and (reason := _against_bfloat16(model, bfloat16_copy, probes)):
        fallbacks["bfloat16"] = reason
    elif precision != "float32":
        model = bfloat16_copy()
    if packed_weights.unavailable_for(model, model.dtype):
        fallbacks["packed_weights"] = f"torch {torch.__version__} cannot pack {model.dtype} weights on this CPU"
    return FastNetwork(classifier.name, model, probes[:1], fallbacks)


def _rewritten(original: Logits, probe: Tensor) -> Logits:
    """Or the original, if the copy's outputs differ."""
    model = module_copies.sharing_weights(original)
    expected = batch_norm.fold(model, probe)
    crops.let_take_crops(model)
    if model.depthwise and model.layout == torch.channels_last:
        pointwise.use_products(model)
    if not probe.is_cuda:
        packed_weights.let_pack(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.contiguous(memory_format=model.layout)
    with features.tapping_head(model):
        return original if _failure(lambda: agree(model(probe), expected), "other outputs") else model


def _against_bfloat16(model: Logits, bfloat16_copy: Callable[[], Logits], probes: Tensor) -> str | None:
    if not has_fast_bfloat16(probes.device):
        return "the device is no faster in it"
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    if not probes.is_cuda and any(1 < m.groups == m.in_channels and max(m.stride) > 1 for m in layers):
        return "on a CPU, the gradient of a strided depthwise convolution is slower in it"
    return _failure(
        lambda: agree(_centred(bfloat16_copy()(probes)), _centred(model(probes)), _BFLOAT16_TOLERANCE),
        f"the model's outputs do not stay within {_BFLOAT16_TOLERANCE:.0%} in it",
    )


def _in_bfloat16(model: Logits) -> Logits:
    copy = module_copies.sharing_weights(model)
    copy.dtype = torch.bfloat16
    copy.get_submodule("network").to(torch.bfloat16)
    if not copy.mean.is_cuda:  # where the gradient of fused attention takes six times as long as in float32
        for module in copy.modules():
            if hasattr(module, "fused_attn"):  # timm
                vars(module)["fused_attn"] = False
            elif unfuse := getattr(module, "set_attn_implementation", None):  # transformers
                unfuse("eager")
    return copy


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _failure(check: Callable[[], bool], if_false: str) -> str | None:
    """A model that cannot take a trick may raise almost anything."""
    try:
        return None if check() else if_false
    except (RuntimeError, ValueError, AssertionError, TypeError, IndexError) as error:
        return printable(f"the model raises {type(error).__name__}: {error}", 200)
