"""The part of TE's binding layer that frameworks call."""

from tek.pytorch.cpp_extensions.gemm import general_gemm, general_grouped_gemm

__all__ = ["general_gemm", "general_grouped_gemm"]
