"""Ops that Transformer Engine offers as Triton kernels."""

from tek.pytorch.triton import mhc

__all__ = ["mhc"]
