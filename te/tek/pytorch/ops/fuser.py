"""A run of fusible ops, with its plan."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tek.pytorch.handle import Compilable
from tek.pytorch.mode import local
from tek.pytorch.ops.node import Schedule
from tek.pytorch.ops.plan import Keywords, Plan, exported, results
from tek.pytorch.ops.registry import (
    REGISTRY,
    flattened,
    register_backward_fusion,
    register_forward_backward_fusion,
    register_forward_fusion,
)
from tek.pytorch.traced import compilable

__all__ = ["OperationFuser", "register_backward_fusion", "register_forward_backward_fusion", "register_forward_fusion"]


class OperationFuser(Compilable):
    """Under `torch.compile` it is one op of the graph. Its owner keeps it out of its own tree of modules."""

    _plan: Plan | None = None
    _fuser_started = False

    def __init__(self, ops: Sequence[Any]) -> None:
        super().__init__()
        for index, op in enumerate(ops):
            self._modules[str(index)] = op
        self._basic_ops = flattened(ops)

    @property
    def _forward_ops(self) -> Schedule:
        """What users' fusions made of the last call's forward pass."""
        return self._plan.forward if self._plan else []

    @property
    def _backward_ops(self) -> Schedule:
        return self._plan.backward if self._plan else []

    def _results(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
        return results(self._basic_ops, x, extra_inputs, kwargs)

    def _exported(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
        return exported(self._basic_ops, x, extra_inputs, kwargs)

    @compilable(_results, _exported, replayable=True)
    def forward(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
        plan = self._plan
        if plan is None or plan.version != REGISTRY.version or (REGISTRY.any and plan.key != local.autocast.key):
            plan = self._plan = Plan(self._basic_ops)
        if not self._fuser_started and isinstance(x, Tensor) and not x.is_meta:
            for op in self.children():
                op._start_once()  # type: ignore[operator]
            self._fuser_started = True
        return plan.run(x, extra_inputs, kwargs)
