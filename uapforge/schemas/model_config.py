"""A model folder's `config.json`, in timm's hub layout. Needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from uapforge import limits
from uapforge.errors import InputError, parsed, sample_of
from uapforge.schemas.fields import Strict, fraction
from uapforge.schemas.tasks import TaskName

Side = Annotated[int, Field(ge=1, le=limits.INPUT_SIDE)]
SOURCE_KEY = "uapforge.source"
"""In the metadata of converted weights: the name and SHA-256 of the file that they came from, as JSON."""


class Preprocessing(BaseModel):
    """timm's `pretrained_cfg`. Normalisation has no default: a guess would read as a weak model."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    input_size: tuple[Literal[1, 3], Side, Side]
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    crop_pct: Annotated[float, Field(ge=0.2, le=2)] | None = None
    """Without it, images are stretched to the input size."""
    crop_mode: Literal["center", "squash", "border"] = "center"
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bilinear"
    pixel_range: Literal[1, 255] = 1
    """The value of white before `mean` and `std` apply."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """As the network takes them, which is the order of `mean` and `std` too. Images and δ are always RGB."""

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_value_serves(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        channels = self.input_size[0]
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise ValueError(f"mean and std need one value, or one for each of {channels} channels")
        if self.pixel_range == 1 and max(self.mean) > 1 and max(self.std) >= 1:
            raise ValueError("this mean is for pixels in [0, 255]; set pixel_range (--pixel-range) to 255")
        if self.pixel_range == 255 and 0 < max(self.mean) < 1:
            raise ValueError("this mean is for pixels in [0, 1]; leave pixel_range (--pixel-range) out")
        return self

    def unit_mean_and_std(self) -> tuple[list[float], list[float]]:
        """For pixels in [0, 1]."""
        return [value / self.pixel_range for value in self.mean], [value / self.pixel_range for value in self.std]

    def identity(self) -> str:
        """For a model's hash, which a setting at its default must not change when it is added."""
        later = ("pixel_range", "channel_order")
        return self.model_dump_json(
            exclude={n for n in later if getattr(self, n) == Preprocessing.model_fields[n].default}
        )


class ModelConfig(BaseModel):
    architecture: str
    num_classes: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """0 for a backbone, which gives embeddings."""
    label_names: list[str] = []
    task: TaskName | None = None
    output: str | int | None = None
    """The name or position of the output with the class scores, where there are several."""
    global_pool: str | None = None
    model_args: dict[str, Any] = {}
    pretrained_cfg: Preprocessing

    @property
    def head_size(self) -> int:
        return 1000 if self.num_classes is None else self.num_classes

    @property
    def published_as_classifier(self) -> bool:
        """timm's layout describes classifiers. A conversion writes `task` even as null, as its classes are inferred."""
        return "task" not in self.model_fields_set and bool(self.architecture != "onnx" or self.label_names)

    def write(self, folder: Path) -> None:
        (folder / "config.json").write_text(self.model_dump_json(indent=2, exclude_unset=True), "utf-8")


@dataclass(frozen=True)
class Description:
    """What a user says of a checkpoint or an ONNX file, which record little."""

    preprocessing: dict[str, Any]
    """Fields of `Preprocessing`; `input_size` may be H×W."""
    class_names: Sequence[str] = ()
    task: str | None = None
    output: str | None = None
    weights: str | None = None
    """Which of a checkpoint's sets."""
    model_args: dict[str, Any] = field(default_factory=dict)

    def config(
        self, source: str, architecture: str, known: dict[str, Any], channels: int, classes: int | None = None
    ) -> ModelConfig:
        """`known` is the preprocessing that the `source` implies."""
        values = known | self.preprocessing
        if values.get("pixel_range") == 255:
            values = {"mean": 0, "std": 1} | values
        if not {"mean", "std"} <= values.keys():
            raise InputError(
                f"{source} does not record its normalisation; give --mean and --std as in training. A model that "
                "normalises by itself takes --pixel-range 255, or for pixels in [0, 1], --mean 0 --std 1"
            )
        stated_channels = self.preprocessing.get("input_size", ())[:-2]
        values["input_size"] = (*(stated_channels or [channels]), *values["input_size"][-2:])
        stated = {
            "num_classes": classes,
            "label_names": list(self.class_names),
            "output": self.output,
            "model_args": self.model_args,
        }
        config = {"architecture": architecture, "task": self.task, "pretrained_cfg": values}
        return parsed(ModelConfig, config | {key: value for key, value in stated.items() if value or value == 0})


class Conversion(Strict):
    """The options of `models add`, as they are typed."""

    arch: str | None = None
    task: str | None = None
    mean: str | None = None
    std: str | None = None
    pixel_range: int | None = None
    channel_order: str | None = None
    input_size: str | None = None
    crop_pct: float | None = None
    interpolation: str | None = None
    classes: str | None = None
    """One name a line, in the order of the outputs."""
    output: str | None = None
    weights: str | None = None
    transform_input: bool | None = None

    def description(self) -> Description:
        sides = self._numbers("input_size")
        preprocessing = self.model_dump(include={"crop_pct", "interpolation", "pixel_range"}) | {
            "mean": self._numbers("mean"),
            "std": self._numbers("std"),
            "input_size": sides * 2 if sides and len(sides) == 1 else sides,
            "channel_order": self.channel_order and self.channel_order.lower(),
        }
        return Description(
            {key: value for key, value in preprocessing.items() if value is not None},
            [line.strip() for line in (self.classes or "").splitlines() if line.strip()],
            model_args=self.model_dump(include={"transform_input"}, exclude_none=True),
            **self.model_dump(include={"task", "output", "weights"}),
        )

    def _numbers(self, option: str) -> list[Any] | None:
        text = getattr(self, option)
        try:
            return [fraction(part) for part in re.split(r"[\s,x×]+", text.strip("[]() "))] if text else None
        except ValueError:
            raise InputError(f"--{option.replace('_', '-')} takes numbers between commas, not {text!r}") from None


def evident_output(names: Sequence[str], given: str | int | None) -> str | None:
    """The one that is `given`, the only one, or the one named `logits`."""
    if not names:
        raise InputError("the model gives no floating-point scores")
    if given is None:
        return names[0] if len(names) == 1 else "logits" if "logits" in names else None
    by_position = {str(position): name for position, name in enumerate(names)}
    if not (chosen := (by_position | {name: name for name in names}).get(str(given))):
        raise InputError(f"the model has no output {given!r}, only {sample_of(map(repr, names), 20)}", "output")
    return chosen


def which_output(model: str, names: Sequence[str]) -> str:
    listed = sample_of(map(repr, names), 20)
    return f"{model} has several outputs; set output (--output) to the one with the class scores: {listed}"
