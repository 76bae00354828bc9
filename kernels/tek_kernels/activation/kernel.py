"""The activation producer."""

import triton
import triton.language as tl

from tek_kernels.activation import options
from tek_kernels.pieces.deliver import deliver, tile_index
from tek_kernels.pieces.numbers import at_most
from tek_kernels.pieces.tile import load_tile, prefetch_tile

_LINEAR, _CUBIC = tl.constexpr(options.GELU_LINEAR), tl.constexpr(options.GELU_CUBIC)
_TO_EXP2 = tl.constexpr(-1.4426950408889634)


@triton.jit
def _reciprocal(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Within an ulp, in one instruction. Triton's `/` takes five."""
    if ARCH == 0:
        result = 1.0 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def function_and_slope(x: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """f(x) and f'(x). The compiler drops whichever is not used."""
    if KIND.function == "relu":
        value, derivative = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif KIND.function == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, derivative = positive * positive, 2.0 * positive
    else:
        capped = at_most(x, KIND.limit) if KIND.function == "clamped" else x
        if KIND.function == "gelu":
            square = tl.minimum(x * x, 1e4)
            power = x * tl.fma(square, _CUBIC * _TO_EXP2, _LINEAR * _TO_EXP2)
            slope = tl.fma(square, 3 * _CUBIC, _LINEAR)
        else:
            power, slope = capped * (KIND.slope * _TO_EXP2), KIND.slope
        gate = _reciprocal(1.0 + tl.exp2(power), ARCH)
        if KIND.function == "sigmoid":
            value, derivative = gate, gate * (1.0 - gate)
        else:
            value = capped * gate
            derivative = tl.fma(value, (1.0 - gate) * slope, gate)
        if KIND.function == "clamped":
            derivative = tl.where(x > KIND.limit, 0.0, derivative)
    return value, derivative


@triton.jit
def activated(
    first: tl.tensor, linear: tl.tensor, upstream: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """The activation of [first | linear] or, with `upstream`, the gradients of `first` and of `linear`."""
    value, derivative = function_and_slope(first, KIND, ARCH)
    result, second = value, value
    if upstream is not None:
        result, second = upstream * derivative, upstream * value
    if KIND.function == "clamped":
        second = tl.where(tl.abs(linear) > KIND.limit, 0.0, second)
        linear = -at_most(-at_most(linear, KIND.limit), KIND.limit) + KIND.glu_linear_offset
    if KIND.gated:
        result *= linear
    return result, second


@triton.jit
def _tiles(
    x: tl.tensor,
    grad: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    RUN: tl.constexpr,
    SIGNED: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """A tile of the activation or of the gradient; and, for a gated gradient, the same tile of its second half."""
    stride = 2 * cols if KIND.gated else cols
    first = load_tile(x, row0, col0, rows, cols, ROWS, COLS, RUN, ARCH, stride, SIGNED, True)
    linear, upstream = None, None
    if KIND.gated:
        linear = load_tile(x + cols, row0, col0, rows, cols, ROWS, COLS, RUN, ARCH, stride, SIGNED, True)
    if grad is not None:
        upstream = load_tile(grad, row0, col0, rows, cols, ROWS, COLS, RUN, ARCH, cols, SIGNED, True)
    return activated(first, linear, upstream, KIND, ARCH)


@triton.jit
def _prefetch(
    x: tl.tensor,
    grad: tl.tensor,
    index: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    prefetch_tile(x, index, across, rows, cols, ROWS, COLS, 2 * cols if KIND.gated else cols)
    if KIND.gated:
        prefetch_tile(x + cols, index, across, rows, cols, ROWS, COLS, 2 * cols)
    if grad is not None:
        prefetch_tile(grad, index, across, rows, cols, ROWS, COLS)


@triton.jit
def activation_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    origin: tl.tensor,
    amax_t: tl.tensor,
    amax: tl.tensor,
    out: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    row_amax: tl.tensor,
    col_data: tl.tensor,
    col_scale: tl.tensor,
    col_amax: tl.tensor,
    dbias_parts: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    stored_rows: tl.int32,
    stored_cols: tl.int32,
    across: tl.int32,
    KIND: tl.constexpr,
    PAIRED: tl.constexpr,
    PASS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    AHEAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """f(a) or f(a)·b; with `grad`, grad·f'(a) or [grad·f'(a)·b | grad·f(a)]. `cols` is the width of a.

    Reads x and grad once. If tiles would straddle the halves of a gated gradient, each half reads them for itself.
    """
    SPLIT: tl.constexpr = KIND.gated and grad is not None
    DTYPE: tl.constexpr = x.dtype.element_ty
    PREFETCHES: tl.constexpr = ARCH > 0 and AHEAD > 0 and not PASS.measuring and (PAIRED or not SPLIT)
    index = tile_index(PASS)
    if PREFETCHES and not PASS.late:
        _prefetch(x, grad, index + AHEAD, across, rows, cols, KIND, TILE_ROWS, TILE_COLS)
    row0, col0 = index // across * TILE_ROWS, index % across * TILE_COLS
    sizes = rows, 2 * cols if SPLIT else cols, stored_rows, stored_cols
    state = scale, seed, origin, amax_t, amax
    outputs = out, row_data, row_scale, row_amax, col_data, col_scale, col_amax, dbias_parts

    tile, second = _tiles(x, grad, row0, col0, rows, cols, KIND, TILE_ROWS, TILE_COLS, RUN, False, ARCH)
    if PREFETCHES and PASS.late:
        tl.debug_barrier()  # keeps these requests behind the program's own
        _prefetch(x, grad, index + AHEAD, across, rows, cols, KIND, TILE_ROWS, TILE_COLS)
    if SPLIT and not PAIRED:
        _, second = _tiles(x, grad, row0, col0 - cols, rows, cols, KIND, TILE_ROWS, TILE_COLS, RUN, True, ARCH)
        tile = tl.where((col0 + tl.arange(0, TILE_COLS) < cols)[None, :], tile, second)
    deliver(tile, row0, col0, sizes, state, outputs, DTYPE, PASS, ARCH)
    if PAIRED:
        deliver(second, row0, col0 + across * TILE_COLS, sizes, state, outputs, DTYPE, PASS, ARCH)
