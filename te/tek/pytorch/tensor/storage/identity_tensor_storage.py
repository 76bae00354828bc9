"""`IdentityTensorStorage`, at TE's path."""

from tek.pytorch.tensor.identity_tensor import IdentityTensorStorage

__all__ = ["IdentityTensorStorage"]
