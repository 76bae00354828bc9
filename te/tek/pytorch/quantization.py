"""`autocast`, and what the GPU can do in hardware."""

import contextlib
import warnings
from typing import Any

import torch

from tek.common.recipe import Recipe
from tek.common.roles import DelayedScalingRequest as DelayedScalingRequest
from tek.common.roles import QuantizerRequest as QuantizerRequest
from tek.common.roles import QuantizerRole as QuantizerRole
from tek.common.scheme import default_recipe, settings
from tek.pytorch import delayed, recompute, traced
from tek.pytorch.device import current_arch
from tek.pytorch.global_state import FP8GlobalStateManager as FP8GlobalStateManager
from tek.pytorch.mode import local, mode_key
from tek.pytorch.model_init import fp8_model_init as fp8_model_init
from tek.pytorch.model_init import quantized_model_init as quantized_model_init
from tek_kernels.hardware import why_not_native

_is_compiling = torch.compiler.is_dynamo_compiling


def get_default_recipe() -> Recipe:
    """MXFP8 on sm_100 to sm_119, current scaling on sm_120 and later, and otherwise delayed scaling."""
    return default_recipe(current_arch())


def _push(key: str) -> None:
    state = local.autocast
    state.outer_keys.append(state.key)
    state.key = key


def _pop() -> str:
    state = local.autocast
    left, state.key = state.key, state.outer_keys.pop()
    return left


class autocast(contextlib.ContextDecorator):
    """Inside this context, modules quantize by `recipe`. It nests, and holds for this thread only.

    Run backward outside it: each gradient follows the recipe that its forward pass saw. Under delayed scaling, the
    forward scales advance when the outermost enabled context exits in grad mode, and the gradients' when a backward
    pass ends. With `reduce_amax`, amaxes are first reduced over `amax_reduction_group`, by default all ranks.

    With `calibrating` and not `enabled`, modules compute unquantized, and delayed scaling's forward scales are set
    from the amaxes seen so far, in grad mode or not. `_graph` leaves the forward scales for a later exit to advance.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
    ) -> None:
        for name, flag in (("enabled", enabled), ("calibrating", calibrating), ("_graph", _graph)):
            if flag not in (True, False):
                raise TypeError(f"{name} is {flag!r}; accepted: True or False (pass a recipe as recipe=...)")
        self._calibrating, self._graph = calibrating and not enabled, _graph
        self._enabled, self._recipe, self._group = enabled, recipe, amax_reduction_group

    def __enter__(self) -> None:
        state = local.autocast
        if not _is_compiling():
            recompute.look_around()  # a checkpoint must see the state that this one is entered from
            state.unclaimed = state.unclaimed or not state.outer_keys
        if not (self._enabled or self._calibrating):
            key = ""
        elif _is_compiling():
            key = traced.key_of(self._recipe, self._group, self._calibrating)
        else:
            snapshot = settings(get_default_recipe() if self._recipe is None else self._recipe)
            key = mode_key(snapshot, self._group, self._calibrating)
        traced.undone_later(_push, key) if _is_compiling() else _push(key)

    def __exit__(self, *exception: object) -> None:
        state, left = local.autocast, traced.undone_later(_pop) if _is_compiling() else _pop()
        if not left or self._graph or any(state.outer_keys) or state.key:
            return
        if _is_compiling():
            traced.end_forward(torch.empty(0, device="cpu"), torch.is_grad_enabled())
        else:
            delayed.end_forward(torch.is_grad_enabled())


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """The deprecated spelling of `autocast`."""
    if not _is_compiling():
        warnings.warn("fp8_autocast is deprecated: use autocast(recipe=...)", DeprecationWarning, stacklevel=2)
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def _in_hardware(scaling: str, return_reason: bool) -> Any:
    """As in TE, "available" means in hardware. tek runs every recipe regardless, by exact emulation."""
    reason = why_not_native(scaling, current_arch())
    if not reason and scaling == "block":
        cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
        reason = f"128-block FP8 needs CUDA 12.9, and torch has {torch.version.cuda}" if cuda < (12, 9) else ""
    return (not reason, reason) if return_reason else not reason


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies per-tensor FP8 in hardware."""
    return _in_hardware("current", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies 128-block FP8 in hardware."""
    return _in_hardware("block", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies MXFP8 in hardware."""
    return _in_hardware("mx", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies NVFP4 in hardware."""
    return _in_hardware("nvfp4", return_reason)


def check_mxfp8_support() -> tuple[bool, str]:
    return _in_hardware("mx", True)


def check_fp8_support() -> tuple[bool, str]:
    return _in_hardware("current", True)


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return _in_hardware("block", True)


def check_nvfp4_support() -> tuple[bool, str]:
    return _in_hardware("nvfp4", True)
