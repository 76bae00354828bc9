"""The grouped kernel: one tile of one group, from `source` into the quantizing store.

Rows are counted in the spread matrix. Pointers to arrays that have x's own rows are shifted to match.
"""

import triton
import triton.language as tl

from tek_kernels.grouped_quantize.schedule import STRIPE, locate, report_measured, wait_until_measured
from tek_kernels.grouped_quantize.source import prefetch, produce
from tek_kernels.pieces.numbers import divide, narrow, round_to
from tek_kernels.pieces.store import measure_tile, quantizing_store, scale_from_amax
from tek_kernels.pieces.sums import store_column_sums
from tek_kernels.pieces.tile import store_tile


@triton.jit
def _moved(pointer: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """As a tuple of one, since a function cannot return None."""
    if pointer is None:
        result = (None,)
    else:
        result = (pointer + offset,)
    return result


@triton.jit
def _inputs(inputs: tl.tuple, group: tl.tensor, shift: tl.tensor, cols: tl.tensor, JOB: tl.constexpr) -> tl.tuple:
    """(x, grad, probs) for one group, from (x, table, grad, probs)."""
    if inputs[1] is None:
        x = inputs[0] + shift * (cols * (1 + JOB.gated))
    else:
        x = tl.multiple_of(tl.load(inputs[1] + group).to(tl.pointer_type(JOB.element)), 16)
    return (x,) + _moved(inputs[2], shift * cols) + _moved(inputs[3], shift)


@triton.jit
def _amaxes(state: tl.tuple, group: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> tl.tuple:
    """A group's part of `amax` and `amax_t`."""
    stored_rows, stored_cols, stride = sizes
    if JOB.row_scaled:
        wide = group.to(tl.int64)
        result = _moved(state[3], 0 if JOB.ragged else wide * stored_rows) + _moved(state[2], wide * stored_cols)
    else:
        result = _moved(state[3], group * stride) + _moved(state[2], group)
    return result


@triton.jit
def _publish(state: tl.tuple, copies: tl.tuple, group: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> None:
    """Write the numbers that a whole group shares. An empty group has no tile that could."""
    SPEC: tl.constexpr = JOB.spec
    amaxes = _amaxes(state, group, sizes, JOB)
    for side in tl.static_range(2):
        if copies[side][0] is not None:
            if SPEC.scaling == "delayed":
                tl.store(copies[side][1] + group, divide(1.0, tl.load(state[0] + group * sizes[2])))
            elif SPEC.scaling == "current":
                tl.store(copies[side][1] + group, scale_from_amax(tl.load(amaxes[0]), SPEC, JOB.cap)[1])
            elif not SPEC.row_scaled:
                tl.store(copies[side][2] + group, tl.load(amaxes[side if SPEC.two_amaxes else 0]))
            elif side == 1:
                col0 = 0
                while col0 < sizes[1]:
                    col = col0 + tl.arange(0, 1024)
                    largest = tl.load(amaxes[1] + col, mask=col < sizes[1])
                    tl.store(copies[1][2] + group.to(tl.int64) * sizes[1] + col, largest, mask=col < sizes[1])
                    col0 += 1024


@triton.jit
def _copy(copy: tl.tuple, data: tl.tensor, scales: tl.tensor, amaxes: tl.tensor, JOB: tl.constexpr) -> tl.tuple:
    """A copy's pointers moved by these offsets, without those that `_publish` writes."""
    return _moved(copy[0], data) + _moved(copy[1] if JOB.blocks else None, scales) + _moved(amaxes, 0)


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
    """Everything that is written of one tile. `steps` are those between stacked groups' arrays."""
    group, row0, col0, shift, end, width = place
    stored_rows, stored_cols, stride = sizes
    stripes, data_step, row_step, col_step = steps
    row_copy, col_copy = outputs[1], outputs[2]
    stacked = 0 if JOB.ragged else group.to(tl.int64)
    if outputs[0] is not None:
        store_tile(outputs[0] + shift * width, narrow(x, JOB.element, JOB.arch), row0, col0, end, width)
    if JOB.rounded:
        x = round_to(x, JOB.element, JOB.arch)
    if JOB.spec is not None:
        row_bytes = stored_cols // 32 * 16 if JOB.spec.fmt == "e2m1" else stored_cols
        row_amax = _moved(row_copy[2] if JOB.row_scaled else None, stacked * stored_rows)
        amaxes = _amaxes(state, group, sizes, JOB)
        quantizing_store(
            x,
            row0,
            col0,
            stored_rows,
            stored_cols,
            _moved(state[0], group * stride) + (state[1], None, 0 if JOB.ragged else group * stripes * STRIPE),
            amaxes[0],
            amaxes[1],
            _copy(
                row_copy, shift * row_bytes if JOB.ragged else stacked * data_step, stacked * row_step, row_amax[0], JOB
            ),
            _copy(col_copy, stacked * data_step, stacked * col_step, None, JOB),
            None,
            JOB.spec,
            JOB.cap,
            JOB.arch,
            end if JOB.ragged else stored_rows,
            JOB.evict_stores,
        )
    if outputs[3] is not None:
        parts = outputs[3] + stacked * stripes * (STRIPE // JOB.tile_rows) * stored_cols
        store_column_sums(parts, x, row0, col0, stored_cols)


@triton.jit
def _measure(x: tl.tensor, place: tl.tuple, state: tl.tuple, sizes: tl.tuple, JOB: tl.constexpr) -> None:
    group, row0, col0, _, end, width = place
    if JOB.rounded:
        x = round_to(x, JOB.element, JOB.arch)
    amaxes = _amaxes(state, group, sizes, JOB)
    measure_tile(x, row0, col0, end, width, amaxes[0], amaxes[1], JOB.row_scaled, JOB.spec.signs, JOB.arch)


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    table: tl.tensor,
    grad: tl.tensor,
    probs: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    amax_t: tl.tensor,
    amax: tl.tensor,
    waiting: tl.tensor,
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
    inputs, state = (x, table, grad, probs), (scale, seed, amax_t, amax)
    outputs = out, (row_data, row_scale, row_amax), (col_data, col_scale, col_amax), dbias_parts
    sizes, group_steps = (stored_rows, stored_cols, stride), (stripes, data_step, row_step, col_step)
    index = tiles - 1 - tl.program_id(0) if JOB.measuring else tl.program_id(0)
    if index < tiles:
        group, measures, row0, shift, end = locate(steps, index, across, rows, stripes, JOB.ragged, JOB.tile_rows)
        if JOB.ahead > 0:
            _prefetch(inputs, steps, index + JOB.ahead, (groups, rows, cols, across, tiles, stripes), JOB)
        col0, width = index % across * JOB.tile_cols, cols * (1 + (JOB.mixed or JOB.paired))
        place = group, row0, col0, shift, end, width
        partner = group, row0, col0 + across * JOB.tile_cols, shift, end, width
        row = row0 + tl.arange(0, JOB.tile_rows)
        parts = _moved(dprobs_parts, (index % across).to(tl.int64) * rows + shift + row)
        if group < groups:
            own = _inputs(inputs, group, shift, cols, JOB)
            if JOB.measuring or (waiting is not None and measures):
                tile, second, _ = produce(own, row0, col0, end, cols, JOB, JOB.evict_first)
                _measure(tile, place, state, sizes, JOB)
                if JOB.paired:
                    _measure(second, partner, state, sizes, JOB)
                if waiting is not None:
                    report_measured(waiting, group)
            else:
                first, other, dprobs = produce(own, row0, col0, end, cols, JOB, JOB.evict_last)
                if dprobs_parts is not None:
                    tl.store(parts[0], dprobs, mask=row < end)
                if waiting is not None:
                    wait_until_measured(waiting, group, JOB.arch)
                _store(first, place, state, outputs, sizes, group_steps, JOB)
                if JOB.paired:
                    _store(other, partner, state, outputs, sizes, group_steps, JOB)
        elif group == groups:
            if dprobs_parts is not None:
                tl.store(parts[0], 0.0, mask=row < end)
            if out is not None:
                zeros = narrow(
                    tl.zeros((JOB.tile_rows, JOB.tile_cols * (1 + JOB.paired)), tl.float32), JOB.element, JOB.arch
                )
                store_tile(out + shift * width, zeros, row0, col0 * (1 + JOB.paired), end, width)
    elif JOB.publishes:
        if waiting is not None:
            wait_until_measured(waiting, index - tiles, JOB.arch)
        _publish(state, (outputs[1], outputs[2]), index - tiles, sizes, JOB)


@triton.jit
def _prefetch(inputs: tl.tuple, steps: tl.tensor, index: tl.tensor, sizes: tl.tuple, JOB: tl.constexpr) -> None:
    groups, rows, cols, across, tiles, stripes = sizes
    last = tl.minimum(index, tiles - 1)
    group, _, row0, shift, end = locate(steps, last, across, rows, stripes, JOB.ragged, JOB.tile_rows)
    if group < groups:
        own = _inputs(inputs, group, shift + row0, cols, JOB)
        x = own[0] if inputs[1] is None else own[0] + row0.to(tl.int64) * cols
        prefetch(x, own[1], last % across * JOB.tile_cols, end - row0, cols, JOB)
