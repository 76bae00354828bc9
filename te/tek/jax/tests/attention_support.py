"""Calls of attention that its tests share, and a dense model of them."""

import jax
import jax.numpy as jnp
import numpy as np

from tek.jax.attention import (
    AttnBiasType,
    AttnSoftmaxType,
    QKVLayout,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    fused_attn,
)
from tek.jax.tests.support import normal

BATCH, TOKENS, HEADS, SIZE, SCALE = 4, 12, 8, 8, 0.3
THD = {"qkv_layout": QKVLayout.THD_THD_THD, "max_segments_per_seq": 3}
#: A gap at the start, in the middle and at the end, ids in any order, a row of one segment and a row of none.
IDS = np.int32([[1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 0, 0], [0, 7, 7, 7, 7, 0, 0, 4, 4, 4, 4, 4], [5] * 12, [0] * 12])


def arrays(groups=4, dtype="float32", **shapes):
    """q, k and v, and arrays of any other shapes."""
    shapes = {name: (BATCH, TOKENS, HEADS if name == "q" else groups, SIZE) for name in "qkv"} | shapes
    return {name: normal(*shape, seed=i).astype(jnp.dtype(dtype)) for i, (name, shape) in enumerate(shapes.items())}


def attend(x, told=None, mask="padding_causal", **more):
    """`fused_attn` on the arrays in x, which may have a bias and a sink. `told` may be segment ids."""
    if getattr(told, "ndim", 0) == 2:
        told = SequenceDescriptor.from_segment_ids_and_pos(told)
    arguments = {
        "qkv": [x[name] for name in "qkv"],
        "bias": x.get("bias"),
        "sequence_descriptor": told,
        "seed": None,
        "attn_bias_type": AttnBiasType.POST_SCALE_BIAS if "bias" in x else AttnBiasType.NO_BIAS,
        "attn_mask_type": canonicalize_attn_mask_type(mask),
        "qkv_layout": QKVLayout.BSHD_BSHD_BSHD,
        "softmax_type": AttnSoftmaxType.from_str("learnable" if "sink" in x else "vanilla"),
        "softmax_offset": x.get("sink"),
        "scaling_factor": SCALE,
        "dropout_probability": 0.0,
        "is_training": True,
    }
    return fused_attn(**(arguments | more))


def passes(function, x, *others):
    """The results, and the gradient of each array in x. The output's own gradient differs in every element."""

    def loss(x):
        results = function(x, *others)
        return jnp.sin(jax.tree.leaves(results)[0].astype(jnp.float32) + 1).sum(), results

    return jax.grad(loss, has_aux=True)(x)[::-1]


def run(function, x, *others):
    return jax.jit(lambda *arguments: passes(function, *arguments))(x, *others)


def visible(ids_q=IDS, ids_kv=IDS, causal=True):
    same = (ids_q[:, :, None] == ids_kv[:, None]) & (ids_q[:, :, None] != 0)
    return (same & (np.tri(TOKENS, dtype=bool) | (not causal)))[:, None]


def model(x, seen):
    q, k, v = (jnp.repeat(x[name], HEADS // x[name].shape[2], 2) for name in "qkv")
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") * SCALE + x.get("bias", 0)
    weights = jnp.where(seen, jnp.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + jnp.exp(x.get("sink", -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights / jnp.where(total > 0, total, 1), v, precision="highest")
