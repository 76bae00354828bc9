"""Train a model in BF16 with three seeds and under every recipe, judge the held-out losses, and plot the curves.

    python examples/compare.py llama_pytorch --out results

Each run is saved in OUT/MODEL as it ends, and the table and OUT/MODEL.png show all that are there. So processes can
share the work with --only. Exit status: 0 if every budget holds, 1 if not, 2 for bad input, 3 if runs are missing.
"""

import gc
import importlib.util
import json
import math
from pathlib import Path
from typing import Any

import options

from tek_validation.convergence import study
from tek_validation.convergence.corpus import TooLittleText
from tek_validation.convergence.study import BASELINE, BROKEN, SETUPS, Run
from tek_validation.storage import BadInput, read_json, replacing, write_atomically

MODELS = ("llama_pytorch", "llama_jax", "finetune_gpt2")
#: Each run's setup and seed.
RUNS = {name: (name, 0) for name in SETUPS} | {f"{BASELINE}-{n}": (BASELINE, n) for n in study.BASELINE_SEEDS[1:]}
#: The others are only shown, so a verdict does not wait for them.
NEEDED = [name for name, (setup, _) in RUNS.items() if SETUPS[setup].budget or setup in (BASELINE, BROKEN)]
STATUSES = {"passed": 0, "failed": 1, "inconclusive": 3}
LARGEST_FILE = 2**20


def comparable(run: Run, other: Run) -> bool:
    same_start = run.seed != other.seed or math.isclose(run.held_out[0], other.held_out[0], rel_tol=1e-4)
    return same_start and (run.job, run.steps) == (other.job, other.steps)


def load(folder: Path) -> dict[str, Run]:
    runs = {}
    for name in RUNS:
        if (path := folder / f"{name}.json").exists():
            data = read_json(path, LARGEST_FILE)
            try:
                runs[name] = Run.from_json(data)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise BadInput(f"{path} is not the record of a run: {error!r}") from None
    for name, run in runs.items():
        if (run.setup, run.seed) != RUNS[name] or not comparable(run, runs.get(BASELINE, run)):
            raise BadInput(f"{folder / name}.json is of another model, text or job: choose another --out")
    return runs


def save(folder: Path, name: str, run: Run) -> None:
    """A run that does not belong with those in the folder replaces none of them."""
    fits = all(comparable(run, other) for other in load(folder).values())
    path = folder / (f"{name}.json" if fits else f"{name}.refused.json")
    write_atomically(path, json.dumps(run.to_json(), indent=1))
    if not fits:
        raise BadInput(f"{folder} has runs of another model, text or job: choose another --out. This one is {path}")


def holds(run: Run, baseline: Run) -> bool | None:
    """None for a run that is only shown."""
    gap, budget = float(run.gaps(baseline).max()), SETUPS[run.setup].budget
    if run.setup == BROKEN:
        return not gap <= study.NVFP4_BUDGET
    return None if budget is None else run.was_quantized and gap <= budget


def judge(runs: dict[str, Run]) -> dict[str, Any]:
    rows = [
        {
            "name": name,
            "loss": run.loss,
            "gap": run.gap(runs[BASELINE]),
            "gap_quantized": run.gap(runs[BASELINE], quantized=True),
            "budget": SETUPS[run.setup].budget,
            "holds": holds(run, runs[BASELINE]),
            "device": run.device,
            "gemms": run.gemms,
        }
        for name, run in runs.items()
        if BASELINE in runs
    ]
    missing, seeds = [name for name in NEEDED if name not in runs], [r for r in runs.values() if r.setup == BASELINE]
    verdict = "failed" if any(row["holds"] is False for row in rows) else "inconclusive" if missing else "passed"
    return {"verdict": verdict, "spread": study.spread(seeds) if seeds[1:] else None, "missing": missing, "runs": rows}


def table(result: dict[str, Any]) -> str:
    lines = ["Held-out loss, and its gap to the BF16 run's when measured in BF16 and under the recipe"]
    lines.append(f"{'run':10} {'loss':>9} {'in BF16':>9} {'recipe':>9}  budget for both")
    for row in result["runs"]:
        budget = f"{row['budget']:.0%}" if row["budget"] else "must miss" if row["name"] == BROKEN else ""
        outcome = {True: ": holds", False: ": FAILS", None: ""}[row["holds"]]
        figures = f"{row['loss']:9.4f} {row['gap']:+9.2%} {row['gap_quantized']:+9.2%}"
        lines.append(f"{row['name']:10} {figures}  {budget}{outcome}".rstrip())
    lines += [f"BF16's seeds spread over {result['spread']:.2%}"] if result["spread"] is not None else []
    lines += [f"Not run: {', '.join(result['missing'])}"] if result["missing"] else []
    return "\n".join([*lines, result["verdict"]])


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, baseline = Figure(figsize=(10, 3.3), dpi=80, layout="constrained"), runs[BASELINE]
    losses, gaps = figure.subplots(1, 2)
    for name, run in runs.items():
        style: Any = {"color": "0.6" if run.seed else "black"} if run.setup == BASELINE else {}
        losses.plot(run.steps, run.held_out, label=name, linewidth=1.2, **style)
        shares = [100 * (ours / theirs - 1) for ours, theirs in zip(run.held_out, baseline.held_out, strict=True)]
        gaps.plot(run.steps, shares, linewidth=1.2, **style)
    for budget in (study.FP8_BUDGET, study.NVFP4_BUDGET):
        gaps.axhline(100 * budget, color="black", linestyle=":", linewidth=0.8)
    if math.isfinite(top := 1.25 * baseline.held_out[1]):  # the start, or the control, would flatten the rest
        losses.set_ylim(0.95 * min(baseline.held_out), top)
    losses.set(xlabel="step", ylabel="held-out loss", title=f"{path.stem} on {baseline.device}")
    gaps.set(xlabel="step", ylabel="% above BF16", ylim=(-2, 7), title="Measured in BF16; the budgets are dotted")
    figure.legend(loc="outside right center", frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, format="png")


def main() -> int:
    parser = options.parser(__doc__, one_run=False)
    parser.add_argument("program", choices=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, default=Path("tek-convergence"), help="(default: tek-convergence)")
    parser.add_argument(
        "--only", nargs="*", choices=RUNS, default=list(RUNS), metavar="RUN", help=f"train none or some of {list(RUNS)}"
    )
    options.add_model(parser)
    arguments = parser.parse_args()
    folder = arguments.out / arguments.program
    given = [name for name in ("model", "plain_blocks") if getattr(arguments, name) != parser.get_default(name)]
    if given and arguments.program != "finetune_gpt2":
        parser.error(f"--{given[0].replace('_', '-')} is only for finetune_gpt2")
    if not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: pip install matplotlib")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        load(folder)  # refuses a damaged one before any training
        for name in arguments.only:
            setup, seed = RUNS[name]
            save(folder, name, importlib.import_module(arguments.program).train(arguments, SETUPS[setup], seed))
            gc.collect()  # frees the last model before the next is made
        runs = load(folder)
        if BASELINE in runs:
            plot(runs, folder.with_suffix(".png"))
    except (BadInput, TooLittleText, ModuleNotFoundError, OSError) as error:
        parser.error(str(error))
    result = judge(runs)
    print(json.dumps(study.strict(result), indent=1) if arguments.json else table(result))
    return STATUSES[result["verdict"]]


if __name__ == "__main__":
    raise SystemExit(main())
