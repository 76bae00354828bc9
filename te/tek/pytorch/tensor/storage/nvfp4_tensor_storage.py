"""`NVFP4TensorStorage`, at TE's path."""

from tek.pytorch.tensor.nvfp4_tensor import NVFP4TensorStorage

__all__ = ["NVFP4TensorStorage"]
