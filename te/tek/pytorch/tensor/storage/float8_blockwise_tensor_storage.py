"""`Float8BlockwiseQTensorStorage`, at TE's path."""

from tek.pytorch.tensor.float8_blockwise_tensor import Float8BlockwiseQTensorStorage

__all__ = ["Float8BlockwiseQTensorStorage"]
