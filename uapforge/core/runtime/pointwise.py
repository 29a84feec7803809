"""Small 1×1 convolutions as matrix products. In a light network, a CPU spends longer setting them up than on them."""

from torch import Tensor, nn
from torch.nn import functional

_MOST_MULTIPLICATIONS = 6_000_000
"""Beyond this, the convolution's own kernel is faster."""


class _Pointwise(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if input.numel() * self.out_channels > _MOST_MULTIPLICATIONS:
            return super().forward(input)
        return functional.linear(input.movedim(-3, -1), self.weight.flatten(1), self.bias).movedim(-1, -3)


def use_products(model: nn.Module) -> None:
    """For a model that runs channels-last, where moving that axis costs nothing."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.kernel_size == layer.stride == (1, 1):
            if layer.padding == (0, 0) and layer.groups == 1:
                layer.__class__ = _Pointwise
        elif vars(layer).get("inplace"):  # the product is a view, and autograd copies a view that is written to
            vars(layer)["inplace"] = False
