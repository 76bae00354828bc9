"""The bundles that both kernels take. In a launch each field holds a name, and in a kernel that argument."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """An operand or the result. A `stride` is from one row to the next, and a `step` from one group to the next."""

    data: Any  # with a table, the first group's
    table: Any
    scale: Any
    amax: Any
    stride: Any
    step: Any
    scale_stride: Any
    scale_step: Any
    amax_step: Any


class Sizes(NamedTuple):
    """A group's product is [rows, cols], summed over `depth`. Where that is the group's own size, this holds M."""

    groups: Any
    tokens: Any
    rows: Any
    cols: Any
    depth: Any


@dataclass(frozen=True)
class Reading:
    """How a kernel reads an operand: what matters of its `QuantSpec`, so that other options share a compiled kernel."""

    scaling: str  # "float", "tensor", "block", "mx" or "nvfp4"
    flipped: bool = False  # the summed dimension is the first, not the last
    fmt: str = ""
    block: int = 0
    square: bool = False
    swizzled: bool = False
    row_scaled: bool = False
    scale_max: int = 0

    @property
    def step(self) -> int:
        """The terms in 128 bytes of what Hopper's kernel multiplies: FP8 codes, or else values of 16 bits."""
        return 128 if self.scaling in ("tensor", "block") else 64


@dataclass(frozen=True)
class Method:
    """How Hopper's kernel makes its tiles of 128 by 256."""

    wgrad: bool
    promoting: bool
    accumulate: bool
    stages: int = 4  # of operands, 48 KiB each
