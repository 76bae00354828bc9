"""A·Bᵀ of two quantized copies: in the tensor cores where they have the format, and emulated exactly elsewhere."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tek.jax import cuda, manual
from tek.jax.arrays import JAX
from tek.jax.cublas import plus
from tek.jax.product import product
from tek.jax.runner import run_on_tokens
from tek_kernels import choices, host
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.dequantize.reference import outer_scale
from tek_kernels.emulation import operand_options, product_scale
from tek_kernels.formats import FORMATS
from tek_kernels.hardware import why_not_native
from tek_kernels.quantize import QUANTIZE, Quantize
from tek_kernels.spec import QuantSpec

#: The arrays of `tek_kernels.layout.copy_arrays`.
Copy = dict[str, jax.Array]
#: A bias, an array like the result, both or neither.
Addends = Sequence[jax.Array]

_SELF_CHECK_TOLERANCE = 0.003  # rounding a result to BF16 errs by 0.0017


class Gemm(NamedTuple):
    a: QuantSpec
    b: QuantSpec
    dtype: Any
    fast: bool = False
    depth: int = 1  # how many of the last dimensions are summed


def copy_of(results: dict[str, Any], side: str) -> Copy:
    """One copy out of the results of `QUANTIZE`; empty if it was not made."""
    return {name.removeprefix(f"{side}_"): x for name, x in results.items() if name.startswith(f"{side}_")}


def _finish(gemm: Gemm, sums: jax.Array, a: Copy, b: Copy, addends: Addends) -> jax.Array:
    """Apply the tensor-wide or row-wide scales to an FP32 product, and add the addends."""
    if (scale := product_scale(JAX, gemm.a, a, gemm.b, b, sums.ndim)) is not None:
        sums = sums * scale
    return plus(sums, addends).astype(gemm.dtype)


def _emulated(gemm: Gemm, a: Copy, b: Copy, addends: Addends) -> jax.Array:
    left = run_on_tokens(DEQUANTIZE, operand_options(gemm.a, gemm.b), a["data"].ndim - gemm.depth, a)["values"]
    right = run_on_tokens(DEQUANTIZE, operand_options(gemm.b, gemm.a), b["data"].ndim - gemm.depth, b)["values"]
    # With nothing to apply afterwards, the GEMM rounds its own FP32 sums, which saves a pass over the result.
    bare = not addends and outer_scale(JAX, gemm.a, a["scale"], a.get("amax")) is None and gemm.dtype == left.dtype
    return _finish(gemm, product(left, right, gemm.depth, gemm.dtype if bare else jnp.float32), a, b, addends)


def _elements(spec: QuantSpec, copy: Copy) -> jax.Array:
    """The codes in their own type. FP4 gains a last dimension of two, low nibble first, which the reshape removes."""
    return JAX.bitcast(copy["data"], FORMATS[spec.fmt].dtype).reshape(*copy["data"].shape[:-1], -1)


def _per_tensor(gemm: Gemm, a: Copy, b: Copy, addends: Addends) -> jax.Array:
    left, right, scale = _elements(gemm.a, a), _elements(gemm.b, b), a["scale"][0] * b["scale"][0]
    return product(left, right, gemm.depth, gemm.dtype, gemm.fast, scale, *addends)


def _block_scaled(gemm: Gemm, a: Copy, b: Copy, addends: Addends) -> jax.Array:
    """MXFP8 or NVFP4 on Blackwell. XLA swizzles the scales itself."""

    def operand(spec: QuantSpec, copy: Copy) -> tuple[jax.Array, jax.Array]:
        pair = _elements(spec, copy), copy["scale"]
        elements, scales = (x.reshape(math.prod(x.shape[: -gemm.depth]), -1) for x in pair)
        scales = scales[: elements.shape[0], : elements.shape[1] // spec.block]
        return elements[None], JAX.bitcast(scales, "float8_e8m0fnu" if spec.scaling == "mx" else "float8_e4m3fn")[None]

    (left, left_scales), (right, right_scales) = operand(gemm.a, a), operand(gemm.b, b)
    dtype = gemm.dtype if not addends and gemm.a.scaling == "mx" else jnp.float32
    found = jax.nn.scaled_matmul(left, right, left_scales, right_scales, preferred_element_type=dtype)
    found = found.reshape(a["data"].shape[: -gemm.depth] + b["data"].shape[: -gemm.depth])
    return _finish(gemm, manual.vary(found, manual.varying(a, b)), a, b, addends)


BACKENDS: dict[str, Callable[..., jax.Array]] = {
    "cuBLASLt": _per_tensor,
    "scaled_matmul": _block_scaled,
    "emulation": _emulated,
}


def _disagreement(backend: str, a_spec: QuantSpec, b_spec: QuantSpec) -> str:
    random = np.random.default_rng(0)

    def operand(spec: QuantSpec, rows: int) -> tuple[dict[str, Any], np.ndarray]:
        # Magnitudes vary from block to block, so that a scale read from the wrong place shows.
        x = random.standard_normal((rows, 256)) * np.exp2(random.integers(-3, 4, (rows, 8))).repeat(32, 1)
        copy: Any = copy_of(host.run_reference(QUANTIZE, Quantize(spec, col=False), x=x.astype(np.float32)), "row")
        return copy, host.run_reference(DEQUANTIZE, Dequantize(spec), **copy)["values"]

    (a, left), (b, right) = operand(a_spec, 256), operand(b_spec, 160)
    exact = left @ right.T
    bias = (random.standard_normal(len(right)) * exact.std() / 4).astype(jnp.bfloat16)
    expected = exact + bias.astype(np.float32)
    try:
        found = jax.jit(functools.partial(BACKENDS[backend], Gemm(a_spec, b_spec, jnp.bfloat16)))(a, b, [bias])
        share = np.linalg.norm(np.asarray(found, np.float32) - expected) / np.linalg.norm(expected)
    except Exception as error:  # JAX, XLA and the libraries each refuse in types of their own
        return f"{backend} failed its self-check: {error!r:.300}"
    return "" if share <= _SELF_CHECK_TOLERANCE else f"{backend} failed its self-check: it is off by {share:.2g}"


@functools.cache
def self_check(backend: str, a_spec: QuantSpec, b_spec: QuantSpec) -> str:
    """How a backend differs from the emulation; empty if it agrees. A new thread is outside the caller's trace."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_disagreement, backend, a_spec, b_spec).result()


def why_emulated(scaling: str, arch: int) -> str:
    return "XLA has no GEMM with 128-block scales" if scaling == "block" else why_not_native(scaling, arch)


def _backend_on_gpu(a: QuantSpec, b: QuantSpec) -> str:
    backend, failure = "emulation", ""
    reason = why_emulated(a.scaling, cuda.architecture())
    if not reason and a.fmt == b.fmt == "e5m2":
        reason = "the libraries have no GEMM of two E5M2 operands"
    if not reason and a.block:
        failure = self_check("scaled_matmul", QuantSpec(a.scaling, a.fmt), QuantSpec(b.scaling, b.fmt))
    if not (reason or failure):
        backend = "scaled_matmul" if a.block else "cuBLASLt"
    choices.record("jax", f"gemm {a.scaling}", backend, reason or failure, slow=bool(failure))
    return backend


@jax.named_scope("tek.gemm")
def matmul(gemm: Gemm, a: Copy, b: Copy, shape: tuple[int, ...], bias: Any = None, addend: Any = None) -> jax.Array:
    """A·Bᵀ + bias + addend, cut from the copies' padded size to `shape`. Addends are rounded to the result's type.

    The copies' dimensions that `shape` does not account for are the summed ones.
    """
    gemm = gemm._replace(depth=(a["data"].ndim + b["data"].ndim - len(shape)) // 2)
    stored = a["data"].shape[: -gemm.depth] + b["data"].shape[: -gemm.depth]
    addends = [
        jnp.pad(x.astype(gemm.dtype), [(0, n - size) for n, size in zip(stored[-x.ndim :], x.shape, strict=True)])
        for x in (bias, addend)
        if x is not None
    ]
    backend, emulate = _backend_on_gpu(gemm.a, gemm.b), functools.partial(_emulated, gemm)
    if backend == "emulation":
        result = emulate(a, b, addends)
    else:
        result = lax.platform_dependent(a, b, addends, cuda=functools.partial(BACKENDS[backend], gemm), default=emulate)
    return result[tuple(map(slice, shape))]
