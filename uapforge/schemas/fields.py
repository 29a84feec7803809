"""The kinds of field that requests are made of."""

import json
import math
import re
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

LEVEL = 1 / 255
"""One step of an 8-bit pixel, on the [0, 1] scale."""

AssetKind = Literal["model", "dataset", "perturbation"]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("control characters are not allowed")
    return text


def _least_first(given: object) -> object:
    return tuple(sorted(given)) if isinstance(given, tuple) else given


def described_as(form: str) -> WrapValidator:
    """One sentence for any bad value, in place of a regular expression or an error for each member of a union."""

    def validate(given: object, parse: ValidatorFunctionWrapHandler) -> object:
        try:
            return parse(given)
        except ValueError:
            raise ValueError(f"give {form}") from None

    return WrapValidator(validate)


def one_or_two(span: str) -> WrapValidator:
    """For a `Range`."""
    return described_as(f"a number from {span}, or two as the least and the most")


def fraction(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('give a number or a fraction such as "10/255"')
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f'{value[:40]!r} is not a number or a fraction such as "10/255"') from None


Text = Annotated[str, StringConstraints(min_length=1, max_length=200), AfterValidator(_printable)]
Reference = Annotated[str, StringConstraints(min_length=1, max_length=1024), AfterValidator(_printable)]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"
NAME_FORM = "a name of up to 100 letters, digits, dots, dashes and underscores, that starts with a letter or digit"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN), described_as(NAME_FORM)]
Xi = Annotated[float, Field(gt=0), BeforeValidator(fraction, json_schema_input_type=float | str)]
Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
type Range[Value] = Annotated[Value | tuple[Value, Value], AfterValidator(_least_first)]
"""One value, or `[least, most]`."""


class Strict(BaseModel):
    """Frozen, and refuses unknown fields, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def is_plain_json(values: object) -> bool:
    """Whether either database can store it: with no dates, NaN or lone surrogates."""
    try:
        json.dumps(values, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError):
        return False
    return True


def levels_within(xi: float) -> int:
    """Whole 8-bit levels inside ξ. The slack only forgives float error in a fraction such as 10/255."""
    return math.floor(min(xi, 1) * 255 + 1e-5)


def shown_xi(xi: float, norm: str = "linf") -> str:
    """As people write it: under L∞, in levels where it is a whole number of them."""
    levels = round(xi * 255)
    return f"{levels}/255" if norm == "linf" and abs(xi * 255 - levels) < 1e-4 else f"{xi:.4g}"


def ends_of(given: Range[float]) -> tuple[float, float]:
    return given if isinstance(given, tuple) else (given, given)


def shown_range(given: Range[float]) -> str:
    return f"{given[0]:g} to {given[1]:g}" if isinstance(given, tuple) else f"{given:g}"


def is_hub_name(reference: str) -> bool:
    """Whether a model is named as `OWNER/NAME` on a public hub. Registered names hold no slash."""
    return re.fullmatch(r"\w[\w-]*/\w[\w.-]*", reference, re.ASCII) is not None
