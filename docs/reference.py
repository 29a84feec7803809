"""Rewrites the manual's generated tables from the pydantic models: `python docs/reference.py`."""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel, ByteSize
from pydantic_core import to_json

from uapforge import settings
from uapforge.pipelines import decision, policy, sweeps
from uapforge.schemas.fields import Strict, shown_xi
from uapforge.schemas.spec import JobSpec

MODELS = {
    model.__name__: model
    for model in (
        *Strict.__subclasses__(),
        JobSpec,
        sweeps.SweepSpec,
        policy.Policy,
        decision.GateSpec,
        settings.Settings,
    )
}


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for argument in get_args(annotation) for choice in choices(argument)]


def shown_default(name, field):
    value = field.default
    if field.is_required():
        return "required"
    if field.default_factory or value in (None, (), {}) or isinstance(value, BaseModel):
        return ""
    if isinstance(value, ByteSize):
        return f"`{value.human_readable()}`"
    return f"`{shown_xi(value) if name == 'xi' else to_json(value).decode().strip(chr(34))}`"


def table(model):
    lines = ["| Field | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in model.model_fields.items():
        listed = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        label = f"UAPFORGE_{name.upper()}" if model is settings.Settings else name
        meaning = f"{field.description} One of {listed}." if listed else field.description
        lines.append(f"| `{label}` | {shown_default(name, field)} | {meaning} |")
    return "\n".join(lines)


def regenerated(text):
    pattern = r"(<!-- fields of (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{table(MODELS[found[2]])}\n{found[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
