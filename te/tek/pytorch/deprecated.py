"""Warnings of uses that TE has deprecated, and that take more than an argument's presence to recognize."""

import warnings
from typing import Any


def warn_if_packed(key: Any, value: Any) -> bool:
    """Warn, and say so, if keys and values are views of a buffer [..., 2 or 3, h, d] or [..., h, 2 or 3, d]."""
    base = getattr(key, "_base", None)
    if base is None or base is not getattr(value, "_base", None) or key.dim() < 3 or key.stride() != value.stride():
        return False
    (heads, size), gap = key.shape[-2:], value.storage_offset() - key.storage_offset()
    within_heads = gap == size and key.stride(-2) in (2 * size, 3 * size)
    if not within_heads and not (gap == heads * size and min(key.stride()[:-2]) in (2 * gap, 3 * gap)):
        return False
    warnings.warn(
        "pointer-based detection of query_layer, key_layer and value_layer as views of a packed buffer is deprecated: "
        "pass the buffer as qkv_layer or kv_layer, and set qkv_interleave_dim",
        DeprecationWarning,
        stacklevel=2,
    )
    return True
