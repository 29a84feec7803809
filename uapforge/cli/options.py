"""Options that several commands share, and the files that they name."""

import atexit
import gc
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from uapforge.errors import InputError, UapforgeError, parsed

if TYPE_CHECKING:
    from uapforge.cli.runner import Runner
    from uapforge.client import Client

Url = Annotated[str | None, Option(envvar="UAPFORGE_URL", help="The server.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Out = Annotated[Path, Option(help="The folder to write into.", file_okay=False)]
Model = Annotated[str | None, Option(help="A model folder, a registered name, or a hub name such as timm/resnet18.")]
Dataset = Annotated[str | None, Option(help="A file or folder of images, or a registered name.")]
EvalDataset = Annotated[str | None, Option(help="Images to score on. Without it, 30% of --dataset is held out.")]
Split = Annotated[str | None, Option(help="Which split of the dataset to read, such as test; all merges them.")]
EvalSplit = Annotated[str | None, Option(help="Which split to score on: of --eval-dataset, or else of --dataset.")]
ImagesFrom = Annotated[str | None, Option(help="The array or column with the images, if the dataset asks.")]
LabelsFrom = Annotated[str | None, Option(help="The array, column or folders with the labels, or none, if it asks.")]
Task = Annotated[str | None, Option(help="What the outputs are: single_label, multi_label or embedding.")]
Norm = Annotated[str | None, Option(help="linf (default) or l2.")]
Xi = Annotated[str | None, Option(help="The bound on the [0, 1] scale, such as 10/255 (default).")]
Gradients = Annotated[int | None, Option(help="Images through a backward pass.")]
SpecFile = Annotated[Path | None, Option("--spec", help="A job spec in JSON or YAML; options override it.")]
Fields = Annotated[list[str] | None, Option("--set", help="Any spec field, as in prior.topk_ratio=0.25.")]

_MOST_FILE_BYTES = 2**20


def connect(url: str | None) -> "Client":
    if "torch" not in sys.modules:  # whose extensions would report their objects as leaked
        atexit.register(gc.freeze)  # or much of a short command's time goes to collecting garbage on the way out
    from uapforge.client import Client

    return Client(url)


def runner_for(url: str | None) -> "Runner":
    if url:
        from uapforge.cli.remote_runner import Remote

        return Remote(connect(url))
    if not importlib.util.find_spec("torch"):
        raise UapforgeError(
            "to run this on a server, give --url or set UAPFORGE_URL; to run it here, install uapforge with its "
            'extra: pip install "uapforge[service]"'
        )
    gc.disable()  # torch's import makes a million lasting objects, and going over them again and again takes seconds
    from uapforge.cli.local_runner import Local

    gc.freeze()
    gc.enable()
    return Local()


def read_mapping(path: Path | None) -> dict[str, Any]:
    """A JSON or YAML file's top-level mapping."""
    if path is None:
        return {}
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise InputError(f"{path} is over {_MOST_FILE_BYTES:,} bytes, which no spec or policy needs")
    values = parse_value(path.read_bytes(), str(path), is_json=path.suffix.lower() == ".json")
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold fields and their values")
    return values


def parse_value(text: str | bytes, source: str, is_json: bool = False) -> Any:
    import json

    from uapforge.cli.strict_yaml import YAMLError, load, without_repeats

    try:
        return json.loads(text, object_pairs_hook=without_repeats) if is_json else load(text)
    except (YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} cannot be read: {error}") from None


def with_fields(values: dict[str, Any], given: dict[str, Any], assignments: list[str] | None = None) -> dict[str, Any]:
    """`values` overridden by the options that were given, then by each `PATH=VALUE`."""
    from uapforge.schemas.spec import with_field

    for path, value in given.items():
        if value is not None and value is not False:
            values = with_field(values, path, value)
    for assignment in assignments or ():
        path, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes FIELD=VALUE, not {assignment!r}")
        values = with_field(values, path, parse_value(text, assignment))
    return values


def with_choices(spec: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """`spec` with a command's --split and its like written after the paths of its datasets."""
    from uapforge.datasets.choices import Choices, path_and_choices

    def chosen(reference: object, made: dict[str, str]) -> str:
        if not isinstance(reference, str):
            raise InputError(f"--{next(iter(made)).replace('_', '-')} needs a --dataset")
        path, earlier = path_and_choices(reference)
        return parsed(Choices, earlier.made() | made).after(path)

    made = {option: parameters[option] for option in Choices.model_fields if parameters.get(option)}
    spec = spec | ({"dataset": chosen(spec.get("dataset"), made)} if made else {})
    if split := parameters.get("eval_split"):
        spec["eval_dataset"] = chosen(spec.get("eval_dataset") or spec.get("dataset"), {"split": split})
    return spec
