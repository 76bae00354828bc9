"""What the factory of a `CustomRecipe` is asked, and what it may answer besides a quantizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tek.common.recipe import DelayedScaling, Format


@dataclasses.dataclass(frozen=True)
class QuantizerRole:
    """One tensor of one module. An empty field is unknown.

    A layer's GEMM has the `module_type` "linear" and the `tensor_type`s "input", "weight" and "grad_output".
    """

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""

    def __str__(self) -> str:
        return "|".join(f"{field}={value}" for field, value in vars(self).items() if value) or "QuantizerRole()"


@dataclasses.dataclass(frozen=True)
class QuantizerRequest:
    """The parent of answers that leave a quantizer's state to the module, which updates and saves it."""


@dataclasses.dataclass(frozen=True)
class DelayedScalingRequest(QuantizerRequest):
    """Asks for delayed scaling, with the options of `DelayedScaling`."""

    fp8_format: Format = Format.HYBRID
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        self.recipe()

    def recipe(self) -> DelayedScaling:
        """The built-in recipe that treats every tensor this way."""
        return DelayedScaling(**vars(self), backward_override=None)
