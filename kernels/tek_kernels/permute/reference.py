"""The definitions of the maps and the moves. No shape depends on a value: what is dropped goes to a spare last row."""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.permute.options import MAX_INDEX, Layout, Move


def _starts(xp: Arrays, sizes: Tensor, axis: int = 0) -> Tensor:
    return xp.astype(xp.cumsum(sizes, axis) - sizes, "int32")


def _placed(xp: Arrays, count: int, index: Tensor, live: Tensor, values: Tensor) -> Tensor:
    """A vector of -1 with `values` at each `live` index."""
    empty = xp.zeros_like(xp.arange(count + 1)) - 1
    live = live & (index >= 0) & (index < count)
    values = xp.astype(xp.broadcast_to(values, index.shape), "int32")
    return xp.put(empty, xp.where(live, index, count).reshape(-1), values.reshape(-1))[:count]


def _used(xp: Arrays, rows: int, index: Tensor, live: Tensor) -> Tensor:
    return _placed(xp, rows, index, live, xp.constant(0, "int32")) == 0


def mask_map(xp: Arrays, options: Layout, routing: Tensor) -> dict[str, Tensor]:
    (tokens, experts), routed = routing.shape, routing != 0
    ones = xp.astype(routed, "int32")
    counts, routes = xp.astype(ones.sum(0), "int32"), xp.astype(ones.sum(1), "int32")[:, None]
    offsets, rows = _starts(xp, -counts % options.align), _starts(xp, counts) + _starts(xp, ones)
    slots = xp.arange(tokens)[:, None] * experts + routes - 1 - _starts(xp, ones, 1)
    halves = [_placed(xp, tokens * experts, slots, routed, x).reshape(ones.shape) for x in (rows, xp.arange(experts))]
    used = _used(xp, options.rows, rows + offsets, routed)
    results = {"row_id_map": xp.concatenate([*halves, routes], 1), "used": used}
    return results | ({"counts": counts, "pad_offsets": offsets} if options.counted else {})


def index_map(xp: Arrays, options: Layout, routing: Tensor) -> dict[str, Tensor]:
    ids = routing.reshape(-1)
    live, count = (ids >= 0) & (ids < MAX_INDEX), len(ids)
    order = xp.argsort(xp.where(live, ids, MAX_INDEX))
    rows = _placed(xp, count, order, live[order] & (xp.arange(count) < options.rows), xp.arange(count))
    return {"row_id_map": rows.reshape(routing.shape).T, "used": _used(xp, options.rows, rows, live)}


def chunk_map(xp: Arrays, options: Layout, sizes: Tensor, order: Tensor) -> dict[str, Tensor]:
    count, row = len(sizes), xp.arange(options.rows)
    sizes = xp.astype(xp.clip(sizes, 0, options.rows), "int32")
    known = (order >= 0) & (order < count)
    targets = _starts(xp, xp.where(known, sizes[xp.where(known, order, 0)], 0))
    before = xp.cumsum(sizes, 0) <= row[:, None]
    first = xp.lib.amin(xp.where(known & (order == before.sum(1)[:, None]), targets, options.rows), 1)
    rows = xp.astype(first + row - xp.where(before, sizes, 0).sum(1), "int32")
    live = (first < options.rows) & (rows < options.rows)
    return {"row_id_map": xp.where(live, rows, -1)[None], "used": _used(xp, options.rows, rows, live)}


def _sources(xp: Arrays, options: Move, row_id_map: Tensor, pad_offsets: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's token, and its index in the flattened weights. An unused row has the first beyond the end of each."""
    tokens, slots = options.sizes(row_id_map.shape)
    if options.form == "mask":
        row, column = row_id_map[:, :slots], row_id_map[:, slots:-1]
        live = (xp.arange(slots) < row_id_map[:, -1:]) & (column >= 0) & (column < slots) & (row >= 0)
    else:
        row, column = row_id_map.T, xp.arange(slots)
        live = row >= 0
    if pad_offsets is not None:
        row = row + pad_offsets[xp.where(live, column, 0)]
    route = _placed(xp, rows, row, live, xp.arange(tokens)[:, None] * slots + column)
    route = xp.where(route < 0, tokens * slots, route)
    return route // slots, route


def _taken(xp: Arrays, x: Tensor, index: Tensor) -> Tensor:
    """Rows of a matrix, with zeros beyond the last."""
    return xp.pad(x, len(x) + 1, x.shape[1])[index]


def _summed(xp: Arrays, count: int, index: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    rows = xp.astype(rows, "float32")
    sums = xp.add_rows(xp.pad(rows[:0], count + 1, rows.shape[1]), index, rows)
    return xp.astype(sums[:count], xp.dtype_name(like))


def _weighted(xp: Arrays, rows: Tensor, weights: Tensor, route: Tensor) -> Tensor:
    return xp.astype(rows, "float32") * xp.astype(_taken(xp, weights.reshape(-1, 1), route), "float32")


def permute(
    xp: Arrays,
    options: Move,
    x: Tensor,
    row_id_map: Tensor,
    used: Tensor,
    pad_offsets: Tensor = None,
    weights: Tensor = None,
    probs: Tensor = None,
    rows: Tensor = None,
) -> dict[str, Tensor]:
    token, route = _sources(xp, options, row_id_map, pad_offsets, len(used))
    out = _taken(xp, x, token)
    results = {"out": out if weights is None else xp.astype(_weighted(xp, out, weights, route), xp.dtype_name(x))}
    if probs is not None:
        results["out_probs"] = _taken(xp, probs.reshape(-1, 1), route)[:, 0]
    if rows is not None:
        dots = (xp.astype(out, "float32") * xp.astype(rows, "float32")).sum(1)[:, None]
        results["dweights"] = _summed(xp, len(x) * weights.shape[1], route, dots, weights).reshape(weights.shape)
    return results


def unpermute(
    xp: Arrays,
    options: Move,
    x: Tensor,
    row_id_map: Tensor,
    pad_offsets: Tensor = None,
    weights: Tensor = None,
    probs: Tensor = None,
) -> dict[str, Tensor]:
    tokens, slots = options.sizes(row_id_map.shape)
    token, route = _sources(xp, options, row_id_map, pad_offsets, len(x))
    results = {"out": _summed(xp, tokens, token, x if weights is None else _weighted(xp, x, weights, route), x)}
    if probs is not None:
        results["out_probs"] = _summed(xp, tokens * slots, route, probs[:, None], probs).reshape(tokens, slots)
    return results | ({"used": token < tokens} if options.mark else {})
