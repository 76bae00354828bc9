"""What a call of the quantize op asks for."""

from dataclasses import dataclass

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.spec import QuantSpec


@dataclass(frozen=True)
class Quantize:
    spec: QuantSpec
    row: bool = True
    col: bool = True
    dbias: str = ""  # the type of the bias gradient, if one is wanted

    def __post_init__(self) -> None:
        if not (self.row or self.col):
            raise ValueError("row and col are both False; accepted: at least one copy")
        if self.dbias and self.dbias not in FLOAT_MAX:
            raise ValueError(f"dbias is {self.dbias!r}; accepted: {', '.join(FLOAT_MAX)}")

    @property
    def sides(self) -> tuple[str, ...]:
        return ("row",) * self.row + ("col",) * self.col

    @property
    def label(self) -> str:
        return self.spec.label


@dataclass(frozen=True)
class Output:
    """What becomes of a matrix that a kernel computes: the matrix itself, quantized copies of it, or both."""

    quantize: Quantize | None = None
    plain: bool = True
    dbias: str = ""  # the type of its column sums, if they are wanted

    def __post_init__(self) -> None:
        if not (self.quantize or self.plain):
            raise ValueError("quantize is None and plain is False; accepted: at least one output")
        if self.quantize and self.quantize.dbias:
            raise ValueError("quantize.dbias is set; accepted: dbias on the Output")
        if self.dbias and self.dbias not in FLOAT_MAX:
            raise ValueError(f"dbias is {self.dbias!r}; accepted: {', '.join(FLOAT_MAX)}")

    @property
    def rounded(self) -> bool:
        """Whether values are rounded to the matrix's type first. TE skips that only for delayed-scaling copies."""
        return self.plain or self.quantize is None or self.quantize.spec.scaling != "delayed"

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs, with each copy's arrays under their common prefix."""
        return (self.quantize.sides if self.quantize else ()) + ("out",) * self.plain + ("dbias",) * bool(self.dbias)

    @property
    def label(self) -> str:
        return self.quantize.label if self.quantize else "plain"
