"""What a call of a norm asks for."""

import math
import numbers
from dataclasses import dataclass

from tek_kernels.quantize.options import Output

MAX_WIDTH = 1 << 20


@dataclass(frozen=True)
class Norm:
    rms: bool = False
    eps: float = 1e-5
    zero_centered: bool = False  # multiply by 1 + gamma

    def __post_init__(self) -> None:
        if not isinstance(self.eps, numbers.Real) or not 0 <= self.eps < math.inf:
            raise ValueError(f"eps is {self.eps!r}; accepted: a finite number of at least 0")
        object.__setattr__(self, "eps", float(self.eps))

    @property
    def name(self) -> str:
        return "RMSNorm" if self.rms else "LayerNorm"


@dataclass(frozen=True)
class Normalize:
    norm: Norm
    output: Output = Output()

    @property
    def label(self) -> str:
        return f"{self.norm.name} {self.output.label}"


@dataclass(frozen=True)
class NormGradient:
    norm: Norm
    parameters: bool = True  # whether the gradients of gamma and beta are wanted

    @property
    def label(self) -> str:
        return self.norm.name
