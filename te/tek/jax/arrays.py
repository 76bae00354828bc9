"""The array namespace of the references, on jax.numpy, with XLA kept from changing any rounding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.formats import FORMATS, FP8_NAN


def wide_quotient(a: Tensor, b: Tensor) -> Tensor:
    """XLA's FP32 division on a GPU may be two units off. An FP64 quotient rounds to the exact FP32 one."""
    with jax.enable_x64():
        return lax.div(*lax.optimization_barrier((a.astype("float64"), b.astype("float64")))).astype("float32")


class JaxArrays(Arrays):
    lib: Any = jnp

    def astype(self, x: Tensor, dtype: str) -> Tensor:
        # XLA drops a narrowing conversion that is followed by a widening one.
        if x.dtype == jnp.float32 and dtype == "bfloat16":
            return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).astype(dtype)
        if dtype == "float16":
            return lax.optimization_barrier(x.astype(dtype))
        return x.astype(dtype)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return lax.bitcast_convert_type(x, self.dtype(dtype))

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        # Broadcast first: XLA turns a division by a broadcast value into a product with its reciprocal.
        a, b = lax.optimization_barrier(jnp.broadcast_arrays(a, b))
        return lax.optimization_barrier(lax.platform_dependent(a, b, cuda=wide_quotient, default=lax.div))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = lax.optimization_barrier((a, b))
        return lax.optimization_barrier(a * b)

    def erf(self, x: Tensor) -> Tensor:
        return lax.erf(x)

    def scan(self, step: Any, totals: Any, count: int) -> Any:
        return lax.scan(step, totals, self.arange(count))

    def put(self, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return x.at[index].set(values)

    def add_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.at[index].add(rows)

    def argsort(self, x: Tensor) -> Tensor:
        return jnp.argsort(x, stable=True)

    def encode_fp8(self, x: Tensor, fmt: str) -> Tensor:
        """On the bits, because some of XLA's conversions to FP8 round twice, by way of FP16."""
        element, bits = FORMATS[fmt], self.bitcast(x, "int32")
        dropped = 23 - element.mantissa_bits
        size = jnp.minimum(bits & 0x7FFFFFFF, self.bitcast(self.constant(element.largest), "int32"))
        rounded = (size + (1 << (dropped - 1)) - 1 + ((size >> dropped) & 1)) >> dropped
        normal = rounded - ((127 - element.bias) << element.mantissa_bits)
        # The last place of this number is the format's smallest step, so adding it rounds a subnormal.
        anchor = self.constant(2.0 ** (1 - element.bias + dropped))
        subnormal = self.bitcast(self.bitcast(size, "float32") + anchor, "int32") & 0xFF
        codes = jnp.where(size < (128 - element.bias) << 23, subnormal, normal) | ((bits >> 24) & 0x80)
        return jnp.where(jnp.isnan(x), FP8_NAN, codes).astype("uint8")


class Sharing(JaxArrays):
    """For a reference that runs on one shard of its arrays."""

    def __init__(self, share: Callable[[str, Tensor], Tensor]) -> None:
        self._share = share

    def shared(self, name: str, amax: Tensor) -> Tensor:
        return self._share(name, amax)


JAX = JaxArrays()
