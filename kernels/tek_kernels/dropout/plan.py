"""The options and plan of dropout."""

from collections.abc import Mapping
from dataclasses import dataclass

from tek_kernels.plan import Array, Launch, Plan, cdiv, check_inputs
from tek_kernels.quantize.plan import aligned_cols, matrix
from tek_kernels.tiles import tile_for

_LEVELS = 1 << 16


@dataclass(frozen=True)
class Dropout:
    rate: float
    label = "mask"

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise ValueError(f"the dropout rate is {self.rate!r}; accepted: 0 to 1")

    @property
    def threshold(self) -> int:
        """An element stays if its 16 random bits are at least this."""
        return round(self.rate * _LEVELS)

    @property
    def gain(self) -> float:
        return _LEVELS / (_LEVELS - self.threshold) if self.threshold < _LEVELS else 0.0


def plan_dropout(options: Dropout, inputs: Mapping[str, Array], arch: int) -> Plan:
    x = matrix(inputs, "dropout")
    reads = {"x": x, "seed": Array((2,), "int32")} | ({"residual": x} if "residual" in inputs else {})
    check_inputs("dropout", inputs, reads)
    (rows, cols), tile = x.shape, tile_for("plain", arch)
    across = cdiv(cols or 1, tile.cols)
    launch = Launch(
        "tek_kernels.dropout.kernel:dropout_kernel",
        grid=cdiv(rows or 1, tile.rows) * across,
        warps=tile.warps,
        reads=tuple(reads),
        updates=(),
        writes=("out",),
        sizes={"rows": rows, "cols": cols, "across": across, "threshold": options.threshold},
        scalars={"gain": options.gain},
        constants={"ARCH": arch, **tile.constants},
        multiples=aligned_cols(x),
        unaligned=("seed",),
    )
    return Plan(inputs, {"out": x}, (launch,))
