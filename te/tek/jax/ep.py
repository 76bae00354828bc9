"""Expert parallelism: send tokens to the shards that hold their experts, and bring the results back.

A *rank* is one place along the data-parallel axes and the expert axis. Any other mesh axis repeats the ranks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax import sharding
from tek.jax.checks import count, integers, shaped
from tek.jax.dense import check_floats
from tek.jax.exchange import Axes, Runs, exchange, plan_traffic
from tek.jax.moves import Routes, merge, spread
from tek.jax.placement import on_any_mesh
from tek.jax.private import legacy_mesh
from tek.jax.quantize.tensor import static
from tek.jax.runner import run
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.permute import INDEX_MAP, Layout

__all__ = ["EpLayerConfig", "ep_bootstrap", "ep_combine", "ep_dispatch", "ep_finalize"]


class Ranks(NamedTuple):
    """The mesh axes that divide the tokens. The `expert` ones divide the experts too."""

    data: Axes
    expert: Axes

    @classmethod
    def of(cls, data: sharding.MeshAxis, expert: sharding.MeshAxis) -> "Ranks":
        """With no mesh, there is one rank."""
        names, inner = sharding.get_all_mesh_axes(), sharding.axis_names(expert)
        if not names:
            return cls((), ())
        ranks = cls(tuple(name for name in sharding.axis_names(data) if name not in inner), inner)
        for label, axes in zip(("data_parallelism_axes", "ep_axis"), ranks, strict=True):
            if not set(axes) <= set(names):
                raise ValueError(f"{label} is {axes}; accepted: among the mesh's axes {names}")
        if len({name in sharding.active_mesh().manual_axes for name in ranks.axes}) > 1:
            raise ValueError(f"the axes {ranks.axes} are partly manual; accepted: a shard_map over all or none of them")
        return ranks

    @property
    def axes(self) -> Axes:
        return self.data + self.expert

    @property
    def size(self) -> int:
        return sharding.get_mesh_axis_size(self.axes)

    @property
    def expert_size(self) -> int:
        return sharding.get_mesh_axis_size(self.expert)

    @property
    def inside(self) -> bool:
        """Whether the caller is one rank already: on one device, or in a `shard_map` of its own."""
        return set(self.axes) <= set(sharding.active_mesh().manual_axes)

    @property
    def visible(self) -> int:
        """How many ranks' tokens the caller's arrays hold."""
        return 1 if self.inside else self.size

    def local_experts(self, experts: int) -> int:
        if count("num_experts", experts) % self.expert_size:
            raise ValueError(f"num_experts is {experts}; accepted: a multiple of the expert axis, {self.expert_size}")
        return experts // self.expert_size

    def each(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """The function on each rank's part of its arguments."""
        if self.inside:
            return function
        mesh = sharding.active_mesh()
        place: dict[str, Any] = {"mesh": legacy_mesh()} if jax.sharding.get_abstract_mesh().empty else {}
        names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
        return jax.jit(jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=names, **place))


class _Settings(NamedTuple):
    num_experts: int
    max_tokens_per_rank: int
    recv_capacity_per_rank: int
    hidden_dim: int
    token_bytes: int
    drop_on_overflow: bool


# A JAX context, so that `jit` traces again after another bootstrap.
_group: Any = jax.make_user_context(None)


def overflow_fill() -> float:
    """What a route that did not fit brings back. Nothing on the device can raise, so by default it is NaN."""
    return 0.0 if _group.value and _group.value[1].drop_on_overflow else math.nan


def _check_agreement(settings: _Settings) -> None:
    with jax.set_mesh(None):  # it makes a mesh of its own
        everyone = multihost_utils.process_allgather(np.array(settings, np.int32))
    for name, values in zip(settings._fields, everyone.T.tolist(), strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"{name} is {values} in the processes; accepted: the same in all")


def ep_bootstrap(
    world_size: int,
    rank: int,
    num_experts: int,
    max_tokens_per_rank: int,
    recv_capacity_per_rank: int,
    hidden_dim: int,
    max_token_dtype: Any = jnp.bfloat16,
    max_num_sms: int = 0,
    drop_on_overflow: bool = False,
) -> None:
    """Take the ranks from the active mesh and `MeshResource`, and set the limits of every later dispatch.

    `world_size` and `rank` count the mesh's devices, or the processes. A later call replaces an earlier one.
    `max_num_sms` is a hint, which XLA's collectives do not take.
    """
    roles, worlds = sharding.global_mesh_resource(), sorted({sharding.get_num_devices_in_mesh(), jax.process_count()})
    if count("world_size", world_size) > 1 and not sharding.is_mesh_available():
        raise ValueError(f"world_size is {world_size} and no mesh is active; accepted: 1, or a call under jax.set_mesh")
    if sharding.is_mesh_available() and roles.ep_resource is None:
        raise ValueError("ep_resource is None; accepted: a MeshResource that names the mesh's expert axis")
    if world_size not in worlds:
        raise ValueError(f"world_size is {world_size}; accepted: the active mesh's devices or the processes, {worlds}")
    if count("rank", rank, 0) >= world_size:
        raise ValueError(f"rank is {rank}; accepted: 0 to {world_size - 1}")
    if (dtype := jnp.dtype(max_token_dtype)).name not in FLOAT_MAX:
        raise TypeError(f"max_token_dtype is {dtype}; accepted: {', '.join(FLOAT_MAX)}")
    count("max_num_sms", max_num_sms, 0)
    sizes = num_experts, max_tokens_per_rank, recv_capacity_per_rank, hidden_dim
    settings = _Settings._make([*map(count, _Settings._fields, sizes), dtype.itemsize, bool(drop_on_overflow)])
    if jax.distributed.is_initialized():
        _check_agreement(settings)
    ranks = Ranks.of(sharding.axis_names(roles.dp_resource, roles.fsdp_resource), roles.ep_resource)
    ranks.local_experts(num_experts)
    _group.set_global((ranks, settings))


def ep_finalize() -> None:
    """Forget the bootstrap, if there was one."""
    _group.set_global(None)


def check_bootstrap(ep_size: int, **sizes: int) -> None:
    """Refuse sizes other than those of the last bootstrap, under its mesh."""
    ranks, settings = _bootstrapped()
    known = settings._asdict() | {"ep_size": ranks.expert_size}
    for name, size in (sizes | {"ep_size": ep_size}).items():
        if size != known[name]:
            raise ValueError(f"{name} is {size!r}; accepted: {known[name]}, as at ep_bootstrap")


def _bootstrapped() -> tuple[Ranks, _Settings]:
    if _group.value is None:
        raise RuntimeError("expert parallelism is not set up; accepted: a call of ep_bootstrap first")
    ranks, settings = _group.value
    if not set(ranks.axes) <= set(names := sharding.get_all_mesh_axes()):
        raise ValueError(f"the active mesh has the axes {names}; accepted: ep_bootstrap's, with {ranks.axes}")
    return Ranks.of(*ranks), settings


@dataclass(frozen=True)
class EpLayerConfig:
    """The routes of a token, and the multiple of rows that each expert's are padded to with zeros."""

    top_k: int
    dispatch_output_per_expert_alignment: int = 0

    def __post_init__(self) -> None:
        count("top_k", self.top_k)
        count("dispatch_output_per_expert_alignment", self.dispatch_output_per_expert_alignment, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EpHandle:
    """The way back from one dispatch. Each array's first dimension is the rank."""

    row_id_map: jax.Array
    out: Runs
    back: Runs
    capacity: int = static()


def _check_config(cfg: Any) -> None:
    if not isinstance(cfg, EpLayerConfig):
        raise TypeError(f"cfg is {cfg!r}; accepted: an EpLayerConfig")


def gathered(counts: jax.Array, ranks: Ranks) -> tuple[jax.Array, Any]:
    """The counts of all ranks along the expert axis, and this one's place among them."""
    return (lax.all_gather(counts, ranks.expert), lax.axis_index(ranks.expert)) if ranks.expert else (counts[None], 0)


def ep_dispatch(
    cfg: EpLayerConfig, topk_idx: jax.Array, tokens: jax.Array, topk_weights: jax.Array, recv_capacity_per_rank: int
) -> tuple[jax.Array, jax.Array, EpHandle, jax.Array, jax.Array]:
    """Send tokens[..., H] to the experts topk_idx[..., k]. A number that is no expert's, such as -1, sends nothing.

    With R ranks, L local experts and the capacity C, the results are the rows [R, C, H] in the order of their experts,
    their weights [R, C], the handle, each expert's rows [R, L], and the capacity [R, 1] that would have held them all.
    """
    _check_config(cfg)
    (ranks, settings), capacity = _bootstrapped(), count("recv_capacity_per_rank", recv_capacity_per_rank)
    lead, experts = jnp.shape(tokens)[:-1], settings.num_experts
    tokens, total = shaped("tokens", tokens, *lead, settings.hidden_dim), math.prod(lead)
    ids, weights = (
        integers("topk_idx", topk_idx, *lead, cfg.top_k),
        shaped("topk_weights", topk_weights, *lead, cfg.top_k),
    )
    check_floats(tokens=tokens, topk_weights=weights)
    if tokens.dtype.itemsize > settings.token_bytes:
        raise TypeError(f"tokens has type {tokens.dtype}; accepted: none wider than ep_bootstrap's max_token_dtype")
    if capacity > settings.recv_capacity_per_rank:
        raise ValueError(f"recv_capacity_per_rank is {capacity}; accepted: up to {settings.recv_capacity_per_rank}")
    if total % ranks.visible or total // ranks.visible > settings.max_tokens_per_rank:
        raise ValueError(
            f"tokens has shape {tokens.shape}; accepted: the same number of tokens, up to "
            f"{settings.max_tokens_per_rank}, for each of {ranks.visible} ranks"
        )

    def on_rank(x: jax.Array, ids: jax.Array, weights: jax.Array) -> Any:
        ids = jnp.where(ids < experts, ids, -1)
        found = run(INDEX_MAP, Layout(ids.size), routing=ids)
        counts = (ids.reshape(-1, 1) == jnp.arange(experts)[None]).sum(0, jnp.int32)
        traffic = plan_traffic(*gathered(counts, ranks), capacity, cfg.dispatch_output_per_expert_alignment or 1)
        sent = spread("index", x, Routes(found["row_id_map"]), found["used"], weights)
        received = (exchange(rows, traffic.out, traffic.back, ranks.expert, capacity) for rows in sent)
        handle = EpHandle(found["row_id_map"], traffic.out, traffic.back, capacity)
        return jax.tree.map(lambda x: x[None], (*received, handle, traffic.sizes, traffic.wanted[None]))

    def dispatch(*arrays: jax.Array) -> Any:
        return ranks.each(on_rank, own, own)(*(x.reshape(total, x.shape[-1]) for x in arrays))

    own = PartitionSpec(ranks.axes or None)
    runs: Any = Runs._make([own] * 4)
    specs = own, own, EpHandle(own, runs, runs, capacity), own, own  # type: ignore[arg-type]
    return on_any_mesh(dispatch, _explicit(specs), tokens, ids, weights)


def _explicit(specs: Any) -> Any:
    """What types say of some shardings: their explicit axes."""
    named = sharding.active_mesh().explicit_axes

    def kept(entry: Any) -> Any:
        return tuple(name for name in sharding.axis_names(entry) if name in named) or None

    return jax.tree.map(lambda spec: PartitionSpec(*map(kept, spec)), specs)


def ep_combine(
    cfg: EpLayerConfig,
    handle_mem: EpHandle,
    token_counts: jax.Array,
    expert_out: jax.Array,
    num_local_tokens: int | Sequence[int],
    out_sharding: Any = None,
) -> jax.Array:
    """Bring expert_out[R, C, H] back, and sum each token's rows. Multiply by the received weights first.

    `num_local_tokens` is the result's leading size or sizes, for all ranks or for one. `out_sharding` has mesh axes.
    """
    _check_config(cfg)
    ranks, settings = _bootstrapped()
    if not isinstance(handle_mem, EpHandle) or handle_mem.row_id_map.shape[:2] != (ranks.visible, cfg.top_k):
        raise TypeError(f"handle_mem is {handle_mem!r:.200}; accepted: the handle that ep_dispatch gave for this cfg")
    integers("token_counts", token_counts, ranks.visible, ranks.local_experts(settings.num_experts))
    # XLA's ragged collective checks no offset, so with fewer rows it would read and write past them.
    rows = shaped("expert_out", expert_out, ranks.visible, handle_mem.capacity, "hidden")
    check_floats(expert_out=rows)
    each = handle_mem.row_id_map.shape[2]
    given = num_local_tokens if isinstance(num_local_tokens, Sequence) else (num_local_tokens,)
    lead = [count("num_local_tokens", size, 0) for size in given]
    if not lead or math.prod(lead) not in (each, each * ranks.visible):
        raise ValueError(f"num_local_tokens is {num_local_tokens}; accepted: {each * ranks.visible} or {each} in all")
    lead[0] *= ranks.visible if math.prod(lead) == each else 1

    def on_rank(rows: jax.Array, handle: EpHandle) -> jax.Array:
        way = jax.tree.map(lambda x: x[0], handle)
        returned = exchange(rows[0], way.back, way.out, ranks.expert, way.row_id_map.size, fill)
        return merge("index", returned, Routes(way.row_id_map))

    def combine(rows: jax.Array, handle: EpHandle) -> jax.Array:
        return ranks.each(on_rank, own, own)(rows, handle).reshape(*lead, rows.shape[2])

    own, fill = PartitionSpec(ranks.axes or None), overflow_fill()
    spec = _explicit(own) if lead[0] % ranks.visible == 0 else PartitionSpec()
    y = on_any_mesh(combine, spec, rows, handle_mem)
    wanted = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    return y if wanted is None else sharding.with_sharding_constraint(y, PartitionSpec(*wanted))
