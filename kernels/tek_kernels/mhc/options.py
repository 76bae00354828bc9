"""The sizes, options and tiles of the mHC ops."""

from dataclasses import dataclass
from typing import NamedTuple

STREAMS = 4
#: The coefficients of a token: `pre`, `post` and `res`. `h` holds them in rows of `PADDED`.
MIXES, PADDED = STREAMS * (2 + STREAMS), 32
#: Under the root of the mean square.
EPSILON = 2.0**-23
#: The gradient's kernel keeps every iterate in registers.
MAX_ITERATIONS = 256


@dataclass(frozen=True)
class Mix:
    exact: bool = False  # the projection's products keep all of FP32's bits, and not TF32's 11 or more
    iterations: int = 20  # Sinkhorn's

    def __post_init__(self) -> None:
        if type(self.iterations) is not int or not 0 <= self.iterations <= MAX_ITERATIONS:
            raise ValueError(f"iters is {self.iterations!r}; accepted: an integer from 0 to {MAX_ITERATIONS}")

    @property
    def label(self) -> str:
        return "exact" if self.exact else "fast"


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int = 1
    span: int = 0  # of a sum that programs share: how many terms each takes


#: By kernel. They were measured on Hopper.
TILES = {
    "projection": Tile(128, 128, 8, 3, 4096),
    "projection_gradient": Tile(64, 128, 8, 3, 1024),
    "projection_sum": Tile(16, PADDED, 4),
    "weights_sum": Tile(PADDED, 64, 4),
    "scale": Tile(16, PADDED, 4),
    "scale_gradient": Tile(32, PADDED, 4),
    "scale_sum": Tile(256, PADDED, 8),
    "sinkhorn": Tile(32, STREAMS**2, 4),
    "sinkhorn_gradient": Tile(8, STREAMS**2, 4),
    "aggregate": Tile(1, 1024, 4),
    "aggregate_gradient": Tile(1, 512, 4, 3),
    "expand": Tile(1, 1024, 4),
    "expand_gradient": Tile(1, 512, 4, 3),
}
#: Operands other than BF16 go through shared memory in FP32, of which some GPUs have only 99 KiB.
WIDE_TILES = {"projection": Tile(64, 32, 4, 3, 2048), "projection_gradient": Tile(32, 64, 4, 2, 1024)}
