"""`LayerNorm` and `RMSNorm`: the ops of those names, with their older arguments."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import torch

from tek.pytorch.module import checks
from tek.pytorch.ops.basic import layer_norm, rmsnorm
from tek.pytorch.ops.basic.norm import NormOp, checked_parameters, norm_of, reset_norm
from tek.pytorch.parallel import data
from tek.pytorch.parallel.tensor import mark

__all__ = ["NORMALIZATIONS", "LayerNorm", "RMSNorm", "checked_parameters", "norm_of", "reset_norm"]

NORMALIZATIONS = ("LayerNorm", "RMSNorm")


class _Normalization(NormOp):
    """The keywords `device` and `dtype` place the parameters. `sm_margin` is a performance hint, and is ignored."""

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(kwargs.keys() - {"device", "dtype", "sm_margin"}):
            raise TypeError(f"{unknown[0]} is not an argument; accepted as further keywords: device, dtype, sm_margin")
        if params_dtype is not None and kwargs.get("dtype") not in (None, params_dtype):
            raise ValueError(f"params_dtype is {params_dtype} and dtype is {kwargs['dtype']}; accepted: one of them")
        if (normalized_shape is None) == (hidden_size is None):
            raise ValueError(
                f"normalized_shape is {normalized_shape!r} and hidden_size {hidden_size!r}; accepted: one of them"
            )
        if normalized_shape is None:
            warnings.warn("hidden_size is deprecated: use normalized_shape", DeprecationWarning, stacklevel=2)
        kwargs["dtype"] = checks.parameter_type(params_dtype or kwargs.get("dtype"))
        shape: Any = hidden_size if normalized_shape is None else normalized_shape
        super().__init__(shape, eps=eps, zero_centered_gamma=zero_centered_gamma, **kwargs)
        self.sequence_parallel = sequence_parallel
        self._mark_parallel()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parallel()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._mark_parallel()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark_parallel()

    def _mark_parallel(self) -> None:
        """Copies, `to_empty` and loading with `assign` make parameters without their attributes."""
        for parameter in self.parameters() if getattr(self, "sequence_parallel", None) is not None else ():
            mark(parameter, sequence_parallel=self.sequence_parallel)

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """As in the other modules, parameters on the meta device stay there."""
        if not defer_init:
            data.materialize(self)
            reset_norm(*self._parts(), self.zero_centered_gamma)
            self._mark_parallel()


def _margin(name: str) -> property:
    """A hint that can be read and set, and is ignored."""
    return property(
        lambda self: vars(self).get(name, self._sm_margin), lambda self, margin: vars(self).update({name: margin})
    )


class LayerNorm(_Normalization, layer_norm.LayerNorm):
    """y = (x - mean) / √(variance + eps) · weight + bias, over the trailing dimensions."""

    fwd_ln_sm_margin, bwd_ln_sm_margin, inf_ln_sm_margin = map(_margin, ("_fwd", "_bwd", "_inf"))

    def reset_layer_norm_parameters(self) -> None:
        self.reset_parameters()


class RMSNorm(_Normalization, rmsnorm.RMSNorm):
    """y = x / √(mean(x²) + eps) · weight, over the trailing dimensions."""

    fwd_rmsnorm_sm_margin, bwd_rmsnorm_sm_margin, inf_rmsnorm_sm_margin = map(_margin, ("_fwd", "_bwd", "_inf"))

    def reset_rms_norm_parameters(self) -> None:
        self.reset_parameters()
