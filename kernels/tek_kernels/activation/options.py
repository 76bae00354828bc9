"""TE's twelve activations."""

import math
import numbers
from dataclasses import dataclass

from tek_kernels.quantize.options import Output

#: Each name's function f, and whether it is gated: f(a)·b, for the two halves [a | b] of the input.
ACTIVATIONS = {
    "gelu": ("gelu", False),
    "geglu": ("gelu", True),
    "glu": ("sigmoid", True),
    "qgelu": ("qgelu", False),
    "qgeglu": ("qgelu", True),
    "relu": ("relu", False),
    "reglu": ("relu", True),
    "srelu": ("srelu", False),
    "sreglu": ("srelu", True),
    "silu": ("silu", False),
    "swiglu": ("silu", True),
    "clamped_swiglu": ("clamped", True),
}

#: GELU's tanh form is x·σ(x·(GELU_LINEAR + GELU_CUBIC·x²)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class Activation:
    """The numbers are `clamped_swiglu`'s: a·σ(alpha·a)·(b + glu_linear_offset), with a ≤ limit and |b| ≤ limit."""

    name: str
    limit: float = 7.0
    alpha: float = 1.702
    glu_linear_offset: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in ACTIVATIONS:
            raise ValueError(f"activation is {self.name!r}; accepted: {', '.join(ACTIVATIONS)}")
        for name in ("limit", "alpha", "glu_linear_offset"):
            if not isinstance(value := getattr(self, name), numbers.Real) or not math.isfinite(value):
                raise ValueError(f"the activation's {name} is {value!r}; accepted: a finite number")
            object.__setattr__(self, name, float(value))
        if self.limit < 0:
            raise ValueError(f"the activation's limit is {self.limit!r}; accepted: at least 0")

    @property
    def function(self) -> str:
        return ACTIVATIONS[self.name][0]

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.name][1]

    @property
    def slope(self) -> float:
        """For the functions x·σ(slope·x)."""
        return {"qgelu": 1.702, "clamped": self.alpha}.get(self.function, 1.0)


@dataclass(frozen=True)
class Activate:
    activation: Activation
    output: Output = Output()

    @property
    def label(self) -> str:
        return f"{self.activation.name} {self.output.label}"
