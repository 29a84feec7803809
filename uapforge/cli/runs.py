"""`run`, `evaluate` and `apply`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from uapforge.cli import display, options, output_folder
from uapforge.errors import InputError, parsed

_ResizeDelta = Annotated[bool, Option("--resize-perturbation", help="Resize a δ of another size.")]
_Target = Annotated[str | None, Option(help="A class or tag to push toward, by index or name.")]


def run(
    context: Context,
    out: options.Out,
    model: options.Model = None,
    dataset: options.Dataset = None,
    eval_dataset: options.EvalDataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    eval_split: options.EvalSplit = None,
    task: options.Task = None,
    norm: options.Norm = None,
    xi: options.Xi = None,
    prior: Annotated[str | None, Option(help="How batches are drawn, such as uniform or history.")] = None,
    recipe: Annotated[str | None, Option(help="auto (default), classic or transfer.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the optimizer.")] = None,
    min_psnr: Annotated[float | None, Option(help="A floor in dB.")] = None,
    target: _Target = None,
    budget_gradients: options.Gradients = None,
    budget_seconds: Annotated[float | None, Option(help="Time for the attack, without loading and scoring.")] = None,
    smoke: Annotated[bool, Option("--smoke", help="A short trial that says whether the loss falls.")] = False,
    data_free: Annotated[bool, Option("--data-free", help="Fit on synthetic images.")] = False,
    spec_file: options.SpecFile = None,
    fields: options.Fields = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Fit δ and score it: here, or with --url on a server."""
    given = {"model": model, "dataset": dataset, "eval_dataset": eval_dataset, "norm": norm, "xi": xi}
    given |= {"prior": prior, "recipe": recipe, "task": task}
    more = {
        "seed": seed,
        "min_psnr": min_psnr,
        "target": _class(target),
        "smoke": smoke,
        "data_free": data_free,
    }
    budget = {"budget.gradients": budget_gradients, "budget.seconds": budget_seconds}
    values = options.with_fields(options.read_mapping(spec_file), given | more | budget, fields)
    _run(options.with_choices(values, context.params), out, url, as_json)


def evaluate(
    context: Context,
    out: options.Out,
    perturbation: Annotated[str, Option(help="An .npy, safetensors or PNG file, a registered name, or a job's id.")],
    model: options.Model = None,
    dataset: options.Dataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    task: options.Task = None,
    target: _Target = None,
    jpeg_quality: Annotated[int | None, Option(help="Compress each image first.")] = None,
    resize: Annotated[float | None, Option(help="Scale each image by this factor, and back.")] = None,
    bit_depth: Annotated[int | None, Option(help="Keep this many bits a channel.")] = None,
    resize_perturbation: _ResizeDelta = False,
    spec_file: options.SpecFile = None,
    fields: options.Fields = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Score a stored δ on a model and all images of a dataset."""
    given = {"model": model, "dataset": dataset, "perturbation": perturbation, "target": _class(target)}
    processing = {
        "processing.jpeg_quality": jpeg_quality,
        "processing.resize": resize,
        "processing.bit_depth": bit_depth,
    }
    values = given | processing | {"resize_perturbation": resize_perturbation, "task": task}
    values = options.with_fields(options.read_mapping(spec_file), values, fields)
    _run(options.with_choices(values, context.params), out, url, as_json)


def apply(
    images: Annotated[Path, Argument(help="A folder of images, or a dataset's file such as an .npz.", exists=True)],
    perturbation: Annotated[Path, Option(help="An .npy, safetensors or PNG file.", exists=True, dir_okay=False)],
    out: options.Out,
    model: Annotated[
        str | None, Option(help="Resize and crop each image as this model folder or hub model does.")
    ] = None,
    resize_perturbation: _ResizeDelta = False,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    fields: Annotated[list[str] | None, Option("--set", help="How a patch lands, as in patch.place=top_left.")] = None,
    seed: Annotated[int, Option(help="Seeds a patch's placements.", min=0)] = 0,
    as_json: options.Json = False,
) -> None:
    """Write perturbed copies of images, as PNG."""
    from uapforge.core.threats.stored import patch_of
    from uapforge.datasets.choices import Choices
    from uapforge.files import origins, perturbations
    from uapforge.local.apply import Applier, apply_to_dataset, apply_to_folder
    from uapforge.schemas.patch import Patch

    if others := (given := options.with_fields({}, {}, fields)).keys() - {"patch"}:
        raise InputError(f"--set takes only the fields of patch here, and not {min(others)}")
    delta = perturbations.read(perturbation)
    patch = patch_of(
        parsed(Patch, given["patch"], "patch") if given else None, delta, origins.read(perturbation, delta)
    )
    transform = None
    if model:
        from uapforge.local.jobs import load_local_model

        transform = load_local_model(model).transform
    applier = Applier(delta, transform, resize_perturbation, patch, seed)
    choices = parsed(Choices, {"split": split, "images_from": images_from, "labels_from": labels_from})
    as_files = images.is_dir() and not choices.made()
    written, skipped = (
        apply_to_folder(images, out, applier) if as_files else apply_to_dataset(images, choices, out, applier)
    )
    for entry in skipped:
        display.note(f"not written: {entry.name} ({entry.reason})")
    if as_json:
        display.print_json({"written": written, "skipped": skipped})
    else:
        print(f"Wrote {written:,} images to {out}")


def _class(target: str | None) -> int | str | None:
    return int(target) if target and target.isdecimal() else target


def _run(values: dict[str, Any], out: Path, url: str | None, as_json: bool) -> None:
    from uapforge.schemas.spec import JobSpec

    spec = parsed(JobSpec, values)
    spec.check_is_attack()
    inputs = {Path(name).resolve() for _, _, name in spec.references()}
    if any(
        file.is_file() and file.resolve() in inputs for file in (out / output_folder.DELTA, out / output_folder.PATCH)
    ):
        output_folder.clear_all_but_delta(out)
    else:
        output_folder.clear(out)
    display.print_result(options.runner_for(url).run(spec, out).result, as_json)
    display.note(f"\nThe report is {out / 'report.html'}")
