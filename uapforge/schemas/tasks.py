"""The tasks by name, and what is known of them without a model."""

from typing import Annotated, Literal

from pydantic import Field

from uapforge.schemas.fields import Text, described_as

TaskName = Literal["single_label", "multi_label", "embedding"]
_Cosine = Annotated[float, Field(gt=-1, lt=1)]
Threshold = Annotated[
    _Cosine | tuple[_Cosine, ...] | dict[Text, _Cosine],
    described_as("a number under 1, a list with one for each tag, or numbers by tag name"),
]


def ceiling(classes: int) -> float:
    """The fooling rate of a δ that gives every image one answer, with balanced classes. Few δ pass it."""
    return 1 - 1 / classes
