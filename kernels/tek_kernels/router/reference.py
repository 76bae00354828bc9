"""The definitions of the router, the balance loss and their gradients."""

import math

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.router.options import EPSILON, Balance, Router

_TAKEN, _NAN = -(2**31), 2**31 - 1


def _keys(xp: Arrays, scores: Tensor) -> Tensor:
    """Integers in the order of the scores, with NaN highest and room for `_TAKEN` below -inf."""
    bits = xp.bitcast(scores, "int32")
    return xp.where(xp.isnan(scores), _NAN, xp.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


def _best(xp: Arrays, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest along the last axis, as a mask and as indices."""
    column, picks = xp.arange(keys.shape[-1]), []
    chosen = xp.zeros_like(keys) != 0
    for _ in range(count):
        picks.append(xp.astype(xp.where(chosen, _TAKEN, keys).argmax(-1), "int32"))
        chosen = chosen | (column == picks[-1][..., None])
    return chosen, xp.stack(picks, -1)


def _sigmoid(xp: Arrays, x: Tensor) -> Tensor:
    return 1 / (1 + xp.exp(-x))


def _scores(xp: Arrays, options: Router, x: Tensor, among: Tensor = None) -> Tensor:
    """Not yet normalized, and zero outside `among`."""
    x = x if among is None else xp.where(among, x, -math.inf)
    if options.score == "softmax":
        return xp.exp(x - xp.lib.amax(x, -1)[:, None])
    if options.score == "sigmoid":
        return _sigmoid(xp, x)
    return xp.sqrt(xp.where(x > 0, x, 0.0) + xp.log1p(xp.exp(-abs(x))))


def _total(options: Router, scores: Tensor) -> Tensor:
    return scores.sum(-1)[:, None] + EPSILON if options.normalized else 1.0


def _choose(xp: Arrays, options: Router, ranking: Tensor) -> tuple[Tensor, Tensor]:
    keys = _keys(xp, ranking)
    if options.groups:
        shape = len(ranking), options.groups, ranking.shape[1] // options.groups
        leading = _best(xp, keys.reshape(shape), options.topk // options.group_topk)[0]
        sums = xp.where(leading, ranking.reshape(shape), 0.0).sum(-1)
        eligible = _best(xp, _keys(xp, sums), options.group_topk)[0]
        keys = xp.where(eligible[:, :, None], keys.reshape(shape), _TAKEN).reshape(ranking.shape)
    return _best(xp, keys, options.topk)


def router(xp: Arrays, options: Router, logits: Tensor, bias: Tensor = None) -> dict[str, Tensor]:
    x = xp.astype(logits, "float32")
    if options.over_all:
        scores = _scores(xp, options, x)
        ranking = probs = scores / _total(options, scores)
    else:
        ranking = x if options.score == "softmax" else _scores(xp, options, x)
    chosen, indices = _choose(xp, options, ranking if bias is None else ranking + xp.astype(bias, "float32"))
    if not options.over_all:
        scores = _scores(xp, options, x, chosen)
        probs = scores / _total(options, scores)
    probs = probs * options.scale
    probs = probs if options.dense else xp.astype(xp.where(chosen, probs, 0.0), xp.dtype_name(logits))
    return {"probs": probs, "routing_map": chosen} | ({"indices": indices} if options.indices else {})


def router_gradient(
    xp: Arrays, options: Router, logits: Tensor, grad: Tensor, routing_map: Tensor = None
) -> dict[str, Tensor]:
    x, upstream = xp.astype(logits, "float32"), xp.astype(grad, "float32") * options.scale
    upstream = upstream if options.dense else xp.where(routing_map, upstream, 0.0)
    scores = _scores(xp, options, x, None if options.over_all else routing_map)
    total = _total(options, scores)
    if options.normalized:
        upstream = (upstream - (upstream * (scores / total)).sum(-1)[:, None]) / total
    if options.score == "softmax":
        slope = scores
    elif options.score == "sigmoid":
        slope = scores * _sigmoid(xp, -x)
    else:
        slope = _sigmoid(xp, x) / xp.where(scores == 0, math.inf, 2 * scores)
    values = upstream * slope if options.over_all else xp.where(routing_map, upstream * slope, 0.0)
    return {"dlogits": xp.astype(values, xp.dtype_name(logits))}


def pack_bits(xp: Arrays, routing_map: Tensor) -> Tensor:
    """A boolean [..., E] as uint8 [..., ⌈E / 8⌉], with expert e in bit e % 8 of byte e // 8."""
    *lead, experts = routing_map.shape
    rows, width = math.prod(lead), (experts + 7) // 8
    bits = xp.pad(xp.astype(routing_map.reshape(rows, experts), "int32"), rows, 8 * width)
    return xp.astype((bits.reshape(*lead, width, 8) << xp.arange(8)).sum(-1), "uint8")


def _factor(xp: Arrays, options: Balance, total: Tensor) -> Tensor:
    return options.factor if total is None else options.factor / xp.astype(total, "float32") ** 2


def balance(xp: Arrays, options: Balance, probs: Tensor, counts: Tensor, total: Tensor = None) -> dict[str, Tensor]:
    loss = (xp.astype(probs, "float32").sum(0) * xp.astype(counts, "float32")).sum().reshape(1)
    return {"loss": xp.astype(loss * _factor(xp, options, total), xp.dtype_name(probs))}


def balance_gradient(
    xp: Arrays, options: Balance, upstream: Tensor, counts: Tensor, total: Tensor = None
) -> dict[str, Tensor]:
    row = xp.astype(counts, "float32") * (xp.astype(upstream, "float32") * _factor(xp, options, total))
    return {"dprobs": xp.broadcast_to(xp.astype(row, xp.dtype_name(upstream)), (options.tokens, len(counts)))}
