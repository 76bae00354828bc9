"""A linear layer whose weight is divided among ranks: `linear_function.Layer`, with collectives around its GEMMs.

`lead` and `m` count the tokens of all ranks, which every GEMM sees. Under sequence parallelism a rank holds only its
share of a column layer's input and of a row layer's output, along the first dimension.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.casting import Caster, Form, Source
from tek.pytorch.frozen import Frozen
from tek.pytorch.linear_function import Layer
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.copies import Gathered, is_aligned
from tek.pytorch.parallel.overlap import multiply_gathered, multiply_scattered
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.packed import transposed
from tek.pytorch.unquantized import IDENTITY


@functools.lru_cache(maxsize=64)
def _contains(outer: comm.Group, inner: comm.Group) -> bool:
    outer_ranks, inner_ranks = (dist.get_process_group_ranks(comm.resolved(group)) for group in (outer, inner))
    return set(inner_ranks) <= set(outer_ranks)


def _travels_as_cast(caster: Any, group: comm.Group, rows: int, col: bool) -> bool:
    """Whether shards that are cast first add up to the whole matrix's copies. If not, they are gathered first."""
    if not isinstance(caster, Caster):
        return caster is IDENTITY
    if caster.state:  # ranks have one scale only if they pool their amaxes
        mode = caster.used.args[1] if isinstance(caster.used, functools.partial) else None
        return mode is not None and mode.scheme.delayed.reduce_amax and _contains(mode.group, group)
    return is_aligned(caster.spec, "row", rows) and (not col or is_aligned(caster.spec, "col", rows))


def _gather_and_cast(
    caster: Any, group: comm.Group, x: Tensor, m: int, cols: int, row: bool, col: bool
) -> list[Tensor]:
    return getattr(caster, "whole", caster).cast(comm.all_gather(x, group).wait(), m, cols, row, col, None)


def _divides(caster: Any, rows: int) -> bool:
    """Whether a caster's row copy can be cut into shares of this many rows."""
    return (caster is IDENTITY or isinstance(caster, Caster)) and is_aligned(caster.spec, "row", rows)


class _Sharded(Layer):
    group: comm.Group
    sequence: bool
    own_lead: tuple[int, ...]  # of this rank's share of the tokens
    own_m: int

    def forward(self, copies: list[Tensor], weight: Tensor, bias: Any, addend: Tensor | None) -> tuple[Any, ...]:
        (x, weight, bias), weight_saved = self.operands(copies, weight, bias)
        return self.multiply(x, weight, bias, addend), self.kept(copies), weight_saved

    def _reduce(self, partial: Tensor) -> comm.Pending:
        return (comm.reduce_scatter if self.sequence else comm.all_reduce)(partial, self.group)

    def _chunked_operands(self, weight: Tensor) -> tuple[Any, Tensor]:
        """The GEMM of x's gradient and its second operand, with a frozen weight's copy made once for all chunks."""
        gemm, weight = self.overridden(weight) if self.q.backward_override else (self.q.dgrad, weight)
        return (gemm.gemm, gemm.column_copy(weight, self.n, self.k)) if type(gemm) is Frozen else (gemm, weight)


class _Gathering:
    """Stands in for the caster of a column layer's input: it takes this rank's rows, and gives all ranks' row copy.

    The column copy and the plain matrix stay this rank's own if the cast comes first.
    """

    def __init__(self, caster: Any, group: comm.Group, rows: int, cols: int, dtype: torch.dtype, col: bool) -> None:
        self._caster, self._group, self._size, self._dtype = caster, group, (rows, cols), dtype
        self.casts_first, self.ring, self.restore = _travels_as_cast(caster, group, rows, col), False, caster.restore

    def gathered(self, form: Form, side: str, own: Tensor, ring: bool = False) -> Gathered:
        return Gathered(form, side, own, *self._size, self._group, ring)

    def _sent(self, copies: list[Tensor]) -> list[Any]:
        rows = self.gathered(self._caster.spec, "row", copies[0], self.ring)
        return [rows if self.ring else rows.whole(), *copies[1:]]

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        if not self.casts_first:
            return _gather_and_cast(self._caster, self._group, x, rows, cols, True, col)
        x = x.to(self._dtype) if self._caster is IDENTITY else x
        return self._sent(self._caster.cast(x, *self._size, True, col, None))

    def produce(
        self, source: Source, inputs: Sequence[Tensor], row: bool, col: bool, plain: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        if self.casts_first:
            return self._sent(self._caster.produce(source, inputs, True, col, plain, None))
        matrix, *rest = IDENTITY.produce(source, inputs, False, False, True, None)
        whole = self.cast(matrix, self._size[0] * comm.size(self._group), self._size[1], True, col, None)
        return whole + [matrix] * plain + rest


class ColumnLayer(_Sharded):
    """The weight's rows are divided. Ranks read the same input, and sum its gradient."""

    _saved: tuple[Form] | None  # how this rank's rows of x are saved, if the backward pass gathers them again

    @classmethod
    def of(cls, layer: Layer, group: comm.Group, sequence: bool, chunked: tuple[bool, bool]) -> Layer:
        """`layer` describes this rank's input."""
        own, saved = layer, None
        if sequence:
            ranks, x = comm.size(group), _Gathering(own.q.x, group, own.m, own.k, own.dtype, own.x_col)
            if own.x_plain or (own.x_col and x.casts_first):
                saved = (None if own.x_plain else own.q.x.spec,)
            x.ring = chunked[0] and x.casts_first and (saved is not None or own.weight_dtype is None)
            layer = own._replace(
                q=own.q._replace(x=x),
                lead=(own.lead[0] * ranks, *own.lead[1:]),
                m=own.m * ranks,
                chunks_fprop=x.ring,
                chunks_dgrad=chunked[1] and _divides(own.grad_caster(), own.m),
            )
        self = cls(*layer)
        self.group, self.sequence, self.own_lead, self.own_m, self._saved = group, sequence, own.lead, own.m, saved
        return self

    def multiply(self, x: Any, weight: Tensor, bias: Tensor | None, addend: Tensor | None = None) -> Tensor:
        if not isinstance(x, Gathered):
            return super().multiply(x, weight, bias, addend)
        y = multiply_gathered(self.q.fprop, x, weight, (*self.lead, self.n), self.k, self.dtype, bias)
        return y if addend is None else y.add_(addend)

    def gradients(
        self, grads: list[Tensor], x: Any, weight: Tensor, addend: Tensor | None = None, joins: bool = False
    ) -> tuple[Any, Any, Any]:
        """x is gathered during the GEMM of its gradient, and that is summed during the GEMM of the weight's."""
        gathered = self._saved and self.q.x.gathered(self._saved[0], "col", x)
        dx = pending = None
        if self.x_dtype is not None and self.chunks_dgrad:
            (gemm, weight), shape = self._chunked_operands(weight), (*self.own_lead, self.k)
            form = self.grad_caster().spec
            dx = multiply_scattered(gemm, form, grads[0], weight, shape, self.n, self.x_dtype, self.group)
        elif self.x_dtype is not None:
            pending = self._reduce(self.input_gradient(grads, weight))
        parameters = self.parameter_gradients(grads, gathered.whole() if gathered else x, joins)
        dx = pending.wait() if pending else dx
        return dx if dx is None or addend is None else dx.add_(addend), *parameters


class RowLayer(_Sharded):
    """The weight's columns are divided, as are the input's. Ranks sum their outputs, and then add the bias.

    Under sequence parallelism the gradient's column copy is a function that waits for it.
    """

    @classmethod
    def of(cls, layer: Layer, group: comm.Group, sequence: bool, chunked: tuple[bool, bool]) -> Layer:
        ranks, lead = comm.size(group) if sequence else 1, layer.lead
        fprop = sequence and chunked[0] and _divides(layer.q.x, layer.m // ranks)
        dgrad = sequence and chunked[1] and layer.x_dtype is not None
        self = cls(*layer._replace(chunks_fprop=fprop, chunks_dgrad=dgrad))
        self.group, self.sequence, self.own_m = group, sequence, layer.m // ranks
        self.own_lead = (lead[0] // ranks, *lead[1:]) if sequence else lead
        return self

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None = None) -> Tensor:
        if self.chunks_fprop:
            shape = *self.own_lead, self.n
            y = multiply_scattered(self.q.fprop, self.q.x.spec, x, weight, shape, self.k, self.dtype, self.group)
        else:
            y = self._reduce(super().multiply(x, weight, None)).wait()
        for term in (bias, addend):
            y = y if term is None else y.add_(term)
        return y

    def cast_grad(self, grad: Tensor) -> list[Any]:
        if not self.sequence:
            return super().cast_grad(grad)
        row, col, size = self.x_dtype is not None, self.weight_dtype is not None, (self.own_m, self.n)
        caster, grad = self.grad_caster(), plain(grad, "the gradient")
        if not _travels_as_cast(caster, self.group, self.own_m, col):
            copies = _gather_and_cast(caster, self.group, grad, self.m, self.n, row, col)
            return copies + IDENTITY.cast(grad, *size, False, False, self.bias_dtype)
        form = caster.spec
        derives = row and col and (form is None or form.symmetric)  # which halves the bytes that are sent
        made: list[Any] = caster.cast(grad, *size, row, col and not derives, self.bias_dtype)
        if row:
            rows = Gathered(form, "row", made[0], *size, self.group, self.chunks_dgrad)
            made[0] = rows if self.chunks_dgrad else rows.whole()
        if derives:
            made.insert(1, lambda: transposed(form, rows.whole(), self.m, self.n) if form else rows.whole())
        elif col:
            made[row] = Gathered(form, "col", made[row], *size, self.group, False).whole
        return made

    def input_gradient(self, grads: list[Any], weight: Tensor, addend: Tensor | None = None) -> Any:
        if self.x_dtype is None or not isinstance(grads[0], Gathered):
            return super().input_gradient(grads, weight, addend)
        gemm, weight = self._chunked_operands(weight)
        dx = multiply_gathered(gemm, grads[0], weight, (*self.lead, self.k), self.n, self.x_dtype, None)
        return dx if addend is None else dx.add_(addend)

    def parameter_gradients(self, grads: list[Any], x: Tensor, joins: bool = False) -> tuple[Any, Any]:
        return super().parameter_gradients([grad() if callable(grad) else grad for grad in grads], x, joins)

    def gradients(
        self, grads: list[Tensor], x: Tensor, weight: Tensor, addend: Tensor | None = None, joins: bool = False
    ) -> tuple[Any, Any, Any]:
        return self.input_gradient(grads, weight, addend), *self.parameter_gradients(grads, x, joins)


LAYERS: dict[str, Callable[..., Layer]] = {"column": ColumnLayer.of, "row": RowLayer.of}
