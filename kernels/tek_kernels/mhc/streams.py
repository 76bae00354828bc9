"""The kernels that mix the streams. Each reads and writes every large array once.

A tile of x is loaded as a matrix, so that a thread takes 16 bytes, and then seen as [token, channel, stream]. The
streams of a channel are thus in one thread, and mixing them needs neither shuffles nor tensor cores.
"""

import triton
import triton.language as tl

from tek_kernels.mhc.access import read, tile_at, write


@triton.jit
def _read_streams(x: tl.tensor, place: tl.tuple, ARCH: tl.constexpr) -> tl.tensor:
    return tl.reshape(read(x + place[0], place[1], ARCH), (place[0].shape[0], place[0].shape[1] // 4, 4))


@triton.jit
def _write_streams(x: tl.tensor, values: tl.tensor, place: tl.tuple, ARCH: tl.constexpr) -> None:
    write(x + place[0], tl.reshape(values, place[0].shape), place[1], ARCH)


@triton.jit
def _four(row0: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Where four coefficients of each token are, `STEP` apart in its row of `WIDTH`, as [token, 1, 4]."""
    row = row0 + tl.arange(0, ROWS)[:, None, None]
    return row.to(tl.int64) * WIDTH + tl.arange(0, 4)[None, None, :] * STEP, row < tokens


@triton.jit
def _apart(x: tl.tensor) -> tl.tuple:
    """Each stream, as [token, channel, 1]."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first[:, :, None], second[:, :, None], third[:, :, None], fourth[:, :, None]


@triton.jit
def _lines(res: tl.tensor, place: tl.tuple, STEP: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """The rows or the columns of each token's matrix."""
    at, inside = res + place[0], place[1]
    first, second = read(at, inside, ARCH), read(at + STEP, inside, ARCH)
    return first, second, read(at + 2 * STEP, inside, ARCH), read(at + 3 * STEP, inside, ARCH)


@triton.jit
def _mixed(x: tl.tensor, lines: tl.tuple) -> tl.tensor:
    stream = _apart(x)
    return stream[0] * lines[0] + stream[1] * lines[1] + stream[2] * lines[2] + stream[3] * lines[3]


@triton.jit
def _branch(
    f: tl.tensor, bias: tl.tensor, place: tl.tuple, col0: tl.tensor, WIDTH: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    values = read(f + place[0], place[1], ARCH)
    if bias is not None:
        col = col0 + tl.arange(0, values.shape[1])[None, :]
        values += read(bias + col, col < WIDTH, ARCH)
    return values[:, :, None]


@triton.jit
def mhc_aggregate_kernel(
    x: tl.tensor,
    pre: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out[c] = Σⱼ x[c, j]·pre[j]"""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row0, col0 = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLS
    four, narrow = _four(row0, tokens, 4, 1, ROWS), tile_at(row0, col0, tokens, WIDTH, ROWS, COLS)
    streams = _read_streams(x, tile_at(row0, 4 * col0, tokens, 4 * WIDTH, ROWS, 4 * COLS), ARCH)
    write(out + narrow[0], tl.sum(streams * read(pre + four[0], four[1], ARCH), 2), narrow[1], ARCH)


@triton.jit
def mhc_aggregate_gradient_kernel(
    x: tl.tensor,
    pre: tl.tensor,
    dout: tl.tensor,
    total: tl.tensor,
    dx: tl.tensor,
    dpre: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dx = dout ⊗ pre, and dpre = xᵀ·dout."""
    row0 = tl.program_id(0) * ROWS
    four = _four(row0, tokens, 4, 1, ROWS)
    weights, sums = read(pre + four[0], four[1], ARCH), tl.zeros((ROWS, COLS, 4), tl.float32)
    for step in tl.range(0, (WIDTH + COLS - 1) // COLS, num_stages=STAGES):
        narrow = tile_at(row0, step * COLS, tokens, WIDTH, ROWS, COLS)
        wide = tile_at(row0, step * (4 * COLS), tokens, 4 * WIDTH, ROWS, 4 * COLS)
        grad = read(dout + narrow[0], narrow[1], ARCH)[:, :, None]
        sums += grad * _read_streams(x, wide, ARCH)
        if total is None:
            _write_streams(dx, grad * weights, wide, ARCH)
        else:
            _write_streams(total, _read_streams(total, wide, ARCH) + grad * weights, wide, ARCH)
    write(dpre + four[0], tl.sum(sums, 1, keep_dims=True), four[1], ARCH)


@triton.jit
def mhc_expand_kernel(
    x: tl.tensor,
    f: tl.tensor,
    bias: tl.tensor,
    post: tl.tensor,
    res: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out[c, k] = (f[c] + bias[c])·post[k] + Σⱼ x[c, j]·res[j, k]"""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row0, col0 = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLS
    four, wide = _four(row0, tokens, 4, 1, ROWS), tile_at(row0, 4 * col0, tokens, 4 * WIDTH, ROWS, 4 * COLS)
    streams = _read_streams(x, wide, ARCH)
    branch = _branch(f, bias, tile_at(row0, col0, tokens, WIDTH, ROWS, COLS), col0, WIDTH, ARCH)
    mixed = _mixed(streams, _lines(res, _four(row0, tokens, 16, 1, ROWS), 4, ARCH))
    _write_streams(out, mixed + branch * read(post + four[0], four[1], ARCH), wide, ARCH)


@triton.jit
def mhc_expand_gradient_kernel(
    x: tl.tensor,
    f: tl.tensor,
    bias: tl.tensor,
    post: tl.tensor,
    res: tl.tensor,
    dout: tl.tensor,
    total: tl.tensor,
    dx: tl.tensor,
    df: tl.tensor,
    dpost: tl.tensor,
    dres: tl.tensor,
    tokens: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dx = dout·resᵀ, df = dout·post, dpost = (f + bias)ᵀ·dout and dres = xᵀ·dout."""
    row0 = tl.program_id(0) * ROWS
    four, row = _four(row0, tokens, 4, 1, ROWS), _four(row0, tokens, 16, 1, ROWS)
    weights, columns = read(post + four[0], four[1], ARCH), _lines(res, _four(row0, tokens, 16, 4, ROWS), 1, ARCH)
    of_post = tl.zeros((ROWS, COLS, 4), tl.float32)
    of_res = of_post, of_post, of_post, of_post
    for step in tl.range(0, (WIDTH + COLS - 1) // COLS, num_stages=STAGES):
        narrow = tile_at(row0, step * COLS, tokens, WIDTH, ROWS, COLS)
        wide = tile_at(row0, step * (4 * COLS), tokens, 4 * WIDTH, ROWS, 4 * COLS)
        grad, stream = _read_streams(dout, wide, ARCH), _apart(_read_streams(x, wide, ARCH))
        of_post += _branch(f, bias, narrow, step * COLS, WIDTH, ARCH) * grad
        of_res = (
            of_res[0] + stream[0] * grad,
            of_res[1] + stream[1] * grad,
            of_res[2] + stream[2] * grad,
            of_res[3] + stream[3] * grad,
        )
        _write_streams(dx if total is None else total, _mixed(grad, columns), wide, ARCH)
        write(df + narrow[0], tl.sum(grad * weights, 2), narrow[1], ARCH)
    write(dpost + four[0], tl.sum(of_post, 1, keep_dims=True), four[1], ARCH)
    for j in tl.static_range(4):
        write(dres + row[0] + 4 * j, tl.sum(of_res[j], 1, keep_dims=True), row[1], ARCH)
