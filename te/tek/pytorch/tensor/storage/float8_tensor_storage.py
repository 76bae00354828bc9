"""`Float8TensorStorage`, at TE's path."""

from tek.pytorch.tensor.float8_tensor import Float8TensorStorage

__all__ = ["Float8TensorStorage"]
