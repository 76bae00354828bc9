"""A·Bᵀ as one primitive, with the rule that divides it over a mesh.

The last `depth` dimensions of both operands are summed. An operand is gathered only where the two disagree, and a sum
over shards is scattered straight into the result's sharding.
"""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax import cublas
from tek.jax.primitive import bind, partitioned, without_mesh
from tek.jax.sharding import axis_names, get_padded_spec
from tek_kernels import host
from tek_kernels.plan import Array

Axes = list[tuple[str, ...]]


def product(a: jax.Array, b: jax.Array, depth: int, dtype: Any, fast: bool = False, *rest: jax.Array) -> jax.Array:
    """A·Bᵀ. FP8 operands are followed by a scalar scale, and any by addends: a bias, or an array like the result.

    The primitive keeps a batch or an all-reduce from coming between product and scale.
    """
    return bind(_Product(depth, jnp.dtype(dtype).name, fast, host.interpreting), a, b, *rest)[0]


def turned(x: jax.Array, lead: int) -> jax.Array:
    """With its first `lead` dimensions last."""
    return x.transpose(*range(lead, x.ndim), *range(lead))


def axes_of(array: Any) -> Axes:
    return [axis_names(entry) for entry in get_padded_spec(getattr(array.sharding, "spec", ()), len(array.shape))]


def _common(left: tuple[str, ...], right: tuple[str, ...]) -> tuple[str, ...]:
    return left[: next((i for i, pair in enumerate(zip(left, right, strict=False)) if len(set(pair)) > 1), len(right))]


def division_of(
    mesh: Any, left: Axes, right: Axes, wanted: Axes, sizes: Sequence[int], summed: Sequence[int]
) -> tuple[Axes, Axes, Axes]:
    """The mesh axes of the result's dimensions, of the summed ones, and those of them that scatter the result.

    They follow from those of the two operands and of the result, and must divide the `sizes` and the `summed` sizes.
    """
    depth, lead = len(summed), len(left) - len(summed)

    def even(axes: tuple[str, ...], size: int) -> tuple[str, ...]:
        return axes if size % math.prod(mesh.shape[name] for name in axes) == 0 else ()

    k = [even(_common(*pair), n) for *pair, n in zip(left[lead:], right[-depth:], summed, strict=True)]
    # An axis that divides both M and N stays with M, unless the result has it on N, as in sequence parallelism.
    kept = set(axis_names(*right[:-depth])) & set(axis_names(*wanted[lead:]))
    free: Axes = []
    for index, (axes, size) in enumerate(zip(left[:lead] + right[:-depth], sizes, strict=True)):
        taken = {*axis_names(*k, *free), *(kept if index < lead else ())}
        free.append(even(tuple(name for name in axes if name not in taken), size))
    scattered = [
        even(want, size)[len(own) :] if want[: len(own)] == own and {*want[len(own) :]} <= {*axis_names(*k)} else ()
        for own, want, size in zip(free, wanted, sizes, strict=True)
    ]
    return free, k, scattered


def summed_over(part: jax.Array, axes: Sequence[str], scattered: Axes) -> jax.Array:
    """The sum of the shards' parts along `axes`, of which some scatter it."""
    for dim, own in enumerate(scattered):
        part = lax.psum_scatter(part, own, scatter_dimension=dim, tiled=True) if own else part
    return lax.psum(part, tuple(name for name in axes if name not in axis_names(*scattered)))


@dataclass(frozen=True)
class _Product:
    """A `primitive.Call`."""

    depth: int
    dtype: str
    fast: bool
    interpreting: bool

    def _shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        return operands[0].shape[: -self.depth] + operands[1].shape[: -self.depth]

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        return [(Array(self._shape(operands), self.dtype), PartitionSpec())]

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        a, b = (x.reshape(math.prod(x.shape[: -self.depth]), -1) for x in operands[:2])
        if a.dtype.itemsize > 1:
            precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
            result = lax.dot_general(a, b, cublas.BY_ROWS, precision, self.dtype)
        else:
            shape = self._shape(operands)
            addends = [x.reshape((len(a), -1) if x.shape == shape else -1) for x in operands[3:]]
            result = cublas.fp8_gemm([a, b, operands[2], *addends], self.dtype, self.fast, on_cuda)
        return [result.reshape(self._shape(operands))]

    def _partition(self, on_cuda: bool, mesh: Any, shapes: Sequence[Any], result: Any) -> tuple[Any, ...]:
        lead, held = len(shapes[0].shape) - self.depth, [axes_of(x) for x in (*shapes[:2], result)]
        free, k, scattered = division_of(mesh, held[0], held[1], held[2], result.shape, shapes[0].shape[lead:])

        def on_shard(*local: jax.Array) -> jax.Array:
            if not any(k):
                return self.whole(local, on_cuda)[0]
            return cublas.plus(summed_over(self.whole(local[:3], on_cuda)[0], axis_names(*k), scattered), local[3:])

        final = [own + more for own, more in zip(free, scattered, strict=True)]
        dims = [final, free[:lead] + k, free[lead:] + k, *(final[len(final) - len(x.shape) :] for x in shapes[2:])]
        output, *inputs = (NamedSharding(mesh, PartitionSpec(*(axes or None for axes in own))) for own in dims)
        return mesh, without_mesh(on_shard), output, tuple(inputs)

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        if self.interpreting and not on_cuda:  # a callback's results lie on one device, which no rule can name
            return self.whole(operands, on_cuda)
        rank, lead = len(self._shape(operands)), operands[0].ndim - self.depth
        free, k = string.ascii_lowercase[:rank], string.ascii_uppercase[: self.depth]
        dims = [free[:lead] + k, free[lead:] + k, *(free[rank - x.ndim :] for x in operands[2:])]
        call = partitioned(
            lambda *arrays: self.whole(arrays, on_cuda)[0],
            lambda *arguments: self._partition(on_cuda, *arguments),
            sharding_rule=f"{', '.join(map(' '.join, dims))} -> {' '.join(free)}",
            reduction_factors=tuple(k),
        )
        return [call(*operands)]
