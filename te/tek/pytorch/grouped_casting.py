"""`casting`, for all of a layer's experts at once. Each result is one packed copy: see `packing`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import draw_seed
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.mode import MODES, local
from tek.pytorch.packing import ragged_pack as ragged_pack
from tek.pytorch.packing import stacked_pack as stacked_pack
from tek.pytorch.runner import Program, cached, run
from tek.pytorch.tensor.base import QuantizedTensor, plain
from tek.pytorch.tensor.gathered import Gathered
from tek.pytorch.tensor.grouped_copies import ragged_copy, stacked_copy, stacked_values
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek.pytorch.tensor.packed import holds, transposed
from tek_kernels.activation import Activation
from tek_kernels.grouped_quantize import (
    GROUPED_DEQUANTIZE,
    GROUPED_QUANTIZE,
    GROUPED_SUM,
    SCALED_ACTIVATION,
    GroupedDequantize,
    GroupedSum,
    ScaledActivate,
)
from tek_kernels.grouped_quantize.plan import own_state
from tek_kernels.plan import Array
from tek_kernels.quantize import Output, Quantize
from tek_kernels.spec import QuantSpec

Call = Callable[..., list[Tensor]]


class _Kind:
    """Shared between layers and hashed by identity, it is a cheap key for their programs."""

    def __init__(self, spec: QuantSpec, device: torch.device, groups: int, stride: int) -> None:
        self.spec, self.device, self.groups, self.state = spec, device, groups, own_state(spec, groups, stride)


_kind = cached(_Kind)


@cached
def _ragged(
    kind: _Kind, rows: int, cols: int, dtype: torch.dtype, sizes: torch.dtype, row: bool, col: bool, dbias: Any
) -> Call:
    options = Quantize(kind.spec, row, col, dtype_name(dbias) if dbias else "")
    inputs = {"x": Array((rows, cols), dtype_name(dtype)), "splits": Array((kind.groups,), dtype_name(sizes))}
    results = options.sides + ("dbias",) * bool(dbias)
    return Program(GROUPED_QUANTIZE, options, inputs | kind.state, kind.device, results).call


@cached
def _stacked(kind: _Kind, shape: tuple[int, ...], dtype: torch.dtype, row: bool, col: bool) -> Call:
    """A shape of two dimensions is that of each of G tensors."""
    options, x = Quantize(kind.spec, row, col), Array(tuple(shape), dtype_name(dtype))
    inputs = {"x": x} if len(shape) == 3 else {f"x.{group}": x for group in range(kind.groups)}
    return Program(GROUPED_QUANTIZE, options, inputs | kind.state, kind.device, options.sides).call


@cached
def _activation(
    kind: _Kind,
    activation: Activation,
    shape: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None, torch.dtype | None],
    wanted: tuple[bool, bool, bool, torch.dtype | None],
    interleave: int,
) -> Call:
    (rows, width), (row, col, out, dbias) = shape, wanted
    shapes = {"x": shape, "splits": (kind.groups,), "probs": (rows,), "grad": (rows, width // (1 + activation.gated))}
    inputs = {name: Array(size, dtype_name(dtype)) for (name, size), dtype in zip(shapes.items(), dtypes) if dtype}  # noqa: B905
    output = Output(Quantize(kind.spec, row, col), out, dtype_name(dbias) if dbias else "")
    results = output.results + ("dprobs",) * ("probs" in inputs and "grad" in inputs)
    options = ScaledActivate(activation, output, interleave)
    return Program(SCALED_ACTIVATION, options, inputs | kind.state, kind.device, results).call


class GroupedCaster:
    """Quantizes one of a layer's tensors for `groups` experts.

    Under delayed scaling, `state` is the scales and the amaxes from the first expert's slot to the last one's, which
    are evenly spaced, and `used` reports each use.
    """

    def __init__(
        self,
        spec: QuantSpec,
        device: torch.device,
        groups: int,
        state: tuple[Tensor, ...] = (),
        used: Callable[[], None] | None = None,
    ) -> None:
        self.spec, self.state, self.used, self._stochastic = spec, state, used, spec.stochastic
        self._kind = _kind(spec, device, groups, (len(state[0]) - 1) // max(groups - 1, 1) if state else 1)

    def _run(self, call: Call, *inputs: Tensor) -> list[Tensor]:
        if self.used:
            self.used()
        return call(*inputs, draw_seed(self._kind.device)) if self._stochastic else call(*inputs, *self.state)

    def cast(
        self, x: Tensor, splits: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        """Those of the row copy, the column copy and the groups' column sums of x[rows, cols] that are asked for."""
        if type(x) is GroupedTensor:
            return self._take(x, splits, rows, cols, (row, col), dbias)
        return self._run(
            _ragged(self._kind, rows, cols, x.dtype, splits.dtype, row, col, dbias), dense(x), dense(splits)
        )

    def _take(
        self, x: GroupedTensor, splits: Tensor, rows: int, cols: int, wanted: tuple[bool, bool], dbias: Any
    ) -> list[Tensor]:
        """The copies that a grouped tensor holds in this format, and the others from its values."""
        if x.num_tensors != self._kind.groups:
            raise ValueError(f"the grouped tensor has {x.num_tensors} members; accepted: {self._kind.groups}")
        sides = [side for side, asked in zip(("row", "col"), wanted, strict=True) if asked]
        held = {side: ragged_copy(x, side, self.spec) for side in sides}
        missing = [side in held and held[side] is None for side in ("row", "col")]
        made = []
        if any(missing):
            made = self.cast(x.stacked(), splits, rows, cols, missing[0], missing[1], dbias)
        elif dbias:
            made = [
                run(GROUPED_SUM, GroupedSum(dtype_name(dbias)), x=x.stacked().view(rows, cols), splits=splits)["dbias"]
            ]
        return [made.pop(0) if copy is None else copy for copy in held.values()] + made

    def cast_weights(self, weights: Tensor | Sequence[Tensor], row: bool, col: bool) -> list[Tensor]:
        """The copies of [G, N, K], or of G matrices of one shape and type. Stored bytes are used where they serve."""
        if isinstance(weights, GroupedTensor):
            return self._stored(weights, weights._members() if weights.quantizer else [], row, col)
        if isinstance(weights, Tensor):
            return self._run(_stacked(self._kind, weights.shape, weights.dtype, row, col), dense(weights))
        if any(issubclass(kind, QuantizedTensor) for kind in set(map(type, weights))):
            return self._stored(weights, weights, row, col)
        return self._run(_stacked(self._kind, weights[0].shape, weights[0].dtype, row, col), *map(dense, weights))

    def _holds(self, members: Sequence[Any], side: str) -> bool:
        return bool(members) and all(isinstance(x, QuantizedTensor) and holds(x, side, self.spec) for x in members)

    def _stored(self, weights: Any, members: Sequence[Any], row: bool, col: bool) -> list[Tensor]:
        single = isinstance(weights, GroupedTensor)
        alike = members[:1] if single else members  # a grouped tensor's members have one format
        if not self._holds(alike, "row"):
            values = weights.stacked() if single else [plain(x.detach(), "a weight") for x in weights]
            return self.cast_weights(values, row, col)
        if isinstance(gathered := members[0]._sharding, Gathered) and local.autocast.key:
            gathered.check(MODES[local.autocast.key])
        if self._holds(alike, "col"):
            return [stacked_copy(weights, side, self.spec) for side in ("row",) * row + ("col",) * col]
        shape, copies = (len(members), *members[0].shape), [stacked_copy(weights, "row", self.spec)]
        if col and self.spec.symmetric:
            copies.append(transposed(self.spec, copies[0], shape[1], shape[2], shape[0]))
        elif col:
            copies += self.cast_weights(stacked_values(copies[0], self.spec, shape, torch.float32), False, True)
        return copies[not row :]

    def activate(
        self,
        activation: Activation,
        x: Tensor,
        splits: Tensor,
        probs: Tensor | None,
        grad: Tensor | None,
        row: bool,
        col: bool,
        plain: bool,
        dbias: torch.dtype | None,
        interleave: int = 0,
    ) -> list[Tensor]:
        """As `cast`, for f(x)·probs or its gradient: the copies, the matrix, its sums, and the gradient of `probs`."""
        inputs, width = (x, splits, probs, grad), x.shape[-1]
        dtypes: Any = tuple(None if given is None else given.dtype for given in inputs)
        shape = x.shape[:-1].numel(), width
        call = _activation(self._kind, activation, shape, dtypes, (row, col, plain, dbias), interleave)
        return self._run(call, *(dense(given) for given in inputs if given is not None))

    def restore(self, row_copy: Tensor, splits: Tensor | None, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        """The values of a row copy: [rows, cols], or with no `splits` [G, rows, cols]."""
        if splits is None:
            return stacked_values(row_copy, self.spec, (self._kind.groups, rows, cols), dtype)
        arrays = ragged_pack(self.spec, self._kind.groups, rows, cols, "row").views(row_copy)
        values = run(GROUPED_DEQUANTIZE, GroupedDequantize(self.spec, dtype_name(dtype)), **arrays, splits=splits)
        return values["values"][:rows, :cols].contiguous()
