"""How an op that computes a matrix ends: in the quantizing store, a plain store, or both.

Given an `Output`, the op also takes the state that `QUANTIZE` takes, and gives `row_*`, `col_*`, `out` and `dbias`.
Where a recipe needs the amax first, the matrix is computed twice, which moves fewer bytes than writing it down.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.layout import copy_arrays, padded
from tek_kernels.plan import Array, Launch, Plan, cdiv, round_up
from tek_kernels.quantize.options import Output
from tek_kernels.quantize.plan import amax_arrays, column_sum, covered, state_arrays
from tek_kernels.quantize.reference import overflow_cap, quantize
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import Tile, amax_kind, cast_kind, tile_for

_STATE = ("scale", "seed", "origin", "amax_t", "amax")


@dataclass(frozen=True)
class Pass:
    """What one launch does with its tiles: the kernel's constant `PASS`."""

    spec: QuantSpec | None
    measuring: bool
    rounded: bool
    cap: float
    late: bool = False  # the tile's


@dataclass(frozen=True)
class Producer:
    """A kernel that computes the tiles of `matrix`, and ends in `pieces.deliver.deliver`."""

    kernel: str
    name: str  # in `tiles`
    matrix: Array
    reads: tuple[str, ...]
    sizes: Mapping[str, int]
    constants: Mapping[str, Any] = field(default_factory=dict)
    multiples: tuple[str, ...] = ()
    halves: bool = False  # where the constant `PAIRED` says so, a program makes a tile in each half of the columns
    scattered: bool = False  # it loads no two adjacent columns at once, so rows get no runs: see `miscompiled`


def output_state(output: Output, matrix: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs that an output takes."""
    return state_arrays(output.quantize, matrix, inputs) if output.quantize else {}


def _launch(
    producer: Producer, step: Pass, tile: Tile, pointers: tuple[tuple[str, ...], ...], arch: int
) -> tuple[Launch, Array]:
    """A pass over the matrix, and the array that would hold its tiles' column sums."""
    spec, (rows, cols) = step.spec, producer.matrix.shape
    stored = (padded(spec, rows), padded(spec, cols)) if spec else (0, round_up(cols or 1, 16))
    height, width = (covered(spec, size) if spec else size or 1 for size in (rows, cols))
    paired = producer.halves and cols > 0 and cols % (2 * max(tile.cols, 128)) == 0
    down, across = cdiv(height, tile.rows), cdiv(width, tile.cols) // (1 + paired)
    constants = {
        "PASS": replace(step, late=tile.late),
        "RUN": 1 if producer.scattered else tile.run,
        "AHEAD": tile.ahead,
        "ARCH": arch,
        **tile.constants,
    }
    launch = Launch(
        producer.kernel,
        grid=down * across,
        warps=tile.warps,
        reads=producer.reads + pointers[0],
        updates=pointers[1],
        writes=pointers[2],
        sizes={**producer.sizes, "stored_rows": stored[0], "stored_cols": stored[1], "across": across},
        constants={**producer.constants, **constants, **({"PAIRED": paired} if producer.halves else {})},
        multiples=("stored_rows", "stored_cols", *producer.multiples),
        unaligned=_STATE,
    )
    return launch, Array((down, stored[1]), "float32")


def plan_output(
    producer: Producer, output: Output, inputs: Mapping[str, Array], arch: int, *, measured: bool = False
) -> Plan:
    """The launches that make an output. With `measured`, the caller's own earlier launch fills the scratch `amax`."""
    options, matrix = output.quantize, producer.matrix
    spec, (rows, cols) = options.spec if options else None, matrix.shape
    cap = overflow_cap(spec, matrix.dtype) if spec else 0.0
    outputs = {"out": matrix} if output.plain else {}
    scratch: dict[str, Array] = {}
    launches = []
    if options:
        for side in options.sides:
            outputs |= {f"{side}_{k}": array for k, array in copy_arrays(options.spec, rows, cols, side).items()}
        if options.spec.measured and "amax" not in inputs:
            scratch = amax_arrays(options, matrix)
        if scratch and not measured:
            tile = tile_for(amax_kind(options.spec, options.col), arch, producer.name)
            amaxes = tuple(name for name in _STATE if name in scratch)
            launches.append(_launch(producer, Pass(spec, True, True, cap), tile, ((), amaxes, ()), arch)[0])

    zeroed, updated = tuple(scratch), ("amax",) if spec and spec.scaling == "delayed" else ()
    reads = tuple(name for name in _STATE if (name in inputs or name in scratch) and name not in updated)
    pointers = reads, updated, (*outputs, *("dbias_parts",) * bool(output.dbias))
    tile = tile_for(cast_kind(spec) if spec else "plain", arch, producer.name)
    store, parts = _launch(producer, Pass(spec, False, output.rounded, cap), tile, pointers, arch)
    launches.append(store)
    if output.dbias:
        scratch["dbias_parts"], outputs["dbias"] = parts, Array((cols,), output.dbias)
        launches.append(column_sum(parts, cols, arch))
    return Plan(inputs, outputs, tuple(launches), scratch, zeroed, updated)


def finish(xp: Arrays, output: Output, values: Tensor, dtype: str, **state: Tensor) -> dict[str, Tensor]:
    """The reference of `plan_output`, for the FP32 values of a matrix of type `dtype`."""
    values = xp.astype(values, dtype) if output.rounded else values
    result = quantize(xp, output.quantize, values, **state) if output.quantize else {}
    if output.plain:
        result["out"] = values
    if output.dbias:
        result["dbias"] = xp.astype(xp.astype(values, "float32").sum(0), output.dbias)
    return result
