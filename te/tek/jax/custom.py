"""A linear layer whose GEMMs read dequantized values: under `backward_override`, or a `CustomRecipe`'s odd mixtures."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax import manual
from tek.jax.arrays import JAX
from tek.jax.autodiff import first_order
from tek.jax.gemm import copy_of
from tek.jax.linear import Layer, fold, next_state, next_states, sharing
from tek.jax.product import turned
from tek.jax.quantize.quantizer import Quantizer, QuantizerSet, Rounding
from tek.jax.runner import run_on_tokens
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.quantize.nvfp4 import inverse_hadamard


def _rounded(quantizer: Any, x: jax.Array, lead: int, axes: tuple[str, ...], dtype: Any) -> tuple[dict[str, Any], Any]:
    """The values of both copies of x, each laid out like x, and its amax. XLA drops a copy that nothing reads."""
    if quantizer is None:
        return dict.fromkeys(("row", "col"), x.astype(dtype)), None
    if isinstance(quantizer, Rounding):
        matrix = x.reshape(math.prod(x.shape[:lead]), math.prod(x.shape[lead:]))
        copies = {"row": quantizer(matrix), "col": quantizer(matrix.T).T}
        return {side: values.reshape(x.shape).astype(dtype) for side, values in copies.items()}, None
    results, spec = quantizer._copies(x, lead, ("row", "col"), axes), quantizer.spec
    row = run_on_tokens(DEQUANTIZE, Dequantize(spec, dtype), lead, copy_of(results, "row"))["values"]
    options, rest = Dequantize(spec, "float32" if spec.hadamard else dtype), x.ndim - lead
    col = run_on_tokens(DEQUANTIZE, options, rest, copy_of(results, "col"))["values"]
    if spec.hadamard:
        col = inverse_hadamard(JAX, col.reshape(-1, col.shape[-1]), spec.signs).reshape(col.shape).astype(dtype)
    size = tuple(map(slice, x.shape))
    return {"row": row[size], "col": turned(col, rest)[size]}, results.get("amax")


def _contract(a: jax.Array, b: jax.Array, depth: int, dtype: str, addend: Any = None) -> jax.Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    wide = jnp.promote_types(a.dtype, dtype if addend is None else jnp.float32)
    y = jnp.tensordot(a, b, depth, precision=precision, preferred_element_type=wide)
    return (y if addend is None else y + lax.expand_dims(addend.astype(wide), range(y.ndim - addend.ndim))).astype(
        dtype
    )


def linear(layer: Layer, x: jax.Array, kernel: jax.Array, bias: Any, quantizers: QuantizerSet) -> jax.Array:
    return _linear(layer, *manual.vary((x, kernel, bias), manual.varying(x, kernel, bias, quantizers)), quantizers)


def _forward(layer: Layer, x: jax.Array, kernel: jax.Array, bias: Any, q: Any) -> tuple[jax.Array, Any]:
    dtype, lead, (along_k, along_n) = layer.dtypes[0], len(layer.n if layer.transposed else layer.k), layer.sides
    xs, x_amax = _rounded(q.x, x, len(layer.m), layer.axes[0], dtype)
    kernels, kernel_amax = _rounded(q.kernel, kernel, lead, layer.axes[1], dtype)
    kernels["plain"] = kernel.astype(dtype)
    kernels = {side: turned(w, lead) if layer.transposed else w for side, w in kernels.items()}
    if q.is_uniform:
        y = layer.multiply(q, layer.cast_input(q, x, False), layer.cast_kernel(q, kernel, False), bias)
    else:
        y = _contract(xs["row"], kernels[along_k], len(layer.k), dtype, bias if bias is None else bias.astype(dtype))
    kept = {
        None: (xs["col"], kernels[along_n]),
        "dequantized": (xs["row"], kernels[along_k]),
        "high_precision": (x, kernels["plain"]),
    }[q.backward_override]
    return y, (*kept, (x_amax, kernel_amax), q)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _linear(layer: Layer, x: jax.Array, kernel: jax.Array, bias: Any, quantizers: QuantizerSet) -> jax.Array:
    return _forward(layer, x, kernel, bias, quantizers)[0]


def _backward(layer: Layer, residuals: Any, grad: jax.Array) -> tuple[Any, ...]:
    (x, kernel, amaxes, q), (x_dtype, kernel_dtype, bias_dtype) = residuals, layer.dtypes
    lead, grad = len(layer.m), first_order(grad)
    grads, amax = _rounded(None if q.backward_override else q.dgrad, grad, lead, layer.axes[2], x_dtype)
    dx = _contract(grads["row"], turned(kernel, len(layer.k)), len(layer.n), x_dtype)
    left, right = (grads["col"], x) if layer.transposed else (x, grads["col"])
    dbias = grad.sum(range(lead), jnp.float32).astype(bias_dtype) if bias_dtype else None
    amax = jnp.zeros(1, jnp.float32) if amax is None else amax
    return dx, _contract(turned(left, lead), right, lead, kernel_dtype), dbias, next_states(q, *amaxes, amax)


_linear.defvjp(lambda layer, x, kernel, *rest: _forward(layer, *first_order((x, kernel)), *rest), _backward)


def rounded(x: jax.Array, quantizer: Quantizer | None) -> jax.Array:
    """The values of the row copy of x. The gradient passes as it is, and a delayed quantizer's is its next state."""
    if quantizer is None:
        return x
    if not isinstance(quantizer, Quantizer):
        raise TypeError(f"quantizer is {quantizer!r}; accepted: a Quantizer or None")
    matrix = x.reshape(*fold(x.shape[:-1], [quantizer]), x.shape[-1])
    return _through(sharing(x), manual.vary(matrix, manual.varying(quantizer)), quantizer).reshape(x.shape)


def _through_forward(axes: tuple[str, ...], x: jax.Array, quantizer: Quantizer) -> tuple[jax.Array, Any]:
    copies, amax = _rounded(quantizer, x, x.ndim - 1, axes, str(x.dtype))
    return copies["row"], (quantizer, amax)


_through = jax.custom_vjp(lambda *arguments: _through_forward(*arguments)[0], nondiff_argnums=(0,))
_through.defvjp(_through_forward, lambda _, kept, grad: (grad, next_state(*kept)))
