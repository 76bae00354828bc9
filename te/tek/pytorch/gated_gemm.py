"""An MLP's GEMM, activation and cast as one op, where that is faster than the library's GEMM and another pass."""

import functools

import torch
from torch import Tensor

from tek.pytorch.casting import Caster, Source
from tek.pytorch.device import arch_of, dtype_name
from tek.pytorch.frozen import Frozen
from tek.pytorch.gemm import Gemm
from tek.pytorch.linear_function import Layer
from tek.pytorch.packing import copy_pack
from tek.pytorch.runner import cached
from tek_kernels.activation import Activation
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.gated_gemm.options import why_not
from tek_kernels.gated_gemm.plan import is_faster
from tek_kernels.layout import padded
from tek_kernels.plan import Array
from tek_kernels.spec import QuantSpec


@cached
def _source(
    gemm: Gemm, kind: Activation, cast: QuantSpec, m: int, n: int, k: int, dtype: torch.dtype, backward: bool
) -> tuple[Source, int, int] | None:
    """The op for a product [m, n], and where each operand's scales lie in its copy; None if the library is better."""
    arch, promoting = arch_of(gemm.device), backward or bool(gemm.a.block)
    if not arch or not (gemm.fast or promoting):
        return None
    programs, name = torch.cuda.get_device_properties(gemm.device).multi_processor_count, dtype_name(dtype)
    if why_not(kind, gemm.a, gemm.b, cast, name, backward):
        return None
    if not is_faster(arch, programs, m, n, k, backward, promoting):
        return None
    a, b, depth = copy_pack(gemm.a, m, k), copy_pack(gemm.b, n, k), padded(gemm.a, k)
    inputs = {"a_data": Array((m, depth), "uint8"), "b_data": Array((n, depth), "uint8")}
    inputs |= {"a_scale": a.arrays["scale"], "b_scale": b.arrays["scale"]}
    inputs |= {"x": Array((m, 2 * n), name)} if backward else {}
    options = functools.partial(GatedGemm, kind, gemm.a, gemm.b, name, backward, programs)
    source = Source(GATED_GEMM, options, inputs, gemm.device, () if backward else ("x",))
    return source, a.offsets["scale"], b.offsets["scale"]


def _operands(found: tuple[Source, int, int], a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """A kernel takes only addresses, so these need not be views of the right shape and type."""
    return a, b, a[found[1] :], b[found[2] :]


def multiply_and_activate(
    first: Layer, kind: Activation, second: Layer, x: Tensor, weight: Tensor, bias: Tensor | None
) -> list[Tensor] | None:
    """The second layer's copies of its input, then the first one's product [m, n]; or None, having done nothing.

    `x` and `weight` are the row copies that `first.multiply` takes.
    """
    gemm, caster = first.q.fprop, second.q.x
    if type(gemm) is not Gemm or bias is not None or second.x_plain or type(caster) is not Caster or first.chunks_fprop:
        return None
    found = _source(gemm, kind, caster.spec, first.m, first.n, first.k, first.dtype, False)
    return found and caster.produce(found[0], _operands(found, x, weight), True, second.x_col, False, None)


def multiply_and_differentiate(
    first: Layer, kind: Activation, second: Layer, grad: Tensor, weight: Tensor, hidden: Tensor
) -> list[Tensor] | None:
    """The copies of the gradient of `hidden`, which is the first layer's product; or None, having done nothing.

    `grad` and `weight` are the copies that `second.input_gradient` multiplies.
    """
    dgrad = second.q.dgrad
    gemm = dgrad.gemm if type(dgrad) is Frozen else dgrad
    if type(gemm) is not Gemm or first.bias_dtype is not None or first.grad_caster() is not first.q.grad:
        return None
    if type(first.q.grad) is not Caster:
        return None
    found = _source(gemm, kind, first.q.grad.spec, second.m, second.k, second.n, first.dtype, True)
    if found and type(dgrad) is Frozen:
        weight = dgrad.column_copy(weight, second.n, second.k)
    return found and first.produce_grad(found[0], (*_operands(found, grad, weight), hidden))
