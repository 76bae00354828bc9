"""Flash attention, in memory that is linear in the sequence length.

`ATTENTION`, with options `Attention`, takes `q`, `k` and `v` in the options' formats, and any of:

| Input | Shape | Meaning |
|---|---|---|
| `cu_seqlens_q`, `cu_seqlens_kv` | int32 [batch + 1] | running totals of the lengths; thd needs them |
| `lengths_q`, `lengths_kv` | int32 [batch] | the lengths themselves |
| `cu_seqlens_q_padded`, `cu_seqlens_kv_padded` | int32 [batch + 1] | where thd sequences start, if there are gaps |
| `band` | int32 [batch, 2] | in place of the window: the least and greatest key - query that each sequence sees |
| `page_table` | int32 [batch, pages] | with `k` and `v` of [all pages, page size, heads, size] |
| `bias`, `mask` | broadcast to [batch, heads, queries, keys] | the mask is boolean, and True hides |
| any that `score_mod` or `score_grad` names | likewise | |
| `slopes` | [heads] or [batch, heads] | ALiBi: a score falls by slope x distance from the diagonal |
| `sink` | [heads] | a further logit, which has no value; zeros give the off-by-one softmax |
| `seed` | int32 [2] | dropout's key |
| `origin` | int32 [2] | for a shard's dropout, the numbers that its first sequence and head have in the whole |

It gives `out`, in q's format, and the natural logarithm `lse` of each softmax's denominator, sink included: FP32
[batch, heads, queries], or [tokens, heads] for thd. With `max_logit` it also gives each query's largest score as
`row_max`, shaped like `lse`. Padding, whatever it holds, and queries that see nothing give zeros, and -inf in
those two.

With `fp8`, q, k, v and the probabilities are rounded to E4M3, with power-of-two scales measured on the spot for each
tile. `rounded` adds `q_rounded`, `k_rounded` and `v_rounded`: those values, which the inputs' type holds exactly. Any
16-bit backward pass that is given them recomputes the forward pass's probabilities, however large the scores.

`ATTENTION_BACKWARD` takes the same inputs with `out`, `lse` and `dout`, and gives `dq`, `dk` and `dv`, or overwrites
them if they are inputs. With a sink it gives `dsink`, shaped like `lse`. With `bias_grad` it gives `dbias`, in four
dimensions; a bias of one row gets FP32 [batch, heads, 1, keys]. The caller sums those over what they have too many of.
The results are the same bits in every run.
"""

from tek_kernels.attention import reference
from tek_kernels.attention.options import Attention
from tek_kernels.attention.plan import plan_backward, plan_forward
from tek_kernels.plan import Op

ATTENTION = Op("attention", plan_forward, reference.forward)
ATTENTION_BACKWARD = Op("attention backward", plan_backward, reference.backward)

__all__ = ["ATTENTION", "ATTENTION_BACKWARD", "Attention"]
