"""The tasks by name, and what is known of them without a model."""

from typing import Annotated, Literal

from pydantic import AfterValidator

TaskName = Literal["single_label", "multi_label", "embedding"]


def unsupported(task: TaskName) -> str:
    return f"{task.replace('_', '-')} models are not supported yet, only single-label classifiers"


def _supported(task: TaskName) -> TaskName:
    if task != "single_label":
        raise ValueError(unsupported(task))
    return task


SupportedTask = Annotated[TaskName, AfterValidator(_supported)]


def ceiling(classes: int) -> float:
    """The fooling rate of a δ that gives every image one answer, with balanced classes. Few δ pass it."""
    return 1 - 1 / classes
