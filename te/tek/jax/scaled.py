"""`jax.nn.scaled_matmul` for MXFP8 and NVFP4 operands, on any device."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax.arrays import JAX
from tek.jax.gemm import Copy, Gemm, matmul
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.layout import padded, scale_array
from tek_kernels.quantize.nvfp4 import encode_e2m1
from tek_kernels.spec import QuantSpec

#: For each type of elements, their format and the type of their scales.
_FORMATS = {
    "float8_e4m3fn": (QuantSpec("mx", "e4m3"), "float8_e8m0fnu"),
    "float8_e5m2": (QuantSpec("mx", "e5m2"), "float8_e8m0fnu"),
    "float4_e2m1fn": (QuantSpec("nvfp4", "e2m1"), "float8_e4m3fn"),
}


def _spec(name: str, elements: jax.Array, scales: jax.Array) -> QuantSpec:
    if elements.dtype.name not in _FORMATS:
        raise TypeError(f"{name} has type {elements.dtype}; accepted: {', '.join(_FORMATS)}")
    spec, scale_type = _FORMATS[elements.dtype.name]
    if scales.dtype.name != scale_type:
        raise TypeError(f"{name}_scales has type {scales.dtype}; accepted with {elements.dtype}: {scale_type}")
    if elements.ndim != 3 or elements.shape[2] % spec.block:
        raise ValueError(f"{name} has shape {elements.shape}; accepted: (batch, rows, a multiple of {spec.block})")
    if scales.shape != (shape := (*elements.shape[:2], elements.shape[2] // spec.block)):
        raise ValueError(f"{name}_scales has shape {scales.shape}; accepted: {shape}")
    return spec


def _copy(spec: QuantSpec, elements: jax.Array, scales: jax.Array) -> Copy:
    stored = [padded(spec, size) for size in elements.shape]
    scale = JAX.pad(JAX.bitcast(scales, "uint8"), *scale_array(spec, *stored).shape)
    if spec.scaling == "mx":
        return {"data": JAX.pad(JAX.bitcast(elements, "uint8"), *stored), "scale": scale}
    codes = JAX.pad(encode_e2m1(JAX, elements.astype(jnp.float32)), *stored)
    amax = jnp.full(1, spec.largest * spec.scale_max, jnp.float32)  # which makes the tensor-wide scale 1
    return {"data": codes[:, 0::2] | (codes[:, 1::2] << 4), "scale": scale, "amax": amax}


def scaled_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scales: jax.Array,
    rhs_scales: jax.Array,
    preferred_element_type: Any = jnp.float32,
) -> jax.Array:
    """lhs[B, M, K] · rhs[B, N, K]ᵀ, where each block along K is multiplied by its scale. The sums are FP32.

    MXFP8 has E4M3 or E5M2 elements with an E8M0 scale for every 32, and NVFP4 has E2M1 elements with an E4M3 scale for
    every 16. Nothing is differentiated.
    """
    lhs, rhs, lhs_scales, rhs_scales = operands = tuple(map(jnp.asarray, (lhs, rhs, lhs_scales, rhs_scales)))
    gemm = Gemm(_spec("lhs", lhs, lhs_scales), _spec("rhs", rhs, rhs_scales), jnp.dtype(preferred_element_type))
    if gemm.a.scaling != gemm.b.scaling:
        raise TypeError(f"lhs has type {lhs.dtype} and rhs {rhs.dtype}; accepted: both FP8 or both FP4")
    if lhs.shape[::2] != rhs.shape[::2]:
        raise ValueError(f"rhs has shape {rhs.shape}; accepted: ({lhs.shape[0]}, rows, {lhs.shape[2]}), as lhs has")
    if gemm.dtype.name not in FLOAT_MAX:
        raise TypeError(f"preferred_element_type is {gemm.dtype}; accepted: {', '.join(FLOAT_MAX)}")

    def product(one: Any) -> jax.Array:
        a, b, a_scales, b_scales = one
        return matmul(gemm, _copy(gemm.a, a, a_scales), _copy(gemm.b, b, b_scales), (len(a), len(b)))

    return product([x[0] for x in operands])[None] if len(lhs) == 1 else lax.map(product, operands)
