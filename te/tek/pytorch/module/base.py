"""The parent of modules that quantize."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

from tek.pytorch import extra_state
from tek.pytorch.extra_state import UnsafeExtraStateError
from tek.pytorch.mode import local
from tek.pytorch.state import LayerState


def unobserved(module: torch.nn.Module, kind: type) -> bool:
    """Whether a parent may skip a module's `forward` and fuse across it: it is a plain `kind`, with no hook."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )


class TransformerEngineBaseModule(torch.nn.Module):
    """Owns the quantization state, and saves it as `_extra_state`."""

    _num_gemms = 1

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._state = LayerState(self._num_gemms)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The last recipe used and, under delayed scaling, the live records `scaling_fwd` and `scaling_bwd`."""
        return self._state.meta

    def _state_device(self) -> torch.device:
        """Where state goes until a call says otherwise. On the meta device it would be lost."""
        device = next((parameter.device for parameter in self.parameters()), None)
        return torch.device("cpu") if device is None or device.type == "meta" else device

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Create the state of the active `autocast` now, instead of in the first call."""
        if num_gemms not in (1, self._num_gemms):
            raise ValueError(f"num_gemms is {num_gemms!r}; accepted: {self._num_gemms}")
        if key := local.autocast.key:
            self._state.quantizers(key, self._state_device())

    def reset_fp8_meta_tensors(self) -> None:
        """Return delayed scaling to its start: scales of one, and no history."""
        for name, tensor in self._state.tensors().items():
            tensor.fill_(name.startswith("scale"))

    def need_backward_dw(self) -> bool:
        return False

    def backward_dw(self) -> None:
        """A module without weights has no gradient to delay."""

    def fast_setattr(self, name: str, value: Any) -> None:
        """Set an attribute that is no parameter, buffer or module."""
        self.__dict__[name] = value

    def get_extra_state(self) -> Tensor:
        return self._state.save()

    def set_extra_state(self, state: Any) -> None:
        self._state.load(state, self._state_device())

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        """Accept checkpoints that have no `_extra_state`, and refuse a bad one before any weight is overwritten."""
        key = prefix + "_extra_state"
        # A hook or a subclass may turn the payload into one of ours, so then it cannot be judged early.
        wrapped = type(self).set_extra_state is not TransformerEngineBaseModule.set_extra_state
        try:
            if not (wrapped or self._load_state_dict_pre_hooks):
                extra_state.load(state_dict.get(key), self._num_gemms)
            self._state.forget()
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        except UnsafeExtraStateError as error:
            raise UnsafeExtraStateError(f"{prefix}{error}") from error.__cause__
        if key in missing:
            missing.remove(key)
