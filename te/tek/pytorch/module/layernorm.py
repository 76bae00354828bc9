"""TE's path to `LayerNorm`."""

from tek.pytorch.module.normalization import LayerNorm

__all__ = ["LayerNorm"]
