"""The fields that make a Flax module compute what a PyTorch module does. Their names and defaults differ."""

from collections.abc import Callable
from typing import Any

from tek_kernels.activation import Activation

#: Arguments that decide where and how parameters start, are stored or get their gradients, and not the maths.
_IRRELEVANT = {
    *("device", "params_dtype", "name", "init_method", "output_layer_init_method", "layer_number", "seq_length"),
    *("micro_batch_size", "fuse_wgrad_accumulation", "fuse_qkv_params", "qkv_weight_interleaved", "attention_type"),
    *("in_features", "normalized_shape"),
}
#: Arguments that Flax has no counterpart of, with the value at which they do nothing.
_IDLE: dict[str, Any] = {
    **dict.fromkeys(("qk_norm_type", "enc_dec_window_size", "bottom_right_diagonal", "parameters_split")),
    **dict.fromkeys(("tp_group", "parallel_mode", "get_rng_state_tracker")),
    **dict.fromkeys(("parallel_attention_mlp", "return_bias", "qk_norm_before_rope"), False),
    **dict.fromkeys(("sequence_parallel", "set_parallel_mode"), False),
    "tp_size": 1,
}
_FUNCTIONS = {"qgelu": "quick_gelu", "srelu": "squared_relu"}

Options = dict[str, Any]


def _same(options: Options, *names: str) -> Options:
    return {name: options.pop(name) for name in names if name in options}


def _required(options: Options, name: str) -> Any:
    if name not in options:
        raise TypeError(f"{name} is missing; accepted: the PyTorch module's arguments, by name")
    return options.pop(name)


def _norm(options: Options, eps: str = "eps", epsilon: str = "epsilon") -> Options:
    kind = options.pop("normalization", "LayerNorm").lower()
    return {"layernorm_type": kind, epsilon: options.pop(eps, 1e-5), **_same(options, "zero_centered_gamma")}


def _activations(options: Options) -> tuple[str, ...]:
    kind = Activation(options.pop("activation", "gelu"))
    if kind.function == "clamped":
        return "clamped_silu", "clamped_linear"
    return _FUNCTIONS.get(kind.function, kind.function), *["linear"] * kind.gated


def _linear(options: Options) -> Options:
    return {"features": _required(options, "out_features"), "use_bias": options.pop("bias", True)}


def _norm_linear(options: Options) -> Options:
    return _linear(options) | _norm(options) | _same(options, "return_layernorm_output")


def _mlp(options: Options) -> Options:
    options.pop("hidden_size", None)
    fields = {"intermediate_dim": _required(options, "ffn_hidden_size"), "use_bias": options.pop("bias", True)}
    fields |= _norm(options) | _same(options, "return_layernorm_output", "activation_params")
    return fields | {"activations": _activations(options)}


def _attention_core(options: Options, layout: str, mask: str) -> Options:
    if (order := options.pop(layout, "sbhd")) not in ("sbhd", "bshd"):
        raise ValueError(f"{layout} is {order!r}; accepted in Flax: 'sbhd', 'bshd'")
    return {
        **_norm(options, "layernorm_epsilon", "layernorm_epsilon"),
        **_same(options, "num_gqa_groups", "window_size", "softmax_type"),
        mask: options.pop(mask, "causal").replace("arbitrary", "padding"),
        "num_attention_heads": _required(options, "num_attention_heads"),
        "attention_dropout": options.pop("attention_dropout", 0.1),
        "use_bias": options.pop("bias", True),
        "transpose_batch_sequence": order == "sbhd",
        "scale_attn_logits": True,
        "scaled_query_init": False,
        "rotary_pos_emb_group_method": "consecutive" if options.pop("rotary_pos_interleaved", False) else "alternate",
    }


def _attention(options: Options) -> Options:
    fields, hidden = _attention_core(options, "qkv_format", "attn_mask_type"), _required(options, "hidden_size")
    fields["head_dim"] = options.pop("kv_channels", None) or hidden // fields["num_attention_heads"]
    fields["input_layernorm"] = options.pop("input_layernorm", False)
    return fields | _same(options, "return_layernorm_output")


def _layer(options: Options) -> Options:
    fields = _attention_core(options, "attn_input_format", "self_attn_mask_type")
    hidden = fields["hidden_size"] = _required(options, "hidden_size")
    if (width := options.pop("kv_channels", None)) not in (None, usual := hidden // fields["num_attention_heads"]):
        raise ValueError(f"kv_channels is {width!r}; accepted in Flax's layer: None or {usual}")
    if (cross := options.pop("enc_dec_attn_mask_type", "no_mask")) not in ("no_mask", "padding", "arbitrary"):
        raise ValueError(f"enc_dec_attn_mask_type is {cross!r}; accepted in Flax: 'no_mask', 'padding', 'arbitrary'")
    return fields | {
        **_same(options, "hidden_dropout", "layer_type", "output_layernorm"),
        **_same(options, "apply_residual_connection_post_layernorm"),
        "mlp_hidden_size": _required(options, "ffn_hidden_size"),
        "mlp_activations": _activations(options),
        "mlp_activation_params": options.pop("activation_params", None),
        "drop_path": options.pop("drop_path_rate", 0.0),
        "enable_relative_embedding": False,
    }


_MODULES: dict[str, tuple[str, Callable[[Options], Options]]] = {
    "LayerNorm": ("LayerNorm", _norm),
    "RMSNorm": ("LayerNorm", lambda options: _norm(options) | {"layernorm_type": "rmsnorm"}),
    "Linear": ("DenseGeneral", _linear),
    "LayerNormLinear": ("LayerNormDenseGeneral", _norm_linear),
    "LayerNormMLP": ("LayerNormMLP", _mlp),
    "MultiheadAttention": ("MultiHeadAttention", _attention),
    "TransformerLayer": ("TransformerLayer", _layer),
}


def flax_fields(module: str, /, **arguments: Any) -> tuple[str, dict[str, Any]]:
    """The name and fields of the Flax module for a PyTorch one, given by its class name and constructor arguments."""
    if module not in _MODULES:
        raise ValueError(f"module is {module!r}; accepted: {', '.join(_MODULES)}")
    options = {
        name: value
        for name, value in arguments.items()
        if name not in _IRRELEVANT and (name not in _IDLE or value != _IDLE[name])
    }
    name, translate = _MODULES[module]
    fields = translate(options)
    if options:
        given = ", ".join(f"{key} is {value!r}" for key, value in options.items())
        raise ValueError(f"{given}; accepted: only arguments that Flax's {name} has a counterpart of")
    return name, fields
