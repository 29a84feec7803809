"""Running a model on a crop, which costs a fraction of a whole image."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uapforge.core.runtime.timm_classes import is_timm_instance


class WidestImage(TorchFunctionMode):
    """Notes the width that a pass brings its input to. A tile fitted on a crop that is enlarged has the wrong scale."""

    width = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is nn.functional.interpolate and result.ndim == 4 and result.shape[1] <= 3:
            self.width = max(self.width, result.shape[-1])
        return result


def let_take_crops(model: nn.Module) -> None:
    for module in model.modules():
        if is_timm_instance(module, "VisionTransformer"):
            _keep_central_positions(module)
        elif is_timm_instance(module, "SwinTransformer"):
            vars(module.get_submodule("patch_embed"))["strict_img_size"] = False
        elif is_timm_instance(module, "SwinTransformerBlock"):
            vars(module)["dynamic_mask"] = True


def _keep_central_positions(vit: Any) -> None:
    """Give a crop the position embeddings of the image's centre, which drops all other tokens."""
    if vit.pos_embed is None or vit.dynamic_img_size or not hasattr(vit.patch_embed, "strict_img_size"):
        return
    vit.patch_embed.strict_img_size = False
    whole = vit.pos_embed.data
    del vit.pos_embed
    vit.register_buffer("whole_pos_embed", whole)
    vit.register_forward_pre_hook(_choose_positions)


def _choose_positions(vit: Any, inputs: tuple[Tensor]) -> None:
    (rows, columns), patch = vit.patch_embed.grid_size, vit.patch_embed.patch_size
    height, width = inputs[0].shape[2] // patch[0], inputs[0].shape[3] // patch[1]
    top, left = (rows - height) // 2, (columns - width) // 2
    prefix, grid = vit.whole_pos_embed.split([vit.whole_pos_embed.shape[1] - rows * columns, rows * columns], 1)
    window = grid.unflatten(1, (rows, columns))[:, top : top + height, left : left + width]
    vit.pos_embed = torch.cat([prefix, window.flatten(1, 2)], 1)
