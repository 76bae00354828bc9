"""The warps of Hopper's kernel that fetch operands and multiply them.

`sizes` is (rows, cols, depth, stored_rows). `ring` is the stages of A and of B, and the barriers that say that a stage
is filled and emptied. `handover` is the tile's product, as eight squares of 64 by 64, and the barriers that say that a
multiplier has written its four, and that they have been taken. Those four are two products of 64 by 128: its rows'
gate and linear columns or, backward, its first 64 rows and its next.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tek_kernels.pieces.hopper import barrier, halves, product

STAGES = gl.constexpr(3)  # of 48 KiB each, beside 64 KiB of products


@gluon.jit
def tiles(sizes: gl.tuple, ROWS: gl.constexpr) -> gl.tensor:
    return (sizes[0] + ROWS - 1) // ROWS * (sizes[1] // 128)


@gluon.jit
def corner(tile: gl.tensor, sizes: gl.tuple, ROWS: gl.constexpr, GROUP: gl.constexpr) -> gl.tuple:
    """Where a tile starts. Tiles go down `GROUP` at a time."""
    in_group = GROUP * (sizes[1] // 128)
    top = tile // in_group * GROUP
    height = gl.minimum((sizes[0] + ROWS - 1) // ROWS - top, GROUP)
    return (top + tile % in_group % height) * ROWS, tile % in_group // height * 128


@gluon.jit
def _cut(stages: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """The same memory, in pieces of fewer rows."""
    return stages._reinterpret(stages.dtype, [STAGES * stages.shape[1] // ROWS, ROWS, 128], stages.layout)


@gluon.jit
def fetch(operands: gl.tuple, ring: gl.tuple, factors: gl.tensor, sizes: gl.tuple, GROUP: gl.constexpr) -> None:
    """`operands` is the descriptors of A and B, and their scales. With blocks, `factors` gets each product's."""
    a_stages, b_stages, filled, emptied = ring
    ROWS: gl.constexpr = a_stages.shape[1]
    HALVES: gl.constexpr = b_stages.shape[1] // 128
    lane = gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))
    step = 0
    for tile in range(gl.program_id(0), tiles(sizes, ROWS), gl.num_programs(0)):
        row0, col0 = corner(tile, sizes, ROWS, GROUP)
        for k in range(0, sizes[2], 128):
            stage = step % STAGES
            if factors is not None:
                first, stride = gl.cast(k // 128, gl.int64) * sizes[3] + row0, (sizes[2] + 511) // 512 * 4
                of_rows = gl.load(operands[2] + first + lane, mask=lane < sizes[3] - row0, other=0.0)
                of_gate = gl.load(operands[3] + (col0 // 128 * stride + k // 128))
                of_linear = gl.load(operands[3] + ((sizes[1] + col0) // 128 * stride + k // 128))
            mbarrier.wait(emptied.index(stage), (step // STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), 3 * 128 * 128)
            tma.async_copy_global_to_shared(operands[0], [row0, k], filled.index(stage), a_stages.index(stage))
            for half in gl.static_range(HALVES):
                target = _cut(b_stages, 128).index(HALVES * stage + half)
                tma.async_copy_global_to_shared(operands[1], [half * sizes[1] + col0, k], filled.index(stage), target)
            if factors is not None:
                factors.index(2 * stage).store(of_rows * of_gate)
                factors.index(2 * stage + 1).store(of_rows * of_linear)
                barrier()
                mbarrier.arrive(filled.index(stage))
            step += 1


@gluon.jit
def _hand_over(products: gl.tuple, handover: gl.tuple, phase: gl.tensor, WHO: gl.constexpr) -> None:
    squares, written, taken = handover
    mbarrier.wait(taken.index(WHO), phase)
    for i in gl.static_range(2):
        left, right = halves(products[i].to(squares.dtype))
        squares.index(4 * WHO + 2 * i).store(left)
        squares.index(4 * WHO + 2 * i + 1).store(right)
    fence_async_shared()
    barrier()
    mbarrier.arrive(written.index(WHO))


@gluon.jit
def multiply(ring: gl.tuple, handover: gl.tuple, scales: gl.tuple, sizes: gl.tuple, WHO: gl.constexpr) -> None:
    """Both products in one instruction, summed in the tensor cores."""
    a_stages, b_stages, filled, emptied = ring
    scale = gl.load(scales[0]) * gl.load(scales[1])
    step, phase = 0, 1
    for _ in range(gl.program_id(0), tiles(sizes, 128), gl.num_programs(0)):
        total = gl.zeros((64, 256), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))
        for k in range(0, sizes[2], 128):
            stage = step % STAGES
            mbarrier.wait(filled.index(stage), step // STAGES & 1)
            total = product(_cut(a_stages, 64).index(2 * stage + WHO), b_stages.index(stage), total, k > 0)
            barrier()
            mbarrier.arrive(emptied.index(stage))
            step += 1
        _hand_over(halves(total * scale), handover, phase, WHO)
        phase ^= 1


@gluon.jit
def _add_product(
    total: gl.tensor, ring: gl.tuple, factors: gl.tensor, stage: gl.tensor, WHO: gl.constexpr, WHICH: gl.constexpr
) -> gl.tensor:
    """One step of one of the two products. Backward they share B, and forward, where there are blocks, A."""
    a, b = _cut(ring[0], 64), _cut(ring[1], 128)
    if factors is None:
        part = product(a.index(4 * stage + 2 * WHO + WHICH), b.index(stage), gl.zeros_like(total), False)
    else:
        factor = factors.index(2 * stage + WHICH).slice(64 * WHO, 64).load(gl.SliceLayout(1, total.type.layout))
        part = product(a.index(2 * stage + WHO), b.index(2 * stage + WHICH), gl.zeros_like(total), False)
    if WHICH == 1:
        barrier()
        mbarrier.arrive(ring[3].index(stage))
    return total + part if factors is None else gl.fma(part, factor[:, None], total)


@gluon.jit
def multiply_promoting(
    ring: gl.tuple, factors: gl.tensor, handover: gl.tuple, scales: gl.tuple, sizes: gl.tuple, WHO: gl.constexpr
) -> None:
    """The products take turns in one accumulator, which each step empties into FP32 sums."""
    scale = gl.load(scales[0]) * gl.load(scales[1]) if factors is None else 1.0
    step, phase = 0, 1
    for _ in range(gl.program_id(0), tiles(sizes, ring[0].shape[1]), gl.num_programs(0)):
        first = gl.zeros((64, 128), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
        second = gl.zeros_like(first)
        for _k in range(0, sizes[2], 128):
            mbarrier.wait(ring[2].index(step % STAGES), step // STAGES & 1)
            first = _add_product(first, ring, factors, step % STAGES, WHO, 0)
            second = _add_product(second, ring, factors, step % STAGES, WHO, 1)
            step += 1
        _hand_over((first * scale, second * scale), handover, phase, WHO)
        phase ^= 1
