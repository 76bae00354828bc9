"""The gated GEMM on Hopper, in Gluon. A program stays on its multiprocessor, and its warps have three jobs:

- One fetches A, and the matching gate and linear rows of B, into a ring of `_STAGES` buffers.
- Two warpgroups multiply, 64 rows by 128 + 128 columns each, and leave their part of x in shared memory.
- Two finish that tile while the next is being multiplied: they store x, activate it, and measure and cast the result.

With the activation in the multiplying warps instead, the tensor cores wait for it, which loses nearly all the gain.
There are only two finishers because a product 256 wide needs 154 registers in every warp, which allows twelve warps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tek_kernels.activation.kernel import function_and_slope
from tek_kernels.pieces.numbers import larger, encode_fp8

_STAGES = gl.constexpr(3)  # of 48 KiB each, beside 64 KiB of x
_ARCH = gl.constexpr(90)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def _tiles(sizes: gl.tuple) -> gl.tensor:
    """`sizes` is (rows, cols, depth, stored_rows)."""
    return (sizes[0] + 127) // 128 * (sizes[1] // 128)


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    in_group = GROUP * (sizes[1] // 128)
    top = tile // in_group * GROUP
    height = gl.minimum((sizes[0] + 127) // 128 - top, GROUP)
    return (top + tile % in_group % height) * 128, tile % in_group // height * 128


@gluon.jit
def _fetch(a: gl.tensor, b: gl.tensor, ring: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr) -> None:
    a_tiles, b_tiles, filled, emptied = ring
    b_halves = b_tiles._reinterpret(b_tiles.dtype, [2 * _STAGES, 128, 128], b_tiles.layout)
    step = 0
    for tile in range(gl.program_id(0), _tiles(sizes), gl.num_programs(0)):
        row0, col0 = _corner(tile, sizes, GROUP)
        for k in range(0, sizes[2], 128):
            stage = step % _STAGES
            mbarrier.wait(emptied.index(stage), (step // _STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), 3 * 128 * 128)
            tma.async_copy_global_to_shared(a, [row0, k], filled.index(stage), a_tiles.index(stage))
            for half in gl.static_range(2):
                corner = [half * sizes[1] + col0, k]
                tma.async_copy_global_to_shared(b, corner, filled.index(stage), b_halves.index(2 * stage + half))
            step += 1


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _multiply(ring: gl.tuple, handover: gl.tuple, scales: gl.tuple, sizes: gl.tuple, WHO: gl.constexpr) -> None:
    """Rows 64·`WHO` on of each tile. While one warpgroup waits for its product, the other keeps the cores busy."""
    a_tiles, b_tiles, filled, emptied = ring
    squares, written, taken = handover
    a_halves = a_tiles._reinterpret(a_tiles.dtype, [2 * _STAGES, 64, 128], a_tiles.layout)
    scale = gl.load(scales[0]) * gl.load(scales[1])
    step, phase = 0, 1
    for _ in range(gl.program_id(0), _tiles(sizes), gl.num_programs(0)):
        total = gl.zeros((64, 256), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))
        for k in range(0, sizes[2], 128):
            stage = step % _STAGES
            mbarrier.wait(filled.index(stage), step // _STAGES & 1)
            a, b = a_halves.index(2 * stage + WHO), b_tiles.index(stage).permute((1, 0))
            total = warpgroup_mma_wait(0, deps=(warpgroup_mma(a, b, total, use_acc=k > 0, is_async=True),))
            _barrier()
            mbarrier.arrive(emptied.index(stage))
            step += 1
        gate, linear = _halves((total * scale).to(squares.dtype))
        gates, linears = _halves(gate), _halves(linear)
        mbarrier.wait(taken.index(WHO), phase)
        for half in gl.static_range(2):
            squares.index(4 * WHO + 2 * half).store(gates[half])
            squares.index(4 * WHO + 2 * half + 1).store(linears[half])
        fence_async_shared()
        _barrier()
        mbarrier.arrive(written.index(WHO))
        phase ^= 1


@gluon.jit
def _store(
    data: gl.tensor, codes: gl.tensor, row0: gl.tensor, col0: gl.tensor, rows: gl.tensor, cols: gl.tensor
) -> None:
    row = row0 + gl.arange(0, 64, gl.SliceLayout(1, codes.type.layout))[:, None]
    col = col0 + gl.arange(0, 64, gl.SliceLayout(0, codes.type.layout))[None, :]
    gl.store(data + row.to(gl.int64) * cols + col, codes, mask=(row < rows) & (col < cols))


@gluon.jit
def _finish(
    x: gl.tensor,
    handover: gl.tuple,
    pointers: gl.tuple,
    sizes: gl.tuple,
    KIND: gl.constexpr,
    FMT: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Takes each tile as four pairs of 64 by 64 squares. Rows past the end are zeros, and so is their activation."""
    squares, written, taken = handover
    BLOCKS: gl.constexpr = gl.BlockedLayout([8, 8], [4, 8], [2, 1], [1, 0])
    RUNS: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [2, 1], [1, 0])
    if pointers[1] is not None:
        scale = gl.load(pointers[1])
    peaks, phase = gl.zeros((64,), gl.float32, gl.SliceLayout(1, BLOCKS)), 0
    for tile in range(gl.program_id(0), _tiles(sizes), gl.num_programs(0)):
        top, left = _corner(tile, sizes, GROUP)
        for pair in range(4):
            row0, col0 = top + pair // 2 * 64, left + pair % 2 * 64
            gate, linear = squares.index(2 * pair), squares.index(2 * pair + 1)
            mbarrier.wait(written.index(pair // 2), phase)
            tma.async_copy_shared_to_global(x, [row0, col0], gate)
            tma.async_copy_shared_to_global(x, [row0, sizes[1] + col0], linear)
            y = function_and_slope(gate.load(BLOCKS).to(gl.float32), KIND, _ARCH)[0] * linear.load(BLOCKS).to(gl.float32)
            peaks = larger(peaks, gl.reduce(gl.abs(y), 1, larger))
            if pointers[1] is not None:
                codes = encode_fp8(y * scale, FMT, _ARCH)
            if pointers[2] is not None:
                _store(pointers[2], codes, row0, col0, sizes[3], sizes[1])
            if pointers[3] is not None:
                _store(pointers[3], gl.convert_layout(gl.permute(codes, (1, 0)), RUNS), col0, row0, sizes[1], sizes[3])
            tma.store_wait(0)
            _barrier()
            mbarrier.arrive(taken.index(pair // 2), pred=pair % 2 == 1)
        phase ^= 1
    if pointers[1] is None:  # the cast that follows rounds each value first, which keeps their order
        peaks = peaks.to(squares.dtype).to(gl.float32)
    largest = gl.reduce(peaks, 0, larger).to(gl.int32, bitcast=True) & 0x7FFFFFFF
    gl.atomic_max(pointers[0].to(gl.pointer_type(gl.int32)), largest, sem="relaxed")


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _operand(data: gl.tensor, rows: gl.tensor, depth: gl.tensor, FMT: gl.constexpr) -> gl.tensor:
    data = data.to(gl.pointer_type(gl.float8e4nv if FMT == "e4m3" else gl.float8e5))
    return tma.make_tensor_descriptor(data, [rows, depth], [depth, 1], [128, 128], gl.NVMMASharedLayout(128, 8, 2))


@gluon.jit
def gated_gemm_kernel(
    a_data: gl.tensor,
    b_data: gl.tensor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    scale: gl.tensor,
    amax: gl.tensor,
    x: gl.tensor,
    row_data: gl.tensor,
    row_scale: gl.tensor,
    col_data: gl.tensor,
    col_scale: gl.tensor,
    rows: gl.int32,
    cols: gl.int32,
    depth: gl.int32,
    stored_rows: gl.int32,
    A_FMT: gl.constexpr,
    B_FMT: gl.constexpr,
    KIND: gl.constexpr,
    FMT: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """x = A·Bᵀ and the amax of f(x[:, :cols])·x[:, cols:]; and with `scale`, its FP8 copies. x is never read back."""
    if row_scale is not None:
        gl.store(row_scale, gl.div_rn(1.0, gl.load(scale)), mask=gl.program_id(0) == 0)
    if col_scale is not None:
        gl.store(col_scale, gl.div_rn(1.0, gl.load(scale)), mask=gl.program_id(0) == 0)
    a, b = _operand(a_data, rows, depth, A_FMT), _operand(b_data, 2 * cols, depth, B_FMT)
    out = tma.make_tensor_descriptor(x, [rows, 2 * cols], [2 * cols, 1], [64, 64], gl.NVMMASharedLayout(128, 16, 2))
    a_tiles = gl.allocate_shared_memory(a.dtype, [_STAGES, 128, 128], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [_STAGES, 256, 128], b.layout)
    ring = a_tiles, b_tiles, _barriers(_STAGES, 1), _barriers(_STAGES, 2)
    handover = gl.allocate_shared_memory(out.dtype, [8, 64, 64], out.layout), _barriers(2, 1), _barriers(2, 1)
    fence_async_shared()
    sizes = rows, cols, depth, stored_rows
    gl.warp_specialize(
        [
            (_multiply, (ring, handover, (a_scale, b_scale), sizes, 0)),
            (_multiply, (ring, handover, (a_scale, b_scale), sizes, 1)),
            (_finish, (out, handover, (amax, scale, row_data, col_data), sizes, KIND, FMT, GROUP)),
            (_fetch, (a, b, ring, sizes, GROUP)),
        ],
        [4, 2, 1],
        [168, 168, 168],
    )
