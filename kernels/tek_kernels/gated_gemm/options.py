"""What a call of the gated GEMM asks for."""

from dataclasses import dataclass

from tek_kernels.activation import ACTIVATIONS, Activate, Activation
from tek_kernels.quantize.options import Output
from tek_kernels.spec import QuantSpec

_GATED = tuple(name for name, (function, gated) in ACTIVATIONS.items() if gated and function != "clamped")


def why_not(activation: Activation, a: QuantSpec, b: QuantSpec, cast: QuantSpec, dtype: str, backward: bool) -> str:
    """Why the op cannot do this; empty if it can."""
    if activation.name not in _GATED:
        return f"activation is {activation.name!r}; accepted: {', '.join(_GATED)}"
    if dtype not in ("bfloat16", "float16"):
        return f"dtype is {dtype!r}; accepted: bfloat16, float16"
    specs = a, b, cast
    in_blocks = all(spec.scaling == "block" and spec.pow2 for spec in specs) and not backward
    if any(spec.block for spec in specs) and not (in_blocks and b.square and not a.square and not cast.square):
        return (
            f"A, B and the cast are {', '.join(spec.label for spec in specs)}; accepted: per-tensor scales or, "
            "forward, 128-blocks with power-of-two scales that are square for B alone"
        )
    return ""


@dataclass(frozen=True)
class GatedGemm:
    activation: Activation
    a: QuantSpec
    b: QuantSpec
    dtype: str  # of x, and that the product is rounded to
    backward: bool
    programs: int  # the GPU's multiprocessors
    output: Output

    def __post_init__(self) -> None:
        if not self.output.quantize or self.output.plain or self.output.dbias:
            raise ValueError(f"output is {self.output}; accepted: quantized copies only")
        if reason := why_not(self.activation, self.a, self.b, self.output.quantize.spec, self.dtype, self.backward):
            raise ValueError(reason)
        if self.programs < 1:
            raise ValueError(f"programs is {self.programs}; accepted: at least 1")

    @property
    def activate(self) -> Activate:
        return Activate(self.activation, self.output)

    @property
    def label(self) -> str:
        return self.activate.label + " backward" * self.backward
