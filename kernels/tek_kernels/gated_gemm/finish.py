"""The warps of Hopper's kernel that finish a tile while the next is being multiplied. See `multiply` for the arguments.

`cast` is the pointers (scale, amax, row_data, row_scale, col_data, col_scale). Without a scale, per-tensor finishers
only measure. Rows past the end of the matrix are zeros, and so is all that is made of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tek_kernels.activation.kernel import function_and_slope
from tek_kernels.gated_gemm.multiply import corner, tiles
from tek_kernels.pieces.hopper import barrier
from tek_kernels.pieces.numbers import INFINITY, bits, decode_e8m0, encode_fp8, from_bits, larger, round_to
from tek_kernels.pieces.tile import _PREFETCH

_ARCH = gl.constexpr(90)
#: Two warps take a whole square. Four have half the registers, and take a strip of 32 rows.
_SQUARE = gl.constexpr(gl.BlockedLayout([8, 8], [4, 8], [2, 1], [1, 0]))
_STRIP = gl.constexpr(gl.BlockedLayout([4, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _places(
    data: gl.tensor, like: gl.tensor, row0: gl.tensor, col0: gl.tensor, rows: gl.tensor, cols: gl.tensor
) -> gl.tuple:
    """Pointers to a piece of data[rows, cols] with the shape and layout of `like`, and their mask."""
    row = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    col = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return data + (row0.to(gl.int64) * cols + col0) + (row * cols + col), (row < rows - row0) & (col < cols - col0)


@gluon.jit
def _store_codes(
    row_data: gl.tensor, col_data: gl.tensor, y: gl.tensor, at: gl.tuple, sizes: gl.tuple, SPEC: gl.constexpr
) -> None:
    """Encode scaled values into the copies that are not None, of a matrix that is stored as `sizes`."""
    codes = encode_fp8(y, gl.constexpr(SPEC.fmt), _ARCH)
    if row_data is not None:
        pointers, inside = _places(row_data, codes, at[0], at[1], sizes[0], sizes[1])
        gl.store(pointers, codes, mask=inside)
    if col_data is not None:
        ACROSS: gl.constexpr = y.shape[0] // 16
        RUNS: gl.constexpr = gl.BlockedLayout([1, 16], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
        columns = gl.convert_layout(gl.permute(codes, (1, 0)), RUNS)
        pointers, inside = _places(col_data, columns, at[1], at[0], sizes[1], sizes[0])
        gl.store(pointers, columns, mask=inside)


@gluon.jit
def _largest(y: gl.tensor, DOWN: gl.constexpr, ACROSS: gl.constexpr) -> gl.tensor:
    """The largest magnitude in each block of `DOWN` by `ACROSS`, which one thread holds."""
    blocks = gl.reshape(gl.abs(y), (y.shape[0] // DOWN, DOWN, y.shape[1] // ACROSS, ACROSS))
    return gl.reduce(gl.reduce(blocks, 3, larger), 1, larger)


@gluon.jit
def _record(peaks: gl.tensor, cast: gl.tuple, DTYPE: gl.constexpr) -> None:
    if cast[0] is None:  # the cast that follows rounds each value first, which keeps their order
        peaks = peaks.to(DTYPE).to(gl.float32)
    else:
        for i in gl.static_range(3, 6, 2):
            if cast[i] is not None:
                gl.store(cast[i], gl.div_rn(1.0, gl.load(cast[0])), mask=gl.program_id(0) == 0)
    largest = gl.reduce(gl.reduce(peaks, 1, larger), 0, larger).to(gl.int32, bitcast=True) & 0x7FFFFFFF
    gl.atomic_max(cast[1].to(gl.pointer_type(gl.int32)), largest, sem="relaxed")


@gluon.jit
def _release(taken: gl.tensor) -> None:
    tma.store_wait(0)
    barrier()
    mbarrier.arrive(taken)


@gluon.jit
def _store_x(x: gl.tensor, handover: gl.tuple, who: gl.tensor, phase: gl.tensor, at: gl.tuple, cols: gl.tensor) -> None:
    """Wait for a multiplier's squares, and start to store them."""
    mbarrier.wait(handover[1].index(who), phase)
    for i in gl.static_range(4):
        place = [at[0] + 64 * who, i // 2 * cols + at[1] + i % 2 * 64]
        tma.async_copy_shared_to_global(x, place, handover[0].index(4 * who + i))


@gluon.jit
def _activate(gate: gl.tensor, linear: gl.tensor, KIND: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return function_and_slope(gate.load(LAYOUT).to(gl.float32), KIND, _ARCH)[0] * linear.load(LAYOUT).to(gl.float32)


@gluon.jit
def finish(
    x: gl.tensor,
    handover: gl.tuple,
    cast: gl.tuple,
    sizes: gl.tuple,
    KIND: gl.constexpr,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Forward, with per-tensor scales."""
    squares = handover[0]
    scale = 1.0 if cast[0] is None else gl.load(cast[0])
    peaks, phase = _largest(gl.zeros((64, 64), gl.float32, _SQUARE), 8, 8), 0
    for tile in range(gl.program_id(0), tiles(sizes, 128), gl.num_programs(0)):
        top, left = corner(tile, sizes, 128, GROUP)
        for who in range(2):
            _store_x(x, handover, who, phase, (top, left), sizes[1])
            for half in range(2):
                y = _activate(squares.index(4 * who + half), squares.index(4 * who + 2 + half), KIND, _SQUARE)
                peaks = larger(peaks, _largest(y, 8, 8))
                at = top + 64 * who, left + 64 * half
                _store_codes(cast[2], cast[4], y * scale, at, (sizes[3], sizes[1]), SPEC)
            _release(handover[2].index(who))
        phase ^= 1
    _record(peaks, cast, squares.dtype)


@gluon.jit
def _strips(squares: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return squares._reinterpret(squares.dtype, [16, 32, 64], squares.layout)


@gluon.jit
def _rounded_strip(squares: gl.tensor, down: gl.tensor, half: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """The activation of a tile's rows from 32·`down` and columns from 64·`half`."""
    strips, gate = _strips(squares), down // 2 * 8 + 2 * half + down % 2
    return round_to(_activate(strips.index(gate), strips.index(gate + 4), KIND, _STRIP), squares.dtype, _ARCH)


@gluon.jit
def _block_scales(amax: gl.tensor, pointer: gl.tensor, room: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The scales of some rows or columns. Stores the first `room` inverses.

    Subtracting the bits divides the numbers, rounding down to a power of two, as in `pieces.store`.
    """
    amax = gl.where(amax < SPEC.epsilon, SPEC.epsilon, amax)
    exponent = gl.minimum(((bits(gl.to_tensor(SPEC.largest)) - bits(amax)) >> 23) + 127, 254)
    exponent = gl.where((amax > 0) & (bits(amax) < INFINITY), exponent, 127)
    index = gl.arange(0, amax.shape[0], amax.type.layout)
    gl.store(pointer + index, decode_e8m0(254 - exponent), mask=index < room)
    return from_bits(exponent << 23)


@gluon.jit
def finish_blocks(
    x: gl.tensor,
    handover: gl.tuple,
    cast: gl.tuple,
    sizes: gl.tuple,
    KIND: gl.constexpr,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Forward, with 128-blocks. A column's scale needs the whole tile, too much to hold: it is activated twice."""
    squares, stored, phase = handover[0], (sizes[3], sizes[1]), 0
    for tile in range(gl.program_id(0), tiles(sizes, 128), gl.num_programs(0)):
        top, left = corner(tile, sizes, 128, GROUP)
        peaks = (_largest(gl.zeros((32, 64), gl.float32, _STRIP), 4, 1),) * 2
        for down in range(4):
            if down % 2 == 0:
                _store_x(x, handover, down // 2, phase, (top, left), sizes[1])
            y, row0 = (_rounded_strip(squares, down, 0, KIND), _rounded_strip(squares, down, 1, KIND)), top + 32 * down
            peaks = larger(peaks[0], _largest(y[0], 4, 1)), larger(peaks[1], _largest(y[1], 4, 1))
            if cast[2] is not None:
                amax = gl.reduce(larger(gl.abs(y[0]), gl.abs(y[1])), 1, larger)
                scale = _block_scales(
                    amax, cast[3] + (left // 128).to(gl.int64) * sizes[3] + row0, sizes[3] - row0, SPEC
                )
                for half in gl.static_range(2):
                    _store_codes(cast[2], None, y[half] * scale[:, None], (row0, left + 64 * half), stored, SPEC)
        if cast[4] is not None:
            for half in gl.static_range(2):
                amax_t = gl.convert_layout(gl.reduce(peaks[half], 0, larger), gl.SliceLayout(0, _STRIP))
                col0 = left + 64 * half
                scale_t = _block_scales(amax_t, cast[5] + (top // 128).to(gl.int64) * sizes[1] + col0, 64, SPEC)
                for down in range(4):
                    again = _rounded_strip(squares, down, half, KIND) * scale_t[None, :]
                    _store_codes(None, cast[4], again, (top + 32 * down, col0), stored, SPEC)
        _release(handover[2].index(0))
        _release(handover[2].index(1))
        phase ^= 1


@gluon.jit
def _strip_corner(strip: gl.tensor, top: gl.tensor, left: gl.tensor) -> gl.tuple:
    return top + strip // 4 * 64 + strip % 2 * 32, left + strip // 2 % 2 * 64


@gluon.jit
def _prefetch(x: gl.tensor, at: gl.tuple, end: gl.tensor, cols: gl.tensor) -> None:
    """Bring a strip of each half of x into L2, as far as row `end`: there are no registers to load it early."""
    lane = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    row, col = at[0] + lane // 4, lane // 2 % 2 * cols + at[1] + lane % 2 * 32
    arguments = [x + row.to(gl.int64) * 2 * cols + col, (row < end).to(gl.int32)]
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", arguments, gl.int32, False, 1)


@gluon.jit
def finish_gradient(
    arrays: gl.tuple,
    handover: gl.tuple,
    cast: gl.tuple,
    sizes: gl.tuple,
    KIND: gl.constexpr,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Backward. `arrays` is x, and the descriptor of the product if a later cast needs that."""
    strips, zeros = _strips(handover[0]), gl.zeros((32, 64), gl.float32, _STRIP)
    scale = 1.0 if cast[0] is None else gl.load(cast[0])
    peaks, phase = _largest(zeros, 4, 4), 0
    for tile in range(gl.program_id(0), tiles(sizes, 256), gl.num_programs(0)):
        top, left = corner(tile, sizes, 256, GROUP)
        for strip in range(16):
            _prefetch(arrays[0], _strip_corner(strip + 2, top, left), gl.minimum(top + 256, sizes[0]), sizes[1])
            row0, col0 = _strip_corner(strip, top, left)
            pointers, inside = _places(arrays[0], zeros, row0, col0, sizes[0], 2 * sizes[1])
            gate = gl.load(pointers, mask=inside, other=0.0, eviction_policy="evict_first")
            linear = gl.load(pointers + sizes[1], mask=inside, other=0.0, eviction_policy="evict_first")
            mbarrier.wait(handover[1].index(strip // 8), phase)
            if arrays[1] is not None:
                tma.async_copy_shared_to_global(arrays[1], [row0, col0], strips.index(strip))
            upstream = strips.index(strip).load(_STRIP).to(gl.float32)
            value, slope = function_and_slope(gate.to(gl.float32), KIND, _ARCH)
            halves = upstream * slope * linear.to(gl.float32), upstream * value
            for half in gl.static_range(2):
                peaks = larger(peaks, _largest(halves[half], 4, 4))
                at = row0, half * sizes[1] + col0
                _store_codes(cast[2], cast[4], halves[half] * scale, at, (sizes[3], 2 * sizes[1]), SPEC)
            if strip % 8 == 7:
                _release(handover[2].index(strip // 8))
        phase ^= 1
    _record(peaks, cast, strips.dtype)
