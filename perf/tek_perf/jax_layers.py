"""The Llama layer of `steps.layers` in Flax: tek's, and as one would write it with Flax's own layers."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import tek.jax as te
from tek.common.recipe import Recipe
from tek.jax.flax import TransformerLayer
from tek_perf.device import Step
from tek_perf.shapes import Layer

_DTYPE = jnp.bfloat16
#: As in PyTorch, so that every side multiplies values of the same size.
_WEIGHT_STD = 0.023


class PlainLayer(nn.Module):
    """With `float8`, the dense layers use Flax's FP8 op, which has delayed scaling."""

    shape: Layer
    float8: bool = False

    def _dense(self, x: jax.Array, features: int) -> jax.Array:
        op = nn.Fp8DirectDotGeneralOp if self.float8 else None
        return nn.Dense(features, use_bias=False, dtype=_DTYPE, param_dtype=_DTYPE, dot_general_cls=op)(x)

    def _rotated(self, x: jax.Array) -> jax.Array:
        width, (first, second) = self.shape.head_size, jnp.split(x, 2, -1)
        angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** (-jnp.arange(0, width, 2) / width)
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape, norm = self.shape, functools.partial(nn.RMSNorm, 1e-5, dtype=_DTYPE, param_dtype=_DTYPE)
        qkv = self._dense(norm()(x), (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        q, k, v = jnp.split(
            qkv.reshape(*x.shape[:2], -1, shape.head_size), (shape.heads, shape.heads + shape.kv_heads), 2
        )
        backend: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        context = jax.nn.dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, implementation=backend
        )
        x = x + self._dense(context.reshape(x.shape), shape.hidden)
        gate, up = jnp.split(self._dense(norm()(x), 2 * shape.ffn), 2, -1)
        return x + self._dense(nn.silu(gate) * up, shape.hidden)


def our_layer(shape: Layer) -> nn.Module:
    return TransformerLayer(
        shape.hidden,
        shape.ffn,
        shape.heads,
        shape.kv_heads,
        layernorm_type="rmsnorm",
        layernorm_epsilon=1e-5,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        mlp_activations=("silu", "linear"),
        enable_relative_embedding=False,
        enable_rotary_pos_emb=True,
        rotary_pos_emb_group_method="alternate",
        scale_attn_logits=True,
        dtype=_DTYPE,
    )


@functools.partial(jax.jit, static_argnums=1)
def _noise(key: jax.Array, size: int) -> jax.Array:
    return jax.random.normal(key, (size,), _DTYPE)


def layer_step(layer: nn.Module, shape: Layer, recipe: Recipe | None = None) -> tuple[Step, str]:
    """Forward and backward, with any scaling state carried from step to step; and the compiled HLO."""
    key, size = jax.random.key(0), (shape.batch, shape.sequence, shape.hidden)
    rngs = {"params": key, "sr_rng": key}

    @jax.jit
    def start(noise: jax.Array) -> Any:
        """Weights come from one draw, since XLA would compile a generator of random numbers for each."""
        x, grad = noise[: 2 * size[0] * size[1] * size[2]].reshape(2, *size)
        state = dict(nn.unbox(layer.init(rngs, x)))
        draw = lambda p: p if p.ndim == 1 else _WEIGHT_STD * noise[-p.size :].reshape(p.shape)  # noqa: E731
        return jax.tree.map(draw, state.pop("params")), state, x, grad

    def gradients(params: Any, state: Any, x: jax.Array, grad: jax.Array) -> Any:
        def forward(params: Any, state: Any, x: jax.Array) -> Any:
            return layer.apply({"params": params, **state}, x, rngs={"sr_rng": key})

        y, backward = jax.vjp(forward, params, state, x)
        return y, *backward(grad)

    with te.autocast(enabled=recipe is not None, recipe=recipe):
        params, state, x, grad = start(_noise(key, 2 * shape.hidden * max(shape.ffn, size[0] * size[1])))
        compiled = jax.jit(gradients).lower(params, state, x, grad).compile()

    def step(_: None) -> Any:
        nonlocal state
        results = compiled(params, state, x, grad)
        state = results[2]
        return results

    return Step(step), compiled.as_text() or ""
