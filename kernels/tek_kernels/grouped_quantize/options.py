"""What calls of the grouped ops ask for, where `Quantize` does not say it."""

from dataclasses import dataclass

from tek_kernels.activation.options import Activation
from tek_kernels.dequantize.options import Dequantize
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.layout import is_flipped
from tek_kernels.quantize.options import Output
from tek_kernels.spec import QuantSpec


@dataclass(frozen=True)
class GroupedDequantize:
    spec: QuantSpec
    dtype: str = "float32"
    side: str = "row"
    outer: bool = True  # as in `Dequantize`

    def __post_init__(self) -> None:
        if self.side not in ("row", "col"):
            raise ValueError(f"side is {self.side!r}; accepted: 'row', 'col'")
        _ = self.single

    @property
    def single(self) -> Dequantize:
        """The same for one matrix."""
        return Dequantize(self.spec, self.dtype, is_flipped(self.spec, self.side), self.outer)

    @property
    def label(self) -> str:
        return self.spec.label


@dataclass(frozen=True)
class GroupedSum:
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in FLOAT_MAX:
            raise TypeError(f"dtype is {self.dtype}; accepted: {', '.join(FLOAT_MAX)}")

    @property
    def label(self) -> str:
        return self.dtype


@dataclass(frozen=True)
class ScaledActivate:
    activation: Activation
    output: Output = Output()
    interleave: int = 0  # a gated input alternates runs of this many gates and linear values; 0 for two halves

    def __post_init__(self) -> None:
        if type(self.interleave) is not int or self.interleave < 0 or (self.interleave and not self.activation.gated):
            raise ValueError(f"interleave is {self.interleave!r}; accepted: 0, or a positive int if gated")

    @property
    def label(self) -> str:
        return f"{self.activation.name} {self.output.label}"
