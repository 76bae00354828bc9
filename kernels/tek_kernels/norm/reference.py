"""The definition of the norms and their gradients, in FP32."""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.norm.options import Norm, Normalize, NormGradient
from tek_kernels.quantize.producer import finish


def _weight(xp: Arrays, norm: Norm, gamma: Tensor) -> Tensor:
    return xp.astype(gamma, "float32") + 1 if norm.zero_centered else xp.astype(gamma, "float32")


def normalize(
    xp: Arrays, options: Normalize, x: Tensor, gamma: Tensor, beta: Tensor = None, **state: Tensor
) -> dict[str, Tensor]:
    norm, dtype, x = options.norm, xp.dtype_name(x), xp.astype(x, "float32")
    mean = [] if norm.rms else [x.mean(1)]
    centered = x if norm.rms else x - mean[0][:, None]
    rstd = 1 / xp.sqrt((centered * centered).mean(1) + norm.eps)
    values = centered * rstd[:, None] * _weight(xp, norm, gamma)
    values = values if norm.rms else values + xp.astype(beta, "float32")
    return {"stats": xp.stack([rstd, *mean]), **finish(xp, options.output, values, dtype, **state)}


def gradient(
    xp: Arrays, options: NormGradient, x: Tensor, grad: Tensor, gamma: Tensor, stats: Tensor, residual: Tensor = None
) -> dict[str, Tensor]:
    norm, dtype, x, grad = options.norm, xp.dtype_name(x), xp.astype(x, "float32"), xp.astype(grad, "float32")
    unit = (x if norm.rms else x - stats[1][:, None]) * stats[0][:, None]
    weighted = grad * _weight(xp, norm, gamma)
    dx = weighted - unit * (weighted * unit).mean(1)[:, None]
    dx = (dx if norm.rms else dx - weighted.mean(1)[:, None]) * stats[0][:, None]
    result = {"dx": xp.astype(dx if residual is None else dx + xp.astype(residual, "float32"), dtype)}
    if options.parameters:
        sums = {"dgamma": grad * unit} if norm.rms else {"dgamma": grad * unit, "dbeta": grad}
        result |= {name: xp.astype(terms.sum(0), xp.dtype_name(gamma)) for name, terms in sums.items()}
    return result
