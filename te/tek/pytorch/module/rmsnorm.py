"""TE's path to `RMSNorm`."""

from tek.pytorch.module.normalization import RMSNorm

__all__ = ["RMSNorm"]
