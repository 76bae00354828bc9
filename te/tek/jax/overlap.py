"""A GEMM and sequence parallelism's collective, overlapped: a ring of `ppermute`s, with one chunk's GEMM beside each.

A·Bᵀ sums the last dimensions of two copies, as in `gemm.matmul`. Where the sequence is a dimension of a divided
operand, that operand's codes and scales go round. Where it is one of a divided result, the partial sums do.
"""

import functools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax.arrays import JAX
from tek.jax.autodiff import first_order
from tek.jax.cpp_extensions import CollectiveOp, CollectiveOpSet
from tek.jax.cublas import plus
from tek.jax.gemm import Copy, Gemm, matmul
from tek.jax.partition import Problem
from tek.jax.primitive import bind, partitioned, without_mesh
from tek.jax.product import Axes, axes_of, division_of, product, summed_over, turned
from tek.jax.sharding import (
    active_mesh,
    axis_names,
    context_axes,
    get_mesh_axis_size,
    global_mesh_resource,
    with_sharding_constraint,
)
from tek_kernels import choices, host
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.layout import scale_array
from tek_kernels.plan import Array
from tek_kernels.spec import QuantSpec


class Overlap(NamedTuple):
    """What a linear layer was asked for. `sequence` counts the dimensions of its tokens, which are `tokens`."""

    ops: CollectiveOpSet
    axes: tuple[str, ...]
    shards: int  # along them
    tokens: tuple[int, ...]
    sequence: int

    def divided(self, x: jax.Array, dims: Sequence[int]) -> jax.Array:
        """An array whose tokens are the dimensions `dims`, with its sequence over these axes."""
        entries: list[Any] = [PartitionSpec.UNCONSTRAINED] * x.ndim
        entries[dims[self.sequence]] = context_axes() + self.axes
        return with_sharding_constraint(x, PartitionSpec(*entries))

    def scattered(self, spec: PartitionSpec) -> PartitionSpec:
        """The type of a result on explicit axes."""
        entries: list[Any] = [tuple(name for name in axis_names(entry) if name not in self.axes) for entry in spec]
        entries[self.sequence] += tuple(name for name in self.axes if name in active_mesh().explicit_axes)
        return PartitionSpec(*(entry or None for entry in entries))


def overlap_of(ops: CollectiveOpSet, tokens: tuple[int, ...], batch_first: bool) -> Overlap | None:
    """None where there is no collective to overlap."""
    mesh, roles = active_mesh(), global_mesh_resource()
    axes = tuple(name for name in axis_names(roles.tpsp_resource) if mesh.shape.get(name, 1) > 1)
    if not isinstance(ops.forward, CollectiveOp) or ops.forward.is_none or not axes or not tokens:
        return None
    if ops != CollectiveOpSet.create(ops.forward):  # only the transpose has a place in the backward pass
        ops = CollectiveOpSet(ops.forward, CollectiveOp.NONE)
    sequence = int(batch_first and len(tokens) > 1)
    if mesh.manual_axes or tokens[sequence] % get_mesh_axis_size(context_axes() + axes):
        choices.record("jax", "collective GEMM", "plain GEMM", "it is inside shard_map, or the sequence is uneven")
        return None
    return Overlap(ops, axes, get_mesh_axis_size(axes), tokens, sequence)


class Ring(NamedTuple):
    axes: tuple[str, ...]
    shards: int  # along them
    op: CollectiveOp
    operand: int  # the one whose sequence is gathered, or scattered in the result
    dim: int  # of the sequence in that operand. If it is summed, the other operand has it too, undivided.


class Operand:
    """A copy's arrays, by the dimensions of its data that each of theirs follows."""

    def __init__(self, spec: QuantSpec | None, copy: dict[str, Any], depth: int) -> None:
        self.spec, self.shape = spec, copy["data"].shape
        self.lead = len(self.shape) - depth
        self.dims: dict[str, list[int | None]] = {"data": list(range(len(self.shape)))}
        self.units = list(self.shape)
        if spec:
            problem = Problem(DEQUANTIZE, Dequantize(spec), self.lead, copy)
            self.rule = problem.rule
            factors = self.rule.factors("data", len(self.shape))
            for name, x in copy.items():
                self.dims[name] = [factors.index(f) if f in factors else None for f in self.rule.factors(name, x.ndim)]
            self.units = [problem.units.get(factor, 1) for factor in factors]

    def specs(self, axes: Axes) -> dict[str, PartitionSpec]:
        return {
            k: PartitionSpec(*(None if d is None else axes[d] or None for d in dims)) for k, dims in self.dims.items()
        }

    def along(self, dim: int) -> dict[str, int]:
        """The arrays that have a dimension of the data, and where."""
        return {name: dims.index(dim) for name, dims in self.dims.items() if dim in dims}

    def chunk(self, copy: Copy, dim: int, index: jax.Array, count: int) -> Copy:
        sizes = {name: (copy[name].shape[axis] // count, axis) for name, axis in self.along(dim).items()}
        return copy | {k: lax.dynamic_slice_in_dim(copy[k], index * n, n, axis) for k, (n, axis) in sizes.items()}

    def matrix(self, copy: Copy) -> Copy:
        """A part of a copy has no padding in its scales, and GEMMs expect that."""
        assert self.spec is not None
        flat = {name: x.reshape(self.rule.flat(name, x.shape)) for name, x in copy.items()}
        if self.spec.block:
            rows, cols = flat["data"].shape
            flat["scale"] = JAX.pad(
                flat["scale"], *scale_array(self.spec, rows, cols << (self.spec.fmt == "e2m1")).shape
            )
        return flat


@dataclass(frozen=True)
class _Overlapped:
    """A `primitive.Call`. Its operands are the arrays of two copies, each sorted by name."""

    gemm: Gemm
    ring: Ring
    names: tuple[tuple[str, ...], ...]
    interpreting: bool

    def _copies(self, operands: Sequence[Any]) -> list[dict[str, Any]]:
        rest = iter(operands)
        return [{name: next(rest) for name in names} for names in self.names]

    def _described(self, operands: Sequence[Any]) -> list[Operand]:
        return [Operand(*pair, self.gemm.depth) for pair in zip(self.gemm[:2], self._copies(operands), strict=True)]

    def _shape(self, a: Copy, b: Copy) -> tuple[int, ...]:
        return a["data"].shape[: -self.gemm.depth] + b["data"].shape[: -self.gemm.depth]

    def _multiply(self, described: list[Operand], dtype: Any, a: Copy, b: Copy) -> jax.Array:
        if self.gemm.a is None:
            return product(a["data"], b["data"], self.gemm.depth, dtype)
        left, right = (operand.matrix(copy) for operand, copy in zip(described, (a, b), strict=True))
        sizes = len(left["data"]), len(right["data"])
        return matmul(self.gemm._replace(dtype=dtype), left, right, sizes).reshape(self._shape(a, b))

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        return [(Array(self._shape(*self._copies(operands)), jnp.dtype(self.gemm.dtype).name), PartitionSpec())]

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        return [self._multiply(self._described(operands), self.gemm.dtype, *self._copies(operands))]

    def _round(self, described: list[Operand], copies: list[Copy]) -> jax.Array:
        """On one shard. No transfer waits for the GEMM beside it."""
        (axes, count, op, moving, dim), dtype = self.ring, self.gemm.dtype
        own, rank, onward = described[moving], lax.axis_index(axes), [(i, (i + 1) % count) for i in range(count)]
        summed, total = dim >= own.lead, None
        for step in range(count):
            # Left to itself, XLA makes the first transfers before any GEMM.
            total, copies = lax.optimization_barrier((total, copies))
            source, pair = (rank - step - op.is_reduce_scatter) % count, list(copies)
            if op.is_reduce_scatter:
                pair[moving] = own.chunk(pair[moving], dim, source, count)
                part = self._multiply(described, dtype, *pair)
                total = part if total is None else lax.ppermute(total, axes, onward) + part
                continue
            if step < count - 1:
                copies[moving] = pair[moving] | lax.ppermute({k: pair[moving][k] for k in own.along(dim)}, axes, onward)
            if summed:
                other = described[1 - moving]
                pair[1 - moving] = other.chunk(pair[1 - moving], dim - own.lead + other.lead, source, count)
                part = self._multiply(described, jnp.float32, *pair)
                total = part if total is None else total + part
            else:
                part = self._multiply(described, dtype, *pair)
                if total is None:
                    total = lax.empty((*part.shape[:dim], count * part.shape[dim], *part.shape[dim + 1 :]), dtype)
                total = lax.dynamic_update_slice_in_dim(total, part, source * part.shape[dim], dim)
        assert total is not None
        return total.astype(dtype)

    def _partition(self, mesh: Any, shapes: Sequence[Any], result: Any) -> tuple[Any, ...]:
        """The ring has its axes. The others divide the product as they would without it."""
        (axes, count, op, moving, dim), depth, described = self.ring, self.gemm.depth, self._described(shapes)
        lead = described[0].lead
        held, wanted = [axes_of(copy["data"]) for copy in self._copies(shapes)], axes_of(result)
        # Gathering, the axes stay on the other operand's features. Scattering, they stay on the summed dimensions.
        for index, own in enumerate(held):
            for place, names in enumerate(own):
                summed = place >= described[index].lead
                if not summed if op.is_reduce_scatter else summed or index == moving:
                    own[place] = tuple(name for name in names if name not in axes)
        units = [list(operand.units) for operand in described]
        units[moving][dim] //= count
        sizes = units[0][:lead] + units[1][:-depth], list(map(math.gcd, units[0][lead:], units[1][-depth:]))
        wanted = [tuple(name for name in names if name not in axes) for names in wanted]
        free, k, scattered = division_of(mesh, held[0], held[1], wanted, *sizes)
        final, taken = (
            [own + more for own, more in zip(free, scattered, strict=True)],
            [free[:lead] + k, free[lead:] + k],
        )
        rings = op.is_all_gather or set(axes) <= set(axis_names(*k))
        if rings and op.is_all_gather:
            taken[moving][dim] += axes
        elif rings:
            final[dim] = free[dim] + axes + scattered[dim]
        others = [name for name in axis_names(*k) if not (rings and name in axes)]

        def on_shard(*local: jax.Array) -> jax.Array:
            copies, dtype = self._copies(local), self.gemm.dtype
            part = self._round(described, copies) if rings else self._multiply(described, dtype, *copies)
            return summed_over(part, others, scattered)

        specs = [operand.specs(own) for operand, own in zip(described, taken, strict=True)]
        inputs = tuple(
            NamedSharding(mesh, own[name]) for own, names in zip(specs, self.names, strict=True) for name in names
        )
        return mesh, without_mesh(on_shard), NamedSharding(mesh, PartitionSpec(*(x or None for x in final))), inputs

    def _rule(self, operands: Sequence[Any]) -> dict[str, Any]:
        """Only the codes and the result share factors, and not the sequence, which the ring divides otherwise."""
        (a, b), depth = self._described(operands), self.gemm.depth
        free, k = string.ascii_lowercase[: a.lead + b.lead], string.ascii_uppercase[:depth]
        data = [list(free[: a.lead] + k), list(free[a.lead :] + k)]
        data[self.ring.operand][self.ring.dim] = "sequence"
        dims = [
            own if name == "data" else [f"{name}{side}_{axis}" for axis in range(copy[name].ndim)]
            for side, (own, copy) in enumerate(zip(data, self._copies(operands), strict=True))
            for name in copy
        ]
        rule = f"{', '.join(map(' '.join, dims))} -> {' '.join(free)}"
        return {"sharding_rule": rule, "reduction_factors": tuple(sorted(k, key=rule.index))}  # Shardy wants that order

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        if self.interpreting and not on_cuda:  # a callback inside `custom_partitioning` is a segfault
            return self.whole(operands, on_cuda)
        whole = jax.jit(lambda *arrays: self.whole(arrays, on_cuda)[0])
        return [partitioned(whole, self._partition, **self._rule(operands))(*operands)]


def _fits(gemm: Gemm, ring: Ring, a: Copy, b: Copy, shape: tuple[int, ...]) -> bool:
    """Whether the copies have no padding, and each chunk of the sequence is whole blocks."""
    described = [Operand(spec, copy, gemm.depth) for spec, copy in zip(gemm[:2], (a, b), strict=True)]
    own = described[ring.operand]
    units = [x.units[ring.dim - len(own.shape)] for x in described] if ring.dim >= own.lead else [own.units[ring.dim]]
    stored = a["data"].shape[: -gemm.depth] + b["data"].shape[: -gemm.depth]
    return stored == shape and not any(count % ring.shards for count in units)


def ring_matmul(ring: Ring, gemm: Gemm, a: Copy, b: Copy, shape: tuple[int, ...], *addends: Any) -> jax.Array:
    """`matmul` with the ring's collective. Specs of None mean that a copy's `data` is a plain array."""
    gemm = gemm._replace(depth=(a["data"].ndim + b["data"].ndim - len(shape)) // 2)
    if not _fits(gemm, ring, a, b, shape):
        choices.record("jax", "collective GEMM", "plain GEMM", "a chunk of the sequence is not whole blocks")
        return matmul(gemm, a, b, shape, *addends)
    choices.record("jax", "collective GEMM", "ring")
    names = tuple(tuple(sorted(copy)) for copy in (a, b))
    with jax.named_scope("tek.collective gemm"):
        (result,) = bind(_Overlapped(gemm, ring, names, host.interpreting), *jax.tree.leaves((a, b)))
    return plus(result, [x for x in addends if x is not None])


def rings_of(overlap: Overlap | None, m: tuple[int, ...], features: tuple[int, int]) -> list[Ring | None]:
    """For a layer's forward product, its input's gradient, and its kernel's: xᵀ·grad, whose operands start with so
    many dimensions of features. Tokens that the copies have folded into one dimension get none."""
    if overlap is None or m != overlap.tokens:
        return [None] * 3
    forward, backward, at = overlap.ops.forward, overlap.ops.backward, overlap.sequence
    ring, moving = functools.partial(Ring, overlap.axes, overlap.shards), int(forward.is_reduce_scatter)
    kernel = ring(CollectiveOp.ALL_GATHER, moving, features[moving] + at)
    return [ring(forward, 0, at), *([None] * 2 if backward.is_none else (ring(backward, 0, at), kernel))]


def _times(ring: Ring | None, a: jax.Array, b: jax.Array, depth: int) -> jax.Array:
    if ring is None:
        return product(a, b, depth, a.dtype)
    return ring_matmul(ring, Gemm(None, None, a.dtype), {"data": a}, {"data": b}, a.shape[:-depth] + b.shape[:-depth])  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def unquantized(overlap: Overlap, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """x[*tokens, *K]·kernel[*K, *N], of one type."""
    depth = x.ndim - len(overlap.tokens)
    return _times(rings_of(overlap, overlap.tokens, (0, 0))[0], x, turned(kernel, depth), depth)


def _unquantized_backward(overlap: Overlap, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel, grad), lead = first_order((*saved, grad)), len(overlap.tokens)
    _, of_x, of_kernel = rings_of(overlap, overlap.tokens, (x.ndim - lead, grad.ndim - lead))
    return _times(of_x, grad, kernel, grad.ndim - lead), _times(of_kernel, turned(x, lead), turned(grad, lead), lead)


unquantized.defvjp(lambda overlap, *operands: (unquantized(overlap, *operands), operands), _unquantized_backward)
