"""The grouped kernel: one tile of one group, from `source` into the quantizing store.

Rows are counted in the spread matrix. Pointers to arrays that have x's own rows are shifted to match. A function cannot
return None, so each optional pointer is moved where it is used.
"""

import triton
import triton.language as tl

from tek_kernels.grouped_quantize.schedule import STRIPE, locate, report_measured, wait_until_measured
from tek_kernels.grouped_quantize.source import prefetch, produce
from tek_kernels.pieces.numbers import divide, narrow, round_to, tile_amax
from tek_kernels.pieces.overlap import admit_next, wait_for_earlier
from tek_kernels.pieces.store import measure_tile, quantizing_store, scale_from_amax
from tek_kernels.pieces.sums import store_column_sums
from tek_kernels.pieces.tile import store_tile


@triton.jit
def _amax_offsets(group: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> tl.tuple:
    """Where a group's part of `amax` and of `amax_t` begins. `sizes` is (stored_rows, stored_cols, stride)."""
    if JOB.row_scaled:
        result = group.to(tl.int64) * (0 if JOB.ragged else sizes[0]), group.to(tl.int64) * sizes[1]
    else:
        result = group * sizes[2], group
    return result


@triton.jit
def _publish(state: tl.tuple, copies: tl.tuple, group: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> None:
    """Write the numbers that a whole group shares. An empty group has no tile that could."""
    SPEC: tl.constexpr = JOB.spec
    for side in tl.static_range(2):
        if copies[side][0] is not None:
            if SPEC.scaling == "delayed":
                tl.store(copies[side][1] + group, divide(1.0, tl.load(state[0] + group * sizes[2])))
            elif SPEC.scaling == "current":
                tl.store(
                    copies[side][1] + group, scale_from_amax(tl.load(state[3] + group * sizes[2]), SPEC, JOB.cap)[1]
                )
            elif not SPEC.row_scaled:
                tl.store(copies[side][2] + group, tl.load(state[3 - side * SPEC.two_amaxes] + group))
            elif side == 1:
                col0 = 0
                while col0 < sizes[1]:
                    col = col0 + tl.arange(0, 1024)
                    places = group.to(tl.int64) * sizes[1] + col
                    largest = tl.load(state[2] + places, mask=col < sizes[1])
                    tl.store(copies[1][2] + places, largest, mask=col < sizes[1])
                    col0 += 1024


@triton.jit
def _quantize(
    x: tl.tensor,
    place: tl.tuple,
    state: tl.tuple,
    copies: tl.tuple,
    sizes: tl.tuple,
    steps: tl.tuple,
    JOB: tl.constexpr,
) -> None:
    """`steps` are those between stacked groups' arrays. What `_publish` writes is left out."""
    SPEC: tl.constexpr = JOB.spec
    group, row0, col0, shift, end, _ = place
    stripes, data_step, row_step, col_step = steps
    stacked = 0 if JOB.ragged else group.to(tl.int64)
    row_bytes = sizes[1] // 32 * 16 if SPEC.fmt == "e2m1" else sizes[1]
    row_start = shift * row_bytes if JOB.ragged else stacked * data_step
    row, col = copies
    own, own_t = _amax_offsets(group, sizes, JOB)
    quantizing_store(
        x,
        row0,
        col0,
        sizes[0],
        sizes[1],
        (None if state[0] is None else state[0] + own, state[1], None if JOB.ragged else group * stripes * STRIPE),
        None if state[3] is None else state[3] + own,
        None if state[2] is None else state[2] + own_t,
        (
            None if row[0] is None else row[0] + row_start,
            None if row[0] is None or SPEC.block == 0 else row[1] + stacked * row_step,
            None if row[0] is None or not SPEC.row_scaled else row[2] + stacked * sizes[0],
        ),
        (
            None if col[0] is None else col[0] + stacked * data_step,
            None if col[0] is None or SPEC.block == 0 else col[1] + stacked * col_step,
            None,
        ),
        None,
        SPEC,
        JOB.cap,
        JOB.arch,
        end if JOB.ragged else sizes[0],
        tl.constexpr(JOB.eviction),
    )


@triton.jit
def _store(
    x: tl.tensor,
    place: tl.tuple,
    state: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    steps: tl.tuple,
    JOB: tl.constexpr,
) -> None:
    """Write a tile to whichever of (out, the row copy, the column copy, dbias_parts) there are."""
    group, row0, col0, shift, end, width = place
    if outputs[0] is not None:
        store_tile(outputs[0] + shift * width, narrow(x, JOB.element, JOB.arch), row0, col0, end, width)
    if JOB.rounded:
        x = round_to(x, JOB.element, JOB.arch)
    if JOB.spec is not None:
        _quantize(x, place, state, (outputs[1], outputs[2]), sizes, steps, JOB)
    if outputs[3] is not None:
        earlier = 0 if JOB.ragged else group.to(tl.int64) * steps[0] * (STRIPE // JOB.tile_rows)
        store_column_sums(outputs[3] + earlier * sizes[1], x, row0, col0, sizes[1])


@triton.jit
def _measure(x: tl.tensor, place: tl.tuple, state: tl.tuple, sizes: tl.tuple, JOB: tl.constexpr) -> None:
    group, row0, col0, _, end, width = place
    if JOB.rounded:
        x = round_to(x, JOB.element, JOB.arch)
    own, own_t = _amax_offsets(group, sizes, JOB)
    amax_t = None if state[2] is None else state[2] + own_t
    if JOB.fused:
        report_measured(state[3] + own, tile_amax(x, JOB.arch))
    else:
        measure_tile(x, row0, col0, end, width, state[3] + own, amax_t, JOB.row_scaled, JOB.spec.signs, JOB.arch)


@triton.jit
def _work(
    inputs: tl.tuple,
    place: tl.tuple,
    later: tl.tuple,
    measures: tl.tensor,
    state: tl.tuple,
    outputs: tl.tuple,
    sizes: tl.tuple,
    steps: tl.tuple,
    JOB: tl.constexpr,
) -> None:
    """Measure or store a tile of a group, and its partner if it is `paired`."""
    group, row0, col0, shift, end, width = place
    partner = group, row0, col0 + width // 256 * 128, shift, end, width
    if JOB.ahead > 0 and not JOB.late:
        prefetch(inputs, later, JOB)
    if JOB.measuring or (JOB.fused and measures):
        tile, second, _ = produce(inputs, place, JOB, False)
        _measure(tile, place, state, sizes, JOB)
        if JOB.paired:
            _measure(second, partner, state, sizes, JOB)
    else:
        first, other, dprobs = produce(inputs, place, JOB, True)
        if JOB.ahead > 0 and JOB.late:
            tl.debug_barrier()  # keeps these requests behind the program's own
            prefetch(inputs, later, JOB)
        if outputs[4] is not None:
            row = row0 + tl.arange(0, JOB.tile_rows)
            tl.store(outputs[4] + row, dprobs, mask=row < end)
        if JOB.fused:
            wait_until_measured(state[3] + group * sizes[2], JOB.arch)
        _store(first, place, state, outputs, sizes, steps, JOB)
        if JOB.paired:
            _store(other, partner, state, outputs, sizes, steps, JOB)


@triton.jit
def _later(splits: tl.tensor, steps: tl.tensor, index: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> tl.tuple:
    """The tile to `prefetch`. One of no group gets no rows."""
    groups, rows, across, tiles, stripes = sizes
    index = tl.minimum(index + JOB.ahead, tiles - 1)
    group, _, row0, shift, end = locate(splits, groups, steps, index, across, rows, stripes, JOB.ragged, JOB.tile_rows)
    return tl.minimum(group, groups - 1), row0, index % across * JOB.tile_cols, shift, tl.where(group < groups, end, 0)


@triton.jit
def _clear(out: tl.tensor, dprobs_parts: tl.tensor, place: tl.tuple, JOB: tl.constexpr) -> None:
    """Zeros for rows of no group."""
    _, row0, col0, shift, end, width = place
    if dprobs_parts is not None:
        row = row0 + tl.arange(0, JOB.tile_rows)
        tl.store(dprobs_parts + row, 0.0, mask=row < end)
    if out is not None:
        ROWS: tl.constexpr = JOB.tile_rows
        COLS: tl.constexpr = JOB.tile_cols * (1 + JOB.paired)
        zeros = narrow(tl.zeros((ROWS, COLS), tl.float32), JOB.element, JOB.arch)
        store_tile(out + shift * width, zeros, row0, col0 * (1 + JOB.paired), end, width)


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    probs: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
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
    dprobs_parts: tl.tensor,
    groups: tl.int32,
    rows: tl.int32,
    cols: tl.int32,
    stored_rows: tl.int32,
    stored_cols: tl.int32,
    across: tl.int32,
    tiles: tl.int32,
    stripes: tl.int32,
    stride: tl.int32,
    data_step: tl.int64,
    row_step: tl.int64,
    col_step: tl.int64,
    JOB: tl.constexpr,
) -> None:
    """Each of the first `tiles` programs measures or stores a tile, and each further one publishes a group.

    Reads its inputs once from memory. Writes 1 byte an element for each FP8 copy, and 9/16 for each NVFP4 copy.
    """
    admit_next(JOB.arch)
    wait_for_earlier(JOB.arch)
    inputs, state = (x, table, grad, probs, cols), (scale, seed, amax_t, amax)
    copies, sizes = (
        ((row_data, row_scale, row_amax), (col_data, col_scale, col_amax)),
        (stored_rows, stored_cols, stride),
    )
    index = tiles - 1 - tl.program_id(0) if JOB.measuring else tl.program_id(0)
    if index < tiles:
        group, measures, row0, shift, end = locate(
            splits, groups, steps, index, across, rows, stripes, JOB.ragged, JOB.tile_rows
        )
        later = _later(splits, steps, index, (groups, rows, across, tiles, stripes), JOB)
        place = group, row0, index % across * JOB.tile_cols, shift, end, cols * (1 + (JOB.mixed or JOB.paired))
        if dprobs_parts is not None:
            dprobs_parts += (index % across).to(tl.int64) * rows + shift
        if group < groups:
            outputs = out, copies[0], copies[1], dbias_parts, dprobs_parts
            _work(inputs, place, later, measures, state, outputs, sizes, (stripes, data_step, row_step, col_step), JOB)
        elif group == groups:
            _clear(out, dprobs_parts, place, JOB)
    elif JOB.publishes:
        if JOB.fused:
            wait_until_measured(amax + (index - tiles) * stride, JOB.arch)
        _publish(state, copies, index - tiles, sizes, JOB)
