"""The names that programs take from TE's `cpp_extensions`."""

from tek.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet, collective_gemm_bootstrap, noop_collective_op_set

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]
