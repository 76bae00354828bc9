"""Where a block's activations lie on a mesh, which settles what tensor and sequence parallelism and FSDP gather."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.sharding import (
    active_mesh,
    axis_names,
    context_axes,
    get_mesh_axis_size,
    global_mesh_resource,
    resolve_logical_axes,
    where_even,
    with_sharding_constraint,
)

_FREE = PartitionSpec.UNCONSTRAINED


class Tokens(NamedTuple):
    """The logical axes of a block's input and output, and of its first GEMM's input. By default the roles decide."""

    outer: LogicalAxes = None
    inner: LogicalAxes = None
    batch_first: bool = True

    def _spec(self, x: Any, names: LogicalAxes, sequence: Any) -> PartitionSpec | None:
        mesh, roles = active_mesh(), global_mesh_resource()
        if names or mesh.empty or mesh.manual_axes:
            return resolve_logical_axes(names, x.ndim)
        tokens: list[Any] = [
            axis_names(roles.dp_resource, roles.fsdp_resource) or _FREE,
            axis_names(context_axes(), sequence) or (None if roles.tpsp_resource else _FREE),
        ]
        if x.ndim != 3:
            tokens = [_FREE] * (x.ndim - 1)
        tokens = [e if e is not _FREE and set(axis_names(e)) <= set(mesh.axis_names) else _FREE for e in tokens]
        entries = where_even([*tokens[:: 1 if self.batch_first else -1], _FREE], x.shape, mesh)
        return None if all(entry is _FREE for entry in entries) else entries

    def _outer(self, x: Any) -> PartitionSpec | None:
        names = self.outer if self.outer and len(self.outer) == x.ndim else None
        return self._spec(x, names, global_mesh_resource().tpsp_resource)

    def divided(self, x: jax.Array) -> jax.Array:
        """As between blocks: sequence parallelism divides what context parallelism leaves of the sequence."""
        return with_sharding_constraint(x, self._outer(x))

    def gathered(self, x: jax.Array) -> jax.Array:
        """As the first GEMM reads it."""
        return with_sharding_constraint(x, self._spec(x, self.inner, None))

    def wide(self, x: jax.Array, names: LogicalAxes = None) -> NamedSharding | None:
        """Of an array with the tokens of x, between a block's GEMMs. Axes that leave the tokens go to the features."""
        mesh, spec = active_mesh(), self._spec(x, names or self.inner, None)
        if spec is None or not mesh.are_all_axes_auto:
            return None
        if not names:
            before, after = ([entry for entry in own or () if entry is not _FREE] for own in (self._outer(x), spec))
            freed = tuple(name for name in axis_names(*before) if name not in axis_names(*after))
            spec = PartitionSpec(*tuple(spec)[:-1], freed or _FREE)
        return NamedSharding(mesh, spec)


def constrain(x: jax.Array, tokens: tuple[int, ...], lead: int, wide: NamedSharding | None) -> jax.Array:
    """Give x, whose `tokens` may be folded into `lead` dimensions, the sharding of `Tokens.wide`."""
    if wide is None:
        return x
    (*rows, last), cols = wide.spec, x.shape[lead:]
    sharding = wide.update(spec=where_even([*rows, *[_FREE] * (len(cols) - 1), last], tokens + cols, wide.mesh))
    return jax.lax.with_sharding_constraint(x.reshape(tokens + cols), sharding).reshape(x.shape)


def spec_of(x: Any) -> Any:
    """The explicit mesh axes of each dimension."""
    return jax.typeof(x).sharding.spec


def split_last(x: jax.Array, width: int) -> jax.Array:
    """The last dimension in parts of `width`. An explicit mesh axis that would cut a part is gathered."""
    held, count = jax.typeof(x).sharding, x.shape[-1] // width
    if count % get_mesh_axis_size(held.spec[-1], held.mesh):
        x = on_any_mesh(lambda x: x, PartitionSpec(*tuple(held.spec)[:-1], None), x)
    return x.reshape(*x.shape[:-1], count, width)


def product_spec(rows: Sequence[Any], cols: Sequence[Any], gathering: bool = False) -> PartitionSpec:
    """Where both have an axis, the rows keep it; unless it is sequence parallelism's, and the product `gathering`."""

    def without(entries: Sequence[Any], taken: Sequence[str]) -> list[Any]:
        return [tuple(name for name in axis_names(entry) if name not in taken) or None for entry in entries]

    gathered = axis_names(global_mesh_resource().tpsp_resource) if gathering else ()
    rows = without(rows, [name for name in gathered if name in axis_names(*cols)])
    return PartitionSpec(*rows, *without(cols, axis_names(*rows)))


def on_any_mesh(function: Callable[..., Any], specs: Any, *arguments: Any) -> Any:
    """On explicit mesh axes, leave the inside to XLA, and give the results these shardings."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return function(*arguments)
    results = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=results)(*arguments)
