"""`gate`, with `gate init`, `list`, `cancel` and `delete`."""

import itertools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

from uapforge.cli import display, options, output_folder
from uapforge.errors import InputError, parsed

if TYPE_CHECKING:
    from uapforge.pipelines.decision import Decision

app = Typer()
_Id = Annotated[str, Argument(help="The gate's id.")]


@app.callback(invoke_without_command=True, no_args_is_help=True)
def gate(
    context: Context,
    policy_file: Annotated[Path | None, Option("--policy", help="The limits, in JSON or YAML.")] = None,
    model: options.Model = None,
    out: Annotated[Path | None, Option(help="The folder to write into.", file_okay=False)] = None,
    dataset: options.Dataset = None,
    eval_dataset: options.EvalDataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    eval_split: options.EvalSplit = None,
    baseline: Annotated[str | None, Option(help="The model to compare with, for max_regression.")] = None,
    baseline_job: Annotated[list[str] | None, Option(help="Or earlier runs on it: job ids, or their folders.")] = None,
    fields: options.Fields = None,
    key: Annotated[str | None, Option(help="On a server: a gate with this key is joined, not run again.")] = None,
    follow: Annotated[str | None, Option(help="Come back to the server's gate with this id.")] = None,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """Check a model against a policy. Exits 0 if it passes, 1 if it fails, 3 if that cannot be told."""
    if context.invoked_subcommand:
        return
    from uapforge.pipelines.decision import GateSpec
    from uapforge.pipelines.policy import Policy

    if not out or bool(follow) == bool(policy_file or model) or bool(policy_file) != bool(model):
        raise InputError("give --out, and either --policy with --model, or --follow")
    output_folder.clear(out, output_folder.GATE_FILES)
    if not (policy_file and model):
        from uapforge.cli.remote_runner import Remote

        raise _conclude(Remote(options.connect(url)).follow_gate(str(follow), out), out, as_json)
    policy = parsed(Policy, options.read_mapping(policy_file), str(policy_file))
    spec = options.with_fields(policy.spec, {"dataset": dataset, "eval_dataset": eval_dataset}, fields)
    policy = policy.model_copy(update={"spec": options.with_choices(spec, context.params)})
    request = parsed(
        GateSpec, {"model": model, "policy": policy, "baseline": baseline, "baseline_jobs": baseline_job or ()}
    )
    request.check()
    decision = options.runner_for(url).gate(request, out, key)
    raise _conclude(decision.model_copy(update={"model": model}), out, as_json)


def _conclude(decision: "Decision", out: Path, as_json: bool) -> Exit:
    from uapforge.pipelines.decision import EXIT_CODES
    from uapforge.report import gates, texts

    (out / "gate.json").write_text(decision.model_dump_json(indent=2), "utf-8")
    (out / "gate.xml").write_text(texts.junit(decision.model, decision.checks), "utf-8")
    (out / "gate.md").write_text(gates.markdown(decision), "utf-8")
    if as_json:
        display.print_json(decision)
    else:
        several = len(decision.threats) > 1
        display.print_table([(c.name, c.verdict, *[c.threat or ""] * several, c.reason) for c in decision.checks])
        print(f"\nGate: {decision.verdict}", flush=True)
    for spec in decision.threats.values():
        output_folder.promote_lone_brief_run(out, spec["seed"])
    said = gates.statement_of(decision)
    display.note(f"\nThe record is {out / 'gate.html'}. {said.next_step}" + f"\n  {said.command}" * bool(said.command))
    return Exit(EXIT_CODES[decision.verdict])


@app.command()
def init(
    context: Context,
    model: options.Model = None,
    dataset: options.Dataset = None,
    eval_dataset: options.EvalDataset = None,
    split: options.Split = None,
    images_from: options.ImagesFrom = None,
    labels_from: options.LabelsFrom = None,
    eval_split: options.EvalSplit = None,
    xi: Annotated[list[str] | None, Option(help="A bound to attack within; 10/255 by default. Repeat it.")] = None,
    fields: options.Fields = None,
    from_job: Annotated[list[str] | None, Option(help="Or results that you have: job ids, or their folders.")] = None,
    out: Annotated[Path, Option(help="The file to write.", dir_okay=False)] = Path("policy.yaml"),
    url: options.Url = None,
) -> None:
    """Write a commented policy, with limits suggested from a model's own results."""
    from uapforge.pipelines.suggestion import commented_policy
    from uapforge.schemas.spec import JobSpec

    if out.exists():
        raise InputError(f"{out} exists; move it, or give another --out")
    if bool(model) == bool(from_job) or (from_job and (xi or dataset or fields)):
        raise InputError("give either --model and --dataset to attack, or --from-job alone")
    given = {"model": model, "dataset": dataset, "eval_dataset": eval_dataset}
    bounds: list[str | None] = [*(xi or ())] or [None] * bool(model)
    values = (options.with_fields({}, given | {"xi": bound}, fields) for bound in bounds)
    specs = [parsed(JobSpec, options.with_choices(each, context.params)) for each in values]
    for spec in specs:
        spec.check_is_attack()
    out.parent.mkdir(parents=True, exist_ok=True)
    runner = options.runner_for(url)
    with tempfile.TemporaryDirectory() as scratch:
        runs = [runner.earlier(job) for job in from_job or ()] + [runner.run(spec, Path(scratch)) for spec in specs]
    out.write_text(text := commented_policy([run.result for run in runs]), "utf-8")
    print(text, end="", flush=True)
    display.note(f"\nWrote {out}. Next: uapforge gate --policy {out} --model MODEL --dataset IMAGES --out gate")


@app.command("list")
def list_gates(
    model: Annotated[str | None, Option(help="Only gates on this model.")] = None,
    limit: Annotated[int, Option(min=1, help="How many to list.")] = 20,
    url: options.Url = None,
    as_json: options.Json = False,
) -> None:
    """List a server's gates, newest first."""
    gates = list(itertools.islice(options.connect(url).gates(model=model), limit))
    rows = [(g.id[:8], display.date(g.created_at), g.status, g.model, g.finding or "") for g in gates]
    display.print_json(gates) if as_json else display.print_table([("ID", "DATE", "STATUS", "MODEL", "FINDING"), *rows])


@app.command()
def cancel(gate_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Cancel a server's gate. It ends with no verdict."""
    cancelled = options.connect(url).cancel_gate(gate_id)
    display.print_json(cancelled) if as_json else print(f"Cancelled gate {cancelled.id}")


@app.command()
def delete(gate_id: _Id, url: options.Url = None, as_json: options.Json = False) -> None:
    """Delete an ended gate with its jobs."""
    options.connect(url).delete("gate", gate_id)
    display.print_json({"deleted": gate_id}) if as_json else print(f"Deleted gate {gate_id}")
