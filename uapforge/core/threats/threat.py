"""The interface of a threat: how δ enters an image, which δ are allowed, and what an attack must beat."""

from typing import Protocol

from torch import Tensor

from uapforge.files.perturbations import Delta, Keys, Pixels

Shape = tuple[int, int, int]
"""C×H×W."""


class Threat(Protocol):
    @property
    def shape(self) -> Shape:
        """Of the δ that is delivered. While it is fitted, δ may be a smaller tile."""

    @property
    def extent(self) -> int:
        """The side in pixels of the part of an image that δ can reach; 0 if that is all of it."""

    @property
    def neutral(self) -> float:
        """The middle of each entry's range, where a descent starts."""

    @property
    def scale(self) -> float:
        """The root mean square of a δ at the bound, around `neutral`. Step sizes are multiples of it."""

    @property
    def is_box(self) -> bool:
        """Whether each entry is bounded on its own, as under L∞, so that a step may scale each on its own."""

    def apply(self, images: Tensor, delta: Tensor, keys: Keys | None = None) -> Tensor:
        """N×C×H×W images in [0, 1] under δ, with gradients. They may be crops, and each may have its own δ.

        With `keys`, δ lands where `apply_8bit` puts it.
        """

    def apply_8bit(self, images: Pixels, delta: Delta, keys: Keys) -> Pixels:
        """The images under a delivered δ, as they would be saved. All reported rates are measured on these."""

    def project(self, delta: Tensor) -> Tensor:
        """Back into the allowed set."""

    def quantise(self, delta: Tensor) -> Tensor:
        """δ as it is delivered: at its whole shape, on the 8-bit grid, and still allowed."""

    def size_of(self, delta: Delta) -> dict[str, float]:
        """Of a delivered δ, as fields of the result."""

    def noise(self, seed: int) -> Tensor:
        """A random δ at the bound: one control."""

    def patterns(self, count: int) -> dict[str, Tensor]:
        """Up to `count` fixed δ at the bound, by name. The best is the other control, and a start for an attack."""
