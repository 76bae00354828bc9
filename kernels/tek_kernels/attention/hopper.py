"""The forward pass on Hopper, in Gluon, for scores with no expression or dropout. `forward` is its plain twin.

Triton keeps all of a program's warps in step, so the tensor cores idle while they take exponentials. Here one warp
fetches K and V, and two warpgroups with half of the queries each run freely, one multiplying while the other does not.
"""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tek_kernels.attention import fp8, heads
from tek_kernels.attention.forward import normalizer, softmax_step
from tek_kernels.attention.heads import part_start
from tek_kernels.attention.places import band_of, granule_of, locate, span_of, tiles_met
from tek_kernels.attention.scores import HIDDEN, masked, on_edge

ROWS = gl.constexpr(64)  # of a warpgroup
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def _product_layout(columns: int, fp8: bool) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if fp8 else 16])


@gluon.constexpr_function
def _memory_layout(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def _grid(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def _ring(DTYPE: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, B: gl.constexpr) -> gl.tuple:
    """Buffers for tiles, and for each a barrier that says it is full and one that says both warpgroups are done."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([HEIGHT, WIDTH], DTYPE)
    tiles = gl.allocate_shared_memory(DTYPE, [B.stages, HEIGHT, WIDTH], LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [B.stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [B.stages, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(gl.constexpr(B.stages)):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(free.index(i), count=2)
    return tiles, full, free


@gluon.jit
def _fill(ring: gl.tuple, source: gl.tensor, tile: gl.tensor, turn: gl.tensor, B: gl.constexpr) -> None:
    tiles, full, free = ring
    slot = turn % B.stages
    mbarrier.wait(free.index(slot), (turn // B.stages & 1) ^ 1)
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [tile * tiles.shape[1], 0], full.index(slot), tiles.index(slot))


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor, B: gl.constexpr) -> gl.tensor:
    mbarrier.wait(ring[1].index(turn % B.stages), turn // B.stages & 1)
    return ring[0].index(turn % B.stages)


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor, B: gl.constexpr) -> None:
    _barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[2].index(turn % B.stages), count=1)


@gluon.jit
def _describe(source: gl.tuple, tiles: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    base, stride, height = source
    return tma.make_tensor_descriptor(base, [height, SIZE], [stride, 1], [tiles.shape[1], tiles.shape[2]], tiles.layout)


@gluon.jit
def _fetch(rings: gl.tuple, sources: gl.tuple, begin: gl.tensor, count: gl.tensor, B: gl.constexpr) -> None:
    if count > 0:
        k = _describe(sources[0], rings[0][0], part_start(B.qk_size) if B.fp8 else B.qk_size)
        _fill(rings[0], k, begin, count * 0, B)
        v = _describe(sources[1], rings[1][0], B.columns if B.fp8 else B.v_size)
        for turn in range(count):
            if turn + 1 < count:
                _fill(rings[0], k, begin + turn + 1, turn + 1, B)
            _fill(rings[1], v, begin + turn, turn, B)


@gluon.jit
def _queries(view: gl.tuple, rounded: gl.tuple, owned: gl.tensor, first: gl.tensor, B: gl.constexpr) -> gl.tuple:
    """A warpgroup's queries as an operand in registers, their scale, and 0 for each, or NaN if it is not finite."""
    WIDTH: gl.constexpr = part_start(B.qk_size)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _product_layout(B.columns, B.fp8), 4 if B.fp8 else 2)
    row, across = _grid(WIDTH, _memory_layout(WIDTH))
    q = gl.load(view[0] + (first + row) * view[1] + across, (first + row < view[3]) & (across < B.qk_size), 0.0)
    poison = gl.convert_layout(heads.row_amax((q,), B) * 0.0, gl.SliceLayout(1, _product_layout(B.columns, B.fp8)))
    tile, step = heads.operand((q,), B)
    if len(rounded) > 0:
        values = (tile[0].to(gl.float32) * step).to(q.dtype)
        gl.store(rounded[0] + (first + row) * rounded[1] + across, values, (first + row < owned) & (across < B.qk_size))
    if B.mode == 2:
        result = gl.allocate_shared_memory(
            tile[0].dtype, [ROWS, WIDTH], gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], tile[0].dtype), tile[0]
        )
        fence_async_shared()
        _barrier()
    else:
        result = gl.convert_layout(tile[0], OPERAND)
    return result, step, poison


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
    if on_edge(first, tile * B.columns, band, ROWS, B.columns):
        row, column = _grid(B.columns, _product_layout(B.columns, B.fp8))
        scores = masked(scores, first + row, tile * B.columns + column, band, False)
    return softmax_step(scores, scale, top, mass, B)


@gluon.jit
def _operand(weights: gl.tensor, DTYPE: gl.constexpr, SUMS: gl.constexpr, B: gl.constexpr) -> gl.tensor:
    if B.fp8:
        weights = fp8.in_operand_order(weights)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 4 if B.fp8 else 2)).to(DTYPE)


@gluon.jit
def _attend(
    rings: gl.tuple, call: gl.tuple, views: gl.tuple, codes: gl.tuple, work: gl.tuple, first: gl.tensor, B: gl.constexpr
) -> None:
    head, band, owned, begin, count, granule, _ = work
    WIDTH: gl.constexpr = part_start(B.v_size)
    SCORES: gl.constexpr = _product_layout(B.columns, B.fp8)
    SUMS: gl.constexpr = _product_layout(WIDTH, B.fp8)
    q, q_step, mass = _queries(views[0], work[6], owned, first, B)
    top, total = (
        gl.full([ROWS], HIDDEN, gl.float32, gl.SliceLayout(1, SCORES)),
        gl.full([ROWS, WIDTH], 0.0, gl.float32, SUMS),
    )
    blank, unit = gl.full([ROWS, B.columns], 0.0, gl.float32, SCORES), gl.to_tensor(1.0)
    if B.mode == 1:
        for turn in range(count):
            scale = call.scale
            if B.fp8:
                scale *= q_step * gl.load(codes[0].scales + granule + begin + turn)
                v_step = gl.load(codes[1].scales + granule + begin + turn)
            scores = warpgroup_mma(q, _take(rings[0], turn, B).permute((1, 0)), blank, use_acc=False, is_async=True)
            scores = warpgroup_mma_wait(0, deps=[scores])
            _release(rings[0], turn, B)
            weights, decay, top, mass = _weigh(scores, scale, top, mass, first, begin + turn, band, B)
            p, decay = _operand(weights, rings[1][0].dtype, SUMS, B), gl.convert_layout(decay, gl.SliceLayout(1, SUMS))
            if B.fp8:
                part = warpgroup_mma(
                    p, _take(rings[1], turn, B).permute((1, 0)), gl.zeros_like(total), use_acc=False, is_async=True
                )
                decay, unit = decay * (unit / v_step), v_step
                total = gl.fma(total, decay[:, None], warpgroup_mma_wait(0, deps=[part]))
            else:
                total = warpgroup_mma_wait(
                    0, deps=[warpgroup_mma(p, _take(rings[1], turn, B), total * decay[:, None], is_async=True)]
                )
            _release(rings[1], turn, B)
    elif count > 0:
        scale = call.scale
        if B.fp8:
            scale *= q_step * gl.load(codes[0].scales + granule + begin)
            unit = gl.load(codes[1].scales + granule + begin)
        scores = warpgroup_mma(q, _take(rings[0], count * 0, B).permute((1, 0)), blank, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[scores])
        _release(rings[0], count * 0, B)
        weights, decay, top, mass = _weigh(scores, scale, top, mass, first, begin, band, B)
        decay = gl.convert_layout(decay, gl.SliceLayout(1, SUMS))
        for turn in range(1, count):
            p = _operand(weights, rings[1][0].dtype, SUMS, B)
            if B.fp8:
                scale = call.scale * q_step * gl.load(codes[0].scales + granule + begin + turn)
                v_step = gl.load(codes[1].scales + granule + begin + turn)
            pending = warpgroup_mma(q, _take(rings[0], turn, B).permute((1, 0)), blank, use_acc=False, is_async=True)
            if B.fp8:
                part = warpgroup_mma(
                    p, _take(rings[1], turn - 1, B).permute((1, 0)), gl.zeros_like(total), use_acc=False, is_async=True
                )
            else:
                part = warpgroup_mma(p, _take(rings[1], turn - 1, B), total * decay[:, None], is_async=True)
            scores = warpgroup_mma_wait(1, deps=[pending])
            _release(rings[0], turn, B)
            weights, next_decay, top, mass = _weigh(scores, scale, top, mass, first, begin + turn, band, B)
            _take(rings[1], turn - 1, B)
            done, weights = warpgroup_mma_wait(0, deps=[part, weights])
            _release(rings[1], turn - 1, B)
            total = gl.fma(total, decay[:, None], done) if B.fp8 else done
            decay = gl.convert_layout(next_decay, gl.SliceLayout(1, SUMS))
            if B.fp8:
                decay, unit = decay * (unit / v_step), v_step
        p = _operand(weights, rings[1][0].dtype, SUMS, B)
        if B.fp8:
            last = warpgroup_mma(
                p, _take(rings[1], count - 1, B).permute((1, 0)), gl.zeros_like(total), use_acc=False, is_async=True
            )
            total = gl.fma(total, decay[:, None], warpgroup_mma_wait(0, deps=[last]))
        else:
            total = warpgroup_mma_wait(
                0, deps=[warpgroup_mma(p, _take(rings[1], count - 1, B), total * decay[:, None], is_async=True)]
            )

    log_sum, factor = normalizer(top, mass, unit, call, head, B)
    values = gl.convert_layout(
        (total * gl.convert_layout(factor, gl.SliceLayout(1, SUMS))[:, None]).to(views[1][0].dtype.element_ty),
        _memory_layout(WIDTH),
    )
    row, across = _grid(WIDTH, _memory_layout(WIDTH))
    values = gl.where(first + row < band[0], values, 0.0)
    gl.store(views[1][0] + (first + row) * views[1][1] + across, values, (first + row < owned) & (across < B.v_size))
    token = first + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    for i in gl.static_range(2, len(views)):
        value = log_sum if i == 2 else top + mass * 0.0
        gl.store(views[i][0] + token * views[i][1], gl.where(token < band[0], value, HIDDEN), token < owned)


@gluon.jit
def attention_hopper_kernel(
    call: gl.tuple,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    k_codes: gl.tuple,
    v_codes: gl.tuple,
    out: gl.tuple,
    lse: gl.tuple,
    row_max: gl.tuple,
    q_rounded: gl.tuple,
    B: gl.constexpr,
) -> None:
    """`attention_forward_kernel` for 128 queries, with heads of one part."""
    sequence, head, first = locate(call.queries, call.batch, B.rows, True)
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    if first >= queries[2]:
        return
    band, kv_head = band_of(call, queries[1], keys[1], B), head // (call.queries.heads // call.keys.heads)
    begin, end = tiles_met(first, band, B.rows, B.columns, False)
    granule = granule_of(call.keys, call.batch, sequence, kv_head, keys[0], B.granule)
    K_WIDTH: gl.constexpr = part_start(B.qk_size)
    V_WIDTH: gl.constexpr = part_start(B.v_size)
    if B.fp8:
        k_view = heads.view_of(k_codes.data, sequence, kv_head, keys, K_WIDTH)
        v_base = heads.as_fp8(v_codes.data + granule * (V_WIDTH * B.columns), B)
        sources = (heads.as_fp8(k_view[0], B), k_view[1], keys[1]), (v_base, B.columns, end * V_WIDTH)
        rings = _ring(gl.float8e4nv, B.columns, K_WIDTH, B), _ring(gl.float8e4nv, V_WIDTH, B.columns, B)
    else:
        k_view, v_view = (
            heads.view_of(k, sequence, kv_head, keys, B.qk_size),
            heads.view_of(v, sequence, kv_head, keys, B.v_size),
        )
        sources = (k_view[0], k_view[1], keys[1]), (v_view[0], v_view[1], keys[1])
        rings = (
            _ring(k.base.dtype.element_ty, B.columns, K_WIDTH, B),
            _ring(k.base.dtype.element_ty, B.columns, V_WIDTH, B),
        )
    views = (
        heads.view_of(q, sequence, head, queries, B.qk_size),
        heads.view_of(out, sequence, head, queries, B.v_size),
        heads.view_of(lse, sequence, head, queries, 1),
    )
    if row_max is not None:
        views += (heads.view_of(row_max, sequence, head, queries, 1),)
    rounded = () if q_rounded is None else heads.view_of(q_rounded, sequence, head, queries, B.qk_size)
    work = head, band, queries[2], begin, end - begin, granule, rounded
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (rings, call, views, (k_codes, v_codes), work, first, B)),
            (_attend, (rings, call, views, (k_codes, v_codes), work, first + ROWS, B)),
            (_fetch, (rings, sources, begin, end - begin, B)),
        ],
        [4, 1],
        [240, 24],
    )
