"""The rotary embedding of multi-head latent attention's queries, as a producer.

`MLA_ROPE`, with options `Latent`, takes x [positions, batch, heads, width] and tables `cos` and `sin` [positions, R],
which may carry YaRN's scale. A head's last R channels are pairs (a, b), side by side. They become two halves:

    first[i] = a[i]·cos[i] - b[i]·sin[i]        second[i] = b[i]·cos[R/2 + i] + a[i]·sin[R/2 + i]

It produces the matrix [tokens · heads, width], or if `transposed`, applies the transpose of that map and produces
[tokens, heads · width]. `quantize.producer` says what becomes of the matrix.
"""

from tek_kernels.mla.plan import Latent, plan_rope
from tek_kernels.mla.reference import rope
from tek_kernels.plan import Op

MLA_ROPE = Op("mla rope", plan_rope, rope)

__all__ = ["MLA_ROPE", "Latent"]
