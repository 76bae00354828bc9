"""Element formats, and the names that plans use for array types."""

from dataclasses import dataclass

FP32_MAX = 3.4028234663852886e38
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP8_NAN = 0x7F


@dataclass(frozen=True)
class ElementFormat:
    """A narrow floating-point format. `dtype` is its name in ml_dtypes, torch and JAX alike."""

    dtype: str
    largest: float
    mantissa_bits: int
    bias: int


FORMATS = {
    "e4m3": ElementFormat("float8_e4m3fn", 448.0, 3, 7),
    "e5m2": ElementFormat("float8_e5m2", 57344.0, 2, 15),
    "e2m1": ElementFormat("float4_e2m1fn", 6.0, 1, 1),
}

#: The types that can be quantized, with their largest finite values.
FLOAT_MAX = {"float32": FP32_MAX, "bfloat16": 3.3895313892515355e38, "float16": 65504.0}

#: Quantized elements and byte-sized scales always travel as uint8, which every architecture and framework has.
ITEMSIZE = {"float32": 4, "bfloat16": 2, "float16": 2, "int64": 8, "int32": 4, "int16": 2, "uint8": 1, "bool": 1}
