"""`DotProductAttention`, under both of the paths that Transformer Engine gives it."""

from tek.pytorch.attention.dot_product_attention.dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention"]
