"""The forward pass on Hopper, in Gluon, for plain scores and 16-bit heads of 128. `forward` is its twin in Triton.

Triton keeps all of a program's warps in step, so the tensor cores idle while they take exponentials, and while the
next program starts. Here a program stays on its multiprocessor. One warp takes tiles of queries from a shared counter
and fetches ahead, and two warpgroups with half of each tile run freely.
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

from tek_kernels.attention import heads
from tek_kernels.attention.forward import normalizer, softmax_step
from tek_kernels.attention.places import band_of, locate, span_of, tiles_met
from tek_kernels.attention.scores import HIDDEN, masked, on_edge

#: A warpgroup's queries; the keys in a tile, which is also the padded size of a head; the buffers in a ring.
ROWS, WIDTH, STAGES = gl.constexpr(64), gl.constexpr(128), gl.constexpr(2)
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def _product_layout() -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])


@gluon.jit
def _grid(LAYOUT: gl.constexpr) -> gl.tuple:
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def _ring(DTYPE: gl.constexpr, HEIGHT: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    """Buffers for tiles, and for each a barrier that says it is full and one that says its readers are done."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], DTYPE)
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, HEIGHT, WIDTH], LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=READERS)
    return tiles, full, free


@gluon.jit
def _reserve(ring: gl.tuple, turn: gl.tensor) -> None:
    mbarrier.wait(ring[2].index(turn % STAGES), (turn // STAGES & 1) ^ 1)


@gluon.jit
def _fill(ring: gl.tuple, turn: gl.tensor, source: gl.tensor, row: gl.tensor) -> None:
    _reserve(ring, turn)
    mbarrier.expect(ring[1].index(turn % STAGES), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [row, 0], ring[1].index(turn % STAGES), ring[0].index(turn % STAGES))


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES & 1)
    return ring[0].index(turn % STAGES)


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor) -> None:
    _barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[2].index(turn % STAGES), count=1)


@gluon.jit
def _describe(ring: gl.tuple, turn: gl.tensor, view: gl.tuple, SIZE: gl.constexpr) -> gl.tensor:
    """A descriptor for the ring's next tiles. It overwrites the last one, so what that one fetches must have come."""
    for earlier in range(gl.maximum(turn - STAGES, 0), turn):
        _take(ring, earlier)
    return tma.make_tensor_descriptor(view[0], [view[3], SIZE], [view[1], 1], [ring[0].shape[1], WIDTH], ring[0].layout)


@gluon.jit
def _post(rings: gl.tuple, notes: gl.tensor, job: gl.tensor, place: gl.tuple) -> None:
    """Leave a tile's place for the warpgroups, who read it when their queries come."""
    _reserve(rings[0], job)
    _reserve(rings[1], job)
    for i in gl.static_range(3):
        notes.index(job % STAGES * 3 + i).store(gl.full([1], place[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    _barrier()


@gluon.jit
def _note(notes: gl.tensor, job: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.max(notes.index(job % STAGES * 3 + INDEX).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _survey(call: gl.tuple, sequence: gl.tensor, head: gl.tensor, first: gl.tensor, B: gl.constexpr) -> gl.tuple:
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    band, kv_head = band_of(call, sequence, queries[1], keys[1], B), head // (call.queries.heads // call.keys.heads)
    begin, end = tiles_met(first, band, B.rows, WIDTH, False)
    return queries, keys, band, kv_head, begin, end


@gluon.jit
def _fetch(
    rings: gl.tuple,
    notes: gl.tensor,
    call: gl.tuple,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    counter: gl.tensor,
    total: gl.tensor,
    B: gl.constexpr,
) -> None:
    """`rings` are for each half of q, then k and v."""
    job, turn, index = total * 0, total * 0, gl.atomic_add(counter, 1, sem="relaxed")
    while index < total:
        sequence, head, first = locate(index, call.queries, call.batch, B.rows, True)
        queries, keys, _, kv_head, begin, end = _survey(call, sequence, head, first, B)
        if first < queries[2]:
            _post(rings, notes, job, (sequence, head, first))
            if first < queries[1]:
                if job > 0:
                    _take(rings[1], job - 1)
                source = _describe(rings[0], job, heads.view_of(q, sequence, head, queries, B.qk_size), B.qk_size)
                _fill(rings[0], job, source, first)
                _fill(rings[1], job, source, first + ROWS)
            else:
                mbarrier.arrive(rings[0][1].index(job % STAGES), count=1)
                mbarrier.arrive(rings[1][1].index(job % STAGES), count=1)
            job += 1
        if begin < end:
            k_view = heads.view_of(k, sequence, kv_head, keys, B.qk_size)
            k_source = _describe(rings[2], turn, k_view, B.qk_size)
            _fill(rings[2], turn, k_source, begin * WIDTH)
            v_source = _describe(rings[3], turn, heads.view_of(v, sequence, kv_head, keys, B.v_size), B.v_size)
            for tile in range(begin, end):
                if tile + 1 < end:
                    _fill(rings[2], turn + 1, k_source, (tile + 1) * WIDTH)
                _fill(rings[3], turn, v_source, tile * WIDTH)
                turn += 1
        index = gl.atomic_add(counter, 1, sem="relaxed")
    _post(rings, notes, job, (job, job, job * 0 - 1))
    mbarrier.arrive(rings[0][1].index(job % STAGES), count=1)
    mbarrier.arrive(rings[1][1].index(job % STAGES), count=1)


@gluon.jit
def _store(x: gl.tuple, place: gl.tuple, span: gl.tuple, values: gl.tensor, SIZE: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    view = heads.view_of(x, place[0], place[1], span, SIZE)
    row, across = _grid(LAYOUT)
    values = gl.where(place[2] + row < span[1], gl.convert_layout(values.to(x.base.dtype.element_ty), LAYOUT), 0.0)
    gl.store(view[0] + (place[2] + row) * view[1] + across, values, (place[2] + row < span[2]) & (across < SIZE))


@gluon.jit
def _store_rows(x: gl.tuple, place: gl.tuple, span: gl.tuple, token: gl.tensor, values: gl.tensor) -> None:
    view = heads.view_of(x, place[0], place[1], span, 1)
    gl.store(view[0] + token * view[1], gl.where(token < span[1], values, HIDDEN), token < span[2])


@gluon.jit
def _scores(rings: gl.tuple, turn: gl.tensor, q: gl.tensor) -> gl.tensor:
    blank = gl.full([ROWS, WIDTH], 0.0, gl.float32, _product_layout())
    return warpgroup_mma(q, _take(rings[2], turn).permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _weigh(
    scores: gl.tensor,
    scale: gl.tensor,
    top: gl.tensor,
    mass: gl.tensor,
    first: gl.tensor,
    tile: gl.tensor,
    band: gl.tuple,
    B: gl.constexpr,
) -> gl.tuple:
    if on_edge(first, tile * WIDTH, band, ROWS, WIDTH):
        row, column = _grid(_product_layout())
        scores = masked(scores, first + row, tile * WIDTH + column, band, False)
    return softmax_step(scores, scale, top, mass, B)


@gluon.jit
def _operand(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, _product_layout(), 2)).to(DTYPE)


@gluon.jit
def _sweep(
    rings: gl.tuple, turn: gl.tensor, q: gl.tensor, scale: gl.tensor, state: gl.tuple, work: gl.tuple, B: gl.constexpr
) -> gl.tuple:
    """Each tile's softmax runs while the tensor cores add up the tile before."""
    total, top, mass = state
    first, band, begin, end = work
    scores = warpgroup_mma_wait(0, deps=[_scores(rings, turn, q)])
    _release(rings[2], turn)
    weights, decay, top, mass = _weigh(scores, scale, top, mass, first, begin, band, B)
    for tile in range(begin + 1, end):
        p = _operand(weights, q.dtype)
        pending = _scores(rings, turn + 1, q)
        sums = warpgroup_mma(p, _take(rings[3], turn), total * decay[:, None], is_async=True)
        scores = warpgroup_mma_wait(1, deps=[pending])
        _release(rings[2], turn + 1)
        weights, decay, top, mass = _weigh(scores, scale, top, mass, first, tile, band, B)
        _take(rings[3], turn)  # returns at once, but ptxas does not move the next wait up across its branch
        total, weights = warpgroup_mma_wait(0, deps=[sums, weights])
        _release(rings[3], turn)
        turn += 1
    p = _operand(weights, q.dtype)
    total = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, _take(rings[3], turn), total * decay[:, None], is_async=True)])
    _release(rings[3], turn)
    return total, top, mass


@gluon.jit
def _attend(
    rings: gl.tuple,
    notes: gl.tensor,
    call: gl.tuple,
    out: gl.tuple,
    lse: gl.tuple,
    row_max: gl.tuple,
    HALF: gl.constexpr,
    B: gl.constexpr,
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _product_layout())
    job, turn = call.batch * 0, call.batch * 0
    _take(rings[HALF], job)
    first = _note(notes, job, 2)
    if HALF == 1:  # starts half a tile late, so that the two want the tensor cores at different times
        gl.inline_asm_elementwise("nanosleep.u32 700; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
    while first >= 0:
        place = _note(notes, job, 0), _note(notes, job, 1), first + HALF * ROWS
        queries, _, band, _, begin, end = _survey(call, place[0], place[1], first, B)
        q, work = rings[HALF][0].index(job % STAGES), (place[2], band, begin, end)
        total = gl.full([ROWS, WIDTH], 0.0, gl.float32, _product_layout())
        top, mass = gl.full([ROWS], HIDDEN, gl.float32, BY_ROW), gl.full([ROWS], 0.0, gl.float32, BY_ROW)
        if begin < end:
            total, top, mass = _sweep(rings, turn, q, call.scale, (total, top, mass), work, B)
        _release(rings[HALF], job)

        # An infinity in q can make every score -inf, which must not pass for a row that is all hidden.
        token = place[2] + gl.arange(0, ROWS, BY_ROW)
        sees = gl.maximum(token + band[2], 0) <= gl.minimum(token + band[3], band[1] - 1)
        mass = gl.where(sees & (top == HIDDEN), top - top, mass)
        log_sum, factor = normalizer(top, mass, 1.0, call, place[1], B)
        _store(out, place, queries, total * factor[:, None], B.v_size)
        _store_rows(lse, place, queries, token, log_sum)
        if row_max is not None:
            _store_rows(row_max, place, queries, token, top + mass * 0.0)
        job, turn = job + 1, turn + (end - begin)
        _take(rings[HALF], job)
        first = _note(notes, job, 2)


@gluon.jit
def attention_hopper_kernel(
    call: gl.tuple,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    out: gl.tuple,
    lse: gl.tuple,
    row_max: gl.tuple,
    counter: gl.tensor,
    total: gl.int32,
    B: gl.constexpr,
) -> None:
    """What `total` programs of `attention_forward_kernel` do, with tiles of 128 by 128."""
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    rings = _ring(DTYPE, ROWS, 1), _ring(DTYPE, ROWS, 1), _ring(DTYPE, WIDTH, 2), _ring(DTYPE, WIDTH, 2)
    notes = gl.allocate_shared_memory(gl.int32, [3 * STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (rings, notes, call, out, lse, row_max, 0, B)),
            (_attend, (rings, notes, call, out, lse, row_max, 1, B)),
            (_fetch, (rings, notes, call, q, k, v, counter, total, B)),
        ],
        [4, 1],
        [240, 24],
    )
