"""`harden`."""

from typing import Annotated

from typer import Context, Exit, Option

from uapforge.cli import display, options, output_folder
from uapforge.errors import parsed


def harden(
    context: Context,
    out: options.Out,
    model: options.Model = None,
    dataset: options.Dataset = None,
    eval_dataset: options.EvalDataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    eval_split: options.EvalSplit = None,
    norm: options.Norm = None,
    xi: options.Xi = None,
    max_accuracy_loss: Annotated[float | None, Option(help="How far accuracy may fall; 0.02 by default.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the training and both attacks.")] = None,
    budget_gradients: Annotated[int | None, Option(help="Images through a backward pass of the training.")] = None,
    budget_seconds: Annotated[float | None, Option(help="Time for the training, without the two attacks.")] = None,
    spec_file: options.SpecFile = None,
    fields: options.Fields = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Train a copy of a model to resist universal δ, and attack it afresh. Exits 1 if the copy has a fault."""
    from uapforge.schemas.spec import JobSpec

    given = {"model": model, "dataset": dataset, "eval_dataset": eval_dataset, "norm": norm, "xi": xi, "seed": seed}
    budget = {"budget.gradients": budget_gradients, "budget.seconds": budget_seconds}
    limits = {"harden.max_accuracy_loss": max_accuracy_loss}
    values = options.with_fields(options.read_mapping(spec_file), given | budget | limits, fields)
    spec = parsed(JobSpec, options.with_choices(values, context.params) | {"harden": values.get("harden") or {}})
    output_folder.clear_for_model(out, spec.model)
    result = options.runner_for(url).harden(spec, out)
    display.print_result(result, as_json)
    copy = "The hardened model" if result.hardened else "The rejected copy"
    display.note(f"\n{copy} is {out / output_folder.MODEL}, and the report is {out / 'report.html'}")
    raise Exit(0 if result.hardened else 1)
