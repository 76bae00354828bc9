"""The modules that rung 3 checks, with the arguments of the PyTorch ones."""

from typing import Any, NamedTuple

from tek_kernels.activation import ACTIVATIONS

#: No size fills a whole number of 128-blocks, and the tokens are not even a multiple of 16.
HIDDEN, FFN, HEADS, HEAD_SIZE, SEQUENCE, MEMORY, BATCH = 160, 208, 4, 64, 36, 20, 2
#: A packed batch's sequences.
LENGTHS = 36, 1, 27, 8


class Module(NamedTuple):
    name: str  # its class
    options: dict[str, Any]
    #: The share of each head that RoPE turns.
    rotary: float = 0.0


def _mlp(**options: Any) -> Module:
    return Module("LayerNormMLP", {"hidden_size": HIDDEN, "ffn_hidden_size": FFN, **options})


def _norm_linear(**options: Any) -> Module:
    return Module("LayerNormLinear", {"in_features": HIDDEN, "out_features": FFN, **options})


def _attention(rotary: float = 0.0, **options: Any) -> Module:
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "kv_channels": HEAD_SIZE, "attention_dropout": 0.0}
    return Module("MultiheadAttention", sizes | options, rotary)


def _layer(rotary: float = 0.0, **options: Any) -> Module:
    return Module("TransformerLayer", _attention(ffn_hidden_size=FFN, hidden_dropout=0.0, **options).options, rotary)


_GROUPED: dict[str, Any] = {"num_gqa_groups": 2, "fuse_qkv_params": True}
_LLAMA: dict[str, Any] = _GROUPED | {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
_CLAMPED = {"limit": 1.5, "alpha": 1.25, "glu_linear_offset": 0.5}  # so that some values are clamped

#: These have no GEMM, so no recipe changes them.
NORMS = {
    f"{name}{'-zero_centered' * centered}": Module(
        name, {"normalized_shape": HIDDEN, "eps": 0.25 if centered else 1e-5, "zero_centered_gamma": centered}
    )
    for name in ("LayerNorm", "RMSNorm")
    for centered in (False, True)
}
MODULES = NORMS | {
    "linear": _norm_linear(),
    "linear-rms-both_outputs": _norm_linear(normalization="RMSNorm", bias=False, return_layernorm_output=True),
    **{f"mlp-{name}": _mlp(activation=name) for name in ACTIVATIONS},
    "mlp-clamped_swiglu": _mlp(activation="clamped_swiglu", activation_params=_CLAMPED),
    "mlp-zero_centered-both_outputs": _mlp(zero_centered_gamma=True, eps=0.25, return_layernorm_output=True),
    "attention": _attention(),
    "attention-interleaved": _attention(0.5, input_layernorm=True, rotary_pos_interleaved=True, **_GROUPED),
    "attention-concatenated": _attention(1.0, qkv_weight_interleaved=False, window_size=(7, 0), **_GROUPED),
    "attention-cross": _attention(attention_type="cross", attn_mask_type="no_mask", fuse_qkv_params=True),
    "attention-l2": _attention(1.0, qk_norm_type="L2Normalization"),
    "layer-encoder": _layer(self_attn_mask_type="no_mask"),
    "layer-decoder": _layer(layer_type="decoder"),
    "layer-llama": _layer(1.0, attn_input_format="bshd", **_LLAMA),
    "layer-thd": _layer(1.0, attn_input_format="thd", self_attn_mask_type="padding_causal", **_LLAMA),
    "layer-qk_norm": _layer(1.0, qk_norm_type="RMSNorm"),
    "layer-qk_norm_before_rope": _layer(1.0, qk_norm_type="LayerNorm", qk_norm_before_rope=True, **_GROUPED),
    "layer-glu": _layer(activation="glu"),
    "layer-parallel": _layer(parallel_attention_mlp=True),
    "layer-post_norm": _layer(output_layernorm=True),
    "layer-residual_after_norm": _layer(apply_residual_connection_post_layernorm=True),
}
#: These use a QK norm, a packed batch or parallel blocks, which Flax's modules have no field for.
_NOT_IN_FLAX = "attention-l2", "layer-qk_norm", "layer-qk_norm_before_rope", "layer-thd", "layer-parallel"


def _as_in_flax(module: Module) -> Module:
    """There, RoPE turns whole heads, and a layer's heads divide its hidden size."""
    sized = {"kv_channels": HIDDEN // HEADS} if module.name == "TransformerLayer" else {}
    return Module(module.name, module.options | sized, float(module.rotary > 0))


FLAX_MODULES = {name: _as_in_flax(module) for name, module in MODULES.items() if name not in _NOT_IN_FLAX}
