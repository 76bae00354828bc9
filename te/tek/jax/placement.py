"""Where a block's activations lie on a mesh, which settles what tensor and sequence parallelism and FSDP gather."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.sharding import (
    active_mesh,
    axis_names,
    global_mesh_resource,
    resolve_logical_axes,
    with_sharding_constraint,
)

_FREE = PartitionSpec.UNCONSTRAINED


class Tokens(NamedTuple):
    """The logical axes of a block's input and output, and of its first GEMM's input. By default the roles decide."""

    outer: LogicalAxes = None
    inner: LogicalAxes = None
    batch_first: bool = True

    def _spec(self, x: Any, names: LogicalAxes, sequence: Any, features: Any) -> PartitionSpec | None:
        mesh, roles = active_mesh(), global_mesh_resource()
        if names or mesh.empty or mesh.manual_axes:
            return resolve_logical_axes(names, x.ndim)
        tokens = [
            axis_names(roles.dp_resource, roles.fsdp_resource) or _FREE,
            sequence if roles.tpsp_resource else _FREE,
        ]
        if x.ndim != 3:
            tokens = [_FREE] * (x.ndim - 1)

        def if_even(entry: Any, size: int) -> Any:
            if entry is _FREE or not set(axis_names(entry)) <= set(mesh.axis_names):
                return _FREE
            return _FREE if size % math.prod(mesh.shape[name] for name in axis_names(entry)) else entry

        entries = [*map(if_even, tokens[:: 1 if self.batch_first else -1], x.shape), features]
        return None if all(entry is _FREE for entry in entries) else PartitionSpec(*entries)

    def divided(self, x: jax.Array) -> jax.Array:
        """As between blocks: sequence parallelism divides the sequence."""
        names = self.outer if self.outer and len(self.outer) == x.ndim else None
        return with_sharding_constraint(x, self._spec(x, names, global_mesh_resource().tpsp_resource, _FREE))

    def gathered(self, x: jax.Array) -> jax.Array:
        """As the first GEMM reads it."""
        return with_sharding_constraint(x, self._spec(x, self.inner, None, _FREE))

    def wide(self, x: jax.Array, names: LogicalAxes = None) -> NamedSharding | None:
        """Of an array with the tokens of x, between a block's GEMMs. It leaves the tensor axes to the features."""
        mesh, spec = active_mesh(), self._spec(x, names or self.inner, None, _FREE)
        if spec is None or mesh.manual_axes:
            return None
        return NamedSharding(mesh, spec if names else PartitionSpec(*tuple(spec)[:-1], _FREE))

    def spread(self, x: jax.Array) -> jax.Array:
        sharding = self.wide(x)
        return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)


def spec_of(x: Any) -> PartitionSpec:
    """The explicit mesh axes of each dimension."""
    return jax.typeof(x).sharding.spec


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
