"""Attention with a state of fixed size."""

from tek.pytorch.attention.linear_attention.gdn import GatedDeltaNetAttention

__all__ = ["GatedDeltaNetAttention"]
