"""What tells attention where a token is: T5's learned biases, and RoPE's angles."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from tek.jax.flax import checks
from tek.jax.flax.base import parameter


def _buckets(behind: np.ndarray, count: int, farthest: int, bidirectional: bool) -> np.ndarray:
    """The bucket of each distance by which a key is behind its query: one each for half of them, then logarithmic."""
    count //= 1 + bidirectional
    distance, exact = np.abs(behind) if bidirectional else np.maximum(behind, 0), count // 2
    if farthest <= exact:
        raise ValueError(f"max_distance is {farthest}; accepted: more than the {exact} distances with a bucket each")
    # The tiny term keeps a distance that lies on the edge of a bucket from being rounded into the one before.
    share = np.log(np.maximum(distance, exact) / exact) / math.log(farthest / exact) + 1e-12
    far = np.minimum(exact + (share * (count - exact)).astype(np.int32), count - 1)
    return np.where(distance < exact, distance, far) + count * (bidirectional & (behind < 0))


class RelativePositionBiases(nn.Module):
    """T5's bias [1, heads, queries, keys]: a learned number for each head and bucket of distances."""

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    embedding_init: Callable[..., Any] = nn.linear.default_embed_init
    embedding_axes: tuple[str | None, ...] = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        queries, keys = checks.size("q_seqlen", q_seqlen, 0), checks.size("k_seqlen", k_seqlen, 0)
        heads = checks.size("num_attention_heads", self.num_attention_heads)
        count = checks.size("num_buckets", self.num_buckets, 4 if bidirectional else 2)
        table = parameter(self, "rel_embedding", self.embedding_init, (heads, count), "embedding_axes")
        span = queries + keys
        buckets = _buckets(
            queries - np.arange(span + 1), count, checks.size("max_distance", self.max_distance), bool(bidirectional)
        )
        # Sums and reshapes: the gradient of a gather would be a scatter, which is slow and varies from run to run.
        diagonals = jnp.where(buckets[None, None] == np.arange(count)[None, :, None], table[..., None], 0).sum(1)
        # Rows one element shorter than the period start one element earlier each.
        skewed = jnp.tile(diagonals, (1, queries))[:, : queries * span].reshape(heads, queries, span)
        return skewed[None, ..., queries:]


def rotary_angles(positions: jax.Array, width: int, windows: Any, interleaved: bool) -> jax.Array:
    """The angle [positions, width] of each channel. Timescales grow geometrically over the range `windows`."""
    valid = isinstance(windows, Sequence) and len(windows) == 2
    if not valid or not all(isinstance(end, numbers.Real) and 0 < float(end) < math.inf for end in windows):
        raise ValueError(f"rotary_pos_emb_windows is {windows!r}; accepted: the least and greatest timescale, above 0")
    if width % 2:
        raise ValueError(f"head_dim is {width}; accepted with enable_rotary_pos_emb: an even number")
    rates = (1 / np.geomspace(windows[0], windows[1], width // 2, endpoint=False)).astype(np.float32)
    return positions.astype(jnp.float32)[:, None] * (rates.repeat(2) if interleaved else np.tile(rates, 2))[None]
