"""GEMMs on weights that are stored quantized."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch import recompute
from tek.pytorch.casting import Caster, Multiplies, Quantizers
from tek.pytorch.mixed import Split, values
from tek.pytorch.mode import MODES, local
from tek.pytorch.offload import mark_not_offload
from tek.pytorch.tensor.base import QuantizedTensor
from tek.pytorch.tensor.gathered import Gathered
from tek.pytorch.tensor.packed import holds, packed, transposed


class _Dequantizing:
    """A weight's caster, given the values of a weight in another format."""

    def __init__(self, caster: Any, dtype: torch.dtype) -> None:
        self._caster_of_values, self._dtype, self.restore = caster, dtype, caster.restore

    def cast(self, x: Any, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        return self._caster_of_values.cast(x._dequantized(self._dtype), rows, cols, row, col, None)


class _Stored:
    """Stands in for the caster of a weight that holds its row copy.

    A column copy that the weight lacks is made only when the input's gradient needs it, and then dropped. Until then
    the row copy stands for it, so a `lazy` one also stands in for that GEMM.
    """

    def __init__(self, caster: Any, dgrad: Multiplies, weight: QuantizedTensor) -> None:
        self._caster, self._dgrad, self.restore = caster, dgrad, caster.restore
        self._columns = caster.col if isinstance(caster, Split) else caster
        self._dtype, self.lazy = weight.dtype, not weight._has("col")

    def cast(self, x: Any, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        forms = self._caster.forms
        copies = [packed(x._part("row"), "row", forms[0])]
        if col and self.lazy:
            copies *= 2
        elif col and holds(x, "col", forms[1]):
            copies.append(packed(x._part("col"), "col", forms[1]))
        elif col:
            copies += self._columns.cast(x._dequantized(x.dtype, x._sides()[-1]), rows, cols, False, True, None)
        mark_not_offload(*copies)
        return copies

    def multiply(self, grad: Tensor, row_copy: Tensor, shape: tuple[int, ...], k: int, *options: Any) -> Tensor:
        (row, col), size = self._caster.forms, (k, shape[-1])
        if row == col and row.symmetric:
            copy = transposed(row, row_copy, *size)
        else:
            matrix = values(row, "row", row_copy, *size, torch.float32 if col else self._dtype)
            (copy,) = self._columns.cast(matrix, *size, False, True, None)
        return self._dgrad.multiply(grad, copy, shape, k, *options)


class _Late:
    """Stands in for both, for a weight whose column copy FSDP2 gathers only for the backward pass."""

    def __init__(self, caster: Any, dgrad: Multiplies, gathered: Gathered) -> None:
        self._dgrad, self._gathered, self.restore = dgrad, gathered, caster.restore

    def cast(self, x: Any, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        self._gathered.need("row")
        mark_not_offload(*(copies := list(self._gathered.copies.values())))
        return copies[: 1 + col]

    def multiply(self, grad: Tensor, col_copy: Tensor, *options: Any) -> Tensor:
        self._gathered.need("col")
        return self._dgrad.multiply(grad, self._gathered.copies["col"], *options)


def mark_trained(weight: QuantizedTensor) -> None:
    """Have a weight keep its column copy under `no_grad`, so that evaluating changes no later step."""
    weight._quantizer._trained = True


def follow_use(weight: Any) -> None:
    """A weight of `quantized_model_init` keeps one copy while it is frozen, or has only run under `no_grad`.

    When it trains it gets the other back, as a model that loads it would.
    """
    quantizer: Any = None if getattr(weight, "_sharding", None) else getattr(weight, "_quantizer", None)
    is_parameter = bool(isinstance(weight, Parameter))
    if not (is_parameter and getattr(quantizer, "_primary", False) and quantizer.columnwise_usage):
        return
    trains = weight.requires_grad and (torch.is_grad_enabled() or bool(recompute.look_around()))
    if trains:
        mark_trained(weight)
    if not (weight.requires_grad and getattr(quantizer, "_trained", False)):
        if weight._has("row") and weight._has("col"):
            weight.update_usage(columnwise_usage=False)
    elif trains and not weight._has("col"):
        whole = quantizer.quantize(weight.detach())
        whole._compact()
        for name in weight._COPIES["col"].values():
            setattr(weight, name, getattr(whole, name))


def for_weight(q: Quantizers, weight: QuantizedTensor, dtype: torch.dtype) -> Quantizers:
    """Quantizers for `weight` itself: its bytes if `quantized_model_init` made it in their format, or its values."""
    caster = getattr(q.weight, "_fresh", q.weight)  # stored bytes need no cache
    primary = getattr(weight._quantizer, "_primary", False)
    follow_use(weight)
    if not (primary and isinstance(caster, Caster | Split) and holds(weight, "row", caster.forms[0])):
        quantizes = any(getattr(caster, "forms", ()))
        return q._replace(weight=_Dequantizing(q.weight, weight.dtype if quantizes else dtype))
    if isinstance(gathered := weight._sharding, Gathered):
        gathered.check(MODES[local.autocast.key])
        if holds(weight, "col", caster.forms[1]):
            late = _Late(caster, q.dgrad, gathered)
            return q._replace(weight=late, dgrad=late)
    stored = _Stored(caster, q.dgrad, weight)
    return q._replace(weight=stored, dgrad=stored if stored.lazy else q.dgrad)
