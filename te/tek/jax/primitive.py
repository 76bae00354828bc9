"""One JAX primitive for every call into a library, whose body is chosen by the platform and mesh it is lowered for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tek.jax import manual, private
from tek_kernels.plan import Array


class Call(Protocol):
    """What to run. It is hashable, and its results are never differentiated."""

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        """Each result's shape and type, and its sharding on explicit mesh axes, from the types of the operands."""

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        """The body on one device. On a mesh, XLA gathers the operands of any custom call in it."""

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        """The body on a mesh that XLA partitions, as a `custom_partitioning` of `whole` where there is a rule."""


@functools.partial(jax.jit, static_argnums=0, inline=True)
def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return _primitive.bind(*manual.vary(lax.stop_gradient(operands), manual.varying(operands)), call=call)


def without_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a shard's body in `custom_partitioning`, which the partitioner runs under the caller's mesh.

    Explicit axes would put sharding constraints into the body, after the pass that removes them.
    """

    def body(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return function(*arguments)

    return body


def _whole_axes(mesh: Mesh, x: Any) -> jax.ShapeDtypeStruct:
    """The type of an array that XLA has divided, with the leading mesh axes of each dimension that it uses whole."""
    if getattr(x, "sharding", None) is None:  # a result whose sharding is yet to be inferred
        return jax.ShapeDtypeStruct(x.shape, x.dtype)
    entries = []
    for place in private.tile_indices(x.sharding, x.ndim, mesh):
        steps = {name: np.unique(np.diff(place, axis=axis)).tolist() for axis, name in enumerate(mesh.axis_names)}
        left, names = place.max() + 1, []
        while name := next(
            (n for n, step in steps.items() if len(step) == 1 and step[0] * mesh.shape[n] == left), None
        ):
            left //= mesh.shape[name]
            names.append(name)
        entries.append(tuple(names) or None)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec(*entries)))


def partitioned(function: Callable[..., Any], partition: Callable[..., Any], **rule: Any) -> Callable[..., Any]:
    """A `custom_partitioning` that survives an array divided over part of a mesh axis, which JAX cannot name.

    Shardy makes those, as of two KV groups on an axis of four. `partition` sees such a dimension as undivided.
    """

    def decoded(mesh: Mesh, *types: Any) -> Any:
        return partition(mesh, *jax.tree.map(lambda x: _whole_axes(mesh, x), types))

    call: Any = custom_partitioning(lambda *arrays: function(*arrays))
    call.def_partition(
        decoded, infer_sharding_from_operands=lambda *types: decoded(*types)[2], decode_shardings=False, **rule
    )
    return call


def _execute(*operands: jax.Array, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return bind(call, *operands)


def _result_types(*operands: Any, call: Call) -> list[Any]:
    model = max(operands, key=lambda operand: not operand.sharding.mesh.empty)  # it has the mesh and the manual axes
    return [
        model.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=model.sharding.update(spec=spec))
        for (shape, dtype), spec in call.results(operands)
    ]


def _batch(operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call) -> tuple[Any, list[int]]:
    """Each element of a batch has scales of its own, so the call runs once for each, unless it has a `batched` rule."""
    if (rule := getattr(call, "batched", None)) and (found := rule(operands, dims)) is not None:
        return found
    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    results = lax.map(lambda one: _primitive.bind(*(one.get(i, x) for i, x in enumerate(operands)), call=call), mapped)
    return results, [0] * len(results)


def _lower(on_cuda: bool, ctx: Any, *values: Any, call: Call) -> Any:
    mesh = getattr(ctx.module_context.axis_context, "abstract_mesh", None)  # there is none inside `shard_map`
    body = call.divided if mesh is not None and mesh.size > 1 else call.whole
    # Bodies know nothing of explicit or manual axes, so they are traced on plain shapes.
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    return mlir.lower_fun(lambda *operands: body(operands, on_cuda))(ctx.replace(avals_in=plain), *values)


_primitive = Primitive("tek")
_primitive.multiple_results = True
_primitive.def_impl(_execute)
_primitive.def_abstract_eval(_result_types)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, False))
mlir.register_lowering(_primitive, functools.partial(_lower, True), platform="cuda")
private.lower_with_devices(_primitive)
