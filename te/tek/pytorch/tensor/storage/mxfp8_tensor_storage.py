"""`MXFP8TensorStorage`, at TE's path."""

from tek.pytorch.tensor.mxfp8_tensor import MXFP8TensorStorage

__all__ = ["MXFP8TensorStorage"]
