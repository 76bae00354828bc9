"""`weight_gradient.Sink`, for the weights of all experts in one GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.capture import Session
from tek.pytorch.device import is_dense
from tek.pytorch.weight_gradient import Compute, Sink, WeightGradStore, _Job, stand_in


def _writable_at_once(mains: list[Any]) -> bool:
    """Experts that are tied share their memory, which one launch must not write twice."""
    if not all(main is not None and main.dtype is mains[0].dtype and is_dense(main) for main in mains):
        return False
    return len(set(map(Tensor.data_ptr, mains))) == len(mains)


class _GroupedJob(_Job):
    """`compute` takes the gradient's type, its memory, and whether to add to that."""

    def _run(self, mains: list[Any]) -> None:
        parts, single = self.parts, self.parts[0].dim() == 3
        fresh = [main is not None and self._overwrites(part) for part, main in zip(parts, mains, strict=True)]
        if len(set(fresh)) == 1 and _writable_at_once(mains):
            self.compute(mains[0].dtype, mains[0] if single else mains, not fresh[0])
            return
        gradient = self.compute(torch.float32 if self.fused else parts[0].dtype)
        for part, main, flag, own in zip(parts, mains, fresh, [gradient] if single else gradient, strict=True):
            if main is not None:
                (main.copy_ if flag else main.add_)(own)
            elif part.requires_grad:
                part.grad = own if part.grad is None else part.grad.add_(own)


class GroupedSink(Sink):
    """Its `parts` are whole weights, so `take` gives a list with an entry for each, or None."""

    _JOB = _GroupedJob

    def _stand_ins(self, marked: list[Any], session: Session | None) -> Any:
        shared, chosen = stand_in(marked[0].shape, marked[0], session), set(map(id, marked))
        return [shared.detach() if id(part) in chosen else None for part in self.parts]


class ForeignSink(GroupedSink):
    """For a `wgrad_store` that a framework has put in place of ours. Its `put` takes arguments and their function."""

    def __init__(self, parts: Sequence[Tensor], fused: bool, first: bool, store: Any) -> None:
        super().__init__(parts, fused, first, WeightGradStore(store.delay_wgrad_compute()))
        self._foreign = store

    def take(self, compute: Compute, operands: Sequence[Tensor], joins: bool) -> Tensor | None:
        stand_ins = super().take(compute, operands, joins)
        if self.store.passes:
            self._foreign.put([], self.store.run_oldest)
        return stand_ins
