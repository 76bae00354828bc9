"""Assigning to `module.linear.general_gemm` changes the products of `Linear`, and likewise for `LayerNormLinear`.

Megatron's batch-invariant mode depends on that. Our layers do not call the function, so they are diverted for as long
as it is replaced, and pay nothing otherwise.
"""

import math
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Quantizers
from tek.pytorch.cpp_extensions.gemm import general_gemm
from tek.pytorch.module import layernorm_linear, linear
from tek.pytorch.unquantized import UNQUANTIZED, PlainGemm
from tek.pytorch.watch import watch

_HOMES: dict[type, Any] = {linear.Linear: linear, layernorm_linear.LayerNormLinear: layernorm_linear}


class _Replaced(PlainGemm):
    def __init__(self, function: Callable[..., Any], layout: str) -> None:
        super().__init__(a_transposed=layout[1] == "T", b_transposed=layout[0] == "N")
        self._function, self._layout = function, layout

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
        m, n = math.prod(shape[:-1]), shape[-1]
        a, b = a.reshape((k, m) if self.a_transposed else (m, k)), b.reshape((k, n) if self.b_transposed else (n, k))
        product = self._function(b, a, out_dtype=dtype, layout=self._layout, bias=bias, grad=self._layout != "TN")[0]
        product = product if addend is None else product + addend.view(product.shape)
        return product.reshape(shape).clone() if out is None else out.copy_(product.view(out.shape))


def _divert(module: Any, gemm: int, inp: Tensor, q: Quantizers) -> Quantizers:
    home = next((home for kind, home in _HOMES.items() if isinstance(module, kind)), None)
    if home is None or home.general_gemm is general_gemm:
        return q
    if q is not UNQUANTIZED:
        warnings.warn(f"{home.__name__}.general_gemm is replaced, but quantized products ignore it", stacklevel=1)
        return q
    fprop, dgrad, wgrad = (_Replaced(home.general_gemm, layout) for layout in ("TN", "NN", "NT"))
    return q._replace(fprop=fprop, dgrad=dgrad, wgrad=wgrad)


class _Home(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "general_gemm":
            is_replaced = any(home.general_gemm is not general_gemm for home in _HOMES.values())
            watch.install("diversion", _divert if is_replaced else None)


def follow() -> None:
    for home in _HOMES.values():
        home.__class__ = _Home
