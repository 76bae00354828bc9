"""`RMSNorm`."""

from tek.pytorch.ops.basic.norm import NormOp


class RMSNorm(NormOp):
    """y = x / √(mean(x²) + eps) · weight, over the trailing dimensions."""

    _rms = True
