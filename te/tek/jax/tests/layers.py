"""Small layers with random parameters, and what they compute, in NumPy with none of tek's code."""

import math

import flax.linen as nn
import jax
import numpy as np

import tek.jax as te
from tek.jax.tests.support import normal

STATE = te.NVTE_FP8_COLLECTION_NAME
BATCH, TOKENS, HIDDEN, HEADS, FFN = 2, 8, 32, 2, 48
SIZES = {"hidden_size": HIDDEN, "mlp_hidden_size": FFN, "num_attention_heads": HEADS}
PLAIN = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "enable_relative_embedding": False, "scale_attn_logits": True}
LLAMA = {"num_gqa_groups": 1, "layernorm_type": "rmsnorm", "mlp_activations": ("silu", "linear")}
LLAMA |= {"enable_rotary_pos_emb": True, "rotary_pos_emb_group_method": "alternate"}
X, ENCODED, GRAD = normal(BATCH, TOKENS, HIDDEN), normal(BATCH, 5, HIDDEN), normal(BATCH, TOKENS, HIDDEN, seed=1)


def layer_of(**fields):
    return te.flax.TransformerLayer(**SIZES | PLAIN | fields)


def abstract(model, *inputs, **options):
    return jax.eval_shape(lambda: model.init(jax.random.key(0), *inputs, **options))


def flat(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def variables_of(model, *inputs, **options):
    """As `init` gives them, but with no parameter near its default, and with nothing compiled."""

    def fill(path, leaf):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if not name.startswith("params"):
            return np.full(leaf.shape, name.endswith("_scale"), leaf.dtype)
        values = normal(*leaf.shape, seed=sum(name.encode())) * (len(leaf) ** -0.5 if "kernel" in name else 0.3)
        return (values + name.endswith("scale")).astype(leaf.dtype)

    return jax.tree.map_with_path(fill, nn.unbox(abstract(model, *inputs, **options)))


def passes(apply, variables, x=X, grad=GRAD):
    """The output, the gradients of the variables, and that of x."""
    y, backward = jax.vjp(apply, variables, x)
    return y, *backward(grad)


def norm(x, params, epsilon=1e-6):
    x = np.asarray(x, np.float64)
    x = x - x.mean(-1, keepdims=True) if "ln_bias" in params else x
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * params["scale"] + params.get("ln_bias", 0)


def linear(x, params, prefix="", gain=1.0):
    kernel = params[prefix + "kernel"].astype(np.float64)
    if prefix + "lora_a_kernel" in params:
        factors = params[prefix + "lora_a_kernel"], params[prefix + "lora_b_kernel"]
        kernel = kernel + gain * np.einsum("k...r,...rf->k...f", *factors)
    return np.tensordot(x, kernel, 1) + params.get(prefix + "bias", 0)


def bucket(behind, bidirectional, count=32, farthest=128):
    """In integers: bucket `exact` + n starts where (distance / exact)^rest reaches (farthest / exact)^n."""
    count //= 1 + bidirectional
    distance, exact = abs(behind) if bidirectional else max(behind, 0), count // 2
    rest = count - exact
    far = exact + sum(distance**rest * exact**n >= farthest**n * exact**rest for n in range(1, rest))
    return (distance if distance < exact else far) + count * (bidirectional and behind < 0)


def rotated(x, layer):
    low, high = layer.rotary_pos_emb_windows
    half = x.shape[-1] // 2
    pairs = np.arange(2 * half)
    first, second = (
        pairs.reshape(half, 2).T if layer.rotary_pos_emb_group_method == "consecutive" else pairs.reshape(2, half)
    )
    angles = np.arange(x.shape[1])[:, None, None] / (low * (high / low) ** (np.arange(half) / half))
    turned, out = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), np.empty_like(x)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def attention(layer, params, x, memory, hidden, bias, gain):
    first = params.get("qkv") or params["query"]
    x = norm(x, first) if "scale" in first else x
    memory = x if memory is None else memory
    if "qkv" in params:
        q, k, v = np.moveaxis(linear(x, first, gain=gain), -2, 0)
    elif "kv" in params:
        q, (k, v) = linear(x, first, gain=gain), np.moveaxis(linear(memory, params["kv"], gain=gain), -2, 0)
    else:
        q, k, v = (
            linear(a, params[name], gain=gain) for name, a in {"query": x, "key": memory, "value": memory}.items()
        )
    width = HIDDEN // HEADS
    q, k, v = (a.reshape(*a.shape[:2], -1, width) for a in (q, k, v))
    q, k = (rotated(a, layer) if layer.enable_rotary_pos_emb else a for a in (q, k))
    k, v = (a.repeat(HEADS // a.shape[2], 2) for a in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / (math.sqrt(width) if layer.scale_attn_logits else 1) + bias
    weights = np.where(hidden, 0, np.exp(scores))
    weights /= weights.sum(-1, keepdims=True) + np.exp(params.get("softmax_offset", -np.inf))
    return linear(np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape), params["out"], gain=gain), x


def model(layer, params, x, encoded=None, mask=False, cross_mask=False):
    """A layer with the batch first. Its activations must be among those here."""
    functions = {
        "linear": lambda a: a,
        "relu": lambda a: a.clip(0),
        "silu": lambda a: a / (1 + np.exp(-a)),
        "tanh": np.tanh,
    }
    behind, bias = np.arange(x.shape[1])[:, None] - np.arange(x.shape[1]), 0
    gain = (layer.low_rank_adaptation_alpha or layer.low_rank_adaptation_dim) / layer.low_rank_adaptation_dim
    hidden = mask | ((behind < 0) & ("causal" in layer.self_attn_mask_type))
    hidden = hidden | (behind > layer.window_size[0]) if layer.window_size else hidden
    if layer.enable_relative_embedding:
        buckets = [[bucket(int(n), encoded is None) for n in row] for row in behind]
        bias = params["relpos_bias"]["rel_embedding"][:, buckets]

    def joined(x, y, normed):
        return y + (normed if layer.apply_residual_connection_post_layernorm else x)

    x = joined(x, *attention(layer, params.get("attention") or params["self_attention"], x, None, hidden, bias, gain))
    if encoded is not None:
        x = joined(x, *attention(layer, params["encoder_decoder_attention"], x, encoded, cross_mask, 0, gain))
    normed = norm(x, params["mlp"])
    wide = linear(normed, params["mlp"], "wi_", gain)
    active = math.prod(functions[name](wide[..., i, :]) for i, name in enumerate(layer.mlp_activations))
    x = joined(x, linear(active, params["mlp"], "wo_", gain), normed)
    return norm(x, params["output_layernorm"]) if layer.output_layernorm else x
