"""What a call of the gated delta rule asks for, and what its kernels are specialized on."""

import math
from dataclasses import dataclass

from tek_kernels.attention.options import Q_FORMATS

#: Added to a head's sum of squares before the root.
EPSILON = 1e-6
#: A lower g counts as this, whose exponential is 0 in FP32 too. Differences of running sums then survive -inf.
LEAST_LOG = -104.0
#: A kernel holds whole keys in its registers.
MAX_KEY_SIZE = 256


@dataclass(frozen=True)
class GatedDelta:
    format: str = "bshd"
    scale: float | None = None  # None is 1/√(key size)
    normalize: bool = False  # each head of q and k is first divided by its length
    final: bool = False

    def __post_init__(self) -> None:
        if self.format not in Q_FORMATS:
            raise ValueError(f"format is {self.format!r}; accepted: {', '.join(map(repr, Q_FORMATS))}")
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"scale is {self.scale!r}; accepted: a finite number or None")

    @property
    def label(self) -> str:
        return self.format

    def scale_for(self, key_size: int) -> float:
        return key_size**-0.5 if self.scale is None else float(self.scale)


@dataclass(frozen=True)
class Build:
    arch: int
    key_size: int
    value_size: int
    keys: int  # `key_size` with its padding
    block: int  # of a value's elements, that a program takes at a time
    blocks: int
    chunk: int
    normalize: bool
