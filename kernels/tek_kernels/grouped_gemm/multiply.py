"""The warpgroups of Hopper's kernel that multiply. Each makes 64 rows of a tile: one product 256 wide or, where sums
are promoted to FP32, two of 128, which take turns in a third accumulator.

`ring` is the stages of A and of B, the barriers that say that a stage is filled and emptied, and each stage's block
scales for the rows and for the columns.
"""

# Tuples grow as the kernel compiles, where an annotation has another meaning.
# mypy: disable-error-code="assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tek_kernels.grouped_gemm import jobs, window
from tek_kernels.pieces.hopper import barrier, halves, product


@gluon.jit
def _part(
    stages: gl.tensor, stage: gl.tensor, which: gl.tensor, PARTS: gl.constexpr, FLIPPED: gl.constexpr
) -> gl.tensor:
    """One of the equal parts of a stage, with the summed dimension last."""
    if FLIPPED:
        parts = stages._reinterpret(
            stages.dtype, [stages.shape[0] * PARTS, 64, stages.shape[2] // PARTS], stages.layout
        )
        part = parts.index(stage * PARTS + which).permute((1, 0))
    else:
        ROWS: gl.constexpr = stages.shape[1] // PARTS
        parts = stages._reinterpret(stages.dtype, [stages.shape[0] * PARTS, ROWS, stages.shape[2]], stages.layout)
        part = parts.index(stage * PARTS + which)
    return part


@gluon.jit
def _factor(ring: gl.tuple, stage: gl.tensor, who: gl.tensor, WHICH: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """The block scales of one step of one product."""
    LAYOUT: gl.constexpr = like.type.layout
    WIDTH: gl.constexpr = ring[5].shape[1] // 2
    of_rows = ring[4]._reinterpret(gl.float32, [2 * ring[4].shape[0], 64], ring[4].layout).index(2 * stage + who)
    of_cols = ring[5]._reinterpret(gl.float32, [2 * ring[5].shape[0], WIDTH], ring[5].layout).index(2 * stage + WHICH)
    return of_rows.load(gl.SliceLayout(1, LAYOUT))[:, None] * of_cols.load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _await(ring: gl.tuple, step: gl.tensor) -> None:
    mbarrier.wait(ring[2].index(step % ring[0].shape[0]), step // ring[0].shape[0] & 1)


@gluon.jit
def _release(ring: gl.tuple, stage: gl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring[3].index(stage))


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """In its place. LLVM would move a pure one past the next product, which then needs a fourth accumulator."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1)


@gluon.jit
def _add_step(
    totals: gl.tuple,
    ring: gl.tuple,
    step: gl.tensor,
    scale: gl.tensor,
    WHO: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
) -> gl.tuple:
    EARLY: gl.constexpr = A.scaling != "block" or B.square  # else the factors would not fit in registers
    stage, sums = step % ring[0].shape[0], ()
    a = _part(ring[0], stage, WHO, 2, A.flipped)
    for i in gl.static_range(len(totals)):
        _await(ring, step)  # a second wait does for ptxas what `_fma` does for LLVM
        b = _part(ring[1], stage, i, len(totals), B.flipped)
        if len(totals) == 1:
            sums += (product(a, b, totals[i], True),)
            _release(ring, stage)
        else:
            if EARLY:
                factor = _factor(ring, stage, WHO, i, totals[i]) if A.scaling == "block" else scale
            part = product(a, b, gl.zeros_like(totals[i]), False)
            if EARLY and i == 1:
                _release(ring, stage)
            sums += (_fma(part, factor if EARLY else _factor(ring, stage, WHO, i, part), totals[i]),)
            if not EARLY and i == 1:
                _release(ring, stage)
    return sums


@gluon.jit
def _end_first_step(
    tokens: gl.tuple, ring: gl.tuple, stage: gl.tensor, scale: gl.tensor, WHO: gl.constexpr, A: gl.constexpr
) -> gl.tuple:
    if len(tokens) == 1:
        totals = (warpgroup_mma_wait(0, deps=tokens),)
        _release(ring, stage)
    else:
        first, second = warpgroup_mma_wait(0, deps=tokens)
        if A.scaling == "block":
            totals = first * _factor(ring, stage, WHO, 0, first), second * _factor(ring, stage, WHO, 1, second)
        _release(ring, stage)
        if A.scaling != "block":
            totals = first * scale, second * scale
    return totals


@gluon.jit
def _with_bias(
    total: gl.tensor, biases: gl.tuple, job: gl.tuple, top: gl.tensor, left: gl.tensor, sizes: gl.tuple
) -> gl.tensor:
    real = (job[0] >= 0) & (job[0] < sizes.groups)
    col = left + gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    bias = gl.load(biases[0] + job[0].to(gl.int64) * sizes.cols + col, mask=(col < sizes.cols) & real, other=0.0)
    bias = bias.to(gl.float32)[None, :]
    if biases[1] is not None:
        row = top + gl.arange(0, 64, gl.SliceLayout(1, total.type.layout))
        bias *= gl.load(biases[1] + job[1] + row, mask=(row < job[2]) & real, other=0.0).to(gl.float32)[:, None]
    return total + bias


@gluon.jit
def _pieces(totals: gl.tuple, boxes: gl.shared_memory_descriptor) -> gl.tuple:
    """Products in the result's type, cut to the width of a buffer."""
    pieces = ()
    for i in gl.static_range(len(totals)):
        pieces += (totals[i].to(boxes.dtype),)
    for _ in gl.static_range(3):
        if pieces[0].shape[1] > boxes.shape[2]:
            cut = ()
            for i in gl.static_range(len(pieces)):
                cut += halves(pieces[i])
            pieces = cut
    return pieces


@gluon.jit
def _store(
    pieces: gl.tuple, target: gl.tensor, at: gl.tuple, left: gl.tensor, boxes: gl.tensor, HOW: gl.constexpr
) -> None:
    for i in gl.static_range(len(pieces)):
        tma.store_wait(1)
        barrier()
        boxes.index(i % 2).store(pieces[i])
        fence_async_shared()
        barrier()
        window.store(target, at, left + i * boxes.shape[2], boxes, i % 2, HOW.accumulate)


@gluon.jit
def multiply(
    out: gl.tuple,
    biases: gl.tuple,
    boxes: gl.shared_memory_descriptor,
    ring: gl.tuple,
    board: gl.tuple,
    sizes: gl.tuple,
    WHO: gl.constexpr,
    A: gl.constexpr,
    B: gl.constexpr,
    HOW: gl.constexpr,
) -> None:
    """A tile's first step needs no third accumulator. Its registers hold the last tile, which is stored meanwhile."""
    PARTS: gl.constexpr = 2 if HOW.promoting else 1
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256 // PARTS, A.step // 4])
    LATE: gl.constexpr = boxes.dtype != gl.float32  # an FP32 tile would need twice those registers
    target, zeros = window.describe(out, boxes), gl.zeros((64, 256 // PARTS), gl.float32, LAYOUT)
    pieces, at, left = _pieces((zeros,) * PARTS, boxes), (0, 0, 64), 0
    step, count, group = 0, 0, 0
    while group >= 0:
        stage, tokens = step % HOW.stages, ()
        _await(ring, step)
        a = _part(ring[0], stage, WHO, 2, A.flipped)
        for i in gl.static_range(PARTS):
            b = _part(ring[1], stage, i, PARTS, B.flipped).permute((1, 0))
            tokens += (warpgroup_mma(a, b, zeros, use_acc=False, is_async=True),)
        if LATE:
            _store(pieces, target, at, left, boxes, HOW)
        job = jobs.read(board, count)
        group, top, left, scale = job[0], job[4] + 64 * WHO, job[5], job[6].to(gl.float32, bitcast=True)
        steps, end = jobs.span(job, sizes, A, HOW)[2], sizes.rows if HOW.wgrad else job[2]
        unwanted = job[2] == 0 if HOW.accumulate else group < 0
        at = window.place(out, boxes, job[7] if HOW.wgrad else job[1] * out.stride, top, gl.where(unwanted, 0, end))
        totals = _end_first_step(tokens, ring, stage, scale, WHO, A)

        busy = step + gl.where(top < end, steps, 1)  # past the group's end, a warpgroup only passes the stages on
        for k in range(step + 1, busy):
            totals = _add_step(totals, ring, k, scale, WHO, A, B)
        for k in range(busy, step + steps):
            _await(ring, k)
            _release(ring, k % HOW.stages)
        step, count = (step + steps) % (2 * HOW.stages), count + 1

        results = ()
        for i in gl.static_range(PARTS):
            result = (
                totals[i] * scale
                if (A.scaling == "tensor" or A.scaling == "nvfp4") and not HOW.promoting
                else totals[i]
            )
            results += (result if biases[0] is None else _with_bias(result, biases, job, top, left + 128 * i, sizes),)
        pieces = _pieces(results, boxes)
        if not LATE:
            _store(pieces, target, at, left, boxes, HOW)
    tma.store_wait(0)
