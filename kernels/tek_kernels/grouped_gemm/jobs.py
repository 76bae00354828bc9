"""The warp of Hopper's kernel that finds each tile's place, and the messages in which it tells the others.

`board` is the last few jobs, a barrier that says that one more is posted, and one that says that the next is wanted.
A job is eight words: its group, the group's first row, rows and first stripe, the tile's row and column, the product's
scale, and how many elements from `data` the group's matrix starts (w, or the result if that is a weight's gradient).

Rows of no group are the jobs of group G. The last job has group -1. Both, like an empty group's, multiply zeros.
"""

# Tuples grow as the kernel compiles, where an annotation has another meaning.
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language import cumsum

from tek_kernels.grouped_gemm.groups import corner, pick, some_bounds
from tek_kernels.pieces.hopper import barrier
from tek_kernels.pieces.numbers import divide

#: The fetcher is at most a ring of stages ahead, so a job has been read long before its slot is used again.
SLOTS = gl.constexpr(8)


@gluon.jit
def _post(board: gl.tuple, count: gl.tensor, job: gl.tuple) -> None:
    index = gl.arange(0, 8, gl.BlockedLayout([1], [32], [1], [0]))
    words = gl.zeros_like(index).to(gl.int64)
    for i in gl.static_range(len(job)):
        words = gl.where(index == i, job[i], words)
    mbarrier.wait(board[2].index(0), (count & 1) ^ 1)
    board[0].index(count % SLOTS).store(words)
    barrier()
    mbarrier.arrive(board[1].index(0))


@gluon.jit
def read(board: gl.tuple, count: gl.tensor) -> gl.tuple:
    words, job = board[0]._reinterpret(gl.int64, [8 * SLOTS, 1], board[0].layout), ()
    for i in gl.static_range(8):
        word = words.index(count % SLOTS * 8 + i).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])).item()
        job += (word if i == 7 else word.to(gl.int32),)
    return job


@gluon.jit
def span(job: gl.tuple, sizes: gl.tuple, A: gl.constexpr, HOW: gl.constexpr) -> gl.tuple:
    """Where a job's sum starts and ends, and its steps, of which there is always one."""
    if HOW.wgrad:
        first, length = job[1] if A.scaling == "float" else job[3] * 128, job[2]
    else:
        first, length = 0, gl.where((job[0] >= 0) & (job[0] < sizes.groups), sizes.depth, 0)
    return first, first + length, gl.maximum(gl.cdiv(length, A.step), 1)


@gluon.jit
def _numbers(
    a: gl.tuple, b: gl.tuple, x: gl.tuple, group: gl.tensor, sizes: gl.tuple, A: gl.constexpr, B: gl.constexpr
) -> gl.tuple:
    """For each of some groups, the last two words of its jobs."""
    real = group < sizes.groups
    if A.scaling == "tensor":
        scale = gl.load(a.scale + group, mask=real, other=0.0) * gl.load(b.scale + group, mask=real, other=0.0)
    elif A.scaling == "nvfp4":
        scale = divide(gl.load(a.amax + group, mask=real, other=0.0), 6.0 * A.scale_max)
        scale *= divide(gl.load(b.amax + group, mask=real, other=0.0), 6.0 * B.scale_max)
    else:
        scale = gl.zeros_like(group).to(gl.float32)
    if x.table is not None:
        distance = gl.load(x.table + group, mask=real, other=0) - x.data.to(gl.int64)
        origin = distance // (x.data.dtype.element_ty.primitive_bitwidth // 8)
    else:
        origin = group * x.step
    return scale.to(gl.int32, bitcast=True), origin


@gluon.jit
def schedule(
    arrays: gl.tuple,
    splits: gl.tensor,
    taken: gl.tensor,
    board: gl.tuple,
    sizes: gl.tuple,
    A: gl.constexpr,
    B: gl.constexpr,
    HOW: gl.constexpr,
) -> None:
    """Walk the groups, 32 at a time. Programs take turns at the tiles or, given a counter, take the next one left.

    A weight gradient's tile costs as much as its group has rows, so a first walk starts the large groups.
    """
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    down, across = gl.cdiv(sizes.rows, 128), gl.cdiv(sizes.cols, 256)
    tile, passed, count = gl.program_id(0), 0, 0
    for walk in range(2 if HOW.wgrad else 1):
        row, stripe = 0, 0
        for first in range(0, sizes.groups + (0 if HOW.wgrad else 1), 32):
            group = first + lane
            scales, origins = _numbers(arrays[0], arrays[1], arrays[2 if HOW.wgrad else 1], group, sizes, A, B)
            starts, counts, stripes = some_bounds(splits, group, sizes, row, stripe)
            heights = gl.cdiv(counts, 128)
            row, stripe = gl.max(starts + counts, 0), gl.max(stripes + heights, 0)
            if HOW.wgrad:
                large = counts // 2 > sizes.tokens // sizes.groups + 128
                heights = gl.where((group < sizes.groups) & (large == (walk == 0)), down, 0)
                scales = gl.where(counts > 0, scales, 0)
            ends = passed + cumsum(heights, 0) * across
            passed = gl.max(ends, 0)
            while tile < passed:
                own = (ends - heights * across <= tile) & (tile < ends)
                height = pick(heights, own)
                top, left = corner(tile - pick(ends, own) + height * across, height, across)
                job = pick(group, own), pick(starts, own), pick(counts, own), pick(stripes, own)
                job += top * 128, left * 256, pick(scales, own), pick(origins, own)
                _post(board, count, job)
                count += 1
                if taken is None:
                    tile += gl.num_programs(0)
                else:
                    mbarrier.wait(board[2].index(0), (count & 1) ^ 1)
                    tile = gl.num_programs(0) + gl.atomic_add(taken, 1, sem="relaxed")
    _post(board, count, (-1,))
