"""Quantizers that show a linear layer's tensors to an observer, let it replace them, and switch GEMMs off.

They last for one call of the layer, its backward pass included. Whatever is only looked at is computed by the layer's
own quantizers, so looking changes no result.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tek.debug.features.api import GEMMS
from tek.pytorch.casting import Form, Quantizers, Source
from tek.pytorch.mixed import Unfused, gemms_for, values
from tek.pytorch.packing import copy_pack
from tek.pytorch.tensor import QuantizedTensorStorage
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.packed import packed, packed_spec
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.tensor.storage import matrix_shape, public_arrays
from tek.pytorch.unquantized import IDENTITY, PlainGemm
from tek_kernels.layout import is_flipped

#: The GEMM that reads each copy of each operand.
READERS = {
    "activation": {"row": "fprop", "col": "wgrad"},
    "weight": {"row": "fprop", "col": "dgrad"},
    "gradient": {"row": "dgrad", "col": "wgrad"},
}


class Choices(NamedTuple):
    inspected: frozenset[str] = frozenset()  # tensors
    modified: frozenset[tuple[str, str]] = frozenset()  # pairs of a GEMM and a tensor
    off: frozenset[str] = frozenset()  # GEMMs


class Observer(Protocol):
    def inspect(self, name: str, tensor: Tensor, row: Any, col: Any) -> None:
        """A copy is None if it is not made, `tensor` itself if it is not quantized, or a quantized tensor or values."""

    def modify(self, gemm: str, name: str, tensor: Tensor) -> Any:
        """What a GEMM reads, or gives, instead."""


def _public(form: Form, side: str, copy: Tensor, x: Tensor) -> Any:
    """A copy of x, as users know them. It shares the bytes that the GEMM reads, unless those are padded."""
    if form is None:
        return x if copy.data_ptr() == x.data_ptr() else copy.view(x.shape)
    quantizer = quantizer_for(form, x.device, tuple(torch.ones(2, 1, dtype=torch.float32, device=x.device)))
    quantizer.optimize_for_gemm = form.swizzled
    spec, sizes = quantizer._spec(), (math.prod(x.shape[:-1]), x.shape[-1])
    stored, arrays = copy_pack(form, *sizes[:: 1 if side == "row" else -1]).views(copy), {}
    for name, (shape, _) in public_arrays(spec, x.shape, side).items():
        flipped = is_flipped(spec, side) and (name == "data" or not spec.swizzled)
        crop = tuple(map(slice, matrix_shape(spec, shape, side) if name == "data" else shape))
        arrays[name] = (stored[name].T if flipped else stored[name])[crop].contiguous().view(shape)
    return quantizer._wrap({side: arrays}, x.shape, x.dtype, False)


def _checked(result: Any, name: str, x: Tensor) -> Any:
    """Kernels trust sizes and addresses, so a wrong one must stop here."""
    if not (isinstance(result, QuantizedTensorStorage) or (isinstance(result, Tensor) and result.is_floating_point())):
        found = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"modify_tensor returned {found} for {name}; accepted: a floating-point or quantized tensor")
    if (result.shape, result.device) != (x.shape, x.device):
        found, wanted = (f"shape {tuple(one.shape)} on {one.device}" for one in (result, x))
        raise ValueError(f"modify_tensor returned {found} for {name}; accepted: {wanted}")
    return result


class _Operand(Unfused):
    """Stands in for the caster of one of `READERS`."""

    def __init__(self, name: str, own: Any, tap: "_Tap") -> None:
        self._name, self._own, self._tap = name, own, tap
        self._routes = {side: self._route(side, gemm) for side, gemm in READERS[name].items()}
        routes = zip(self._routes.values(), own.forms, strict=True)
        tap.forms[name] = tuple(form if route == "own" else None for route, form in routes)
        self.forms = tap.forms[name]

    def _route(self, side: str, gemm: str) -> str:
        choices, override = self._tap.choices, self._tap.own.backward_override
        if (gemm, self._name) in choices.modified:
            return "modified"
        if gemm in choices.off or self._own is IDENTITY:
            return "plain"
        if override and gemm != "fprop":
            restores = override == "dequantized" and self._name != "gradient" and "fprop" not in choices.off
            return "restored" if restores else "plain"
        return "own"

    def is_idle(self) -> bool:
        usual = {"plain" if self._own is IDENTITY else "own"}
        return self._name not in self._tap.choices.inspected and set(self._routes.values()) == usual

    def _needs(self, row: bool, col: bool) -> tuple[bool, bool]:
        """Which of the layer's own copies to make. A cached weight always comes with its row copy."""
        own_col = col and self._routes["col"] == "own"
        for_col = (col and self._routes["col"] == "restored") or (own_col and self._name == "weight")
        return (row and self._routes["row"] == "own") or for_col, own_col

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        needs = self._needs(row, col)
        x = x if any(needs) else self._tap.narrowed(x)
        made = (self._own if any(needs) else IDENTITY).cast(x, rows, cols, *needs, dbias)
        return self._finish(x, row, col, made) + made[sum(needs) :]

    def produce(
        self, source: Source, inputs: Sequence[Tensor], row: bool, col: bool, plain: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        needs = self._needs(row, col)
        made = (self._own if any(needs) else IDENTITY).produce(source, inputs, *needs, plain, dbias)
        # A kernel that writes the matrix down also rounds it before the cast, so the matrix is made apart.
        matrix = made[sum(needs)] if plain else IDENTITY.produce(source, inputs, False, False, True, None)[0]
        return self._finish(matrix, row, col, made) + made[sum(needs) :]

    def _finish(self, x: Tensor, row: bool, col: bool, made: list[Tensor]) -> list[Tensor]:
        """`made` starts with the copies of `_needs`."""
        own = dict(zip(itertools.compress(self._routes, self._needs(row, col)), made, strict=False))
        x, copies, forms = x.detach(), {}, dict(zip(self._routes, self.forms, strict=True))
        for side in ["row"] * row + ["col"] * col:
            route = self._routes[side]
            if route == "own":
                copies[side] = own[side]
            elif route == "modified":
                forms[side], copies[side] = self._modified(side, x)
            elif route == "restored":
                sizes, dtype = (math.prod(x.shape[:-1]), x.shape[-1]), self._tap.dtype or x.dtype
                copies[side] = values(self._own.forms[0], "row", own["row"], *sizes, dtype)
            else:
                copies[side] = self._tap.narrowed(x)
        self._tap.forms[self._name] = forms["row"], forms["col"]  # a modified copy's is known only now
        if self._name in self._tap.choices.inspected:
            shown = {s: x if self._routes[s] == "plain" else _public(forms[s], s, c, x) for s, c in copies.items()}
            self._tap.observer.inspect(self._name, x, shown.get("row"), shown.get("col"))
        return list(copies.values())

    def _modified(self, side: str, x: Tensor) -> tuple[Form, Tensor]:
        result = _checked(self._tap.observer.modify(READERS[self._name][side], self._name, x), self._name, x)
        if used := getattr(getattr(self._own, "_fresh", self._own), "used", None):
            used()  # the feature may have called the layer's quantizer, whose delayed scale must then advance
        if isinstance(result, QuantizedTensorStorage) and result._is_built_in() and result._has(side):
            form = packed_spec(result._spec(), x.device)
            return form, packed(result, side, form)
        return None, plain(result, self._name).detach().to(self._tap.dtype or x.dtype).contiguous()


class _Product:
    """Stands in for one of `GEMMS`."""

    def __init__(self, gemm: str, tap: "_Tap") -> None:
        self._gemm, self._tap = gemm, tap

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        shape: tuple[int, ...],
        k: int,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        tap, name = self._tap, GEMMS[self._gemm][2]
        multiply, modified = tap.gemm(self._gemm).multiply, (self._gemm, name) in tap.choices.modified
        if name not in tap.choices.inspected and not modified:
            return multiply(a, b, shape, k, dtype, bias, addend, out)
        product = multiply(a, b, shape, k, dtype, bias, None, None)
        if name in tap.choices.inspected:
            tap.observer.inspect(name, product, None, None)
        if modified:
            result = plain(_checked(tap.observer.modify(self._gemm, name, product), name, product), name)
            product = product.copy_(result) if addend is None else product.copy_(result).add_(addend.view(shape))
            return product if out is None else out.copy_(product.view(out.shape))
        # Adding afterwards would round twice, which the layer does not.
        return product if addend is None and out is None else multiply(a, b, shape, k, dtype, bias, addend, out)


class _PlainProduct(_Product, PlainGemm):
    """Layers tell an unquantized GEMM by its class."""


class _Tap:
    """What the stand-ins of one call share."""

    def __init__(self, own: Quantizers, choices: Choices, observer: Observer, device: torch.device) -> None:
        self.own, self.choices, self.observer, self.device = own, choices, observer, device
        self.dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self.forms: dict[str, Any] = {}

    def narrowed(self, x: Tensor) -> Tensor:
        return x if self.dtype is None else x.to(self.dtype)

    def gemm(self, name: str) -> Any:
        """The layer's own GEMM, with its recipe's accumulation, unless the formats of the operands have changed."""
        own: Any = self.own
        index, (x, weight, grad) = list(GEMMS).index(name), (self.forms[operand] for operand in READERS)
        chosen = gemms_for(x, weight, grad, self.device)[index]
        usual = gemms_for(own.x.forms, own.weight.forms, own.grad.forms, self.device)[index]
        return getattr(own, name) if chosen is usual else chosen


def intercept(own: Quantizers, choices: Choices, observer: Observer, device: torch.device) -> Quantizers:
    if not any(choices):
        return own
    tap = _Tap(own, choices, observer, device)
    operands = [_Operand(name, caster, tap) for name, caster in zip(READERS, own[:3], strict=True)]
    products = []
    for name, (_, _, result) in GEMMS.items():
        gemm = tap.gemm(name)
        if result in choices.inspected or any(name == modified for modified, _ in choices.modified):
            gemm = (_PlainProduct if isinstance(gemm, PlainGemm) else _Product)(name, tap)
        products.append(gemm)
    x, weight, grad = (caster if one.is_idle() else one for one, caster in zip(operands, own[:3], strict=True))
    return Quantizers(x, weight, grad, products[0], products[1], products[2], None)
