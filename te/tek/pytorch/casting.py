"""The quantizers that layers use inside. They give packed copies, never tensor subclasses, to keep host time low."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tek.pytorch import delayed, recompute
from tek.pytorch.capture import capture
from tek.pytorch.device import arch_of, dense, dtype_name
from tek.pytorch.gemm import gemm_for
from tek.pytorch.mode import Mode
from tek.pytorch.offload import mark_not_offload
from tek.pytorch.packing import copy_pack
from tek.pytorch.runner import Program, cached, run
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.hardware import why_not_native
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import QUANTIZE, Output, Quantize
from tek_kernels.quantize.plan import own_state
from tek_kernels.spec import QuantSpec

#: How a copy is held: packed, by this spec, or as a plain matrix.
Form = QuantSpec | None
Forms = tuple[Form, Form]  # of the row copy and the column copy


def draw_seed(device: torch.device) -> Tensor:
    """A key for stochastic rounding from the device's generator, which seeding, resuming and CUDA graphs all cover."""
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def parts_of(weight: Tensor) -> Sequence[Tensor]:
    """The parameters whose rows a weight holds."""
    return getattr(weight, "_joined_from", (weight,))


def _is_frozen(x: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) and not x.requires_grad


class _Kind:
    """A spec on a device. Shared between layers and hashed by identity, it is a cheap key for their programs."""

    def __init__(self, spec: QuantSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device


_kind = functools.lru_cache(maxsize=1024)(_Kind)


@dataclass(frozen=True, eq=False)
class Source:
    """An op that computes a matrix for a caster, on fixed shapes. Hashed by identity, so make them in a cache."""

    op: Op
    options: Callable[[Output], Any]
    inputs: Mapping[str, Array]
    device: torch.device
    extra: tuple[str, ...] = ()  # its results besides the matrix
    shapes: Mapping[str, tuple[int, ...]] | None = None  # see `Program`


@cached
def producer(
    source: Source, kind: _Kind | None, row: bool, col: bool, plain: bool, dbias: torch.dtype | None
) -> Callable[..., list[Tensor]]:
    output = Output(Quantize(kind.spec, row, col) if kind else None, plain, dtype_name(dbias) if dbias else "")
    inputs = {**source.inputs, **(own_state(kind.spec) if kind else {})}
    results = output.results + source.extra
    return Program(source.op, source.options(output), inputs, source.device, results, source.shapes).call


@cached
def _program(
    kind: _Kind, rows: int, cols: int, dtype: torch.dtype, row: bool, col: bool, dbias: torch.dtype | None
) -> Callable[..., list[Tensor]]:
    options = Quantize(kind.spec, row, col, dtype_name(dbias) if dbias else "")
    inputs = {"x": Array((rows, cols), dtype_name(dtype)), **own_state(kind.spec)}
    return Program(QUANTIZE, options, inputs, kind.device, options.sides + ("dbias",) * bool(dbias)).call


class Caster:
    """Quantizes one of a layer's tensors. Under delayed scaling, `state` is its slot and `used` reports each use."""

    def __init__(
        self,
        spec: QuantSpec,
        device: torch.device,
        state: tuple[Tensor, ...] = (),
        used: Callable[[], None] | None = None,
    ) -> None:
        self.spec, self.state, self.used = spec, state, used
        self.forms: Forms = spec, spec
        self._kind, self._stochastic = _kind(spec, device), spec.stochastic

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        """Those of the row copy, the column copy and the column sums of x[rows, cols] that are asked for, in order."""
        call = _program(self._kind, rows, cols, x.dtype, row, col, dbias)
        if self.used:
            self.used()
        return call(dense(x), draw_seed(x.device)) if self._stochastic else call(dense(x), *self.state)

    def produce(
        self, source: Source, inputs: Sequence[Tensor], row: bool, col: bool, plain: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        """As `cast`, for what a source makes of `dense` inputs: the copies, the matrix, its sums, and any extras."""
        call = producer(source, self._kind, row, col, plain, dbias)
        if self.used:
            self.used()
        return call(*inputs, draw_seed(source.device)) if self._stochastic else call(*inputs, *self.state)

    def restore(self, row_copy: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        arrays = copy_pack(self.spec, rows, cols).views(row_copy)
        return run(DEQUANTIZE, Dequantize(self.spec, dtype_name(dtype)), **arrays)["values"][:rows, :cols].contiguous()


class CachingCaster(Caster):
    """A weight's caster under `is_first_microbatch`. Copies carry their own scales, so they outlive any update."""

    def __init__(self, fresh: Caster, copies: list[Tensor], refresh: bool) -> None:
        self.spec, self._fresh, self._copies, self._refresh = fresh.spec, fresh, copies, refresh
        self.forms, self.restore = fresh.forms, fresh.restore  # type: ignore[method-assign]

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        copies = self._copies
        if capture.session:
            return capture.session.cached_weight(
                copies, col, lambda col: self._fresh.cast(x, rows, cols, True, col, None)
            )
        unusable = not copies or (copies[0].is_inference() and not torch.is_inference_mode_enabled())
        if self._refresh or unusable or len(copies) < 1 + col:
            # A reentrant checkpoint's first pass needs no column copy, but other microbatches' second passes will.
            later = bool(recompute.here.regions) and not all(map(_is_frozen, parts_of(x)))
            copies[:] = self._fresh.cast(x, rows, cols, True, col or later, None)
            mark_not_offload(*copies)
        return copies[: 1 + col]


class Casts(Protocol):
    def cast(
        self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None
    ) -> list[Tensor]: ...

    def restore(self, row_copy: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor: ...


class Multiplies(Protocol):
    @property
    def multiply(self) -> Callable[..., Tensor]:
        """See `gemm.Gemm.multiply`."""


class Quantizers(NamedTuple):
    """A recipe, resolved for one linear layer on one device."""

    x: Any  # `Casts`; in eager mode these two have `produce` too
    weight: Casts
    grad: Any
    fprop: Multiplies
    dgrad: Multiplies
    wgrad: Multiplies
    backward_override: str | None


def for_device(spec: QuantSpec, device: torch.device) -> QuantSpec:
    native = spec.scaling in ("mx", "nvfp4") and not why_not_native(spec.scaling, arch_of(device))
    return replace(spec, swizzled=True) if native else spec


def make_caster(mode: Mode, role: str, device: torch.device, record: delayed.Record | None, column: int) -> Caster:
    """The caster of the scheme's `role` ("x", "weight" or "grad"), on one column of a record if it is delayed."""
    spec = for_device(getattr(mode.scheme, role), device)
    if record is None:
        return Caster(spec, device)
    used = delayed.used_in_backward if role == "grad" else delayed.used_in_forward
    return Caster(spec, device, record.slot(column), functools.partial(used, record, mode))


def make_gemms(mode: Mode, device: torch.device) -> tuple[Multiplies, Multiplies, Multiplies]:
    """Y = X·Wᵀ, dX = G·W and dW = Gᵀ·X."""
    x, weight, grad = (for_device(spec, device) for spec in (mode.scheme.x, mode.scheme.weight, mode.scheme.grad))
    fprop, dgrad, wgrad = mode.scheme.fast
    return gemm_for(x, weight, fprop, device), gemm_for(grad, weight, dgrad, device), gemm_for(grad, x, wgrad, device)
