"""A mixture of experts' router and its balance loss, each with its gradient. T counts tokens, and E experts.

`ROUTER`, with options `Router`, takes `logits` [T, E] and perhaps `bias` [E], which is added to the scores that choose
the experts but not to those that weight them. It gives `probs` like `logits`, zero for the experts not chosen; the
boolean `routing_map` [T, E]; and if asked the int32 `indices` [T, topk], best first. Of equal scores the first is
chosen, and a NaN before any number. With `dense`, `probs` is FP32 and holds every expert's share of the scores.
`ROUTER_GRADIENT` takes `logits`, `grad` like `probs` and, unless `dense`, `routing_map`. It gives `dlogits`.

`BALANCE`, with options `Balance`, takes `probs` [T, E] and `counts` [E], and gives `loss` [1] = factor·Σ probs·counts.
`BALANCE_GRADIENT` takes `upstream` like `loss` and `counts`, and gives `dprobs`. Either may take `total` [1], by whose
square it then divides.
"""

from tek_kernels.plan import Op
from tek_kernels.router import plan, reference
from tek_kernels.router.options import MAX_EXPERTS, SCORES, Balance, Router
from tek_kernels.router.reference import pack_bits

ROUTER = Op("router", plan.plan_router, reference.router)
ROUTER_GRADIENT = Op("router_gradient", plan.plan_router_gradient, reference.router_gradient)
BALANCE = Op("balance", plan.plan_balance, reference.balance)
BALANCE_GRADIENT = Op("balance_gradient", plan.plan_balance_gradient, reference.balance_gradient)

__all__ = [
    "BALANCE",
    "BALANCE_GRADIENT",
    "MAX_EXPERTS",
    "ROUTER",
    "ROUTER_GRADIENT",
    "SCORES",
    "Balance",
    "Router",
    "pack_bits",
]
