"""Group tokens by expert and bring them back: by the kernels, in plain JAX, and around an exchange between shards."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from tek.jax.checks import count, integers, shaped
from tek.jax.dense import check_floats
from tek.jax.exchange import Runs, Traffic, plan_traffic
from tek.jax.moves import Routes, merge, spread
from tek.jax.placement import on_any_mesh, spec_of
from tek.jax.quantize.tensor import static
from tek.jax.runner import run
from tek_kernels.permute import CHUNK_MAP, MASK_MAP, Layout
from tek_kernels.plan import MAX_DIM

__all__ = [
    "PureJaxPermState",
    "compute_ragged_all_to_all_params",
    "compute_reverse_ragged_all_to_all_params",
    "local_permute_after_a2a",
    "local_unpermute_before_a2a",
    "pure_jax_token_combine",
    "pure_jax_token_dispatch",
    "routing_map_to_selected_experts",
    "sort_chunks_by_index",
    "token_combine",
    "token_dispatch",
]

_WHOLE = PartitionSpec()


def _matrix(name: str, x: Any, rows: int | str = "tokens", cols: int | str = "columns") -> jax.Array:
    """[tokens, columns], from that or from [batch, sequence, columns]."""
    if x is not None and jnp.ndim(x) > 2:
        x = jnp.reshape(x, (math.prod(jnp.shape(x)[:-1]), jnp.shape(x)[-1]))
    return shaped(name, x, rows, cols)


def _columns(x: Any) -> PartitionSpec:
    """A move keeps the explicit mesh axes of the hidden dimension. Any token may go to any row."""
    return PartitionSpec(None, *tuple(spec_of(x))[-1:])


def token_dispatch(
    inp: jax.Array,
    routing_map: jax.Array,
    num_out_tokens: int,
    probs: jax.Array | None = None,
    align_size: int | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array | None, jax.Array]:
    """The rows in the order of their experts, their `probs`, `row_id_map`, `pad_offsets` and `tokens_per_expert`.

    With `align_size`, zeros pad each expert to a multiple of it, which `tokens_per_expert` counts. There are as many
    rows as the worst routing of `num_out_tokens` needs. Routes beyond the last row are dropped.
    """
    align = 1 if align_size is None else count("align_size", align_size)

    def dispatch(inp: Any, routing_map: Any, probs: Any) -> Any:
        x = _matrix("inp", inp)
        routing = _matrix("routing_map", routing_map, len(x), "experts")
        probs = None if probs is None else _matrix("probs", probs, *routing.shape)
        check_floats(inp=x, probs=probs)
        rows = (count("num_out_tokens", num_out_tokens, 0) + routing.shape[1] * (align - 1)) // align * align
        found = run(MASK_MAP, Layout(rows, align), routing=routing if routing.dtype == jnp.int32 else routing != 0)
        routes = Routes(found["row_id_map"], None if align_size is None else found["pad_offsets"])
        return *spread("mask", x, routes, found["used"], probs), *routes, found["counts"] + -found["counts"] % align

    specs = _columns(inp), None if probs is None else _WHOLE, _WHOLE, None if align_size is None else _WHOLE, _WHOLE
    return on_any_mesh(dispatch, specs, inp, routing_map, probs)


def token_combine(
    inp: jax.Array, row_id_map: jax.Array, merging_probs: jax.Array | None = None, pad_offsets: jax.Array | None = None
) -> jax.Array:
    """[tokens, H]: the sum of each token's rows, weighted by `merging_probs`. Rows of padding are never read."""

    def combine(inp: Any, row_id_map: Any, probs: Any, offsets: Any) -> jax.Array:
        rows, row_id_map = _matrix("inp", inp), integers("row_id_map", row_id_map, "tokens", "2·experts + 1")
        tokens, experts = len(row_id_map), row_id_map.shape[1] // 2
        probs = None if probs is None else _matrix("merging_probs", probs, tokens, experts)
        check_floats(inp=rows, merging_probs=probs)
        routes = Routes(row_id_map, None if offsets is None else integers("pad_offsets", offsets, experts))
        return merge("mask", rows, routes, probs)

    return on_any_mesh(combine, _columns(inp), inp, row_id_map, merging_probs, pad_offsets)


def sort_chunks_by_index(
    inp: jax.Array, split_sizes: jax.Array, sorted_indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rows with chunk `sorted_indices[j]` in place j, and where each row went. Rows of no chunk become zeros."""

    def sort(inp: Any, sizes: Any, order: Any) -> tuple[jax.Array, jax.Array]:
        x, sizes = _matrix("inp", inp), integers("split_sizes", sizes, "chunks")
        check_floats(inp=x)
        found = run(CHUNK_MAP, Layout(len(x)), sizes=sizes, order=integers("sorted_indices", order, len(sizes)))
        return spread("index", x, Routes(found["row_id_map"]), found["used"])[0], found["row_id_map"][0]

    return on_any_mesh(sort, (_columns(inp), _WHOLE), inp, split_sizes, sorted_indices)


def routing_map_to_selected_experts(
    sparse_probs: jax.Array, routing_map: jax.Array, topk: int
) -> tuple[jax.Array, jax.Array]:
    """[..., topk] experts in ascending order, and their weights. A token with fewer starts with weights of zero."""
    probs = jnp.asarray(sparse_probs)
    routed = shaped("routing_map", routing_map, *probs.shape) != 0
    if not probs.ndim or count("topk", topk) > probs.shape[-1]:
        raise ValueError(f"topk is {topk}; accepted: at most the last dimension of sparse_probs, {probs.shape}")
    experts = jnp.argsort(routed, stable=True)[..., -topk:].astype(jnp.int32)
    return experts, jnp.take_along_axis(jnp.where(routed, probs, 0), experts, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PureJaxPermState:
    """For each row, the number of its route. Numbers from `num_real_tokens` on are padding, or dropped routes."""

    sorted_indices: jax.Array
    num_real_tokens: int = static()
    padding_size: int = static()


def pure_jax_token_dispatch(
    inputs: jax.Array,
    selected_experts: jax.Array,
    num_experts: int,
    num_experts_per_tok: int,
    align_size: int = 0,
    roll_to_expert_id: int | jax.Array | None = None,
) -> tuple[jax.Array, PureJaxPermState, jax.Array]:
    """`token_dispatch` by sorting, with no kernel: the rows, the state for the way back, and the padded group sizes.

    The expert `roll_to_expert_id` comes first. A route to a number that is no expert's, such as -1, is dropped.
    """
    x, experts, topk = (
        _matrix("inputs", inputs),
        count("num_experts", num_experts),
        count("num_experts_per_tok", num_experts_per_tok),
    )
    ids = integers("selected_experts", _matrix("selected_experts", selected_experts), len(x), topk).reshape(-1)
    align, first = count("align_size", align_size, 0) or 1, 0 if roll_to_expert_id is None else roll_to_expert_id
    ids = jnp.where((ids >= 0) & (ids < experts), (ids - first) % experts, experts)
    sizes, routes, spare = jnp.bincount(ids, length=experts).astype(jnp.int32), len(ids), experts * (align - 1)
    padding = jnp.where(jnp.arange(align - 1)[None] < (-sizes % align)[:, None], jnp.arange(experts)[:, None], experts)
    ids = jnp.concatenate([ids, padding.reshape(-1).astype(ids.dtype)])
    order = jnp.argsort(ids, stable=True).astype(jnp.int32)
    order = jnp.where(ids[order] < experts, order, routes + spare)
    rows = jnp.pad(x, ((0, 1), (0, 0)))[jnp.minimum(order // topk, len(x))]
    return rows, PureJaxPermState(order, routes, spare), sizes + -sizes % align


def pure_jax_token_combine(
    expert_outputs: jax.Array,
    perm_state: PureJaxPermState,
    routing_weights: jax.Array,
    num_experts_per_tok: int,
    batch_size: int,
    sequence_length: int,
) -> jax.Array:
    """[batch, sequence, H]: the weighted sum of each token's rows."""
    if not isinstance(perm_state, PureJaxPermState):
        raise TypeError(f"perm_state is {perm_state!r}; accepted: the state that pure_jax_token_dispatch gave")
    order, routes = perm_state.sorted_indices, perm_state.num_real_tokens
    rows, shape = (
        shaped("expert_outputs", expert_outputs, len(order), "hidden"),
        (batch_size, sequence_length, num_experts_per_tok),
    )
    if not math.prod(shape) == routes == jnp.size(routing_weights):
        raise ValueError(
            f"batch_size, sequence_length and num_experts_per_tok are {shape}, and routing_weights has shape "
            f"{jnp.shape(routing_weights)}; accepted: {routes} routes in each"
        )
    places = jnp.full(routes, len(rows), jnp.int32).at[order].set(jnp.arange(len(rows), dtype=jnp.int32), mode="drop")
    by_route = jnp.pad(rows, ((0, 1), (0, 0)))[places].reshape(*shape, rows.shape[1]).astype(jnp.float32)
    return (by_route * jnp.reshape(routing_weights, (*shape, 1)).astype(jnp.float32)).sum(2).astype(rows.dtype)


def _by_shard(counts: Any, shards: int) -> jax.Array:
    """[sender, receiver, local expert]."""
    counts = integers("all_shards_tokens_per_expert", counts, count("num_expert_shards", shards), "experts")
    if counts.shape[1] % shards:
        raise ValueError(f"num_expert_shards is {shards}; accepted: a divisor of the {counts.shape[1]} experts")
    return counts.reshape(shards, shards, -1)


def _traffic(counts: Any, shard: Any, shards: int) -> Traffic:
    return plan_traffic(_by_shard(counts, shards).sum(2, jnp.int32), jnp.asarray(shard), MAX_DIM)


def compute_ragged_all_to_all_params(
    all_shards_tokens_per_expert: jax.Array, shard_id: int | jax.Array, num_expert_shards: int
) -> Runs:
    """The four vectors of `jax.lax.ragged_all_to_all` that send rows, sorted by expert, to their experts' shards."""
    return _traffic(all_shards_tokens_per_expert, shard_id, num_expert_shards).out


def compute_reverse_ragged_all_to_all_params(
    all_shards_tokens_per_expert: jax.Array, shard_id: int | jax.Array, num_expert_shards: int
) -> Runs:
    """Those that send the rows back to where they were."""
    return _traffic(all_shards_tokens_per_expert, shard_id, num_expert_shards).back


def local_permute_after_a2a(
    x_recv: jax.Array, all_shards_tokens_per_expert: jax.Array, shard_id: int | jax.Array, num_expert_shards: int
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Received rows, which lie by sender, in the order of the local experts; their sizes; and the state to undo it."""
    sizes = lax.dynamic_index_in_dim(_by_shard(all_shards_tokens_per_expert, num_expert_shards), shard_id, 1, False)
    order = jnp.arange(sizes.size, dtype=jnp.int32).reshape(sizes.shape).T
    rows, row_id_map = sort_chunks_by_index(x_recv, sizes.reshape(-1), order.reshape(-1))
    return rows, sizes.sum(0, jnp.int32), {"row_id_map": row_id_map}


def local_unpermute_before_a2a(expert_outputs: jax.Array, state: dict[str, jax.Array]) -> jax.Array:
    """The rows by sender again."""
    if not isinstance(state, dict) or "row_id_map" not in state:
        raise TypeError(f"state is {state!r}; accepted: the state that local_permute_after_a2a gave")
    rows = shaped("expert_outputs", expert_outputs, len(state["row_id_map"]), "hidden")
    return merge("index", rows, Routes(state["row_id_map"][None]))
