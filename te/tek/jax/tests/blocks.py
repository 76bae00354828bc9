"""A transformer's blocks, fused and written out in jax.numpy, for the tests of both."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tek.jax import fused
from tek.jax.layernorm import normalization
from tek.jax.layernorm_mlp import layernorm_mlp
from tek.jax.quantize import QuantizerFactory, noop_quantizer_set
from tek.jax.tests.support import normal

SWIGLU = ("silu", "linear")


def sets(recipe, count=2):
    return QuantizerFactory.create_set(count, fp8_recipe=recipe) if recipe else (noop_quantizer_set,) * count


def norm_model(x, gamma, beta=None, epsilon=1e-6):
    x = x if beta is None else x - x.mean(-1, keepdims=True)
    y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * gamma
    return y if beta is None else y + beta


def mlp_weights(tokens=(2, 12), hidden=40, wide=24, parts=2, bias=True):
    weights = {
        "x": normal(*tokens, hidden),
        "gamma": 1 + normal(hidden, seed=1) / 4,
        "w1": normal(hidden, parts, wide) * hidden**-0.5,
        "w2": normal(wide, hidden) * wide**-0.5,
    }
    weights["x"].flat[-1] = 9  # in one shard, so that a scale from one shard alone shows
    biases = {"beta": normal(hidden, seed=2), "b1": normal(parts, wide), "b2": normal(hidden, seed=3)}
    return weights | {name: b.astype(jnp.bfloat16).astype(np.float32) for name, b in biases.items() if bias}


def mlp(w, q, activation_type=SWIGLU, **options):
    kernels, biases, kind = (w["w1"], w["w2"]), (w.get("b1"), w.get("b2")), "layernorm" if "beta" in w else "rmsnorm"
    arguments = w["x"], w["gamma"], w.get("beta"), kernels, biases, kind
    return layernorm_mlp(*arguments, activation_type=activation_type, quantizer_sets=q, **options)


def mlp_model(w, _, function=lambda h: jax.nn.silu(h[..., 0, :]) * h[..., 1, :]):
    with jax.default_matmul_precision("highest"):
        hidden = jnp.tensordot(norm_model(w["x"], w["gamma"], w.get("beta")), w["w1"], 1) + w.get("b1", 0)
        return function(hidden) @ w["w2"] + w.get("b2", 0)


def attention_weights(tokens=(2, 12), hidden=40, heads=4, groups=2, width=8):
    weights = {"x": normal(*tokens, hidden), "gamma": 1 + normal(hidden, seed=1) / 4}
    for seed, (name, count) in enumerate({"q": heads, "k": groups, "v": groups}.items()):
        weights[name] = normal(hidden, count, width, seed=seed) * hidden**-0.5
    weights["x"].flat[-1] = 9
    return weights | {"out": normal(heads * width, hidden) * (heads * width) ** -0.5}


def _angles(w):
    return np.tile(np.arange(w["x"].shape[1])[:, None] * 0.7 ** np.arange(w["q"].shape[2] // 2), 2).astype(np.float32)


def _mix(q, k, v):
    """Stands in for attention: it reads every head of a KV group, and needs no collective."""
    grouped = q.reshape(*k.shape[:3], -1, q.shape[3])
    return (grouped + jnp.tanh(k)[:, :, :, None] * v[:, :, :, None]).reshape(*q.shape[:2], -1)


def attention(w, q):
    norm, tokens = normalization(w["gamma"], None, "rmsnorm", False, 1e-6), fused.Tokens()
    *heads, _, x = fused.qkv(w["x"], norm, [fused.Dense(w[name], None, q[0]) for name in "qkv"], tokens, _angles(w))
    return fused.project(_mix(*heads), fused.Dense(w["out"], None, q[1]), tokens, x)


def attention_model(w, _):
    def rotated(x):
        first, second = jnp.split(x, 2, -1)
        angles = _angles(w)[:, None]
        return x * np.cos(angles) + jnp.concatenate([-second, first], -1) * np.sin(angles)

    with jax.default_matmul_precision("highest"):
        q, k, v = (jnp.tensordot(norm_model(w["x"], w["gamma"]), w[name], 1) for name in "qkv")
        return w["x"] + _mix(rotated(q), rotated(k), v) @ w["out"]


def passes(block, w, q):
    """The output, the gradients, and the next state (which is empty unless scaling is delayed)."""
    y, backward = jax.vjp(block, w, q)
    gradients, after = backward(jnp.flip(jnp.cos(3 * w["x"]), -1).astype(y.dtype))
    return y, gradients, [leaf for leaf in jax.tree.leaves(after) if leaf.dtype == jnp.float32]


def step(block, *arguments):
    return jax.jit(functools.partial(passes, block))(*arguments)
