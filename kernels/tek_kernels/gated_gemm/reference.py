"""The gated GEMM over an array namespace."""

from tek_kernels.activation.reference import activate
from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.gated_gemm.options import GatedGemm


def gated_gemm(
    xp: Arrays, options: GatedGemm, a_data: Tensor, b_data: Tensor, a_scale: Tensor, b_scale: Tensor, **rest: Tensor
) -> dict[str, Tensor]:
    a, b = xp.decode_fp8(a_data, options.a.fmt), xp.decode_fp8(b_data, options.b.fmt)
    if options.a.block:
        across, down = xp.arange(b.shape[1]) // 128, xp.arange(b.shape[0]) // 128
        product = (a * a_scale[across].T[: len(a)]) @ (b * b_scale[down][:, across]).T
    else:
        product = xp.mul(a @ b.T, xp.mul(a_scale, b_scale))
    product = xp.astype(product, options.dtype)
    if options.backward:
        return activate(xp, options.activate, grad=product, **rest)
    return {"x": product, **activate(xp, options.activate, product, **rest)}
