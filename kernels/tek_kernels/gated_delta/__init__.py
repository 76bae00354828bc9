"""The gated delta rule: linear attention whose state forgets, and is corrected at each key (arXiv:2412.06464).

For each head of each sequence, with a state S of [value size, key size]:

    S ← exp(g)·S;    S ← S + beta·(v - S·k)·kᵀ;    out = scale·S·q

`GATED_DELTA`, with options `GatedDelta`, takes `q`, `k` and `v` in the options' format, `g` and `beta` shaped like
them without the last dimension, int32 `cu_seqlens` [sequences + 1] for thd, and optionally FP32 `initial` [sequences,
heads, value size, key size]. It gives `out` and, with `final`, the last state. Tokens outside every sequence give
zeros, whatever they hold.

`GATED_DELTA_BACKWARD` takes the same inputs with `dout` and optionally `dfinal`. It gives `dq`, `dk`, `dv`, `dg`,
`dbeta` and, with `initial`, `dinitial`: the same bits in every run. It needs nothing from the forward pass.

Both work on chunks of tokens, which are the rows below. With G the running sum of g in a chunk, Γᵢⱼ = exp(Gᵢ - Gⱼ)
for j ≤ i, and Q and K after their norms and the scale:

    T = (I + beta·Γ∘KKᵀ below the diagonal)⁻¹         P = Γ∘QKᵀ
    U = T·beta·(V - exp(G)·KSᵀ)                       out = exp(G)·QSᵀ + PU
    S ← exp(G_last)·S + Uᵀ·exp(G_last - G)·K
"""

from tek_kernels.gated_delta import reference
from tek_kernels.gated_delta.options import GatedDelta
from tek_kernels.gated_delta.plan import plan_backward, plan_forward
from tek_kernels.plan import Op

GATED_DELTA = Op("gated delta rule", plan_forward, reference.forward)
GATED_DELTA_BACKWARD = Op("gated delta rule backward", plan_backward, reference.backward)

__all__ = ["GATED_DELTA", "GATED_DELTA_BACKWARD", "GatedDelta"]
