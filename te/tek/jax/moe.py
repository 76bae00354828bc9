"""A whole mixture of experts: route, dispatch, the experts' gated MLPs, and combine; on one device or across a mesh."""

import functools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from tek.jax import grouped, sharding
from tek.jax.activation import activation, kernel_of, parts_of
from tek.jax.checks import count, number, shaped
from tek.jax.dense import check_floats, grouped_quantizers
from tek.jax.ep import Ranks, check_bootstrap, gathered, overflow_fill
from tek.jax.exchange import exchange, plan_traffic
from tek.jax.moves import Routes, merge, spread
from tek.jax.placement import on_any_mesh, spec_of
from tek.jax.quantize.quantizer import QuantizerSet, noop_quantizer_set
from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.router import ScoreFunction, balance, route, router_of
from tek.jax.runner import run
from tek_kernels.permute import MASK_MAP, Layout
from tek_kernels.plan import round_up
from tek_kernels.router import Router

__all__ = ["get_moe_recv_capacity_per_rank", "moe", "record_ep_bootstrap_signature_for_moe"]

_ALIGN_SIZE = 128


def get_moe_recv_capacity_per_rank(
    *,
    num_experts: int,
    num_experts_per_tok: int,
    max_tokens_per_rank: int,
    ep_size: int,
    recv_capacity_factor: float | None = None,
    alignment: int = _ALIGN_SIZE,
) -> int:
    """The rows that a rank needs for any routing, with each expert's padded to `alignment`.

    With a factor, it is that many times what an even routing needs, but no more than the worst case.
    """
    local, left = divmod(count("num_experts", num_experts), count("ep_size", ep_size))
    if left:
        raise ValueError(f"num_experts is {num_experts}; accepted: a multiple of ep_size, {ep_size}")
    topk, align = count("num_experts_per_tok", num_experts_per_tok), count("alignment", alignment)
    tokens = ep_size * count("max_tokens_per_rank", max_tokens_per_rank)
    routes = tokens * min(topk, local)
    worst = min(round_up(routes + (align - 1) * min(local, routes), align), local * round_up(tokens, align))
    if recv_capacity_factor is None:
        return worst
    if number("recv_capacity_factor", recv_capacity_factor) < 1:
        raise ValueError(f"recv_capacity_factor is {recv_capacity_factor}; accepted: at least 1, or None")
    even = local * round_up(-(-tokens * topk // num_experts), align)
    return min(round_up(math.ceil(even * recv_capacity_factor), align), worst)


def record_ep_bootstrap_signature_for_moe(
    num_experts: int, max_tokens_per_rank: int, recv_capacity_per_rank: int, hidden_dim: int, ep_size: int
) -> None:
    """MaxText calls this after `ep_bootstrap`, which has kept the sizes already. So they are only compared."""
    check_bootstrap(
        ep_size,
        num_experts=num_experts,
        max_tokens_per_rank=max_tokens_per_rank,
        recv_capacity_per_rank=recv_capacity_per_rank,
        hidden_dim=hidden_dim,
    )


class _Experts(NamedTuple):
    """What the expert axis divides."""

    wi: jax.Array
    wo: jax.Array
    wi_bias: jax.Array | None
    wo_bias: jax.Array | None
    sets: tuple[QuantizerSet, ...]


class _Block(NamedTuple):
    """The block as one rank runs it."""

    ranks: Ranks
    router: Router
    gate: Any  # the activation's name or function
    tokens: int  # of all ranks, without padding
    coeff: float
    early: bool
    capacity: int | None
    fill: float

    def _mlp(self, x: jax.Array, sizes: jax.Array, probs: Any, experts: _Experts) -> jax.Array:
        wi, wo, wi_bias, wo_bias, sets = experts
        sets, parts = tuple(grouped.regrouped(q, len(wi)) for q in sets), parts_of((self.gate, "linear"))
        first, second = (
            grouped.layer_of(x, kernel, bias, sizes, q, self.ranks.expert)
            for kernel, bias, q in ((wi, wi_bias, sets[0]), (wo, wo_bias, sets[1]))
        )
        operands = {"x": x, "kernel": wi, "bias": wi_bias}
        if kind := kernel_of(parts, None):
            operands |= {"probs": probs, "second_kernel": wo, "second_bias": wo_bias}
            return grouped.apply(grouped.Chain(first, kind, second), operands, sizes, sets)
        hidden = checkpoint_name(grouped.apply(grouped.Chain(first), operands, sizes, sets[:1]), "ffn1")
        hidden = activation(hidden.reshape(len(x), 2, wo.shape[1]), parts)
        hidden = hidden if probs is None else (hidden.astype(probs.dtype) * probs[:, None]).astype(x.dtype)
        return grouped.apply(grouped.Chain(second), {"x": hidden, "kernel": wo, "bias": wo_bias}, sizes, sets[1:])

    def _at_experts(self, sent: tuple[jax.Array, Any], counts: jax.Array, experts: _Experts) -> tuple[jax.Array, Any]:
        """Each row's result, and the capacity that this rank needed."""
        ranks, routes = self.ranks, len(sent[0])
        worst = ranks.expert_size * routes // self.router.topk * min(self.router.topk, len(experts.wi))
        capacity = min(self.capacity or worst, worst)
        if ranks.expert_size == 1 and capacity == worst:
            return self._mlp(sent[0], counts, sent[1], experts), counts.sum(dtype=jnp.int32)
        out, back, sizes, wanted = plan_traffic(*gathered(counts, ranks), capacity)
        rows, probs = (None if x is None else exchange(x, out, back, ranks.expert, capacity) for x in sent)
        assert rows is not None
        return exchange(self._mlp(rows, sizes, probs, experts), back, out, ranks.expert, routes, self.fill), wanted

    def _loss(self, logits: jax.Array, real: Any, counts: jax.Array) -> jax.Array:
        scores = route(Router(self.router.topk, self.router.score, dense=True), logits)["probs"]
        scores, axes = scores if real is None else jnp.where(real, scores, 0), self.ranks.axes
        counts = lax.psum(counts, axes).astype(jnp.float32)
        return lax.psum(balance(scores, counts, self.router.topk, self.coeff, self.tokens), axes)

    def __call__(self, x: jax.Array, real: Any, gate: jax.Array, bias: Any, experts: _Experts) -> tuple[Any, ...]:
        """`real` marks the rows of x that are tokens, where some are padding."""
        logits = jnp.dot(x, gate.astype(x.dtype), preferred_element_type=jnp.float32)
        chosen = route(self.router, logits, bias)
        routing = chosen["routing_map"] if real is None else chosen["routing_map"] & real
        found = run(MASK_MAP, Layout(len(x) * self.router.topk), routing=routing)
        routes, probs = Routes(found["row_id_map"]), chosen["probs"]
        sent = spread("mask", x, routes, found["used"], probs if self.early else None)
        rows, wanted = self._at_experts(sent, found["counts"], experts)
        y = merge("mask", checkpoint_name(rows, "ffn2"), routes, None if self.early else probs)
        return y, self._loss(logits, real, found["counts"]) if self.coeff else None, wanted.reshape(1, 1)


def _across(block: _Block, x: jax.Array, gate: jax.Array, bias: Any, experts: _Experts) -> tuple[Any, ...]:
    """Each rank takes an equal run of the tokens, the last ones padded."""
    ranks, tokens, whole = block.ranks, math.prod(x.shape[:-1]), PartitionSpec()
    rows, real = x.reshape(tokens, x.shape[-1]), None
    spare = -tokens % ranks.visible
    if not tokens and not ranks.inside:
        spare = ranks.visible  # Shardy crashes in JAX 0.11.2 on a `shard_map` of this block with empty rows
    if spare:
        rows, real = jnp.pad(rows, ((0, spare), (0, 0))), jnp.arange(tokens + spare)[:, None] < tokens
    own, held = PartitionSpec(ranks.axes or None), PartitionSpec(ranks.expert or None)
    specs = jax.tree.map(lambda leaf: held if jnp.issubdtype(leaf.dtype, jnp.floating) else whole, experts)
    each = ranks.each(lambda *arrays: block(*arrays), (own, own, whole, whole, specs), (own, whole, own))
    y, loss, wanted = each(rows, real, gate, bias, experts)
    return y[:tokens].reshape(x.shape), loss, wanted


def _placed(x: jax.Array, names: LogicalAxes) -> jax.Array:
    """Constrain the dimensions whose names resolve. The default names have a meaning only under Flax's rules."""
    linen, known = sys.modules.get("flax.linen"), {None, *sharding.get_sharding_map_logic_axis_to_mesh_axis()}
    if names and len(names) == x.ndim and not (linen and linen.get_logical_axis_rules()):
        names = [name if name in known else None for name in names]
    if not any(spec := sharding.resolve_logical_axes(names, x.ndim) or ()):
        return x
    return sharding.with_sharding_constraint(x, PartitionSpec(*(axes or PartitionSpec.UNCONSTRAINED for axes in spec)))


def _checked_experts(groups: int, hidden: int, wi: Any, wo: Any, biases: tuple[Any, ...], sets: Any) -> _Experts:
    wo = shaped("wo", wo, groups, "intermediate", hidden)
    wi, names = shaped("wi", wi, groups, hidden, 2 * wo.shape[1]), ("wi_0_bias", "wi_1_bias", "wo_bias")
    given = zip(names, biases, (wo.shape[1], wo.shape[1], hidden), strict=True)
    found = {name: shaped(name, bias, groups, width) for name, bias, width in given if bias is not None}
    check_floats(wi=wi, wo=wo, **found)
    if not isinstance(sets, tuple | list) or len(sets) != 2:
        raise TypeError(f"quantizer_sets is {sets!r:.200}; accepted: two QuantizerSets, for wi and for wo")
    some = found.get(names[0], found.get(names[1]))
    wi_bias = (
        None if some is None else jnp.concatenate([found.get(name, jnp.zeros_like(some)) for name in names[:2]], 1)
    )
    return _Experts(wi, wo, wi_bias, found.get(names[2]), tuple(grouped_quantizers(q, groups) for q in sets))


def moe(
    x: jax.Array,
    gate_kernel: jax.Array,
    wi: jax.Array,
    wo: jax.Array,
    wi_0_bias: jax.Array | None = None,
    wi_1_bias: jax.Array | None = None,
    wo_bias: jax.Array | None = None,
    expert_bias: jax.Array | None = None,
    *,
    num_experts: int,
    num_experts_per_tok: int,
    activation_type: str = "silu",
    score_function: ScoreFunction | str = "softmax",
    use_pre_softmax: bool = False,
    num_groups: int | None = None,
    group_topk: int | None = None,
    scaling_factor: float = 1.0,
    aux_loss_coeff: float = 0.0,
    apply_topk_weights_early: bool = False,
    quantizer_sets: tuple[QuantizerSet, QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
    ep_axis: sharding.MeshAxis,
    data_parallelism_axes: tuple[str, ...] = (),
    input_axes: LogicalAxes = (),
    gate_kernel_axes: LogicalAxes = (),
    wi_kernel_axes: LogicalAxes = ("exp", "embed", "mlp"),
    wo_kernel_axes: LogicalAxes = ("exp", "mlp", "embed"),
    dtype: Any = jnp.float32,
    recv_capacity_per_rank: int | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """The output, like x[..., H]; the balance loss in `dtype`, or None; and the rows [ranks, 1] sent to each rank.

    `gate_kernel` is [H, E], `wi` [E, H, 2F] with the activated half first, and `wo` [E, F, H]. By default a rank has
    room for any routing. A smaller `recv_capacity_per_rank` has overflowed where the third result exceeds it.
    """
    ranks = Ranks.of(data_parallelism_axes, ep_axis)
    local, x = ranks.local_experts(num_experts), shaped("x", x, *jnp.shape(x)[:-1], "hidden")
    gate = _placed(shaped("gate_kernel", gate_kernel, x.shape[-1], num_experts), gate_kernel_axes)
    check_floats(x=x, gate_kernel=gate)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype is {dtype!r}; accepted: a floating-point type")
    router = router_of(num_experts_per_tok, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor)
    capacity = None if recv_capacity_per_rank is None else count("recv_capacity_per_rank", recv_capacity_per_rank)
    biases = wi_0_bias, wi_1_bias, wo_bias
    experts = _checked_experts(local if ranks.inside else num_experts, x.shape[-1], wi, wo, biases, quantizer_sets)
    experts = experts._replace(wi=_placed(experts.wi, wi_kernel_axes), wo=_placed(experts.wo, wo_kernel_axes))
    x, tokens = _placed(x, input_axes), math.prod(x.shape[:-1]) * ranks.size // ranks.visible
    early = bool(apply_topk_weights_early) and wo_bias is None  # the weights multiply that bias too
    coeff = number("aux_loss_coeff", aux_loss_coeff)
    block = _Block(ranks, router, activation_type, tokens, coeff, early, capacity, overflow_fill())
    specs = spec_of(x), PartitionSpec() if coeff else None, PartitionSpec()
    y, loss, wanted = on_any_mesh(functools.partial(_across, block), specs, x, gate, expert_bias, experts)
    return _placed(y, input_axes), None if loss is None else loss.astype(dtype), wanted
