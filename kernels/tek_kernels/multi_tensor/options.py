"""The options of the multi-tensor ops. Every number is a run-time argument, so a schedule compiles nothing."""

from typing import NamedTuple

#: The state that may be stored under a scale, in the order that the kernel keeps it.
SCALED = ("exp_avg", "exp_avg_sq", "master")
#: What a scale brings the amax to, by storage type. Transformer Engine leaves FP16 this headroom too.
LARGEST = {"float16": 32752.0, "uint8": 448.0}
#: So that a code times its scale is never subnormal.
SMALLEST_SCALE = 2.0**-100


class Adam(NamedTuple):
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    step: int = 1  # counted from 1. The moments' bias is not corrected if it is 0
    l2: float = 0.0  # the weight decay that is added to the gradient
    decay: float = 0.0  # and that which is added to the update, as in AdamW
    fmt: str = "e4m3"  # of FP8 parameters

    @property
    def label(self) -> str:
        return self.fmt


class Sgd(NamedTuple):
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    l2: float = 0.0  # the weight decay that is added before the momentum
    decay: float = 0.0  # and after it
    scale: float = 1.0  # of the gradient
    nesterov: bool = False
    first: bool = False  # the momentum starts as the gradient

    @property
    def label(self) -> str:
        return "lists"


class Scale(NamedTuple):
    scale: float = 1.0

    @property
    def label(self) -> str:
        return "lists"


def scalars(options: Adam | Sgd | Scale) -> dict[str, float]:
    """The options that the kernel takes as FP32 arguments."""
    return {name: float(value) for name, value in options._asdict().items() if name != "fmt"}
