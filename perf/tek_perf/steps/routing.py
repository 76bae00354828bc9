"""A mixture of experts' router and permutations."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tek_perf.device import Step
from tek_perf.steps import normal, submodule, training_step

#: DeepSeek-V3's: the number of groups, how many of them stay eligible, and the scaling factor.
_GROUPED = 8, 4, 2.5
_COEFF = 0.01


class Routing(NamedTuple):
    rows: int
    hidden: int
    experts: int
    topk: int
    skewed: bool  # the nth expert is then drawn 1 / n² as often as the first
    form: str = "mask"

    def draw(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, their weights and the map."""
        tokens = self.rows // self.topk
        odds = torch.arange(1, self.experts + 1, device=device) ** (-2.0 * self.skewed)
        ids = torch.multinomial(odds.expand(tokens, -1), self.topk)
        mask = torch.zeros(tokens, self.experts, dtype=torch.bool, device=device).scatter_(1, ids, True)
        routing = mask if self.form == "mask" else ids.int()
        return normal(device, tokens, self.hidden), torch.rand(routing.shape, device=device), routing


def _moved(x: Tensor, routing: Routing) -> int:
    """The tokens and the rows, and nothing for the maps."""
    return x.nbytes * (1 + routing.topk)


def permute_step(te: ModuleType, routing: Routing, device: torch.device) -> Step:
    x, _, chosen = routing.draw(device)
    x.requires_grad_()
    return Step(lambda _: te.moe_permute(x, chosen, routing.rows, map_type=routing.form), moved=_moved(x, routing))


def unpermute_step(te: ModuleType, routing: Routing, device: torch.device) -> Step:
    x, weights, chosen = routing.draw(device)
    rows, row_id_map = te.moe_permute(x, chosen, routing.rows, map_type=routing.form)
    rows.requires_grad_()
    return Step(lambda _: te.moe_unpermute(rows, row_id_map, weights, x.shape, routing.form), moved=_moved(x, routing))


def router_step(te: ModuleType, kind: str, shape: tuple[int, int], topk: int, device: torch.device) -> Step:
    """Forward and backward from FP32 logits: a "softmax", a "sigmoid" with groups and bias, or the "balance" loss."""
    router, logits = submodule(te, "router"), torch.randn(shape, device=device, requires_grad=True)
    bias = torch.randn(shape[1], device=device) / 8

    def forward() -> Tensor:
        if kind == "balance":
            chosen, scores = router.fused_compute_score_for_moe_aux_loss(logits, topk, "softmax")
            return router.fused_moe_aux_loss(scores, chosen.sum(0), *shape, topk, _COEFF)
        options = (*_GROUPED, kind, bias) if kind == "sigmoid" else (None, None, None, kind, None)
        return router.fused_topk_with_score_function(logits, topk, False, *options)[0]

    return training_step(forward, [logits])


def torch_router_step(kind: str, shape: tuple[int, int], topk: int, device: torch.device) -> Step:
    logits, bias = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape[1], device=device) / 8
    groups, kept, scale = _GROUPED

    def forward() -> Tensor:
        if kind == "balance":
            scores = logits.softmax(1)
            counts = torch.zeros_like(scores).scatter_(1, scores.topk(topk).indices, 1.0).sum(0)
            return scores.sum(0) @ counts * (shape[1] * _COEFF / (topk * shape[0] ** 2))
        if kind == "softmax":
            best, ids = logits.topk(topk)
            return torch.zeros_like(logits).scatter(1, ids, best.softmax(1))
        scores = logits.sigmoid()
        ranking = (scores.detach() + bias).unflatten(1, (groups, -1))
        worst = ranking.topk(topk // kept).values.sum(2).topk(groups - kept, largest=False).indices
        ranking.scatter_(1, worst[..., None].expand(-1, -1, ranking.shape[2]), -torch.inf)
        best = scores.gather(1, ids := ranking.flatten(1).topk(topk).indices)
        return torch.zeros_like(logits).scatter(1, ids, scale * best / best.sum(1, keepdim=True))

    return training_step(forward, [logits])
