"""GEMMs that overlap their collectives: each runs in a chunk for each rank, while the next chunk goes round a ring."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.casting import Form, Multiplies
from tek.pytorch.device import is_dense
from tek.pytorch.module import checks
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.copies import Gathered, divided

_METHODS = ("ring_exchange", "pipeline", "bulk", "external")


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


class _Setup:
    #: The GEMMs that `ub_cfgs` keeps whole; None until `initialize_ub`.
    whole: frozenset[str] | None = None


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> None:
    """Have modules overlap collectives with GEMMs as their `ub_*` arguments ask. Every rank must call it.

    `ub_cfgs` maps names such as "fc1_fprop" to settings, of which `{"method": "bulk"}` keeps that GEMM whole. Nothing
    is allocated ahead, so any shape and recipe may follow, and the other arguments and settings are ignored.
    """
    if _Setup.whole is not None:
        raise RuntimeError("initialize_ub has been called already; accepted: another call after destroy_ub")
    checks.size("tp_size", tp_size)
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise ValueError(f"shape is {shape!r}; accepted: [tokens, hidden size]")
    if not all(isinstance(mode, UserBufferQuantizationMode) for mode in quantization_modes or ()):
        raise TypeError(f"quantization_modes is {quantization_modes!r}; accepted: a list of UserBufferQuantizationMode")
    whole = set()
    tables: Any = ub_cfgs if isinstance(ub_cfgs, list | tuple) else [ub_cfgs]
    for table in tables:
        if not isinstance(table or {}, Mapping) or not all(isinstance(one, Mapping) for one in (table or {}).values()):
            raise TypeError(f"ub_cfgs is {ub_cfgs!r}; accepted: a dict of each GEMM's settings, or a list of those")
        for name, settings in (table or {}).items():
            if checks.choice(f"{name}'s method", settings.get("method", _METHODS[0]), _METHODS) == "bulk":
                whole.add(name)
    _Setup.whole = frozenset(whole)


def destroy_ub() -> None:
    """Have every GEMM run whole again."""
    _Setup.whole = None


class Overlap(NamedTuple):
    """What a linear layer's `ub_*` arguments ask for."""

    gather: bool = False
    scatter: bool = False
    scatter_dgrad: bool = False
    name: str | None = None

    def chunked(self, mode: str) -> tuple[bool, bool]:
        """Whether the GEMM of the output runs in chunks, and whether that of the input's gradient does."""
        if (whole := _Setup.whole) is None:
            return False, False
        fprop, dgrad = (self.gather, self.scatter_dgrad) if mode == "column" else (self.scatter, self.gather)
        return fprop and f"{self.name}_fprop" not in whole, dgrad and f"{self.name}_dgrad" not in whole


def multiply_gathered(
    gemm: Multiplies, a: Gathered, b: Tensor, shape: tuple[int, ...], k: int, dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    """A·Bᵀ + bias, a rank's rows of A at a time."""
    result, size = torch.empty(shape, dtype=dtype, device=b.device), (a.rows, shape[-1])
    for owner, copy in a.shards():
        out = result.view(-1, shape[-1]).narrow(0, owner * a.rows, a.rows)
        if is_dense(out):
            gemm.multiply(copy, b, size, k, dtype, bias, None, out)
        else:
            out.copy_(gemm.multiply(copy, b, size, k, dtype, bias, None))
    return result


def multiply_scattered(
    gemm: Multiplies, form: Form, a: Tensor, b: Tensor, shape: tuple[int, ...], k: int, dtype: torch.dtype, group: Any
) -> Tensor:
    """This rank's rows, in `shape`, of the sum of all ranks' A·Bᵀ. Each partial sum goes round to its owner."""
    ranks, me = comm.size(group), comm.rank(group)
    chunks, pending = divided(form, a, ranks, math.prod(shape[:-1]), k), None
    for step in range(1, ranks + 1):
        total = gemm.multiply(chunks[(me - step) % ranks], b, shape, k, dtype, None, None)
        if pending:
            total.add_(pending.wait())
        pending = comm.shift(total, group) if step < ranks else None
    return total
