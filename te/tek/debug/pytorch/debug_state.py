"""`TEDebugState`."""

import sys
from typing import Any


def _manager() -> Any:
    return getattr(sys.modules.get("nvdlfw_inspect.api"), "DEBUG_MANAGER", None)


class TEDebugState:
    """Whether nvdlfw-inspect is running, and how far. Unlike TE, tek lets it start and end after layers are built."""

    debug_enabled: bool | None = None
    layer_count = 1
    weight_tensor_tp_group_reduce = True

    @classmethod
    def initialize(cls) -> None:
        cls.debug_enabled = _manager() is not None

    @classmethod
    def _reset(cls) -> None:
        cls.debug_enabled, cls.layer_count = None, 1

    @classmethod
    def get_layer_count(cls) -> int:
        """The number for the next layer that has no name."""
        cls.layer_count += 1
        return cls.layer_count - 1

    @classmethod
    def set_weight_tensor_tp_group_reduce(cls, enabled: bool) -> None:
        """Whether weights' statistics are reduced over the tensor-parallel group, which here has one rank."""
        cls.weight_tensor_tp_group_reduce = enabled

    @classmethod
    def get_iteration(cls) -> int:
        if (manager := _manager()) is None:
            raise RuntimeError("there is no iteration count until nvdlfw_inspect.api.initialize has been called")
        return manager._trainer_iteration_count


set_weight_tensor_tp_group_reduce = TEDebugState.set_weight_tensor_tp_group_reduce
