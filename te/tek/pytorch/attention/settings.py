"""Transformer Engine's attention options, checked and resolved into those of the kernel library."""

import functools
import math
import numbers
import warnings
from dataclasses import dataclass
from typing import Any

from tek.pytorch.module import checks
from tek_kernels.attention import Attention

LAYOUTS = ("sbhd", "bshd", "thd")
MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) < 2**31:
        raise ValueError(f"{name} is {value!r}; accepted: an integer from {least} to {2**31 - 1}")
    return int(value)


def check_mask_type(value: Any) -> str:
    """TE also takes "padding,causal" and "causal,padding"."""
    name = value.replace(",", "_").replace("causal_padding", "padding_causal") if isinstance(value, str) else value
    return checks.choice("attn_mask_type", name if name in MASK_TYPES else value, MASK_TYPES)


def check_window(mask_type: str, window: Any) -> tuple[int, int]:
    """As in TE, the mask type has the last word on whether attention is causal."""
    causal = "causal" in mask_type
    if window is None:
        return -1, 0 if causal else -1
    sides = window if isinstance(window, tuple | list) else ()
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) >= -1 for side in sides):
        raise ValueError(f"window_size is {window!r}; accepted: None or (left, right), each -1 for no limit, or more")
    left, right = map(int, sides)
    if causal and right > 0:
        warnings.warn(f"window_size {window} becomes ({left}, 0), since attn_mask_type is {mask_type!r}", stacklevel=2)
    return left, 0 if causal else -1 if (left, right) == (-1, 0) else right


def check_numbers(scale: Any, dropout: Any) -> None:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise ValueError(f"softmax_scale is {scale!r}; accepted: None or a finite number")
    if not isinstance(dropout, numbers.Real) or not 0 <= float(dropout) <= 1:
        raise ValueError(f"attention_dropout is {dropout!r}; accepted: 0 to 1")


@dataclass(frozen=True, eq=False)
class Settings:
    """Hashed by identity, which makes it a cheap key for the choice of a backend."""

    options: Attention
    mask_type: str
    bias_type: str


@functools.lru_cache(maxsize=1024)
def resolve(
    layout: str,
    mask_type: str,
    window: tuple[int, int] | None,
    bottom_right: bool | None,
    bias_type: str,
    scale: float,
    dropout: float,
    max_logit: bool,
    fp8: bool,
    cached: bool,
) -> Settings:
    """With a KV cache (`cached`), the queries are their sequences' last tokens, so a causal mask is bottom right."""
    mask_type = check_mask_type(mask_type)
    checks.choice("bottom_right_diagonal", bottom_right, (None, True, False))
    check_numbers(scale, dropout)
    if "causal" in mask_type:
        bottom_right = cached or mask_type.endswith("bottom_right")
    options = Attention(
        q_format=checks.choice("qkv_format", layout, LAYOUTS),
        kv_format="paged" if cached else layout,
        scale=float(scale),
        window=check_window(mask_type, window),
        bottom_right=bottom_right is None or bool(bottom_right),
        pre_scale_bias=checks.choice("core_attention_bias_type", bias_type, BIAS_TYPES) == "pre_scale_bias",
        dropout=float(dropout),
        max_logit=bool(max_logit),
        fp8=fp8,
    )
    return Settings(options, mask_type, bias_type)
