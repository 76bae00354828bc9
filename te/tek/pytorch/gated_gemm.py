"""An MLP's first GEMM, activation and cast as one op, where that is faster than the library's GEMM and another pass."""

import functools
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Source
from tek.pytorch.device import arch_of, dtype_name
from tek.pytorch.gemm import Gemm
from tek.pytorch.linear_function import Layer
from tek.pytorch.packing import copy_pack
from tek.pytorch.runner import cached
from tek_kernels.activation import Activation
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.gated_gemm.options import DTYPES, GATED, SCALINGS
from tek_kernels.gated_gemm.plan import TILE
from tek_kernels.hardware import why_no_kernels
from tek_kernels.layout import padded
from tek_kernels.plan import Array

#: With fewer tiles for each multiprocessor, little of the activation runs beside a product.
_LEAST_TILES = 2


@cached
def _source(gemm: Any, kind: Activation, m: int, n: int, k: int, dtype: torch.dtype) -> tuple[Source, int, int] | None:
    """The op, and where each operand's scale lies in its copy; or None if the op is not the better way."""
    if not isinstance(gemm, Gemm) or not gemm.fast or gemm.a.block or gemm.b.block:
        return None
    if arch_of(gemm.device) != 90 or why_no_kernels(90):
        return None
    programs = torch.cuda.get_device_properties(gemm.device).multi_processor_count
    if kind.name not in GATED or dtype_name(dtype) not in DTYPES or n % (2 * TILE):
        return None
    if m // TILE * (n // (2 * TILE)) < _LEAST_TILES * programs:
        return None
    depth, scale = padded(gemm.a, k), Array((1,), "float32")
    inputs = {"a_data": Array((m, depth), "uint8"), "b_data": Array((n, depth), "uint8")}
    options = functools.partial(GatedGemm, kind, (gemm.a.fmt, gemm.b.fmt), dtype_name(dtype), programs)
    source = Source(GATED_GEMM, options, inputs | {"a_scale": scale, "b_scale": scale}, gemm.device, ("x",))
    return source, copy_pack(gemm.a, m, k).offsets["scale"], copy_pack(gemm.b, n, k).offsets["scale"]


def multiply_and_activate(
    first: Layer, kind: Activation, second: Layer, x: Tensor, weight: Tensor, bias: Tensor | None
) -> list[Tensor] | None:
    """The second layer's copies of its input, then the first one's product [m, n]; or None, having done nothing.

    `x` and `weight` are the row copies that `first.multiply` takes.
    """
    found = _source(first.q.fprop, kind, first.m, first.n, first.k, first.dtype)
    if found is None or bias is not None or second.x_plain or second.q.x.spec.scaling not in SCALINGS:
        return None
    source, x_scale, weight_scale = found
    # A kernel takes only addresses, so these need not be views of the right shape and type.
    return second.q.x.produce(source, (x, weight, x[x_scale:], weight[weight_scale:]), True, second.x_col, False, None)
