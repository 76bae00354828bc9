"""What the fused optimizers have in common."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


class Unsupported(ValueError, RuntimeError):
    """An option that cannot be honoured. Transformer Engine raises RuntimeError for these."""


def check_not_negative(**values: Any) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} is {value!r}; accepted: 0 or more")


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure() if closure else None


class FusedOptimizer(torch.optim.Optimizer):
    #: The attribute of a parameter that holds its gradient.
    _gradient = "grad"

    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool | None) -> None:
        if set_grad_none is not None:
            message = "set_grad_none is deprecated; pass set_to_none to zero_grad instead"
            warnings.warn(message, DeprecationWarning, stacklevel=3)
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        """torch's leaves out every option that is an attribute."""
        kept = (name for name in vars(self) if not name.startswith("_") or name in ("_scales", "_gradient"))
        return {name: vars(self)[name] for name in kept if name != "step"}  # which a scheduler wraps

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Free the gradients, or with `set_to_none=False` fill them with zeros."""
        if None not in (set_to_none, self.set_grad_none) and set_to_none != self.set_grad_none:
            raise ValueError(f"set_to_none is {set_to_none}; accepted: None or set_grad_none, {self.set_grad_none}")
        free = next((choice for choice in (set_to_none, self.set_grad_none) if choice is not None), True)
        if self._gradient == "grad":
            return super().zero_grad(free)
        for param in (param for group in self.param_groups for param in group["params"]):
            if free:
                setattr(param, self._gradient, None)
            elif (grad := getattr(param, self._gradient, None)) is not None:
                grad.zero_()
