"""`FP8GlobalStateManager`: TE's view of what `autocast` has switched on, for the frameworks that use it.

tek keeps that state for each thread, and in other places. This reads and drives those.
"""

import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.common.recipe import Recipe
from tek.common.scheme import settings
from tek.pytorch import delayed, model_init, quantization, recompute
from tek.pytorch.capture import capture
from tek.pytorch.mode import MODES, Mode, local, mode_key
from tek.pytorch.rng import default_generator

_RECORDS = "scaling_fwd", "scaling_bwd"
#: The gradients' records of modules whose backward passes run in the caller's own graphs.
_registered: weakref.WeakKeyDictionary[delayed.Record, Mode] = weakref.WeakKeyDictionary()


class _Local(threading.local):
    def __init__(self) -> None:
        self.entered: list[Any] = []  # by `autocast_enter`
        self.lent: dict[delayed.Record, recompute.Replay] = {}


_local = _Local()


def _mode() -> Mode | None:
    return MODES[key] if (key := local.autocast.key) else None


class QuantizationState:
    """The manager's answers as attributes. Only the last can be assigned to."""

    __slots__ = ("skip_fp8_weight_update_tensor",)
    fp8_enabled = property(lambda _: FP8GlobalStateManager.is_fp8_enabled())
    fp8_calibration = property(lambda _: FP8GlobalStateManager.is_fp8_calibration())
    fp8_recipe = property(lambda _: getattr(_mode(), "recipe", None))
    fp8_distributed_group = property(lambda _: FP8GlobalStateManager.get_fp8_group())
    fp8_parameters = property(lambda _: FP8GlobalStateManager.with_fp8_parameters())
    high_precision_init_val = property(lambda _: FP8GlobalStateManager.with_high_precision_init_val())
    fp8_graph_capturing = property(lambda _: FP8GlobalStateManager.fp8_graph_capturing())
    autocast_depth = property(lambda _: len(local.autocast.outer_keys))

    def __init__(self) -> None:
        self.skip_fp8_weight_update_tensor: Tensor | None = None


class FP8GlobalStateManager:
    quantization_state = QuantizationState()

    @classmethod
    def reset(cls) -> None:
        """Forget what waits for an update. Modules keep their scales, and any open `autocast` stays open."""
        delayed.waiting_forward().clear()
        _registered.clear()
        cls.quantization_state.skip_fp8_weight_update_tensor = None

    @classmethod
    def set_skip_fp8_weight_update_tensor(cls, skip: bool) -> None:
        """A hint that tek keeps and ignores: in a caller's own graph, weights are cast in every replay."""
        state = cls.quantization_state
        if state.skip_fp8_weight_update_tensor is None:
            state.skip_fp8_weight_update_tensor = torch.empty(1, dtype=torch.float32, device=default_generator().device)
        state.skip_fp8_weight_update_tensor.fill_(skip)

    @classmethod
    def get_skip_fp8_weight_update_tensor(cls) -> Tensor | None:
        return cls.quantization_state.skip_fp8_weight_update_tensor

    @staticmethod
    def is_fp8_available() -> Any:
        return quantization.is_fp8_available(True)

    @staticmethod
    def is_mxfp8_available() -> Any:
        return quantization.is_mxfp8_available(True)

    @staticmethod
    def is_fp8_block_scaling_available() -> Any:
        return quantization.is_fp8_block_scaling_available(True)

    @staticmethod
    def is_nvfp4_available() -> Any:
        return quantization.is_nvfp4_available(True)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return (mode := _mode()) is not None and not mode.calibrating

    @staticmethod
    def is_fp8_calibration() -> bool:
        return (mode := _mode()) is not None and mode.calibrating

    @staticmethod
    def with_fp8_parameters() -> bool:
        return model_init.active() is not None

    @staticmethod
    def with_high_precision_init_val() -> bool:
        return (init := model_init.active()) is not None and init.preserve

    @staticmethod
    def fp8_graph_capturing() -> bool:
        return capture.session is not None and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()

    @staticmethod
    def is_first_fp8_module() -> bool:
        """True once in each outermost `autocast`."""
        state = local.autocast
        first, state.unclaimed = state.unclaimed and bool(state.outer_keys), False
        return first

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """That of `autocast`, else of `quantized_model_init`, else the default."""
        found = _mode() or model_init.active()
        return found.recipe if found else quantization.get_default_recipe()

    @staticmethod
    def get_fp8_group() -> Any:
        return getattr(_mode(), "group", None)

    @staticmethod
    def get_autocast_state() -> tuple[Mode | None]:
        """For `set_autocast_state` alone."""
        return (_mode(),)

    @staticmethod
    def set_autocast_state(state: tuple[Mode | None]) -> None:
        if not (isinstance(state, tuple) and len(state) == 1 and isinstance(state[0], (Mode, type(None)))):
            raise TypeError(f"state is {state!r}; accepted: what get_autocast_state gave")
        local.autocast.key = state[0].key if state[0] else ""

    @staticmethod
    def autocast_enter(
        enabled: bool = False,
        calibrating: bool = False,
        fp8_recipe: Recipe | None = None,
        fp8_group: Any = None,
        _graph: bool = False,
    ) -> None:
        context = quantization.autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)
        context.__enter__()
        _local.entered.append(context)

    @staticmethod
    def autocast_exit(enabled: bool, _graph: bool) -> None:
        """Leave what `autocast_enter` entered, which has already been told both arguments."""
        if not _local.entered:
            raise RuntimeError("autocast_exit has nothing to leave; accepted: one call for each autocast_enter")
        _local.entered.pop().__exit__(None, None, None)

    @staticmethod
    def get_meta_tensor_key(forward: bool = True) -> str:
        return _RECORDS[not forward]

    @staticmethod
    def get_fwd_bwd_key(forward: bool = True) -> str:
        return "forward" if forward else "backward"

    @staticmethod
    def get_buffer_info() -> str:
        return "buffer_index_and_autocast_key"

    @staticmethod
    def get_unique_autocast_key(recipe: Recipe | None = None, group: Any = None) -> str:
        return mode_key(settings(recipe or quantization.get_default_recipe()), group)

    @classmethod
    def get_key_in_buffer(cls, forward: bool, fp8_recipe: Recipe, fp8_group: Any) -> str:
        return f"{cls.get_fwd_bwd_key(forward)}_{cls.get_unique_autocast_key(fp8_recipe, fp8_group)}"

    @staticmethod
    def split_key_in_buffer(key: str) -> tuple[bool, str]:
        direction, _, rest = key.partition("_")
        return direction == "forward", rest

    @staticmethod
    def add_fp8_tensors_to_global_buffer(fp8_meta: dict[str, Any]) -> None:
        """Say that a module has run in a replay of the caller's own graph, so that its scales advance as usual."""
        if _RECORDS[0] in fp8_meta and fp8_meta["recipe"].delayed():
            mode = MODES[mode_key(settings(fp8_meta["recipe"]), fp8_meta.get("fp8_group"))]
            delayed.waiting_forward()[fp8_meta[_RECORDS[0]]] = _registered[fp8_meta[_RECORDS[1]]] = mode

    @staticmethod
    def reduce_and_update_fp8_tensors(forward: bool = True) -> None:
        """Advance now the forward scales that are waiting, or the gradients' scales of the modules added above."""
        if forward:
            delayed.waiting_forward().advance(False)
        else:
            delayed.Pending(_registered).advance(True)

    @staticmethod
    def reduce_tensor_across_group_op_max(tensor: Tensor, group: Any) -> None:
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)

    @staticmethod
    def copy_forward_fp8_meta_tensors_for_recompute(fp8_meta: dict[str, Any]) -> None:
        """Queue a module's forward scales."""
        if record := fp8_meta.get(_RECORDS[0]):
            recompute.QueuedRegion().note(record)

    @staticmethod
    def get_old_fp8_meta_tensors_for_recompute(fp8_meta: dict[str, Any]) -> None:
        """Give a module the oldest scales in its queue, until `restore_fp8_meta_tensors`."""
        if record := fp8_meta.get(_RECORDS[0]):
            _local.lent.setdefault(record, recompute.Replay(recompute.QueuedRegion())).lend(record)

    @staticmethod
    def restore_fp8_meta_tensors(fp8_meta: dict[str, Any]) -> None:
        if (record := fp8_meta.get(_RECORDS[0])) in _local.lent:
            _local.lent.pop(record).finish()
