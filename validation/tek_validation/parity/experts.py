"""PyTorch's grouped layers on made-up problems, and what they should give in torch's own ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tek.pytorch as te
from tek.common.recipe import Recipe
from tek_validation.parity.on_pytorch import without_tf32

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ScaledSwiGLU": lambda h: functional.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "ScaledSReLU": lambda h: h.relu() ** 2,
    "ScaledClampedQGeGLU": lambda h: (
        (a := h.chunk(2, -1)[0].clamp(max=7)) * torch.sigmoid(1.702 * a) * (h.chunk(2, -1)[1].clamp(-7, 7) + 1)
    ),
}


def normal(seed: int, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def randomize(module: torch.nn.Module) -> None:
    """Weights that keep the input's size, and biases smaller than that."""
    with torch.no_grad():
        for index, (name, x) in enumerate(module.named_parameters()):
            x.copy_(normal(100 + index, *x.shape) * (x.shape[-1] ** -0.5 if "weight" in name else 0.25))


def stacked(layer: Any, stem: str, gradients: bool = False) -> Tensor:
    """All the experts' weights or biases, or their gradients, whichever form the layer has."""
    names = getattr(layer, f"{stem}_names")
    found = [getattr(layer, name).grad if gradients else getattr(layer, name).detach() for name in names]
    return found[0] if names == [stem] else torch.stack(found)


def by_groups(x: Tensor, sizes: Sequence[int], weights: Tensor, biases: Tensor, scales: Tensor | None = None) -> Tensor:
    """Rows past the last group give zeros."""
    ends = torch.tensor([0, *sizes]).cumsum(0).tolist()
    rows = [slice(start, end) for start, end in zip(ends, ends[1:], strict=False)]
    added = [bias if scales is None else scales[own, None] * bias for own, bias in zip(rows, biases, strict=True)]
    results = [x[own] @ weight.T + bias for own, weight, bias in zip(rows, weights, added, strict=True)]
    return functional.pad(torch.cat(results), (0, 0, 0, len(x) - ends[-1]))


def step(forward: Callable[..., Tensor], recipe: Recipe | None, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The output, and the gradient of each input."""
    leaves = [x.detach().to(grad.device).requires_grad_() for x in inputs]
    with without_tf32():
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            y = forward(*leaves)
        y.backward(grad.to(y.dtype))
    return [y.detach(), *[x.grad for x in leaves]]  # type: ignore[list-item]


def exactly(forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """`step`, in FP64 on the CPU."""
    return step(forward, None, [x.cpu().double() for x in inputs], grad.cpu())


def distance(got: Tensor, want: Tensor) -> float:
    """‖got - want‖ / ‖want‖."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    if got.shape != want.shape:
        raise AssertionError(f"got the shape {tuple(got.shape)}, expected {tuple(want.shape)}")
    return float((got - want).norm() / want.norm())


class Block(torch.nn.Module):
    """A whole mixture of experts, which reads nothing back from the device."""

    def __init__(self, experts: int, topk: int, hidden: int, ffn: int, dtype: torch.dtype, device: Any) -> None:
        super().__init__()
        self.topk, ops = topk, te.ops
        self.gate = torch.nn.Linear(hidden, experts, bias=False, dtype=torch.float32, device=device)
        first = ops.GroupedLinear(experts, hidden, 2 * ffn, dtype=dtype, device=device)
        second = ops.GroupedLinear(experts, ffn, hidden, dtype=dtype, device=device, scale_bias=True)
        self.experts = ops.Sequential(first, ops.ScaledSwiGLU(), second)
        randomize(self)

    def forward(self, x: Tensor, preference: Tensor) -> Tensor:
        """`preference` is added to the router's logits."""
        logits = self.gate(x.float()) + preference
        probs, routing = te.router.fused_topk_with_score_function(
            logits, self.topk, False, None, None, None, "softmax", None
        )
        rows, row_probs, row_id_map = te.moe_permute_with_probs(x, probs, routing, len(x) * self.topk)
        sizes = routing.sum(0)
        return te.moe_unpermute(
            self.experts(rows, sizes, row_probs, sizes, row_probs), row_id_map, restore_shape=x.shape
        )

    def operands(self, gradients: bool = False) -> list[Tensor]:
        gate: Any = self.gate.weight.grad if gradients else self.gate.weight
        return [gate, *[stacked(self.experts[at], stem, gradients) for at in (0, 2) for stem in ("weight", "bias")]]

    def dense(self, preference: Tensor, x: Tensor, gate: Tensor, *parameters: Tensor) -> Tensor:
        """The same, with every expert run on every token."""
        (w1, b1, w2, b2), logits = parameters, x @ gate.T + preference.to(x)
        best = logits.topk(self.topk)
        probs = torch.zeros_like(logits).scatter(1, best.indices, best.values.softmax(-1))
        hidden = ACTIVATIONS["ScaledSwiGLU"](torch.einsum("th,efh->tef", x, w1) + b1)
        return (probs[..., None] * (torch.einsum("tef,ehf->teh", hidden, w2) + b2)).sum(1)
