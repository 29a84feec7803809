"""A gradient for JPEG that sees what the codec throws away.

JPEG halves the resolution of colour, and rounds each 8×8 block's cosine coefficients, most of them to zero. A gradient
that passes straight through spreads δ over all frequencies, and none of them survives. Here a coefficient that is
rounded to zero passes less of the gradient the nearer to zero it lies, so δ gathers in those that get through.
"""

import functools
import io
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

_TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_TO_RGB = _TO_YCBCR.inverse()
_DCT = functional.normalize(torch.cos(torch.pi / 8 * torch.arange(8)[:, None] * (torch.arange(8) + 0.5)))


def smooth(images: Tensor, qualities: list[int]) -> Tensor:
    """For N×C×H×W images in [0, 1], each at its quality. Only the gradient of the result is meant to be used."""
    steps = torch.stack([_quantisation_steps(quality) for quality in qualities]).to(images)
    channels, height, width = images.shape[1:]
    planes = functional.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate")
    if channels == 1:
        return _thinned(planes, steps[:, 0])[..., :height, :width]
    luma, chroma = torch.einsum("yc,nchw->nyhw", _TO_YCBCR.to(images), planes).split([1, 2], 1)
    luma, chroma = _thinned(luma, steps[:, 0]), _thinned(functional.avg_pool2d(chroma, 2), steps[:, 1])
    planes = torch.cat([luma, functional.interpolate(chroma, scale_factor=2, mode="bilinear")], 1)
    return torch.einsum("cy,nyhw->nchw", _TO_RGB.to(images), planes)[..., :height, :width]


@functools.cache
def _quantisation_steps(quality: int) -> Tensor:
    """2×8×8, for luma and chroma, as Pillow writes them."""
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=quality)
    saved: Any = Image.open(buffer)
    return torch.tensor([saved.quantization[0], saved.quantization[1]]).view(2, 8, 8) / 255


def _thinned(planes: Tensor, steps: Tensor) -> Tensor:
    """`steps` is N×8×8."""
    dct = _DCT.to(planes)
    coefficients = dct @ planes.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4) @ dct.T
    passed = (2 * coefficients.detach().abs() / steps[:, None, None, None]).clamp(max=1)
    passed[..., 0, 0] = 1  # a block's mean has no reason to lie near zero
    blocks: Tensor = dct.T @ (coefficients * passed) @ dct
    return blocks.transpose(3, 4).reshape(planes.shape)
