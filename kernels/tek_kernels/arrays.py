"""The array namespace that references are written over. This one is NumPy's; each frontend subclasses it."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tek_kernels.formats import FORMATS, FP8_NAN

Tensor = Any


class Arrays:
    """Operators, indexing, `reshape`, `.T` and the functions of `lib` that all three libraries spell alike (`where`,
    `minimum`, `isnan`, `stack`, ...) are used directly. What differs, or must be exact, is a method.
    """

    lib: Any = np

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lib, name)

    def dtype(self, name: str) -> Any:
        return getattr(ml_dtypes, name, None) or np.dtype(name)

    def dtype_name(self, x: Tensor) -> str:
        return str(x.dtype).removeprefix("torch.")

    def constant(self, values: Any, dtype: str = "float32") -> Tensor:
        return self.lib.asarray(values, dtype=self.dtype(dtype))

    def arange(self, count: int) -> Tensor:
        return self.lib.arange(count, dtype=self.dtype("int32"))

    def astype(self, x: Tensor, dtype: str) -> Tensor:
        """Convert, rounding to nearest even even if the result is widened again at once."""
        return x.astype(self.dtype(dtype))

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        """Reinterpret as another type of the same width."""
        return x.view(self.dtype(dtype))

    def shared(self, name: str, amax: Tensor) -> Tensor:
        """The amax to cast with, given this array's own. For a shard, it is the largest of all shards."""
        return amax

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        """The correctly rounded FP32 quotient of two arrays."""
        return a / b

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        """The FP32 product, rounded on its own: never regrouped with a neighbouring product."""
        return a * b

    def erf(self, x: Tensor) -> Tensor:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)

    def permute(self, x: Tensor, *axes: int) -> Tensor:
        return x.transpose(axes)

    def pad(self, x: Tensor, rows: int, cols: int) -> Tensor:
        """Grow a matrix to [rows, cols] with zeros."""
        return self.lib.pad(x, ((0, rows - x.shape[0]), (0, cols - x.shape[1])))

    def put(self, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        """A copy of the vector x with x[index] = values."""
        x = x.copy()
        x[index] = values
        return x

    def add_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """A copy of x with each of `rows` added to x[index], which may repeat."""
        x = x.copy()
        np.add.at(x, index, rows)
        return x

    def argsort(self, x: Tensor) -> Tensor:
        """Of a vector, with equal values left in their order."""
        return np.argsort(x, kind="stable")

    def amax(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The largest FP32 magnitude, keeping dimensions. An integer maximum, since a float one can drop a NaN."""
        return self.bitcast(self.lib.amax(self.bitcast(x, "int32") & 0x7FFFFFFF, tuple(axes), keepdims=True), "float32")

    def encode_fp8(self, x: Tensor, fmt: str) -> Tensor:
        """FP32 to FP8 bytes: nearest even, saturating (infinities too), with one byte for every NaN."""
        element = FORMATS[fmt]
        codes = self.bitcast(self.astype(self.lib.clip(x, -element.largest, element.largest), element.dtype), "uint8")
        return self.lib.where(self.lib.isnan(x), self.constant(FP8_NAN, "uint8"), codes)

    def decode_fp8(self, codes: Tensor, fmt: str) -> Tensor:
        return self.astype(self.bitcast(codes, FORMATS[fmt].dtype), "float32")

    def decode_e8m0(self, codes: Tensor) -> Tensor:
        """2^(code - 127), a subnormal for code 0, and NaN for 255."""
        codes = self.astype(codes, "int32")
        values = self.bitcast(self.lib.where(codes == 0, 1 << 22, codes << 23), "float32")
        return self.lib.where(codes == 255, math.nan, values)


NUMPY = Arrays()
