"""The grouped GEMM on Hopper, in Gluon. A program stays on its multiprocessor, and its warps have three jobs:

- One walks the groups, and finds the place of each tile of 128 by 256 (`jobs`).
- One fetches A and B into a ring of buffers, with zeros in place of other groups' rows (`window`).
- Two warpgroups multiply half of the tile's rows each, and store them while they start on the next (`multiply`).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tek_kernels.grouped_gemm import jobs, window
from tek_kernels.grouped_gemm.arguments import Reading
from tek_kernels.grouped_gemm.multiply import multiply
from tek_kernels.pieces.hopper import barriers

_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _element(stored: gl.dtype, how: Reading) -> gl.dtype:
    return stored if how.step == 64 else gl.float8e4nv if how.fmt == "e4m3" else gl.float8e5


@gluon.jit
def _stages(x: gl.tuple, LINES: gl.constexpr, X: gl.constexpr, HOW: gl.constexpr) -> gl.shared_memory_descriptor:
    DTYPE: gl.constexpr = _element(x.data.dtype.element_ty, X)
    return window.allocate(DTYPE, HOW.stages, X.step if X.flipped else LINES, LINES if X.flipped else X.step)


@gluon.jit
def _fetch_operand(
    x: gl.tuple, source: gl.tensor, lines: gl.tuple, along: gl.tuple, stages: gl.tensor, slot: gl.tuple, X: gl.constexpr
) -> None:
    """`lines` is the origin of the group's matrix, the tile's first line, and the end. `along` is the sum's two."""
    if X.flipped:
        window.load(source, window.place(x, stages, lines[0], along[0], along[1]), lines[1], stages, slot[0], slot[1])
    else:
        window.load(source, window.place(x, stages, lines[0], lines[1], lines[2]), along[0], stages, slot[0], slot[1])


@gluon.jit
def _fetch_scales(
    x: gl.tuple, group: gl.tensor, line: gl.tensor, room: gl.tensor, block: gl.tensor, target: gl.tensor
) -> None:
    """The block scales of up to `room` lines from `line`, or those of two square blocks; zeros for the rest."""
    scales = x.scale + group * x.scale_step
    if target.shape[0] == 2:
        index = gl.arange(0, 2, gl.BlockedLayout([1], [32], [1], [0]))
        pointers, inside = scales + (line // 128 + index) * x.scale_stride + block, index * 128 < room
    else:
        index = gl.arange(0, target.shape[0], gl.BlockedLayout([4], [32], [1], [0]))
        pointers, inside = scales + block * x.scale_stride + line // 128 * 128 + index, index < gl.cdiv(room, 16) * 16
    async_copy.async_copy_global_to_shared(target, pointers, inside)


@gluon.jit
def _fetch(
    a: gl.tuple,
    b: gl.tuple,
    ring: gl.tuple,
    board: gl.tuple,
    sizes: gl.tuple,
    A: gl.constexpr,
    B: gl.constexpr,
    HOW: gl.constexpr,
) -> None:
    from_a, from_b = window.describe(a, ring[0]), window.describe(b, ring[1])
    stage, phase, count, group = 0, 1, 0, 0
    while group >= 0:
        mbarrier.wait(board[1].index(0), count & 1)
        job = jobs.read(board, count)
        group, count = job[0], count + 1
        first, end, steps = jobs.span(job, sizes, A, HOW)
        rows = gl.where(end > first, sizes.rows if HOW.wgrad else job[2], 0)
        of_a = 0 if HOW.wgrad else job[1] * a.stride, job[4], rows
        of_b = 0 if HOW.wgrad else job[7], job[5], gl.where(end > first, sizes.cols, 0)
        for step in range(steps):
            # Soon enough to have it in time, and late enough to leave it to a program that is free sooner.
            mbarrier.arrive(board[2].index(0), pred=step == gl.maximum(steps - 4, 0))
            k, filled = first + step * A.step, ring[2].index(stage)
            mbarrier.wait(ring[3].index(stage), phase)
            mbarrier.expect(filled, 3 * 128 * 128)
            _fetch_operand(a, from_a, of_a, (k, end), ring[0], (stage, filled), A)
            _fetch_operand(b, from_b, of_b, (k, end), ring[1], (stage, filled), B)
            if A.scaling == "block":
                slot = job[4] if HOW.wgrad else job[3] * 128 + job[4]
                _fetch_scales(a, group, slot, rows - job[4], k // 128, ring[4].index(stage))
                _fetch_scales(b, group, job[5], of_b[2] - job[5], k // 128, ring[5].index(stage))
                async_copy.mbarrier_arrive(filled, increment_count=False)
            stage, phase = gl.where(stage == HOW.stages - 1, 0, stage + 1), phase ^ (stage == HOW.stages - 1)


@gluon.jit
def hopper_grouped_gemm_kernel(
    a: gl.tuple,
    b: gl.tuple,
    splits: gl.tensor,
    bias: gl.tensor,
    bias_scale: gl.tensor,
    out: gl.tuple,
    taken: gl.tensor,
    sizes: gl.tuple,
    A: gl.constexpr,
    B: gl.constexpr,
    HOW: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.data.dtype.element_ty
    WIDTH: gl.constexpr = 1024 // DTYPE.primitive_bitwidth
    # Each warpgroup stores its half of a tile through two buffers of 8 KiB, which is all the room that is left.
    upper, lower = window.allocate(DTYPE, 2, 64, WIDTH), window.allocate(DTYPE, 2, 64, WIDTH)
    filled, emptied = barriers(HOW.stages, 33 if A.scaling == "block" else 1), barriers(HOW.stages, 2)
    ring = _stages(a, 128, A, HOW), _stages(b, 256, B, HOW), filled, emptied
    if A.scaling == "block":
        of_cols = gl.allocate_shared_memory(gl.float32, [HOW.stages, 2 if B.square else 256], _VECTOR)
        ring += gl.allocate_shared_memory(gl.float32, [HOW.stages, 128], _VECTOR), of_cols  # type: ignore[assignment]
    board = gl.allocate_shared_memory(gl.int64, [jobs.SLOTS, 8], _VECTOR), barriers(1, 1), barriers(1, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (multiply, (out, (bias, bias_scale), upper, ring, board, sizes, 0, A, B, HOW)),
            (multiply, (out, (bias, bias_scale), lower, ring, board, sizes, 1, A, B, HOW)),
            (_fetch, (a, b, ring, board, sizes, A, B, HOW)),
            (jobs.schedule, ((a, b, out), splits, taken, board, sizes, A, B, HOW)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )
