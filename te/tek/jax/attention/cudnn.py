"""A pass of attention on cuDNN, through the custom calls that XLA has for it."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from tek.jax.attention.settings import Named, Settings
from tek.jax.private import cudnn_attention as xla

_KNOWN = {"q", "k", "v", "out", "dout", "lse", "bias", "sink"}
_OLDEST = 91000


def _version() -> int:
    try:
        return int(xla.check_cudnn_version())
    except RuntimeError:
        return 0


def why_not(settings: Settings, inputs: Named, backward: bool, arch: int) -> str:
    """Why cuDNN cannot run this pass; empty if it can. XLA would only find out as it compiles, and fail."""
    options, q, k, v, bias = settings.options, inputs["q"], inputs["k"], inputs["v"], inputs.get("bias")
    left, right = options.window
    queries, keys, sizes = q.shape[1], k.shape[1], (q.shape[3], v.shape[3])
    conditions = {
        "NVTE_FUSED_ATTN is 0": settings.cudnn,
        "it needs an NVIDIA GPU of sm_80 or later": arch >= 80,
        "it needs FP16 or BF16": q.dtype != jnp.float32,
        "XLA fixes its dropout's seed while compiling": not options.dropout,
        "XLA pads each packed segment's statistics to a whole row": not settings.slots,
        "it leaves padding unwritten, and lets a NaN there reach the gradients": "lengths_q" not in inputs,
        "XLA fixes its mask while compiling": "band" not in inputs,
        "it is not given a score_mod or segment ids": not options.score_mod and inputs.keys() <= _KNOWN,
        "its backward pass is not deterministic": not (backward and settings.deterministic),
        "XLA gives it no sink": backward or "sink" not in inputs,
        "it does not give the largest logit": backward or not options.max_logit,
        "it has no FP8 with a 16-bit result": backward or not options.fp8,
        "it needs head sizes that are multiples of 8": not (sizes[0] % 8 or sizes[1] % 8),
        "it needs equal head sizes of up to 128, or on sm_90 up to 256": (
            sizes[0] == sizes[1] <= (256 if arch == 90 else 128) or (arch == 90 and sizes == (192, 128))
        ),
        "it needs a positive scale": (options.scale or 0) > 0,
        "it needs more than one query and key": min(queries, keys) > 1 and q.size > 0,
        "XLA gives it only causal windows": right == 0 or (left, right) == (-1, -1),
        "XLA gives it only a top-left diagonal": not options.bottom_right or queries == keys,
        "it needs no more queries than keys under a causal mask": right < 0 or queries <= keys,
        "it needs a post-scale bias of q's type and shape [1, heads, queries, keys], with even lengths": bias is None
        or (
            (bias.shape, bias.dtype) == ((1, q.shape[2], queries, keys), q.dtype)
            and not (options.pre_scale_bias or queries % 2 or keys % 2)
        ),
        "it is not given arrays of 2^31 elements": max(x.size for x in inputs.values()) < 2**31,
    }
    reason = next((reason for reason, holds in conditions.items() if not holds), "")
    return reason or ("JAX has no cuDNN 9.10 or later" if _version() < _OLDEST else "")


def _arguments(settings: Settings, inputs: Named, backward: bool) -> tuple[list[jax.Array], dict[str, Any]]:
    options, nothing = settings.options, jnp.zeros(0, inputs["q"].dtype)
    left, right = options.window
    return [*(inputs[name] for name in "qkv"), inputs.get("bias", nothing), *[nothing] * 6], {
        "scale": options.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": ("bias" in inputs, backward and options.bias_grad),
        "mask_type": xla.MaskType.CAUSAL if right == 0 else xla.MaskType.NO_MASK,
        "layout": xla.AttentionLayout.BTNH.value,
        "sliding_window_length": left + 1 if 0 <= left < inputs["q"].shape[1] - 1 else None,
    }


def _forward(settings: Settings, inputs: Named) -> Named:
    operands, parameters = _arguments(settings, inputs, backward=False)
    out, lse = xla._dot_product_attention_fwd_p.bind(*operands, **parameters, is_training=True)
    return {"out": out, "lse": lse}


def _backward(settings: Settings, inputs: Named) -> Named:
    operands, parameters = _arguments(settings, inputs, backward=True)
    out, dout, lse = inputs["out"], inputs["dout"], inputs["lse"]
    if "bias" in inputs:  # a query from which it hides every key has -inf, which cuDNN would subtract from -inf
        lse = jnp.where(lse == -math.inf, 0.0, lse)
    found = xla._dot_product_attention_bwd_p.bind(*operands, lse, out, dout, **parameters)
    results = dict(zip(("dq", "dk", "dv", "dbias"), found, strict=False))
    if "sink" in inputs:  # it is part of `lse` and `out`, so cuDNN need not know of it
        delta = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1).mT
        share = jnp.exp(jnp.minimum(inputs["sink"].astype(jnp.float32)[None, :, None] - lse, 0))
        results["dsink"] = -(share * delta).sum(2)
    return results


def attend(settings: Settings, inputs: Named, backward: bool) -> Named:
    with jax.named_scope("tek.attention backward" if backward else "tek.attention"):
        return (_backward if backward else _forward)(settings, inputs)
