"""The kernels that turn a token's 24 projections into its mixing coefficients. Latency bounds them, not memory."""

import math

import triton
import triton.language as tl

from tek_kernels.mhc import options
from tek_kernels.mhc.access import read, tile_at, write

_EPSILON, _LOG2_E = tl.constexpr(options.EPSILON), tl.constexpr(math.log2(math.e))


@triton.jit
def _logits(inputs: tl.tuple, tokens: tl.tensor, ROWS: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """Of (h, ms, alpha, beta): the tokens, the columns, 1/√ms, each column's alpha, the normalized h, and z."""
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 32)[None, :]
    inverse = tl.rsqrt(read(inputs[1] + row, row < tokens, ARCH) + _EPSILON)
    gains = read(inputs[2] + tl.minimum(col // 4, 2), col < 24, ARCH)
    normed = read(inputs[0] + row * 32 + col, (row < tokens) & (col < 24), ARCH) * inverse
    return row, col, inverse, gains, normed, normed * gains + read(inputs[3] + col, col < 24, ARCH)


@triton.jit
def mhc_scale_kernel(
    h: tl.tensor,
    ms: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    res: tl.tensor,
    tokens: tl.int32,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row, col, _, _, _, z = _logits((h, ms, alpha, beta), tokens, ROWS, ARCH)
    gate, inside = tl.sigmoid(z), row < tokens
    write(pre + row * 4 + col, gate, inside & (col < 4), ARCH)
    write(post + row * 4 + (col - 4), 2 * gate, inside & (col >= 4) & (col < 8), ARCH)
    write(res + row * 16 + (col - 8), z, inside & (col >= 8) & (col < 24), ARCH)


@triton.jit
def mhc_scale_gradient_kernel(
    h: tl.tensor,
    ms: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    dpre: tl.tensor,
    dpost: tl.tensor,
    dres: tl.tensor,
    dh: tl.tensor,
    dms: tl.tensor,
    parts: tl.tensor,
    tokens: tl.int32,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`parts` gets this tile's column sums for alpha and for beta."""
    row, col, inverse, gains, normed, z = _logits((h, ms, alpha, beta), tokens, ROWS, ARCH)
    gate, inside = tl.sigmoid(z), row < tokens
    gated = read(dpre + row * 4 + col, inside & (col < 4), ARCH)
    gated += 2 * read(dpost + row * 4 + (col - 4), inside & (col >= 4) & (col < 8), ARCH)
    plain = read(dres + row * 16 + (col - 8), inside & (col >= 8) & (col < 24), ARCH)
    dz = tl.where(col < 8, gated * gate * (1 - gate), plain)
    write(dh + row * 32 + col, tl.where(col < 24, dz * gains * inverse, 0.0), inside, ARCH)
    write(dms + row, tl.sum(dz * gains * normed, 1, keep_dims=True) * inverse * inverse * -0.5, inside, ARCH)
    sums = parts + tl.program_id(0).to(tl.int64) * 64 + col
    tl.store(sums, tl.sum(dz * normed, 0, keep_dims=True))
    tl.store(sums + 32, tl.sum(dz, 0, keep_dims=True))


@triton.jit
def mhc_scale_sum_kernel(
    parts: tl.tensor, dalpha: tl.tensor, dbeta: tl.tensor, splits: tl.int32, ROWS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    total, row0 = tl.zeros((ROWS, 64), tl.float32), 0
    while row0 < splits:  # the interpreter cannot take a run-time bound in `range`
        at, inside = tile_at(row0, 0, splits, 64, ROWS, 64)
        total += read(parts + at, inside, ARCH)
        row0 += ROWS
    sums, col, gain = tl.sum(total, 0), tl.arange(0, 64), tl.arange(0, 4)
    write(dbeta + (col - 32), sums, (col >= 32) & (col < 56), ARCH)
    its_own = (tl.minimum(col // 4, 2)[None, :] == gain[:, None]) & (col < 24)[None, :]
    write(dalpha + gain, tl.sum(tl.where(its_own, sums[None, :], 0.0), 1), gain < 3, ARCH)


@triton.jit
def _normalize(logs: tl.tensor, AXIS: tl.constexpr, FIRST: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Logarithms are to base 2. After the first iteration every sum is between 1/4 and 4, so no maximum is needed."""
    if FIRST:
        logs -= tl.max(logs, AXIS, keep_dims=True)
    sums = tl.sum(tl.exp2(logs), AXIS, keep_dims=True)
    if ARCH == 0:
        level = tl.log2(sums)
    else:  # good to 2^-22 there, where Triton's own takes twenty instructions
        level = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return logs - level


@triton.jit
def mhc_sinkhorn_kernel(
    res: tl.tensor, out: tl.tensor, tokens: tl.int32, ITERATIONS: tl.constexpr, ROWS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    at, inside = tile_at(tl.program_id(0) * ROWS, 0, tokens, 16, ROWS, 16)
    logs = tl.reshape(read(res + at, inside, ARCH), (ROWS, 4, 4)) * _LOG2_E
    for step in tl.static_range(ITERATIONS):
        logs = _normalize(_normalize(logs, 2, step == 0, ARCH), 1, step == 0, ARCH)
    write(out + at, tl.reshape(tl.exp2(logs), (ROWS, 16)), inside, ARCH)


@triton.jit
def mhc_sinkhorn_gradient_kernel(
    res: tl.tensor,
    dout: tl.tensor,
    dres: tl.tensor,
    tokens: tl.int32,
    ITERATIONS: tl.constexpr,
    ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Iterates again. A thread has one element, so all the iterates fit in its registers."""
    at, inside = tile_at(tl.program_id(0) * ROWS, 0, tokens, 16, ROWS, 16)
    logs = tl.reshape(read(res + at, inside, ARCH), (ROWS, 4, 4)) * _LOG2_E
    grad, iterates = tl.reshape(read(dout + at, inside, ARCH), (ROWS, 4, 4)), ()
    for step in tl.static_range(2 * ITERATIONS):
        logs = _normalize(logs, 2 - step % 2, step < 2, ARCH)
        iterates = iterates + (tl.exp2(logs),)  # type: ignore[assignment]
    grad *= tl.exp2(logs)
    for step in tl.static_range(2 * ITERATIONS - 1, -1, -1):
        grad -= iterates[step] * tl.sum(grad, 2 - step % 2, keep_dims=True)
    write(dres + at, tl.reshape(grad, (ROWS, 16)), inside, ARCH)
