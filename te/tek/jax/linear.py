"""The three GEMMs of a quantized linear layer, as steps that the custom gradients compose."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tek.jax import manual
from tek.jax.gemm import Copy, Gemm, copy_of, matmul
from tek.jax.overlap import Overlap, ring_matmul, rings_of
from tek.jax.quantize.quantizer import DelayedScaleQuantizer, Quantizer, QuantizerSet, Source
from tek.jax.rules import MAX_FACTORS, Shape, is_whole
from tek.jax.runner import Results
from tek.jax.sharding import axis_names, global_mesh_resource


def fold(shape: Shape, quantizers: Iterable[Any]) -> Shape:
    """Dimensions that make one side of a matrix. They stay apart, so that a mesh can divide each, if copies allow."""
    specs = [quantizer.spec for quantizer in quantizers if isinstance(quantizer, Quantizer)]
    return shape if 0 < len(shape) <= MAX_FACTORS and all(is_whole(shape, s) for s in specs) else (math.prod(shape),)


def sharing(*trees: Any) -> tuple[str, ...]:
    """The manual mesh axes whose shards share the amax of a tensor that is computed from these."""
    stages = set(axis_names(global_mesh_resource().pp_resource))
    return tuple(sorted((manual.varying(*trees) | manual.untracked()) - stages))


class Layer(NamedTuple):
    """y[M, N] = x[M, K] · kernel[K, N] + bias[N]: what the backward pass must know of operands that it drops."""

    m: Shape
    k: Shape
    n: Shape
    dtypes: tuple[str, str, str]  # of x, the kernel and the bias ("" if there is none)
    axes: tuple[tuple[str, ...], ...]  # `sharing` of x, the kernel and the gradient
    transposed: bool = False  # the kernel is [N, K]
    overlap: Overlap | None = None

    def _matmul(self, index: int) -> Callable[..., jax.Array]:
        """For the forward product, the input's gradient or the kernel's."""
        ring = rings_of(self.overlap, self.m, (len(self.k), len(self.n)))[index]
        if ring and index == 2 and self.transposed:
            ring = ring._replace(operand=1 - ring.operand)
        return functools.partial(ring_matmul, ring) if ring else matmul

    @property
    def sides(self) -> tuple[str, str]:
        """The kernel's copies whose blocks run along K, and along N."""
        return ("row", "col") if self.transposed else ("col", "row")

    def cast_input(self, q: QuantizerSet, x: jax.Array | Source, wgrad: bool, plain: bool = False) -> Results:
        return q.x._copies(x, len(self.m), ("row", "col") if wgrad else ("row",), self.axes[0], plain=plain)

    def cast_kernel(self, q: QuantizerSet, kernel: jax.Array, dgrad: bool) -> Results:
        lead = len(self.n if self.transposed else self.k)
        return q.kernel._copies(kernel, lead, self.sides if dgrad else self.sides[:1], self.axes[1])

    def cast_gradient(self, q: QuantizerSet, grad: jax.Array | Source, dgrad: bool, wgrad: bool) -> Results:
        sides = ("row",) * (dgrad or not wgrad) + ("col",) * wgrad
        return q.dgrad._copies(grad, len(self.m), sides, self.axes[2], dbias=self.dtypes[2])

    def operands(self, x: Results, kernel: Results) -> tuple[Copy, Copy]:
        return copy_of(x, "row"), copy_of(kernel, self.sides[0])

    def kept(self, x: Results, kernel: Results) -> tuple[Copy, Copy, tuple[Any, Any]]:
        """For the backward pass: the copies that it reads, empty if a gradient is not wanted, and the amaxes."""
        return copy_of(x, "col"), copy_of(kernel, self.sides[1]), (x.get("amax"), kernel.get("amax"))

    def multiply(self, q: QuantizerSet, x: Results, kernel: Results, bias: Any, addend: Any = None) -> jax.Array:
        gemm = Gemm(q.x.spec, q.kernel.spec, jnp.dtype(self.dtypes[0]), q.fast[0])
        return self._matmul(0)(gemm, *self.operands(x, kernel), self.m + self.n, bias, addend)

    def input_gradient(self, q: QuantizerSet, grad: Results, kernel: Copy, addend: Any = None) -> jax.Array:
        gemm = Gemm(q.dgrad.spec, q.kernel.spec, jnp.dtype(self.dtypes[0]), q.fast[1])
        return self._matmul(1)(gemm, copy_of(grad, "row"), kernel, self.m + self.k, None, addend)

    def kernel_gradient(self, q: QuantizerSet, grad: Results, x: Copy) -> jax.Array:
        """The order of the operands gives the kernel's own orientation, with no transpose."""
        pair = [(q.x.spec, x, self.k), (q.dgrad.spec, copy_of(grad, "col"), self.n)]
        (a_spec, a, rows), (b_spec, b, cols) = pair[::-1] if self.transposed else pair
        return self._matmul(2)(Gemm(a_spec, b_spec, jnp.dtype(self.dtypes[1]), q.fast[2]), a, b, rows + cols)


def dtypes_of(*arrays: Any) -> Any:
    return tuple("" if x is None else str(x.dtype) for x in arrays)


def next_state(quantizer: Any, amax: Any) -> Any:
    """A quantizer's "gradient". It is made in the backward pass, so that recomputing cannot advance a state twice."""
    if isinstance(quantizer, DelayedScaleQuantizer):
        return quantizer._advanced(amax)
    return jax.tree.map(lambda _: None, quantizer)


def next_states(q: QuantizerSet, *amaxes: Any) -> QuantizerSet:
    x, kernel, dgrad = (next_state(*pair) for pair in zip((q.x, q.kernel, q.dgrad), amaxes, strict=True))
    return replace(q, x=x, kernel=kernel, dgrad=dgrad)
