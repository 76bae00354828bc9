"""The gated GEMM over an array namespace."""

from tek_kernels.activation.reference import activate
from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.gated_gemm.options import GatedGemm


def gated_gemm(
    xp: Arrays, options: GatedGemm, a_data: Tensor, b_data: Tensor, a_scale: Tensor, b_scale: Tensor, **state: Tensor
) -> dict[str, Tensor]:
    a, b = map(xp.decode_fp8, (a_data, b_data), options.formats)
    x = xp.astype(xp.mul(a @ b.T, xp.mul(a_scale, b_scale)), options.dtype)
    return {"x": x, **activate(xp, options.activate, x, **state)}
