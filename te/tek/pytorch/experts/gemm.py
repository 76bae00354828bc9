"""The three grouped GEMMs, planned for each size."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Form
from tek.pytorch.device import arch_of, dense, dtype_name, is_dense
from tek.pytorch.runner import Program, cached
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm, operand_arrays
from tek_kernels.plan import Array

#: One tensor for all experts, or a list of one for each.
Stack = Tensor | list[Tensor]
#: The leading dimensions of the input, then G, N and K.
Sizes = tuple[tuple[int, ...], int, int, int]


def parts(stack: Stack) -> list[Tensor]:
    return stack if isinstance(stack, list) else [stack]


def _all_dense(stack: Stack) -> Stack:
    return list(map(dense, stack)) if isinstance(stack, list) else dense(stack)


@dataclass(frozen=True, eq=False)  # hashed by identity, which costs no Python call
class Product:
    """One form of `GROUPED_GEMM`, on packed copies or, with no specs, on plain tensors. Make them with `product`."""

    form: str
    a: Form
    b: Form
    fast: bool

    def multiply(
        self,
        a: Tensor,
        b: Stack,
        splits: Tensor,
        sizes: Sizes,
        dtype: torch.dtype,
        out: Stack | None = None,
        accumulate: bool = False,
        bias: Tensor | None = None,
        bias_scale: Tensor | None = None,
    ) -> Any:
        """The result, which is `out` if that is given. A list as `out` must hold `dense` tensors."""
        if isinstance(out, Tensor) and not is_dense(out):
            result = self.multiply(a, b, splits, sizes, dtype, None, False, bias, bias_scale)
            return out.add_(result) if accumulate else out.copy_(result)
        plain: tuple[Any, ...] = ()
        if self.a is None:
            tf32 = a.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
            a, b, plain = dense(a), _all_dense(b), (a.dtype, tf32, isinstance(b, list))
        added = [dense(x) for x in (bias, bias_scale) if x is not None]
        types = splits.dtype, dtype, *[x.dtype for x in added]
        call = _program(self, sizes, plain, types, None if out is None else type(out) is list, accumulate, a.device)
        if out is None:
            return call(a, b, splits, *added)[0]
        call(a, b, splits, *added, out)
        return out


product = functools.lru_cache(maxsize=1024)(Product)


def _listed(name: str, array: Array) -> dict[str, Array]:
    return {f"{name}.{index}": Array(array.shape[1:], array.dtype) for index in range(array.shape[0])}


@cached
def _program(
    gemm: Product,
    sizes: Sizes,
    plain: tuple[Any, ...],
    types: tuple[torch.dtype, ...],
    out_list: bool | None,
    accumulate: bool,
    device: torch.device,
) -> Callable[..., list[Tensor]]:
    (lead, groups, n, k), (splits, dtype, *added) = sizes, map(dtype_name, types)
    a, b, fast = (*[dtype_name(plain[0])] * 2, plain[1]) if plain else (gemm.a, gemm.b, gemm.fast)
    programs = torch.cuda.get_device_properties(device).multi_processor_count if arch_of(device) else 1
    options = GroupedGemm(gemm.form, a, b, groups, math.prod(lead), n, k, dtype, fast, accumulate, programs)  # type: ignore[arg-type]
    inputs, given = operand_arrays(options), ["a_data", "b_data"] if plain else ["a", "b"]
    if plain and plain[2]:
        inputs |= _listed("b_data", inputs.pop("b_data"))
    rest = {"splits": Array((groups,), splits)}
    for name, shape, kind in zip(
        ("bias", "bias_scale"), ((groups, options.shape[-1]), (options.m,)), added, strict=False
    ):
        rest[name] = Array(shape, kind)
    given += rest
    if out_list is not None:
        out = Array(options.shape, dtype)
        rest |= _listed("out", out) if out_list else {"out": out}
        given.append("out")
    shapes = None if gemm.form == "wgrad" else {"out": (*lead, options.shape[-1])}
    return Program(GROUPED_GEMM, options, inputs | rest, device, (), shapes, given).call
