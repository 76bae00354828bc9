"""`HybridQuantizedTensorStorage`, at TE's path."""

from tek.pytorch.tensor.hybrid_tensor import HybridQuantizedTensorStorage

__all__ = ["HybridQuantizedTensorStorage"]
