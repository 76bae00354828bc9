"""`tek warm`: list the kernels that a step asks for, compile them side by side, and then run the step for real."""

import argparse
import importlib.util
import os
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tek_ci.command import CommandError, Exit, print_json
from tek_ci.compiling import count_workers, local_gpu
from tek_ci.console import show
from tek_ci.options.warm import SIZES
from tek_kernels import tuning
from tek_kernels.activation import ACTIVATIONS
from tek_kernels.cache import cache_dir
from tek_kernels.compiler import compile_many
from tek_perf.first_step import Reply, Request
from tek_perf.shapes import LAYERS, RECIPES, Model
from tek_validation.environment import FRONTENDS
from tek_validation.processes import describe_exit, log_tail, python_child
from tek_validation.reports.terminal import literal


def _model(arguments: argparse.Namespace) -> Model:
    given = {name: size for name in SIZES if (size := getattr(arguments, name)) is not None}
    for name, size in (given | {"vocabulary": arguments.vocabulary or 1}).items():
        if size < 1:
            raise CommandError(f"--{name.replace('_', '-')} is {size}; accepted: 1 or more")
    if "heads" in given:
        given.setdefault("kv_heads", given["heads"])
    layer = LAYERS[arguments.model]._replace(**given)
    if layer.hidden % layer.heads or layer.heads % layer.kv_heads:
        accepted = f"a divisor of --hidden, {layer.hidden}, and a multiple of --kv-heads, {layer.kv_heads}"
        raise CommandError(f"--heads is {layer.heads}; accepted: {accepted}")
    if arguments.activation not in ACTIVATIONS:
        raise CommandError(f"--activation is {arguments.activation!r}; accepted: {', '.join(ACTIVATIONS)}")
    if not 0 <= arguments.dropout < 1:
        raise CommandError(f"--dropout is {arguments.dropout}; accepted: from 0 to below 1")
    return Model(layer, *(getattr(arguments, name) for name in Model._fields[1:]))


def _recipes(arguments: argparse.Namespace) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in ",".join(arguments.recipe or RECIPES).split(",")))
    if unknown := [name for name in names if name not in RECIPES]:
        raise CommandError(f"--recipe is {unknown[0]!r}; accepted: {', '.join(RECIPES)}")
    return names


def _check_settings(arch: int) -> None:
    """A job would fall back to another cache, but filling that one would only look like success."""
    chosen = os.environ.get("TEK_CACHE_DIR") or os.environ.get("TRITON_CACHE_DIR")
    if chosen and cache_dir() != Path(chosen).absolute():
        raise CommandError(f"the kernel cache is {chosen}, which cannot be written; accepted: a writable folder")
    try:
        tuning.tuned_tiles(arch)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _ask(requests: list[Request], cache: Path) -> dict[str, Reply]:
    """Each in a new process, which has nothing in memory, and all at once. By framework."""
    with ExitStack() as stack:
        folder, children = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for request in requests:
            sent, reply, log = (folder / f"{request.framework}.{part}" for part in ("request", "reply", "log"))
            sent.write_bytes(pickle.dumps(request))
            variables = {"TEK_CACHE_DIR": str(cache), **_tiles()}
            child = python_child(["-m", "tek_perf.first_step", str(sent), str(reply)], log, variables)
            children[request.framework] = stack.enter_context(child), reply, log
        for name, (process, _, log) in children.items():
            if status := process.wait():
                raise CommandError(f"the step in {name} {describe_exit(status)}:\n{log_tail(log, 3000)}", Exit.FAILED)
        return {name: Reply(*pickle.loads(reply.read_bytes())) for name, (_, reply, _) in children.items()}


def _tiles() -> dict[str, str]:
    """A child has another working folder, and may have another cache, but must use the same tiles."""
    place = Path(os.environ.get(tuning.VARIABLE) or tuning.table_path(0).parent)
    return {tuning.VARIABLE: str(place.absolute())} if place.exists() else {}


def _measure(request: Request) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as empty:
        cold, warm = (_ask([request], cache)[request.framework] for cache in (Path(empty), cache_dir()))
    times = {"cold_seconds": cold.seconds, "warm_seconds": warm.seconds}
    return {"framework": request.framework, "recipe": request.recipes[0], "kernels": cold.compiled, **times}


def _fill(requests: list[Request], workers: int) -> list[dict[str, Any]]:
    listed = _ask([request._replace(purpose="list") for request in requests], cache_dir())
    if all(reply.absent for reply in listed.values()):
        raise CommandError("; ".join(reply.absent for reply in listed.values()), Exit.INCONCLUSIVE)
    variants = dict.fromkeys(variant for reply in listed.values() for variant in reply.variants)
    print(f"compiling {len(variants)} kernels, {workers} at a time", file=sys.stderr, flush=True)
    for variant, built in compile_many(variants, workers).items():
        if isinstance(built, str):
            raise CommandError(f"{variant.kernel} does not compile: {built}", Exit.FAILED)
    checked = _ask([request for request in requests if not listed[request.framework].absent], cache_dir())
    return [
        {"name": name, "status": "not run", "reason": reply.absent}
        if reply.absent
        else {"name": name, "status": "passed", "kernels": len(reply.variants), "late": checked[name].compiled}
        for name, reply in listed.items()
    ]


def _describe(document: dict[str, Any]) -> str:
    lines = [
        f"{one['name']}: " + one.get("reason", "{kernels} kernels, and {late} more in the real step").format(**one)
        for one in document["frameworks"]
    ]
    form = "{framework} {recipe}: the first step takes {cold_seconds:.1f} s cold, and {warm_seconds:.1f} s warm"
    lines += [form.format(**one) for one in document["first_steps"]]
    return "\n".join([*lines, "Filled {cache} for sm_{arch} in {seconds:.0f} s.".format(**document)])


def run(arguments: argparse.Namespace) -> Exit:
    model, recipes, workers = _model(arguments), _recipes(arguments), count_workers(arguments.workers)
    gpu, wanted = local_gpu(), [arguments.framework] if arguments.framework else list(FRONTENDS)
    if not (found := [name for name in wanted if all(map(importlib.util.find_spec, FRONTENDS[name]))]):
        raise CommandError(f"{' or '.join(wanted)} is needed, and is not installed", Exit.INCONCLUSIVE)
    _check_settings(gpu.arch)
    started = time.monotonic()
    frameworks = _fill([Request(name, model, recipes, "check") for name in found], workers)
    document = {"cache": str(cache_dir()), "arch": gpu.arch, "recipes": recipes, "frameworks": frameworks}
    document["seconds"] = time.monotonic() - started
    timed = [one["name"] for one in frameworks if arguments.measure and one["status"] == "passed"]
    document["first_steps"] = [_measure(Request(name, model, (one,), "time")) for name in timed for one in recipes]
    if arguments.json:
        print_json(document)
    else:
        show(literal(_describe(document)))
    return Exit.HOLDS
