"""Time the candidate tiles of each kernel on this GPU, for `tek tune`. Needs PyTorch.

python -m tek_perf.sweep [KIND ...] only prints the fastest, from which `tek_kernels.tiles` is filled.
"""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tek_kernels import host, tiles, tuning
from tek_kernels.activation import ACTIVATION, Activate, Activation
from tek_kernels.compiler import Variant, compile_many, compile_variant, resources, variant_of
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.layout import copy_arrays
from tek_kernels.mla import MLA_ROPE, Latent
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import AMAX, QUANTIZE, Quantize
from tek_kernels.quantize.options import Output
from tek_kernels.rope import ROPE_MERGE_CAST, MergeCast, Rope
from tek_kernels.tiles import Tile
from tek_perf.casts import MATRIX, SPECS, state_for
from tek_validation.processes import usable_cores

#: A tile must save this share of the shipped one's time, which is more than two timings of one kernel differ by.
MARGIN = 0.02
_SHOWN, _FINALISTS, _ROUNDS, _CALLS = 5, 3, 5, 8
#: ptxas has miscompiled some tiles for some input types only, so a winner is checked on each, at both alignments.
_CHECKED = [Array((266, cols), dtype) for dtype in FLOAT_MAX for cols in (1056, 1006)]

#: The op that each kind of tile is timed on, and its spec.
_OPS = {
    "amax": (AMAX, "current"),
    "amax-hadamard": (AMAX, "nvfp4-hadamard"),
    "amax-rows": (AMAX, "nvfp4-row_scaled"),
    "tensor": (QUANTIZE, "delayed"),
    "block-square": (QUANTIZE, "block-2d"),
    "nvfp4-square": (QUANTIZE, "nvfp4-2d"),
    "nvfp4-stochastic": (QUANTIZE, "nvfp4-hadamard-stochastic"),
    **{kind: (QUANTIZE, kind) for kind in ("block", "mx", "nvfp4", "nvfp4-hadamard", "nvfp4-4over6")},
    "dequantize": (DEQUANTIZE, "nvfp4"),
    "plain": (ACTIVATION, ""),
}


class Result(NamedTuple):
    kind: str
    #: For each launch. Those of the shipped tile and the finalists were taken in turns.
    seconds: dict[Tile, float]
    #: Why each other candidate is out.
    refused: dict[Tile, str]
    shipped: Tile
    chosen: Tile


def _producer(name: str, x: Array) -> tuple[Op, Any, dict[str, Array]]:
    """A kernel that computes what it casts: the op, its options but the output, and its inputs."""
    (rows, cols), gated = x.shape, name.startswith("gated")
    if name == "rope":
        heads = {key: Array((2, rows // 2, count, 128), x.dtype) for key, count in (("q", 48), ("k", 8), ("v", 8))}
        angles = dict.fromkeys(("q_freqs", "k_freqs"), Array((rows // 2, 128), "float32"))
        return ROPE_MERGE_CAST, MergeCast(Rope(48, 128, 8, tensor_format="bshd"), Output()), heads | angles
    if name == "mla":
        width = 128 if cols % 128 == 0 else cols
        angles = dict.fromkeys(("cos", "sin"), Array((rows, 64), x.dtype))
        return MLA_ROPE, Latent(True, Output()), {"x": Array((rows, 1, cols // width, width), x.dtype)} | angles
    grad = {"grad": Array((rows, cols // (1 + gated)), x.dtype)} if name.endswith("gradient") else {}
    return ACTIVATION, Activate(Activation("swiglu" if gated else "gelu")), {"x": x} | grad


def problem(kind: str, x: Array = MATRIX) -> tuple[Op, Any, dict[str, Array]]:
    """A cast is given its amax, so that as little else as possible is timed."""
    producer, _, kind = kind.rpartition(" ")
    op, spec, state = _OPS[kind][0], SPECS.get(_OPS[kind][1]), dict[str, Array]()
    if spec:
        if op is DEQUANTIZE:
            return op, Dequantize(spec, x.dtype, outer=False), copy_arrays(spec, x.shape[0], x.shape[1], "row")
        if op is QUANTIZE:
            state |= host.describe(state_for(spec))
            state |= AMAX.plan(Quantize(spec), {"x": x}, 0).outputs if spec.measured else {}
        if not producer:
            return op, Quantize(spec), {"x": x} | state
    op, options, inputs = _producer(producer, x)
    return op, replace(options, output=Output(Quantize(spec), plain=False) if spec else Output()), inputs | state


def launch_of(kind: str) -> int:
    """Which launch has the tile. A producer's amax pass comes before its cast."""
    return 0 if "amax" in kind else -1


def _variants(kind: str, tile: Tile, x: Array, arch: int) -> list[Variant]:
    op, options, inputs = problem(kind, x)
    with tuning.using({kind: tile}):
        plan = op.plan(options, inputs, arch)
    return [variant_of(plan, launch, arch) for launch in plan.launches]


def _build(trials: Iterable[tuple[str, Tile, Array]], arch: int, workers: int) -> dict[tuple[str, Tile], str]:
    """Compile into the kernel cache. Gives the reason for each tile that does not compile."""
    needed = {trial: _variants(*trial, arch) for trial in trials}
    built = compile_many((variant for variants in needed.values() for variant in variants), workers)
    found = ((trial[:2], built[variant]) for trial, variants in needed.items() for variant in variants)
    return {key: f"does not compile: {x.strip().splitlines()[-1]}" for key, x in found if isinstance(x, str)}


class _Trials:
    """One kind's problem on the device."""

    def __init__(self, kind: str, matrix: Array, device: Any) -> None:
        import torch

        from tek.pytorch.runner import run
        from tek_perf.on_pytorch import meter_for
        from tek_perf.steps.kernels import state_on

        def normal(array: Array) -> Any:
            return torch.randn(array.shape, dtype=getattr(torch, array.dtype), device=device)

        self._kind, self._problem, self._meter = kind, problem(kind, matrix), meter_for(device.type)
        (op, _, inputs), arrays = self._problem, {"x": normal(matrix)}
        if spec := SPECS.get(_OPS[kind.rpartition(" ")[2]][1]):
            arrays |= state_on(device, spec)
            arrays |= run(AMAX, Quantize(spec), x=arrays["x"]) if spec.measured else {}
            if op is DEQUANTIZE:
                copy = run(QUANTIZE, Quantize(spec, col=False), **arrays)
                arrays = {name.removeprefix("row_"): value for name, value in copy.items()}
        self._inputs = [arrays[name].view(x.shape) if name in arrays else normal(x) for name, x in inputs.items()]
        self._expected = self._program({})(*self._inputs)

    def _program(self, chosen: dict[str, Tile]) -> Any:
        from tek.pytorch.runner import Program

        with tuning.using(chosen):
            return Program(*self._problem, self._inputs[0].device).call

    def is_right(self, tile: Tile) -> bool:
        """A tile whose results differ from the shipped tile's by a bit has been miscompiled."""
        got = self._program({self._kind: tile})(*self._inputs)
        return all(x.equal(y) for x, y in zip(got, self._expected, strict=True))

    def seconds(self, tile: Tile) -> float:
        from tek_perf.device import Step

        call = self._program({self._kind: tile})
        return self._meter.seconds(Step(lambda _: call(*self._inputs)), _CALLS, 2e-4 * _CALLS)[0]


def _race(kind: str, tried: Sequence[Tile], refused: dict[Tile, str], device: Any) -> Result:
    """The fastest of a first round is partly the luckiest, so the best few meet the shipped tile again."""
    trials, shipped = _Trials(kind, MATRIX, device), tried[0]
    refused |= {tile: "gives other results" for tile in tried if tile not in refused and not trials.is_right(tile)}
    seconds = {tile: trials.seconds(tile) for tile in tried if tile not in refused}
    finalists = list(dict.fromkeys([shipped, *sorted(seconds, key=seconds.__getitem__)[:_FINALISTS]]))
    rounds = [[trials.seconds(tile) for tile in finalists] for _ in range(_ROUNDS)]
    seconds.update(zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = min(finalists, key=seconds.__getitem__)
    return Result(kind, seconds, refused, shipped, best if seconds[best] < (1 - MARGIN) * seconds[shipped] else shipped)


def _confirmed(result: Result, broken: str, device: Any) -> Result:
    kind, tile = result.kind, result.chosen
    if tile == result.shipped or not broken and all(_Trials(kind, x, device).is_right(tile) for x in _CHECKED):
        return result
    reason = broken or "gives other results on ragged shapes or other types"
    return result._replace(chosen=result.shipped, refused=result.refused | {tile: reason})


def sweep(kinds: Sequence[str], arch: int, device: Any, workers: int) -> list[Result]:
    """Every candidate is compiled before any is timed, so that the host is quiet."""
    tried = {kind: list(dict.fromkeys([tiles.table_for(arch)[kind], *tuning.candidates(kind)])) for kind in kinds}
    broken = _build(((kind, tile, MATRIX) for kind in kinds for tile in tried[kind]), arch, workers)
    results = [_race(k, tried[k], {t: why for (one, t), why in broken.items() if one == k}, device) for k in kinds]
    pairs = ((one.kind, tile) for one in results if one.chosen != one.shipped for tile in (one.chosen, one.shipped))
    broken = _build(((*pair, x) for pair in pairs for x in _CHECKED), arch, workers)
    return [_confirmed(one, broken.get((one.kind, one.chosen), ""), device) for one in results]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tek_perf.sweep", description="Time candidate tiles on this GPU.")
    known = list(tiles.table_for(90))
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"by default all of: {', '.join(known)}")
    kinds = parser.parse_args().kinds or known
    if unknown := [kind for kind in kinds if kind not in known]:
        parser.error(f"KIND is {unknown[0]!r}; accepted: {', '.join(known)}")
    from tek.pytorch.device import current_arch, resolve_device

    if not (arch := current_arch()):
        parser.exit(3, "PyTorch sees no GPU, so there is nothing to time.\n")
    for kind, seconds, refused, shipped, _ in sweep(kinds, arch, resolve_device(None), usable_cores()):
        print(kind, *(f"  Tile{tuple(tile)} {reason}" for tile, reason in refused.items()), sep="\n")
        for rank, tile in enumerate(sorted(seconds, key=seconds.__getitem__)):
            if tile == shipped or rank < _SHOWN:
                used = resources(compile_variant(_variants(kind, tile, MATRIX, arch)[launch_of(kind)]))
                note = f"{used.registers} registers, {used.spill_bytes} B spilled" + ", shipped" * (tile == shipped)
                print(f"  Tile{tuple(tile)!s:<32}{seconds[tile] * 1e6:7.1f} µs  {note}")


if __name__ == "__main__":
    main()
