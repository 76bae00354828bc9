"""The kernels of the router and of the balance loss. Each reads its inputs once, and writes its outputs once."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import bits, narrow, widen
from tek_kernels.router import options

_EPSILON = tl.constexpr(options.EPSILON)
_TAKEN, _NAN = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit
def _keys(scores: tl.tensor, present: tl.tensor) -> tl.tensor:
    """Integers in the order of the scores, with NaN highest and what is not `present` lowest."""
    keys = tl.where(bits(scores) < 0, -(bits(scores) & 0x7FFFFFFF), bits(scores))
    return tl.where(present, tl.where(scores != scores, _NAN, keys), _TAKEN)


@triton.jit
def _best(keys: tl.tensor, count: tl.tensor, names: tl.tensor, picks: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Which are the `count` highest of each row. Their `names`, which ascend along a row, go to `picks`."""
    left, done = keys, 0
    while done < count:
        first = tl.min(tl.where(left == tl.max(left, 1, keep_dims=True), names, _NAN), 1, keep_dims=True)
        left = tl.where(names == first, _TAKEN, left)
        if picks is not None:
            tl.store(picks + done, first, mask=live)
        done += 1
    return left != keys


@triton.jit
def _eligible(
    ranking: tl.tensor, keys: tl.tensor, topk: tl.tensor, group_topk: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Which experts are in their token's best groups."""
    ROWS: tl.constexpr = keys.shape[0]
    SIZE: tl.constexpr = keys.shape[1] // GROUPS
    members = tl.reshape(keys, (ROWS * GROUPS, SIZE))
    leading = _best(members, topk // group_topk, tl.arange(0, SIZE)[None, :], None, None)
    sums = tl.sum(tl.where(leading, tl.reshape(ranking, (ROWS * GROUPS, SIZE)), 0.0), 1)
    ranks = tl.reshape(_keys(sums, tl.max(members, 1) != _TAKEN), (ROWS, GROUPS))
    best = _best(ranks, group_topk, tl.arange(0, GROUPS)[None, :], None, None)
    return tl.reshape(tl.broadcast_to(best[:, :, None], (ROWS, GROUPS, SIZE)), keys.shape)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _scores(x: tl.tensor, among: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Not yet normalized, and zero outside `among`."""
    x = tl.where(among, x, -float("inf"))
    if SCORE == "softmax":
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
    elif SCORE == "sigmoid":
        scores = _sigmoid(x)
    else:
        small = tl.exp(-tl.abs(x))
        rounded = 1.0 + small  # the quotient below makes up for what this loses
        log1p = tl.where(rounded == 1.0, small, tl.log(rounded) * (small / (rounded - 1.0)))
        scores = tl.sqrt_rn(tl.where(x > 0, x, 0.0) + log1p)
    return scores


@triton.jit
def _total(scores: tl.tensor) -> tl.tensor:
    return tl.sum(scores, 1, keep_dims=True) + _EPSILON


@triton.jit
def router_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    probs: tl.tensor,
    routing_map: tl.tensor,
    indices: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    topk: tl.int32,
    group_size: tl.int32,
    group_topk: tl.int32,
    scale: tl.float32,
    SCORE: tl.constexpr,
    OVER_ALL: tl.constexpr,
    NORMALIZED: tl.constexpr,
    DENSE: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Score `ROWS` tokens and choose their experts. In the tile, each group is padded to a power of two."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    member = column % (WIDTH // GROUPS)
    expert = column // (WIDTH // GROUPS) * group_size + member
    present = (member < group_size) & (expert < experts)
    place, inside = token * experts + expert, present & (token < tokens)
    x = widen(tl.load(logits + place, mask=inside, other=0.0), ARCH)
    ranking = x
    if OVER_ALL or SCORE != "softmax":
        ranking = _scores(x, present, SCORE)
    if OVER_ALL:
        ranking /= _total(ranking)
    values = ranking
    if bias is not None:
        ranking += widen(tl.load(bias + expert, mask=present, other=0.0), ARCH)
    keys = _keys(ranking, present)
    if GROUPS > 1:
        keys = tl.where(_eligible(ranking, keys, topk, group_topk, GROUPS), keys, _TAKEN)
    picks = indices + token * topk if indices is not None else None
    chosen = _best(keys, topk, expert, picks, token < tokens)
    if not OVER_ALL:
        values = _scores(x, chosen, SCORE) if SCORE == "softmax" else tl.where(chosen, values, 0.0)
        if NORMALIZED:
            values /= _total(values)
    values = values * scale if DENSE else tl.where(chosen, values * scale, 0.0)
    tl.store(probs + place, narrow(values, probs.dtype.element_ty, ARCH), mask=inside)
    tl.store(routing_map + place, chosen.to(tl.uint8), mask=inside)


@triton.jit
def router_gradient_kernel(
    logits: tl.tensor,
    grad: tl.tensor,
    routing_map: tl.tensor,
    dlogits: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    scale: tl.float32,
    SCORE: tl.constexpr,
    OVER_ALL: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With p = s / Σ s, dlogits = (grad - Σ grad·p) / Σ s · s'(logits). The scores s are computed again."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    expert = tl.arange(0, WIDTH)[None, :]
    place, inside = token * experts + expert, (expert < experts) & (token < tokens)
    x = widen(tl.load(logits + place, mask=inside, other=0.0), ARCH)
    upstream = widen(tl.load(grad + place, mask=inside, other=0.0), ARCH) * scale
    chosen = inside
    if routing_map is not None:
        chosen = tl.load(routing_map + place, mask=inside, other=0) != 0
    upstream, among = tl.where(chosen, upstream, 0.0), inside if OVER_ALL else chosen
    scores = _scores(x, among, SCORE)
    if NORMALIZED:
        total = _total(scores)
        upstream = (upstream - tl.sum(upstream * (scores / total), 1, keep_dims=True)) / total
    if SCORE == "softmax":
        slope = scores
    elif SCORE == "sigmoid":
        slope = scores * _sigmoid(-x)
    else:
        slope = tl.where(scores == 0, 0.0, _sigmoid(x) / (2.0 * scores))
    values = tl.where(among, upstream * slope, 0.0)
    tl.store(dlogits + place, narrow(values, dlogits.dtype.element_ty, ARCH), mask=inside)


@triton.jit
def _weights(
    counts: tl.tensor, total: tl.tensor, expert: tl.tensor, experts: tl.tensor, factor: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    """What each expert's probabilities are multiplied by."""
    if total is not None:
        tokens = widen(tl.load(total), ARCH)
        factor /= tokens * tokens
    return widen(tl.load(counts + expert, mask=expert < experts, other=0), ARCH) * factor


@triton.jit
def balance_kernel(
    probs: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    parts: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    factor: tl.float32,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each program's part of factor·Σ probs·counts."""
    sums, start = tl.zeros((ROWS, WIDTH), tl.float32), 0
    while start < experts:
        expert, first = start + tl.arange(0, WIDTH)[None, :], tl.program_id(0).to(tl.int64) * ROWS
        weights = _weights(counts, total, expert, experts, factor, ARCH)
        while first < tokens:
            token = first + tl.arange(0, ROWS)[:, None]
            inside = (token < tokens) & (expert < experts)
            sums += widen(tl.load(probs + token * experts + expert, mask=inside, other=0.0), ARCH) * weights
            first += tl.num_programs(0) * ROWS
        start += WIDTH
    tl.store(parts + tl.program_id(0), tl.sum(sums))


@triton.jit
def balance_sum_kernel(
    parts: tl.tensor, loss: tl.tensor, count: tl.int32, PARTS: tl.constexpr, ARCH: tl.constexpr
) -> None:
    part = tl.arange(0, PARTS)
    total = tl.sum(tl.load(parts + part, mask=part < count, other=0.0))
    tl.store(loss, narrow(total, loss.dtype.element_ty, ARCH))


@triton.jit
def balance_gradient_kernel(
    upstream: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    dprobs: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    factor: tl.float32,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Every row of dprobs = upstream·factor·counts."""
    start = 0
    while start < experts:
        expert, first = start + tl.arange(0, WIDTH)[None, :], tl.program_id(0).to(tl.int64) * ROWS
        row = _weights(counts, total, expert, experts, factor, ARCH) * widen(tl.load(upstream), ARCH)
        while first < tokens:
            token = first + tl.arange(0, ROWS)[:, None]
            inside = (token < tokens) & (expert < experts)
            tl.store(dprobs + token * experts + expert, narrow(row, dprobs.dtype.element_ty, ARCH), mask=inside)
            first += tl.num_programs(0) * ROWS
        start += WIDTH
