"""What is static in a call of attention, and the arrays that its two passes take and give.

| Array | Shape |
|---|---|
| `q`, `k`, `v`, `out`, their gradients, `q_rounded` and its like | [batch, tokens, heads, size] |
| `bias`, `dbias`, `mask`, and the tensors of a `score_mod` | four dimensions that broadcast to the scores |
| `ids_q`, `ids_kv` | [batch, tokens] |
| `lengths_q`, `lengths_kv` | [batch], or like `starts_q` and `starts_kv`, [batch, segments] |
| `band` | like `lengths_q`, with a last dimension of 2 |
| `sink`, `seed` | [heads], [2] |
| `lse` | [batch, heads, queries] |
| `top`, the largest logits, and `dsink` | [batch, heads] |
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from tek.common.token_order import Order
from tek_kernels.attention import Attention
from tek_kernels.attention.problem import GRADIENTS
from tek_kernels.plan import Array

Named = dict[str, jax.Array]


@dataclass(frozen=True)
class Context:
    """How mesh axes divide the tokens."""

    axes: tuple[str, ...]
    order: Order
    ring: bool  # or else one all-gather
    manual: bool  # the caller is inside `shard_map`, and has one shard's tokens


@dataclass(frozen=True)
class Settings:
    options: Attention  # with the format "thd" if the kernels take one segment at a time
    slots: int  # the most segments in a packed row, or 0 if rows are not packed
    cudnn: bool
    deterministic: bool
    interpreting: bool
    checkpoint_name: str | None
    context: Context | None = None


def results_of(options: Attention, inputs: Mapping[str, Any], backward: bool) -> dict[str, Array]:
    """Sorted by name. Each has any dimensions that `vmap` has put before those of the inputs."""
    given = {name: Array(tuple(x.shape), x.dtype.name) for name, x in inputs.items()}
    *batch, queries, heads, _ = given["q"].shape
    by_head = Array((*batch, heads), "float32")
    if backward:
        results = {name: given[source] for name, source in GRADIENTS.items()}
        results |= {"dbias": given["bias"]} if options.bias_grad else {}
        results |= {"dsink": by_head} if "sink" in given else {}
    else:
        results = {"out": Array((*batch, queries, heads, given["v"].shape[-1]), given["q"].dtype)}
        results |= {"lse": Array((*batch, heads, queries), "float32")}
        results |= {"top": by_head} if options.max_logit else {}
        results |= {f"{name}_rounded": given[name] for name in "qkv" if options.rounded}
    return dict(sorted(results.items()))
