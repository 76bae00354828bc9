"""GEMMs on frozen weights, whose column copy is made when the input's gradient needs it, and then dropped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import CachingCaster, Caster, Multiplies, Quantizers, parts_of
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.mixed import Split
from tek.pytorch.tensor.base import QuantizedTensor
from tek.pytorch.tensor.packed import transposed
from tek.pytorch.unquantized import IDENTITY


def _repeats(caster: Any) -> bool:
    """Whether a later cast is sure to give the same bits."""
    if type(caster) is Split:
        return _repeats(caster.row) and _repeats(caster.col)
    return caster is IDENTITY or (isinstance(caster, Caster) and not caster.state and not caster.spec.stochastic)


class Frozen:
    """Stands in for a weight's caster and for the GEMM of the input's gradient, in one call.

    In place of the column copy it gives the weight itself, so the call keeps no memory. If the weight was joined from
    `parts`, the backward pass joins them again.
    """

    def __init__(self, caster: Any, gemm: Multiplies, parts: Sequence[Tensor]) -> None:
        self._caster, self.gemm, self._parts, self.restore = caster, gemm, parts, caster.restore
        self._columns = getattr(caster, "_fresh", caster)
        # Autograd watches only the first part. A recorded call is replayed on later versions.
        self._versions = [] if recorder.active else [(part, part._version) for part in parts[1:]]
        # A cached copy has the scale of an earlier call, and its memory is held anyway.
        self._transposes = type(caster) is CachingCaster and bool(self._columns.state)

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        (copy,), fresh = self._caster.cast(_values(x), rows, cols, True, False, None), self._columns
        if self._transposes:
            return [copy, copy]
        if fresh.state:  # the scale will have advanced by then, and the amax has been noted
            self._columns = Caster(fresh.spec, x.device, torch.cat(fresh.state).split(1))
        return [copy, self._parts[0]]

    def column_copy(self, saved: Tensor, rows: int, cols: int) -> Tensor:
        if self._transposes:
            return transposed(self._columns.spec, saved, rows, cols)
        if any(part._version != version for part, version in self._versions):
            raise RuntimeError(
                "a frozen weight was modified by an inplace operation; accepted: after the backward pass"
            )
        matrix = torch.cat([saved, *self._parts[1:]]) if len(self._parts) > 1 else _values(saved)
        return self._columns.cast(matrix, rows, cols, False, True, None)[0]

    def multiply(self, grad: Tensor, saved: Tensor, shape: tuple[int, ...], k: int, *options: Any) -> Tensor:
        return self.gemm.multiply(grad, self.column_copy(saved, k, shape[-1]), shape, k, *options)


def _values(weight: Tensor) -> Tensor:
    return weight._dequantized(weight.dtype) if isinstance(weight, QuantizedTensor) else weight


def for_frozen(q: Quantizers, weight: Tensor) -> Quantizers:
    """Quantizers for a frozen weight whose input needs a gradient.

    A quantizer that may not repeat itself, being a user's own or stochastic, still makes both copies at once. So does
    a weight of `inference_mode`, which autograd cannot save.
    """
    caster = getattr(q.weight, "_caster_of_values", q.weight)
    fresh: Any = getattr(caster, "_fresh", caster)
    delayed = type(fresh) is Caster and fresh.state
    if q.backward_override or not (delayed or (_repeats(fresh) and any(fresh.forms))):
        return q
    if any(map(Tensor.is_inference, parts := parts_of(weight))):
        return q
    frozen = Frozen(caster, q.dgrad, parts)
    return q._replace(weight=frozen, dgrad=frozen)
