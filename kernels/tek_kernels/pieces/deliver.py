"""The end of a producer's kernel: its tile goes wherever `quantize.producer.plan_output` has arranged.

Such a kernel takes its own pointers, then `scale, seed, origin, amax_t, amax, out, row_data, row_scale, row_amax,
col_data, col_scale, col_amax, dbias_parts`, the sizes `stored_rows, stored_cols, across`, and the constant `PASS`.
"""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow, round_to
from tek_kernels.pieces.store import measure_tile, quantizing_store
from tek_kernels.pieces.sums import store_column_sums
from tek_kernels.pieces.tile import store_tile


@triton.jit
def tile_index(PASS: tl.constexpr) -> tl.tensor:
    """A measuring pass runs backwards: the end of its input is still in L2, and it leaves the start there."""
    return tl.num_programs(0) - 1 - tl.program_id(0) if PASS.measuring else tl.program_id(0)


@triton.jit
def deliver(
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    sizes: tl.tuple,
    state: tl.tuple,
    outputs: tl.tuple,
    DTYPE: tl.constexpr,
    PASS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Measure or store the FP32 tile x, which is zero beyond the edges of a matrix of type `DTYPE`.

    `sizes` is (rows, cols, stored_rows, stored_cols), `state` is (scale, seed, origin, amax_t, amax), and `outputs` is
    (out, the row copy's three, the column copy's three, dbias_parts).
    """
    SPEC: tl.constexpr = PASS.spec
    if outputs[0] is not None:
        store_tile(outputs[0], narrow(x, DTYPE, ARCH), row0, col0, sizes[0], sizes[1])
    if PASS.rounded:
        x = round_to(x, DTYPE, ARCH)
    if PASS.measuring:
        measure_tile(x, row0, col0, sizes[0], sizes[1], state[4], state[3], SPEC.row_scaled, SPEC.signs, ARCH)
    elif SPEC is not None:
        quantizing_store(
            x,
            row0,
            col0,
            sizes[2],
            sizes[3],
            (state[0], state[1], state[2]),
            state[4],
            state[3],
            (outputs[1], outputs[2], outputs[3]),
            (outputs[4], outputs[5], outputs[6]),
            outputs[7],
            SPEC,
            PASS.cap,
            ARCH,
        )
    elif outputs[7] is not None:
        store_column_sums(outputs[7], x, row0, col0, sizes[3])
