"""A 48-px patch placed anywhere on ResNet-18, toward five targets, beside ART's. It times, so run it alone."""

import statistics
from dataclasses import replace

import uapforge
from benchmarks import baselines, tasks
from benchmarks.zoo_tasks import R18

SIDE, ART_GRADIENTS = 48, 2048
TARGETS = {"toaster": 859, "goldfish": 1, "school bus": 779, "lipstick": 629, "pineapple": 953}
"""Those of the University of Amsterdam's tutorial on adversarial attacks."""
ART_STEP_SIZE = 0.1
"""With batches of 4, the best of four settings after 512 gradient images. Its default of 5 is for pixels up to 255."""


def ours(arena, **fields):
    job = {"patch": {"size": SIDE}, "target": arena.target, "holdout": 8 / len(arena.fitting)}
    outcome = uapforge.attack(arena.reference, arena.fitting, **job, **fields)
    cost = outcome.result.cost
    return {"rate": arena.fooling_rate(outcome.delta), "seconds": cost.seconds, "gradients": cost.gradient_images}


def art(arena):
    network, fitting, target = arena.network, arena.fitting, arena.target
    pasted, seconds = baselines.art_patch(network, fitting, arena.held_out, SIDE, target, ART_GRADIENTS, ART_STEP_SIZE)
    rate = float(arena.fooled(replace(arena, held_out=pasted).clean).float().mean())
    return {"rate": rate, "seconds": seconds, "gradients": ART_GRADIENTS}


def main():
    parser = tasks.parser(__doc__)
    parser.add_argument("--compared", type=int, default=len(TARGETS), help="how many of the targets ART runs on")
    arguments, log = parser.parse_args(), tasks.Log("patches")
    arena = tasks.PatchArena.of(arguments.data, R18, 300)
    methods = {
        "default": lambda: ours(arena),
        "ART": lambda: art(arena),
        "a tenth of ART's time": lambda: ours(
            arena, budget={"seconds": log.rows(target=arena.target, method="ART")[0]["seconds"] / 10}
        ),
    }
    for method, run in methods.items():
        for arena.target in [*TARGETS.values()][: None if method == "default" else arguments.compared]:
            if not log.rows(**(key := {"target": arena.target, "method": method})):
                log.add(key | run())

    def row(method):
        runs = log.rows(method=method)
        rates = {run["target"]: [run["rate"]] for run in runs}
        rate, gradients, seconds = (statistics.fmean(run[k] for run in runs) for k in ("rate", "gradients", "seconds"))
        each = (tasks.mean_and_spread(rates.get(target, [])) for target in TARGETS.values())
        return [method, *each, f"{100 * rate:.1f}", f"{gradients:,.0f}", f"{seconds:.0f}"]

    print(tasks.markdown(["Method", *TARGETS, "Mean", "Gradient images", "Seconds"], map(row, methods)))


if __name__ == "__main__":
    main()
