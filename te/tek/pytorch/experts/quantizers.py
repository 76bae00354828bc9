"""A recipe, resolved for all of a module's experts at once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import CachingCaster, Caster, Quantizers
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.experts.gemm import Stack, product
from tek.pytorch.extra_state import WIDTHS
from tek.pytorch.gemm import Gemm
from tek.pytorch.grouped_casting import GroupedCaster
from tek.pytorch.launching import call_of
from tek.pytorch.state import SLOTS, LayerState
from tek.pytorch.tensor.base import plain
from tek.pytorch.unquantized import IDENTITY
from tek_kernels.activation import Activation
from tek_kernels.grouped_quantize import GROUPED_SUM, SCALED_ACTIVATION, GroupedSum, ScaledActivate
from tek_kernels.plan import Op
from tek_kernels.quantize import Output

_FORMS = "forward", "dgrad", "wgrad"


def _run(op: Op, options: Any, **inputs: Tensor | None) -> list[Tensor]:
    """`launch`, for a matrix `x`, perhaps its like `grad`, and vectors. Each may have more leading dimensions."""
    given = {name: dense(x) for name, x in inputs.items() if x is not None}
    facts = [
        (name, (math.prod(x.shape[:-1]), x.shape[-1]) if name in ("x", "grad") else (x.numel(),), x.dtype, x.device)
        for name, x in given.items()
    ]
    return call_of(op, options, *facts)(*given.values())


def group_sums(x: Tensor, splits: Tensor, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The column sums of each group's rows, which `factors` weights."""
    return _run(GROUPED_SUM, GroupedSum(dtype_name(dtype)), x=x, splits=splits, probs=factors)[0]


class _Plain:
    """A `GroupedCaster` that quantizes nothing: either copy is the matrix itself."""

    spec, state = None, ()

    def cast(
        self, x: Tensor, splits: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        x = plain(x, "a grouped tensor")
        return [x] * (row + col) + ([group_sums(x, splits, None, dbias)] if dbias else [])

    def activate(
        self,
        activation: Activation,
        x: Tensor,
        splits: Tensor | None,
        probs: Tensor | None,
        grad: Tensor | None,
        row: bool,
        col: bool,
        plain: bool,
        dbias: torch.dtype | None,
        interleave: int,
    ) -> list[Tensor]:
        options = ScaledActivate(activation, Output(dbias=dtype_name(dbias) if dbias else ""), interleave)
        out, *sums = _run(SCALED_ACTIVATION, options, x=x, probs=probs, splits=splits, grad=grad)
        return [out] * (row + col + plain) + sums


PLAIN = _Plain()
UNQUANTIZED = Quantizers._make([PLAIN] * 3 + [product(form, None, None, False) for form in _FORMS] + [None])


class Weights:
    """A weights' `GroupedCaster` with the `cast` of a `Caster`, so that `CachingCaster` can stand in for it."""

    def __init__(self, caster: GroupedCaster, device: torch.device, groups: int) -> None:
        self._caster, self._place, self.restore = caster, (device, groups), caster.restore
        self.spec, self.forms = caster.spec, (caster.spec, caster.spec)

    def cast(self, weights: Stack, rows: int, cols: int, row: bool, col: bool, dbias: None) -> list[Tensor]:
        return self._caster.cast_weights(weights, row, col)

    def as_now(self) -> GroupedCaster:
        """A caster that gives the same copies later, when delayed scales will have advanced."""
        state = self._caster.state
        return GroupedCaster(self.spec, *self._place, tuple(x.clone() for x in state)) if state else self._caster


def _joined(role: str, each: Sequence[Quantizers], state: LayerState, device: torch.device) -> GroupedCaster | None:
    """One caster for a role of all experts, if theirs differ in nothing but their slots."""
    casters = [getattr(q, role) for q in each]
    if any(
        type(one) is not Caster or one.spec != casters[0].spec or bool(one.state) != bool(one.used) for one in casters
    ):
        return None
    first = casters[0]
    if not first.state:
        return GroupedCaster(first.spec, device, len(each))
    name, column, _ = SLOTS[role]
    record, stride = state.meta[name], WIDTHS[name.removeprefix("scaling_")]
    span = slice(column, column + stride * (len(each) - 1) + 1)
    return GroupedCaster(first.spec, device, len(each), (record.scale[span], record.amax_history[0, span]), first.used)


def resolve(state: LayerState, key: str, device: torch.device) -> dict[bool | None, Quantizers] | None:
    """The grouped quantizers for each `is_first_microbatch`; None if the experts must run apart."""
    each = [state.quantizers(key, device, None, gemm) for gemm in range(state.gemms)]
    each = [q._replace(weight=getattr(q.weight, "_fresh", q.weight)) for q in each]
    if all(q.x is q.weight is q.grad is IDENTITY for q in each):
        return dict.fromkeys((None, True, False), UNQUANTIZED)
    x, weight, grad = (_joined(role, each, state, device) for role in ("x", "weight", "grad"))
    gemms: Any = each[0].fprop, each[0].dgrad, each[0].wgrad
    if not (x and weight and grad and all(type(gemm) is Gemm for gemm in gemms)):
        return None
    products = [product(form, gemm.a, gemm.b, gemm.fast) for form, gemm in zip(_FORMS, gemms, strict=True)]
    weights: Any = Weights(weight, device, state.gemms)
    fresh = Quantizers._make([x, weights, grad, *products, each[0].backward_override])
    copies: list[Tensor] = []
    return {None: fresh} | {
        first: fresh._replace(weight=CachingCaster(weights, copies, first)) for first in (True, False)
    }
