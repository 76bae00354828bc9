"""Attention in memory that is linear in the sequence length: on cuDNN where XLA offers it, else on our kernels."""

from tek.jax.attention.fused import fused_attn, fused_attn_thd, is_fused_attn_kernel_available
from tek.jax.attention.kinds import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    canonicalize_attn_mask_type,
)
from tek.jax.attention.reorder import inverse_reorder_causal_load_balancing, reorder_causal_load_balancing
from tek.jax.attention.segments import make_swa_mask, run_length_fill, run_length_fill_flattened
from tek.jax.attention.sequences import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "fused_attn_thd",
    "inverse_reorder_causal_load_balancing",
    "is_fused_attn_kernel_available",
    "make_swa_mask",
    "reorder_causal_load_balancing",
    "run_length_fill",
    "run_length_fill_flattened",
]
