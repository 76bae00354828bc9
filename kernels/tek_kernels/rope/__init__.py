"""Rotary position embedding, fused with the split of a projection into queries, keys and values.

`ROPE_SPLIT`, with options `Rope`, takes

    qkv              [A, B, W] for sbhd and bshd, or [T, W] for thd; float32, bfloat16 or float16
    q_freqs, k_freqs float32[positions, R]  optional: the angle of each of a head's first R channels
    cu_seqlens       int32[sequences + 1]   thd: where each sequence starts, before any context-parallel split
    start_positions  int32[sequences]       optional: added to each sequence's positions

and gives dense `q`, `k` and `v` [..., heads, width]. With no KV groups there is only `q`: that is plain RoPE.

`ROPE_MERGE` is its transpose. It takes `q`, `k` and `v` in place of `qkv`, and gives `qkv`. `ROPE_MERGE_CAST`, with
options `MergeCast`, produces that as the matrix [tokens, W]: `quantize.producer` says what becomes of it.

Channel i becomes x[i]·cos(f[i]) ∓ x[j]·sin(f[i]), where j is its partner, R/2 away or, if interleaved, adjacent, and
the sign is minus for the first of a pair. A token whose position is outside the table gets NaN in its rotated channels.
Tokens after the last sequence are not rotated. Angles may be up to 2^24 in size.
"""

from tek_kernels.plan import Op
from tek_kernels.rope import reference
from tek_kernels.rope.options import MergeCast, Rope
from tek_kernels.rope.plan import plan_merge, plan_merge_cast, plan_split

ROPE_SPLIT = Op("rope split", plan_split, reference.split)
ROPE_MERGE = Op("rope merge", plan_merge, reference.merge)
ROPE_MERGE_CAST = Op("rope merge and cast", plan_merge_cast, reference.merge_cast)

__all__ = ["ROPE_MERGE", "ROPE_MERGE_CAST", "ROPE_SPLIT", "MergeCast", "Rope"]
