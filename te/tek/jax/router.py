"""A mixture of experts' router and its balance loss, with their custom gradients."""

import functools
import math
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from tek.jax import manual
from tek.jax.arrays import JAX
from tek.jax.autodiff import first_order
from tek.jax.checks import count, number, shaped
from tek.jax.dense import check_floats
from tek.jax.linear import fold
from tek.jax.placement import on_any_mesh, spec_of
from tek.jax.runner import Results, run, run_on_tokens
from tek_kernels.router import BALANCE, BALANCE_GRADIENT, ROUTER, ROUTER_GRADIENT, Balance, Router, pack_bits

__all__ = ["RoutingMapFormat", "ScoreFunction", "fused_moe_aux_loss", "fused_topk_with_score_function"]


class ScoreFunction(IntEnum):
    SIGMOID = 0
    SOFTMAX = 1
    SQRTSOFTPLUS = 2


class RoutingMapFormat(IntEnum):
    """A boolean for each expert, or a bit: expert e is bit e % 8 of byte e // 8."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def _member(name: str, value: Any, kind: type[IntEnum]) -> str:
    """The lower-case name of a member, given as itself or by name."""
    names = [member.name.lower() for member in kind]
    if isinstance(value, str) and value.lower() in names:
        return value.lower()
    if isinstance(value, int) and value in list(kind):
        return kind(value).name.lower()
    raise ValueError(f"{name} is {value!r}; accepted: a {kind.__name__}, or one of {', '.join(names)}")


def router_of(
    topk: int, score_function: Any, use_pre_softmax: bool, num_groups: Any, group_topk: Any, scale: Any, **more: bool
) -> Router:
    """TE's options as the kernels take them. None and -1 each stand for no groups."""
    groups, eligible = (
        0 if value is None else max(count(name, value, -1), 0)
        for name, value in (("num_groups", num_groups), ("group_topk", group_topk))
    )
    groups = groups if eligible else 0
    score = _member("score_function", score_function, ScoreFunction)
    scale = 1.0 if scale is None else number("scaling_factor", scale)
    return Router(count("topk", topk), score, bool(use_pre_softmax), groups, eligible, scale, **more)


def _choose(options: Router, logits: jax.Array, bias: Any) -> Results:
    return run_on_tokens(ROUTER, options, logits.ndim - 1, {"logits": logits, "bias": bias})


def _choose_forward(options: Router, logits: jax.Array, bias: Any) -> tuple[Results, Any]:
    results = _choose(options, first_order(logits), bias)
    return results, {"logits": logits, "routing_map": None if options.dense else results["routing_map"]}


def _choose_backward(options: Router, kept: Any, upstream: Results) -> tuple[jax.Array, None]:
    inputs = kept | {"grad": first_order(upstream["probs"])}
    return run_on_tokens(ROUTER_GRADIENT, options, kept["logits"].ndim - 1, inputs)["dlogits"], None


_route = jax.custom_vjp(_choose, nondiff_argnums=(0,))
_route.defvjp(_choose_forward, _choose_backward)


def route(options: Router, logits: jax.Array, expert_bias: Any = None) -> Results:
    """The results of `ROUTER` for logits[..., E]."""
    bias = (
        None
        if expert_bias is None or not jnp.size(expert_bias)
        else shaped("expert_bias", expert_bias, logits.shape[-1])
    )
    check_floats(logits=logits, expert_bias=bias)
    if bias is not None and options.score == "softmax":
        raise ValueError("expert_bias is given with softmax; accepted: None, or sigmoid or sqrtsoftplus")

    def apply(logits: jax.Array, bias: Any) -> Results:
        tokens = logits.shape[:-1]
        matrix = manual.vary(logits, manual.varying(bias)).reshape(*fold(tokens, ()), logits.shape[-1])
        return {name: x.reshape(*tokens, x.shape[-1]) for name, x in _route(options, matrix, bias).items()}

    names = ("probs", "routing_map", *["indices"] * options.indices)
    return on_any_mesh(apply, dict.fromkeys(names, PartitionSpec(*tuple(spec_of(logits))[:-1])), logits, bias)


def fused_topk_with_score_function(
    logits: jax.Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = -1,
    group_topk: int | None = -1,
    scaling_factor: float | None = 1.0,
    score_function: ScoreFunction | str = ScoreFunction.SOFTMAX,
    expert_bias: jax.Array | None = None,
    compute_aux_scores: bool = False,
    routing_map_format: RoutingMapFormat | str = RoutingMapFormat.BYTEMAP,
) -> tuple[jax.Array, jax.Array]:
    """For logits[..., E], each token's weights, which are zero for the experts not chosen, and the routing map.

    `expert_bias` takes part in the choice but not in the weights, and has no gradient. With `compute_aux_scores`, the
    first result is every expert's share of the scores, in FP32, and groups, the bias and the factor do not apply.
    """
    logits, packed = (
        jnp.asarray(logits),
        _member("routing_map_format", routing_map_format, RoutingMapFormat) != "bytemap",
    )
    if not logits.ndim:
        raise ValueError("logits has shape (); accepted: [..., experts]")
    options = router_of(topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor)
    if compute_aux_scores:
        options, expert_bias = Router(options.topk, options.score, dense=True), None
    results = route(options, logits, expert_bias)

    def pack(routing_map: jax.Array) -> jax.Array:
        bits = pack_bits(JAX, routing_map.reshape(math.prod(logits.shape[:-1]), logits.shape[-1]))
        return bits.reshape(*logits.shape[:-1], bits.shape[-1])

    routing_map = results["routing_map"]
    return results["probs"], on_any_mesh(pack, spec_of(routing_map), routing_map) if packed else routing_map


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _balance(options: Balance, probs: jax.Array, counts: jax.Array) -> jax.Array:
    return run(BALANCE, Balance(options.factor), probs=probs, counts=counts)["loss"]


def _balance_backward(options: Balance, counts: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
    return run(BALANCE_GRADIENT, options, upstream=first_order(grad), counts=counts)["dprobs"], None


_balance.defvjp(lambda options, probs, counts: (_balance(options, probs, counts), counts), _balance_backward)


def balance(probs: jax.Array, counts: jax.Array, topk: int, coeff: float, tokens: int) -> jax.Array:
    """The part that these rows of probabilities have in the loss of all `tokens`."""
    options = Balance(len(counts) * coeff / (topk * max(tokens, 1) ** 2), len(probs))
    return _balance(options, manual.vary(probs, manual.varying(counts)), counts)[0]


def fused_moe_aux_loss(probs: jax.Array, tokens_per_expert: jax.Array, topk: int, coeff: float) -> jax.Array:
    """E·coeff / (topk·T²) · Σ probs[t, e]·tokens_per_expert[e], a scalar. The counts have no gradient."""
    probs = shaped("probs", probs, "tokens", "experts")
    check_floats(probs=probs)
    counts = shaped("tokens_per_expert", tokens_per_expert, probs.shape[1]).astype(jnp.float32)
    loss = functools.partial(balance, topk=count("topk", topk), coeff=number("coeff", coeff), tokens=len(probs))
    return on_any_mesh(loss, PartitionSpec(), probs, counts)
