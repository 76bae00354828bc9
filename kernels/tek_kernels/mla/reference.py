"""The definition of latent attention's rotary embedding."""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.mla.plan import Latent
from tek_kernels.quantize.producer import finish


def rope(xp: Arrays, options: Latent, x: Tensor, cos: Tensor, sin: Tensor, **state: Tensor) -> dict[str, Tensor]:
    half, values = cos.shape[1] // 2, xp.astype(x, "float32")
    cos, sin = (xp.astype(table, "float32")[:, None, None] for table in (cos, sin))
    cos0, cos1, sin0, sin1 = cos[..., :half], cos[..., half:], sin[..., :half], sin[..., half:]
    plain, tail = values[..., : -2 * half], values[..., -2 * half :]
    if options.transposed:
        a, b = tail[..., :half], tail[..., half:]
        tail = xp.stack((a * cos0 + b * sin1, b * cos1 - a * sin0), -1).reshape(tail.shape)
    else:
        a, b = tail[..., ::2], tail[..., 1::2]
        tail = xp.concatenate((a * cos0 - b * sin0, b * cos1 + a * sin1), -1)
    matrix = xp.concatenate((plain, tail), -1).reshape(options.matrix(tuple(x.shape)))
    return finish(xp, options.output, matrix, xp.dtype_name(x), **state)
