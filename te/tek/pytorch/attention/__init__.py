"""Attention, rotary embeddings and the key-value cache."""

import importlib
from typing import Any

#: Imported on first use, since the layers that these are built on import modules of this package.
_HOMES = {
    "DotProductAttention": "dot_product_attention",
    "FusedMLAQUpProjFunction": "fused_mla_q_uproj",
    "FusedMLAQUpProjRopeQuant": "fused_mla_q_uproj",
    "GatedDeltaNetAttention": "linear_attention.gdn",
    "InferenceParams": "inference",
    "MultiheadAttention": "multi_head_attention",
    "RotaryPositionEmbedding": "rope",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
