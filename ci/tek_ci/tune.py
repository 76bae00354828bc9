"""`tek tune`."""

import argparse
import contextlib
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tek_ci.command import CommandError, Exit, print_json
from tek_ci.compiling import count_workers, local_gpu
from tek_ci.console import show
from tek_kernels import tiles, tuning
from tek_kernels.tuning import Table
from tek_perf import sweep
from tek_validation.reports.terminal import literal
from tek_validation.storage import write_atomically


def _read(path: Path) -> Table:
    try:
        return tuning.read_table(path)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _check(arguments: argparse.Namespace) -> Exit:
    if arguments.kinds or arguments.out or arguments.workers is not None:
        raise CommandError("--check is given with other options; accepted: --json alone")
    table = _read(path := arguments.check)
    reason = table.why_foreign(local_gpu().arch)
    if arguments.json:
        print_json({"file": str(path), "usable": not reason, "reason": reason, "table": table.to_json()})
    else:
        show(literal(f"{path} {reason or f'suits this GPU, and has {len(table.tiles)} tiles from {table.gpu}'}"))
    return Exit.FAILED if reason else Exit.HOLDS


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}") from None


def _earlier(path: Path, arch: int) -> dict[str, tiles.Tile]:
    """The tiles that the file has. Also finds out, before minutes of timing, whether it may be replaced."""
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    if not path.exists():
        return {}
    if reason := (table := _read(path)).why_foreign(arch):
        raise CommandError(f"{path} {reason}. Remove it, or choose another --out")
    return table.tiles


def _device() -> Any:
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return torch.device("cuda", 0)
    raise CommandError("timing needs a build of PyTorch that sees the GPU", Exit.INCONCLUSIVE)


def _case(result: sweep.Result) -> dict[str, Any]:
    return {
        "kind": result.kind,
        "tile": result.chosen._asdict(),
        "changed": result.chosen != result.shipped,
        "seconds": result.seconds[result.chosen],
        "shipped_seconds": result.seconds[result.shipped],
        "candidates": len(result.seconds | result.refused),
        "refused": [{"tile": tile._asdict(), "reason": reason} for tile, reason in result.refused.items()],
    }


def _describe(result: sweep.Result) -> str:
    before, after = (1e6 * result.seconds[tile] for tile in (result.shipped, result.chosen))
    change = "shipped" if result.chosen == result.shipped else f"-> {after:.1f} µs with {result.chosen}"
    return f"{result.kind:<22}{before:7.1f} µs {change}" + f" ({len(result.refused)} refused)" * bool(result.refused)


def run(arguments: argparse.Namespace) -> Exit:
    if arguments.check:
        return _check(arguments)
    known = tiles.table_for(90)
    kinds, workers = list(dict.fromkeys(arguments.kinds or known)), count_workers(arguments.workers)
    if unknown := [kind for kind in kinds if kind not in known]:
        raise CommandError(f"KIND is {unknown[0]!r}; accepted: {', '.join(known)}")
    gpu = local_gpu()
    path, device = tuning.table_path(gpu.arch, arguments.out), _device()
    kept = {kind: tile for kind, tile in _earlier(path, gpu.arch).items() if kind not in kinds}
    print(f"compiling and timing the candidates of {len(kinds)} tiles on {gpu.name}", file=sys.stderr, flush=True)
    with tuning.using({}):
        results = sweep.sweep(kinds, gpu.arch, device, workers)
    chosen = {result.kind: result.chosen for result in results if result.chosen != result.shipped}
    table = Table(gpu.arch, tuning.triton_version(), gpu.name, kept | chosen)
    with _writing(path):
        write_atomically(path, json.dumps(table.to_json(), indent=1) + "\n")
    in_use = path.resolve() == tuning.table_path(gpu.arch).resolve()
    if arguments.json:
        print_json({"file": str(path), "in_use": in_use, "table": table.to_json(), "cases": list(map(_case, results))})
        return Exit.HOLDS
    advice = "Processes that start from now on use it." if in_use else f"To use it, set {tuning.VARIABLE} to that."
    show(literal("\n".join([*map(_describe, results), f"Wrote {len(table.tiles)} tiles to {path}. {advice}"])))
    return Exit.HOLDS
