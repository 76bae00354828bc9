"""What a call of the gated GEMM asks for."""

from dataclasses import dataclass

from tek_kernels.activation import ACTIVATIONS, Activate, Activation
from tek_kernels.quantize.options import Output

GATED = tuple(name for name, (function, gated) in ACTIVATIONS.items() if gated and function != "clamped")
DTYPES = ("bfloat16", "float16")
SCALINGS = ("delayed", "current")


@dataclass(frozen=True)
class GatedGemm:
    activation: Activation
    formats: tuple[str, str]  # of A and B
    dtype: str  # of x
    programs: int  # the GPU's multiprocessors
    output: Output

    def __post_init__(self) -> None:
        cast = self.output.quantize
        for name, given, accepted in (
            ("activation", self.activation.name, GATED),
            *(("a format", fmt, ("e4m3", "e5m2")) for fmt in self.formats),
            ("dtype", self.dtype, DTYPES),
            ("the output's scaling", cast and cast.spec.scaling, SCALINGS),
        ):
            if given not in accepted:
                raise ValueError(f"{name} is {given!r}; accepted: {', '.join(accepted)}")
        if self.output.plain or self.output.dbias or (cast and cast.col and not cast.spec.transposed):
            raise ValueError(f"output is {self.output}; accepted: a row copy and a transposed column copy only")
        if self.programs < 1:
            raise ValueError(f"programs is {self.programs}; accepted: at least 1")

    @property
    def activate(self) -> Activate:
        return Activate(self.activation, self.output)

    @property
    def label(self) -> str:
        return self.activate.label
