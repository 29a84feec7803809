"""`sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from uapforge.cli import display, options, output_folder
from uapforge.errors import SetupError, parsed


def sweep(
    context: Context,
    out: options.Out,
    model: Annotated[list[str] | None, Option(help="The model; repeat it for --transfer.")] = None,
    dataset: options.Dataset = None,
    eval_dataset: options.EvalDataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    eval_split: options.EvalSplit = None,
    grid: Annotated[list[str] | None, Option(help="A field and its values, as in prior=uniform,entropy.")] = None,
    transfer: Annotated[bool, Option("--transfer", help="Score each model's δ on each other.")] = False,
    robustness: Annotated[bool, Option("--robustness", help="Run over ξ, or over a patch's size.")] = False,
    task: options.Task = None,
    norm: options.Norm = None,
    xi: Annotated[list[str] | None, Option(help="The bound, such as 10/255; repeat it for more.")] = None,
    patch_size: Annotated[list[float] | None, Option(help="In pixels, or a share of the area; repeat it.")] = None,
    seeds: Annotated[int | None, Option(help="Runs of each cell; 3 by default.", min=1, max=100)] = None,
    budget_gradients: options.Gradients = None,
    file: Annotated[Path | None, Option(help="A sweep request in JSON or YAML; options override it.")] = None,
    fields: options.Fields = None,
    follow: Annotated[str | None, Option(help="Come back to the sweep with this id.")] = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Run many jobs at one budget, and compare them."""
    from uapforge.cli.remote_runner import Remote
    from uapforge.pipelines.sweeps import SweepSpec
    from uapforge.report import texts

    output_folder.clear(out, {"sweep.json", "report.html"})
    if follow:
        done, report = Remote(options.connect(url)).follow_sweep(follow)
    else:
        request = options.read_mapping(file)
        form = "transfer" if transfer else "robustness" if robustness else request.get("form", "grid")
        given: dict[str, object] = {
            "dataset": dataset,
            "eval_dataset": eval_dataset,
            "task": task,
            "norm": norm,
            "budget.gradients": budget_gradients,
        }
        axes = {
            f"grid.{key}": options.parse_value(f"[{text}]", key)
            for key, _, text in (g.partition("=") for g in grid or ())
        }
        sizes = [int(size) if size.is_integer() else size for size in patch_size or ()]
        for field, values, own_form, listed in (
            ("model", model, "transfer", "models"),
            ("xi", xi, "robustness", "xis"),
            ("patch.size", sizes, "robustness", "sizes"),
        ):
            if values and (form == own_form or len(values) > 1):
                axes[listed if form == own_form else f"grid.{field}"] = values
            elif values:
                given[field] = values[0]
        spec = options.with_choices(options.with_fields(request.get("spec") or {}, given, fields), context.params)
        request = options.with_fields(request, axes | {"spec": spec, "form": form, "seeds": seeds and [*range(seeds)]})
        checked = parsed(SweepSpec, request)
        done, report = options.runner_for(url).sweep(checked)
    (out / "sweep.json").write_text(done.model_dump_json(indent=2), "utf-8")
    (out / "report.html").write_bytes(report)
    if as_json:
        display.print_json(done)
    else:
        print(texts.sweep_finding(done), end="\n\n")
        display.print_table(texts.sweep_rows(done))
    raise Exit(0 if done.status == "succeeded" else SetupError.exit_code)
