"""Folds each batch norm into the convolution that feeds it."""

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from uapforge.core.runtime.timm_classes import is_timm_instance


def fold(model: nn.Module, probe: Tensor) -> Tensor:
    """In place. Gives the outputs that the model had on `probe` before."""
    outputs, pairs = _run_finding_pairs(model, probe)
    for convolution, name in pairs:
        _fold(model, convolution, name)
    return outputs


def _run_finding_pairs(model: nn.Module, probe: Tensor) -> tuple[Tensor, list[tuple[nn.Conv2d, str]]]:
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
    model.set_submodule(name, norm.get_submodule("act") if is_timm_instance(norm, "BatchNormAct2d") else nn.Identity())
