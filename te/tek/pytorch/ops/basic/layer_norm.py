"""`LayerNorm`."""

from tek.pytorch.ops.basic.norm import NormOp


class LayerNorm(NormOp):
    """y = (x - mean) / √(variance + eps) · weight + bias, over the trailing dimensions."""

    _rms = False
