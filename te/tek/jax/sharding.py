"""Which mesh axis plays which parallel role, and sharding constraints by logical names."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax.private import legacy_mesh

MeshAxis = str | tuple[str, ...] | None

BATCH_AXES = "nvte_batch"
SEQLEN_AXES = "nvte_seqlen"
SEQLEN_TP_AXES = "nvte_seqlen_tp"
SEQLEN_CP_AXES = "nvte_seqlen_cp"
#: Between blocks, where context and sequence parallelism both divide the sequence. TE has no name for that.
SEQLEN_CP_TP_AXES = "tek_seqlen_cp_tp"
HEAD_AXES = "nvte_head"
HIDDEN_AXES = "nvte_hidden"
HIDDEN_TP_AXES = "nvte_hidden_tp"
JOINED_AXES = "nvte_joined"
W_NO_SHARD_AXES = "nvte_w_no_shard"
W_FSDP_AXES = "nvte_w_fsdp"
W_TP_AXES = "nvte_w_tp"
W_JOINED_AXES = "nvte_w_joined"


@dataclass
class MeshResource:
    """The mesh axis, or tuple of axes, of data, tensor, tensor-and-sequence, FSDP, pipeline, context and expert
    parallelism.
    """

    dp_resource: MeshAxis = None
    tp_resource: MeshAxis = None
    tpsp_resource: MeshAxis = None
    fsdp_resource: MeshAxis = None
    pp_resource: MeshAxis = None
    cp_resource: MeshAxis = None
    ep_resource: MeshAxis = None


_state = threading.local()
# `jit`, `remat` and `scan` key their traces by a JAX context, so none reuses the constraints of other roles.
_roles = jax.make_user_context(())


@contextlib.contextmanager
def global_shard_guard(resource: MeshResource | None) -> Iterator[None]:
    """Install a `MeshResource` for this thread."""
    if not isinstance(resource, MeshResource | None):
        raise TypeError(f"mesh_resource is {resource!r}; accepted: a MeshResource or None")
    roles = {role: axes for role, axes in vars(resource or MeshResource()).items() if axes is not None}
    for role, axes in roles.items():
        if not isinstance(axes, str | tuple | list) or not all(isinstance(name, str) for name in axes):
            raise TypeError(f"{role} is {axes!r}; accepted: the name of a mesh axis, a tuple of names, or None")
    before, _state.resource = getattr(_state, "resource", None), resource
    try:
        with _roles(tuple((role, axis_names(axes)) for role, axes in roles.items())):
            yield
    finally:
        _state.resource = before


def global_mesh_resource() -> MeshResource:
    """The installed `MeshResource`, or one with no roles."""
    return getattr(_state, "resource", None) or MeshResource()


def axis_names(*entries: MeshAxis) -> tuple[str, ...]:
    """The distinct mesh axes in some entries of a `PartitionSpec` or `MeshResource`."""
    groups = ((entry,) if isinstance(entry, str) else entry or () for entry in entries)
    return tuple(dict.fromkeys(name for group in groups for name in group))


def active_mesh() -> Any:
    """The abstract mesh of `jax.set_mesh`, `shard_map` or `with mesh:`. It is empty outside them."""
    mesh = jax.sharding.get_abstract_mesh()
    return legacy_mesh().abstract_mesh if mesh.empty else mesh


def is_mesh_available() -> bool:
    return not active_mesh().empty


def get_all_mesh_axes() -> tuple[str, ...]:
    return tuple(active_mesh().axis_names)


def get_padded_spec(spec: Sequence[Any] | None, ndim: int) -> tuple[Any, ...]:
    entries = tuple(spec or ())
    if len(entries) > ndim:
        raise ValueError(f"spec is {spec}; accepted: at most {ndim} entries")
    return entries + (None,) * (ndim - len(entries))


def get_sharding_map_logic_axis_to_mesh_axis() -> dict[str, MeshAxis]:
    roles = global_mesh_resource()
    tensor, batch = roles.tpsp_resource or roles.tp_resource, axis_names(roles.dp_resource, roles.fsdp_resource)
    return {
        **dict.fromkeys((SEQLEN_AXES, HIDDEN_AXES, JOINED_AXES, W_NO_SHARD_AXES, W_JOINED_AXES)),
        **dict.fromkeys((HEAD_AXES, HIDDEN_TP_AXES, W_TP_AXES), tensor),
        BATCH_AXES: batch[0] if len(batch) == 1 else batch or None,
        SEQLEN_TP_AXES: roles.tpsp_resource,
        SEQLEN_CP_AXES: roles.cp_resource,
        W_FSDP_AXES: roles.fsdp_resource,
        **({SEQLEN_CP_TP_AXES: axis_names(roles.cp_resource, roles.tpsp_resource)} if roles.cp_resource else {}),
    }


def where_even(entries: Sequence[Any], shape: Sequence[int], mesh: Any) -> PartitionSpec:
    """Leave free each dimension that its axes do not divide. JAX refuses those outside `jit`, and on explicit axes."""
    free, pairs = PartitionSpec.UNCONSTRAINED, zip(entries, shape, strict=True)
    return PartitionSpec(*(free if e is free or size % get_mesh_axis_size(e, mesh) else e for e, size in pairs))


def with_sharding_constraint(x: jax.Array, pspec: PartitionSpec | None) -> jax.Array:
    """Constrain x on the active mesh, if there is one, leaving out manual axes and those that do not divide x."""
    mesh, free = active_mesh(), PartitionSpec.UNCONSTRAINED
    if pspec is None or mesh.empty or mesh.are_all_axes_manual:
        return x

    def without(others: tuple[str, ...]) -> PartitionSpec:
        unwanted = *others, *mesh.manual_axes
        entries = [
            entry if entry is free else tuple(name for name in axis_names(entry) if name not in unwanted) or None
            for entry in get_padded_spec(tuple(pspec), x.ndim)
        ]
        return where_even(entries, x.shape, mesh)

    held, legacy = jax.typeof(x).sharding, jax.sharding.get_abstract_mesh().empty
    # `reshard` does not look for the mesh of `with mesh:`, and cannot bring an array onto it.
    if mesh.explicit_axes and not (legacy and held.mesh.empty):
        wanted = without(mesh.auto_axes)
        taken = axis_names(*(entry for entry in wanted if entry is not free))
        kept = (tuple(name for name in axis_names(entry) if name not in taken) or None for entry in held.spec)
        spec = PartitionSpec(*(old if new is free else new for new, old in zip(wanted, kept, strict=True)))
        x = jax.sharding.reshard(x, NamedSharding(legacy_mesh(), spec) if legacy else spec)
    return jax.lax.with_sharding_constraint(x, without(mesh.explicit_axes)) if mesh.auto_axes else x


def resolve_logical_axes(names: Sequence[str | None] | None, ndim: int) -> PartitionSpec | None:
    """By Flax's logical axis rules if any are active, else by the `MeshResource`. None without names or mesh."""
    if not names:
        return None
    if len(names) != ndim:
        raise ValueError(f"the logical axes are {names}; accepted: one for each dimension, of which there are {ndim}")
    if not is_mesh_available():
        return None
    table = get_sharding_map_logic_axis_to_mesh_axis()
    linen = sys.modules.get("flax.linen")  # without it no rules can be active
    if linen and (rules := linen.get_logical_axis_rules()):
        return linen.logical_to_mesh_axes(names, (*rules, *table.items()))
    if unknown := [name for name in names if name is not None and name not in table]:
        raise ValueError(f"the logical axis {unknown[0]!r} has no Flax rule; accepted without one: {', '.join(table)}")
    return PartitionSpec(*(name and table[name] for name in names))


def with_sharding_constraint_by_logical_axes(
    x: jax.Array, logical_axis_names: Sequence[str | None] | None
) -> jax.Array:
    return with_sharding_constraint(x, resolve_logical_axes(logical_axis_names, x.ndim)) if logical_axis_names else x


def num_of_devices() -> int:
    return jax.device_count()


def get_num_devices_in_mesh(mesh: Any = None) -> int:
    """1 where there is no mesh."""
    return math.prod((active_mesh() if mesh is None else mesh).shape.values())


def _sizes(axis: MeshAxis, mesh: Any) -> dict[str, int]:
    shape = (active_mesh() if mesh is None else mesh).shape
    if not all(name in shape for name in axis_names(axis)):
        raise ValueError(f"axis is {axis!r}; accepted: None, or among the mesh's axes {tuple(shape)}")
    return {name: shape[name] for name in axis_names(axis)}


def get_mesh_axis_size(axis: MeshAxis, mesh: Any = None) -> int:
    """The length of an axis of `mesh`, by default the active one. A tuple gives the product, and None gives 1."""
    return math.prod(_sizes(axis, mesh).values())


def get_mesh_axis_rank(axis: MeshAxis, mesh: Any = None) -> jax.Array | int:
    """This shard's index along an axis, inside `shard_map`."""
    names = tuple(_sizes(axis, mesh))
    return jax.lax.axis_index(names) if names else 0


def get_mesh_axis_rank_host(axis: MeshAxis, mesh: jax.sharding.Mesh) -> int:
    """The index along an axis of this process's first device in the mesh."""
    sizes = _sizes(axis, mesh)
    if not (local := [device for device in jax.local_devices() if device in mesh.devices]):
        raise ValueError(f"mesh is {mesh}; accepted: one that holds a device of this process")
    place = dict(zip(mesh.axis_names, np.argwhere(mesh.devices == local[0])[0], strict=True))
    return int(np.ravel_multi_index([place[name] for name in sizes], tuple(sizes.values()))) if sizes else 0


def get_active_resource_axis(resource_name: str) -> MeshAxis:
    """The mesh axis of a role such as "dp_resource". None if it has none, or if the active mesh gives it one device."""
    roles = vars(global_mesh_resource())
    if resource_name not in roles:
        raise ValueError(f"resource_name is {resource_name!r}; accepted: {', '.join(roles)}")
    axis = roles[resource_name]
    return None if is_mesh_available() and get_mesh_axis_size(axis) == 1 else axis


def context_axes() -> tuple[str, ...]:
    """The axes along which layers divide their tokens: those of `cp_resource`, if each is in the active mesh, they have
    several devices, and no other role that divides activations has one of them."""
    roles, shape = global_mesh_resource(), active_mesh().shape
    axes = axis_names(roles.cp_resource)
    taken = axis_names(roles.dp_resource, roles.fsdp_resource, roles.tp_resource, roles.tpsp_resource)
    usable = all(name in shape and name not in taken for name in axes)
    return axes if usable and get_mesh_axis_size(axes) > 1 else ()


def lax_paral_op(x: Any, ops: Callable[..., Any], mesh_resource: MeshAxis, mesh: Any, **kwargs: Any) -> Any:
    """A collective such as `jax.lax.psum` along the axis `mesh_resource`, inside `shard_map`. None does nothing."""
    return ops(x, mesh_resource, **kwargs) if _sizes(mesh_resource, mesh) else x


def all_reduce_sum_along_dp_fsdp(x: Any, mesh: Any) -> Any:
    roles = global_mesh_resource()
    return lax_paral_op(x, jax.lax.psum, axis_names(roles.dp_resource, roles.fsdp_resource), mesh)


def all_reduce_sum_along_dp_fsdp_tpsp(x: Any, mesh: Any) -> Any:
    roles = global_mesh_resource()
    return lax_paral_op(x, jax.lax.psum, axis_names(roles.dp_resource, roles.fsdp_resource, roles.tpsp_resource), mesh)


def all_reduce_max_along_all_axes_except_PP(x: Any, mesh: Any) -> Any:
    stages = axis_names(global_mesh_resource().pp_resource)
    names = (active_mesh() if mesh is None else mesh).axis_names
    return lax_paral_op(x, jax.lax.pmax, tuple(name for name in names if name not in stages), mesh)


def _role_size(axis: MeshAxis) -> int:
    return get_mesh_axis_size(axis) if is_mesh_available() else 1


def tpsp_axis_size() -> int:
    return _role_size(global_mesh_resource().tpsp_resource)


def dp_or_fsdp_axis_size() -> int:
    """The length of the data-parallel axis, or where that is 1, of the FSDP axis."""
    roles = global_mesh_resource()
    return size if (size := _role_size(roles.dp_resource)) > 1 else _role_size(roles.fsdp_resource)


def ep_axis_size() -> int:
    return _role_size(global_mesh_resource().ep_resource)
