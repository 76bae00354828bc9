"""The per-tensor FP8 GEMM, written so that XLA makes it one cuBLASLt call with its FP32 scale and addends.

XLA folds only a scale of the product's type into that call. For a BF16 product, our narrowing of the scale and XLA's
widening then cancel. Where it does not fold, as when it splits a long sum, the scale would stay rounded: so each shape
is compiled once on its own to see, and gets an FP32 product if need be. Writing the custom call out is not possible,
since XLA aborts when it meets one before layout assignment.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax import lax
from jax.sharding import SingleDeviceSharding

from tek_kernels import choices

BY_ROWS = (((1,), (1,)), ((), ()))
#: The custom call that XLA runs FP8 GEMMs on cuBLASLt with.
FP8_CALL = "__cublas$lt$matmul$f8"
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}


def plus(product: jax.Array, addends: Sequence[jax.Array]) -> jax.Array:
    for addend in addends:
        product += lax.expand_dims(addend.astype(product.dtype), range(product.ndim - addend.ndim))
    return product


def _scaled_dot(dtype: str, fast: bool, *operands: jax.Array) -> jax.Array:
    # The barriers keep this dot from being merged with another, and anything from moving between its steps.
    a, b, scale = lax.optimization_barrier(operands[:3])
    # Naming the algorithm keeps it from XLA's own Triton GEMM, which takes long to tune.
    presets = lax.DotAlgorithmPreset
    algorithm = presets.ANY_F8_ANY_F8_F32_FAST_ACCUM if fast else presets.ANY_F8_ANY_F8_F32
    return plus(lax.dot_general(a, b, BY_ROWS, algorithm, dtype) * scale.astype(dtype), operands[3:])


@functools.lru_cache(maxsize=4096)
def _folds(fast: bool, *operands: jax.ShapeDtypeStruct) -> bool:
    """Whether XLA gives cuBLASLt the unrounded scale of this BF16 GEMM. Asking takes about 0.1 s."""

    def program() -> str:
        lowered = jax.jit(functools.partial(_scaled_dot, "bfloat16", fast), out_shardings=here).lower(*operands)
        return lowered.compile(_UNTUNED).as_text() or ""

    try:
        here = SingleDeviceSharding(jax.local_devices(backend="cuda")[0])
    except RuntimeError:  # lowering for a GPU that is not here
        return False
    with ThreadPoolExecutor(1) as pool:  # a new thread is outside the caller's trace and mesh
        hlo = pool.submit(program).result()
    if FP8_CALL not in hlo:
        choices.record("jax", "gemm per-tensor", "XLA GEMM", "XLA did not hand it to cuBLASLt", slow=True)
    return FP8_CALL in hlo and "bf16[]" not in hlo


def fp8_gemm(operands: Sequence[jax.Array], dtype: str, fast: bool, on_cuda: bool) -> jax.Array:
    """A·Bᵀ·scale + addends on one device, where `operands` are the matrices A and B, a scalar scale and any addends."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    if on_cuda and dtype == "bfloat16" and _folds(fast, *shapes):
        return lax.optimization_barrier(_scaled_dot("bfloat16", fast, *operands))
    return _scaled_dot("float32", fast, *operands).astype(dtype)
