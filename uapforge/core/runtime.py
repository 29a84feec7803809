"""The tuned copy of a model that δ is fitted on. Each change is kept only if the outputs stay the same."""

import copy
from collections import OrderedDict
from collections.abc import Callable

import torch
from timm.layers import BatchNormAct2d
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from uapforge.core import features, packing, pointwise
from uapforge.core.devices import exact_float32
from uapforge.core.models.classifier import Classifier, Logits
from uapforge.core.models.probes import agree
from uapforge.errors import SetupError

_BFLOAT16_TOLERANCE = 0.05


def differentiable(classifier: Classifier) -> Logits:
    if isinstance(classifier.differentiable, str):
        raise SetupError(
            f"{classifier.name} cannot be attacked: {classifier.differentiable}. It can still score a "
            "stored perturbation; to attack it, export it without that operator or send its weights"
        )
    return classifier.differentiable


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@exact_float32()
@torch.no_grad()
def tuned(classifier: Classifier, probes: Tensor, precision: str | None) -> Logits:
    """Folded batch norm, channels-last weights, and bfloat16 if asked for or if it is free and faithful.

    `probes` are a few real images in [0, 1].
    """
    if "folded" not in classifier.derived:
        classifier.derived["folded"] = _folded(differentiable(classifier), probes[:1])
    model = classifier.derived["folded"]
    if precision == "float32" or not (precision or _gains_by_bfloat16(model, probes.device)):
        return model
    if "bfloat16" not in classifier.derived:
        classifier.derived["bfloat16"] = _halved(model)
    halved = classifier.derived["bfloat16"]
    faithful = precision or _holds(
        lambda: agree(_centred(halved(probes)), _centred(model(probes)), _BFLOAT16_TOLERANCE)
    )
    return halved if faithful else model


@torch.no_grad()
def takes_crops(model: Logits, image: Tensor, side: int) -> bool:
    """Whether the model runs on a smaller input than its own; `image` is 1×C×H×W in [0, 1]."""
    return _holds(lambda: bool(model(image[..., :side, :side]).isfinite().all()))


def _gains_by_bfloat16(model: Logits, device: torch.device) -> bool:
    """A CPU's kernel for the gradient of a strided depthwise convolution is so slow in it that a step takes longer."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    slow = device.type == "cpu" and any(1 < m.groups == m.in_channels and max(m.stride) > 1 for m in layers)
    return has_bfloat16(device) and not slow


def _halved(model: Logits) -> Logits:
    halved = _twin(model)
    halved.dtype = torch.bfloat16
    halved.get_submodule("network").to(torch.bfloat16)
    if not halved.mean.is_cuda:  # where the gradient of fused attention takes six times as long as in float32
        for module in halved.modules():
            if hasattr(module, "fused_attn"):  # timm
                vars(module)["fused_attn"] = False
            elif unfuse := getattr(module, "set_attn_implementation", None):  # transformers
                unfuse("eager")
    return halved


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (RuntimeError, ValueError, AssertionError, TypeError, IndexError):
        return False


def _folded(original: Logits, probe: Tensor) -> Logits:
    model = _twin(original)
    expected, pairs = _run_finding_pairs(model, probe)
    for convolution, name in pairs:
        _fold(model, convolution, name)
    for module in model.modules():
        if isinstance(module, VisionTransformer):
            _let_take_crops(module)
    if model.depthwise and model.layout == torch.channels_last:
        pointwise.use_products(model)
    if not probe.is_cuda:
        packing.let_pack(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim == 4:
            tensor.data = tensor.data.contiguous(memory_format=model.layout)
    with features.tapping_head(model):
        return model if _holds(lambda: agree(model(probe), expected)) else original


def _twin(model: Logits) -> Logits:
    """A deep copy on the same weights' memory. Most of a plain one's time goes to each module's empty hook tables."""
    made: dict[int, object] = {id(weight): nn.Parameter(weight.data, False) for weight in model.parameters()}
    for module in model.modules():
        made |= {
            id(table): OrderedDict() for table in vars(module).values() if type(table) is OrderedDict and not table
        }
    return copy.deepcopy(model, made)


def _run_finding_pairs(model: Logits, probe: Tensor) -> tuple[Tensor, list[tuple[nn.Conv2d, str]]]:
    """Each batch norm that is fed straight by a convolution. Hooks see this where tracing cannot."""
    made_by: dict[Tensor, nn.Conv2d] = {}  # tensors hash by identity
    pairs: list[tuple[nn.Conv2d, str]] = []
    names = {module: name for name, module in model.named_modules()}

    def after_convolution(module: nn.Conv2d, _: object, output: Tensor) -> None:
        made_by[output] = module

    def before_norm(module: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0] in made_by:
            pairs.append((made_by[inputs[0]], names[module]))

    hooks = [m.register_forward_hook(after_convolution) for m in names if isinstance(m, nn.Conv2d)]
    norms = [m for m in names if isinstance(m, nn.BatchNorm2d) and m.running_var is not None]
    hooks += [norm.register_forward_pre_hook(before_norm) for norm in norms]
    output = model(probe)
    for hook in hooks:
        hook.remove()
    return output, pairs


def _fold(model: nn.Module, convolution: nn.Conv2d, name: str) -> None:
    norm = model.get_submodule(name)
    if not isinstance(norm, nn.BatchNorm2d) or norm.running_mean is None or norm.running_var is None:
        return
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    model.set_submodule(name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())


def _let_take_crops(vit: VisionTransformer) -> None:
    """Give a crop the position embeddings of the image's centre, which drops all other tokens."""
    if vit.pos_embed is None or vit.dynamic_img_size or not hasattr(vit.patch_embed, "strict_img_size"):
        return
    vit.patch_embed.strict_img_size = False
    whole = vit.pos_embed.data
    del vit.pos_embed
    vit.register_buffer("whole_pos_embed", whole)
    vit.register_forward_pre_hook(_choose_positions)


def _choose_positions(vit: VisionTransformer, inputs: tuple[Tensor]) -> None:
    (rows, columns), patch = vit.patch_embed.grid_size, vit.patch_embed.patch_size
    height, width = inputs[0].shape[2] // patch[0], inputs[0].shape[3] // patch[1]
    top, left = (rows - height) // 2, (columns - width) // 2
    prefix, grid = vit.whole_pos_embed.split([vit.whole_pos_embed.shape[1] - rows * columns, rows * columns], 1)
    window = grid.unflatten(1, (rows, columns))[:, top : top + height, left : left + width]
    vit.pos_embed = torch.cat([prefix, window.flatten(1, 2)], 1)
