"""The kernel of latent attention's rotary embedding.

Columns are counted in vectors of `LANES`, which never cut across a half, so that the compiler can see that loads are
wide. `rows` is (the start of each row of x, of cos and of sin, and which rows exist).
"""

import triton
import triton.language as tl

from tek_kernels.pieces.deliver import deliver, tile_index
from tek_kernels.pieces.numbers import widen
from tek_kernels.rope.angles import unzip


@triton.jit
def _load(start: tl.tensor, vector: tl.tensor, mask: tl.tensor, LANES: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, vector.shape[1])[None, :] % LANES
    return widen(tl.load(start + vector * LANES + lane, mask=mask, other=0.0), ARCH)


@triton.jit
def _rotated(
    rows: tl.tuple, col0: tl.tensor, SHAPE: tl.constexpr, COUNT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Each of `COUNT` columns loads its own pair. `SHAPE` is (COLS, WIDTH, ROTARY, LANES)."""
    LANES: tl.constexpr = SHAPE[3]
    HEAD: tl.constexpr = SHAPE[1] // LANES
    HALF: tl.constexpr = SHAPE[2] // 2 // LANES
    twice = col0 // LANES + tl.arange(0, 2 * COUNT)[None, :] // (2 * LANES)
    channel = twice % HEAD - (HEAD - 2 * HALF)
    source = (twice - channel) * LANES + channel % HALF * (2 * LANES) + tl.arange(0, 2 * COUNT)[None, :] % (2 * LANES)
    pairs = tl.load(rows[0] + source, mask=rows[3] & (twice < SHAPE[0] // LANES) & (channel >= 0), other=0.0)
    a, b = unzip(widen(pairs, ARCH))
    channel = (col0 // LANES + tl.arange(0, COUNT)[None, :] // LANES) % HEAD - (HEAD - 2 * HALF)
    wanted = rows[3] & (channel >= 0)
    cos, sin = _load(rows[1], channel, wanted, LANES, ARCH), _load(rows[2], channel, wanted, LANES, ARCH)
    return tl.where(channel < HALF, a * cos - b * sin, b * cos + a * sin)


@triton.jit
def _unrotated(
    rows: tl.tuple, col0: tl.tensor, SHAPE: tl.constexpr, COUNT: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """The transpose: each pair of columns loads a channel of either half."""
    LANES: tl.constexpr = SHAPE[3]
    PAIRS: tl.constexpr = SHAPE[1] // 2 // LANES
    HALF: tl.constexpr = SHAPE[2] // 2 // LANES
    pair = col0 // (2 * LANES) + tl.arange(0, COUNT // 2)[None, :] // LANES
    channel = pair % PAIRS - (PAIRS - HALF)
    source, wanted = 2 * pair - channel, rows[3] & (pair < SHAPE[0] // 2 // LANES) & (channel >= 0)
    a, b = _load(rows[0], source, wanted, LANES, ARCH), _load(rows[0], source + HALF, wanted, LANES, ARCH)
    cos0, cos1 = _load(rows[1], channel, wanted, LANES, ARCH), _load(rows[1], channel + HALF, wanted, LANES, ARCH)
    sin0, sin1 = _load(rows[2], channel, wanted, LANES, ARCH), _load(rows[2], channel + HALF, wanted, LANES, ARCH)
    return tl.interleave(a * cos0 + b * sin1, b * cos1 - a * sin0)


@triton.jit
def mla_rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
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
    rows_per_position: tl.int32,
    stored_rows: tl.int32,
    stored_cols: tl.int32,
    across: tl.int32,
    COLS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LANES: tl.constexpr,
    PASS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Reads x once, and the tables from L2. Rows are shuffled as in `load_tile`."""
    RUNS: tl.constexpr = TILE_ROWS // RUN
    row0, col0 = tile_index(PASS) // across * TILE_ROWS, tile_index(PASS) % across * TILE_COLS
    row = (row0 + tl.arange(0, TILE_ROWS) % RUNS * RUN + tl.arange(0, TILE_ROWS) // RUNS)[:, None]
    angles = (row // rows_per_position).to(tl.int64) * ROTARY
    starts = x + row.to(tl.int64) * COLS, cos + angles, sin + angles, row < rows
    vector = col0 // LANES + tl.arange(0, TILE_COLS)[None, :] // LANES
    plain, inside = vector % (WIDTH // LANES) < (WIDTH - ROTARY) // LANES, starts[3] & (vector < COLS // LANES)
    tile = _load(starts[0], vector, inside & plain, LANES, ARCH)
    if col0 % WIDTH + TILE_COLS > WIDTH - ROTARY:
        if TRANSPOSED:
            turned = _unrotated(starts, col0, (COLS, WIDTH, ROTARY, LANES), TILE_COLS, ARCH)
        else:
            turned = _rotated(starts, col0, (COLS, WIDTH, ROTARY, LANES), TILE_COLS, ARCH)
        tile = tl.where(inside & ~plain, turned, tile)
    if RUN > 1:
        tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, RUNS, TILE_COLS)), (1, 0, 2)), (TILE_ROWS, TILE_COLS))
    outputs = out, row_data, row_scale, row_amax, col_data, col_scale, col_amax, dbias_parts
    sizes, state = (rows, COLS, stored_rows, stored_cols), (scale, seed, origin, amax_t, amax)
    deliver(tile, row0, col0, sizes, state, outputs, x.dtype.element_ty, PASS, ARCH)
