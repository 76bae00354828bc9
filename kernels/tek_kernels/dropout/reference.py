"""The definition of dropout. Its random bits are those of stochastic rounding."""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.dropout.plan import Dropout
from tek_kernels.plan import round_up
from tek_kernels.quantize.nvfp4 import noise


def drop(xp: Arrays, options: Dropout, x: Tensor, seed: Tensor, residual: Tensor = None) -> dict[str, Tensor]:
    rows, cols = x.shape
    bits = noise(xp, (rows, round_up(cols, 16)), "row", seed, None)[:, :cols]
    # A product, so that a dropped NaN still shows.
    values = xp.mul(xp.astype(x, "float32"), xp.astype(bits >= options.threshold, "float32") * options.gain)
    return {"out": xp.astype(values if residual is None else values + xp.astype(residual, "float32"), xp.dtype_name(x))}
