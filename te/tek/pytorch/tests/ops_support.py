"""Pipelines and users' ops that the tests of the fusible ops share."""

import pytest
import torch

from tek.pytorch import ops
from tek.pytorch.ops.registry import REGISTRY
from tek.pytorch.tests.support import WIDTH, randn


def filled(model):
    """With the same parameters on every device, none of them trivial."""
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(randn(*parameter.shape or (1,), device=parameter.device, seed=500 + index).squeeze(0) / 8)
    return model


def make_mlp(device, bias=True, norm="RMSNorm", activation="SwiGLU", dtype=torch.bfloat16, **options):
    place = {"device": device, "dtype": dtype}
    front = [getattr(ops, norm)(WIDTH, zero_centered_gamma=True, **place)] if norm else []
    first = ops.Linear(WIDTH, 2 * WIDTH if "GLU" in activation else WIDTH, bias=bias, **place, **options)
    second = ops.Linear(WIDTH, WIDTH, bias=bias, **place, **options)
    return filled(ops.Sequential(*front, first, getattr(ops, activation)(), second))


def apart(model):
    """The same ops, each called by itself."""
    return torch.nn.Sequential(*model)


def nodes(y):
    """The names of the autograd nodes that lead to y, but for leaves."""
    found, queue = {}, [y.grad_fn]
    while queue:
        if (node := queue.pop()) is not None and node not in found and node.next_functions:
            found[node] = type(node).__name__.removesuffix("Backward").strip("_")
            queue += [before for before, _ in node.next_functions]
    return sorted(found.values())


@pytest.fixture
def fusions(monkeypatch):
    """Whatever the test registers is gone afterwards."""
    monkeypatch.setattr(REGISTRY, "fusions", {direction: [] for direction in REGISTRY.fusions})
    monkeypatch.setattr(REGISTRY, "any", False)
    yield
    REGISTRY.version += 1


def replacing(fused, *kinds):
    """A fusion that puts `fused` in place of each run of ops of these classes."""

    def fusion(pipeline, **unused):
        out, left = [], list(pipeline)
        while left:
            matches = len(left) >= len(kinds) and all(map(isinstance, left, kinds))
            out.append(fused(left[: len(kinds)]) if matches else left[0])
            left = left[len(kinds) if matches else 1 :]
        return out

    return fusion


class LearnedScale(ops.BasicOperation):
    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.full((), 1.5, dtype=dtype, device=device))

    def op_forward(self, ctx, input_, *, shift=0, **unused):
        ctx.save_for_backward(self.scale, input_)
        return self.scale * input_ + shift

    def op_backward(self, ctx, grad_output):
        scale, x = ctx.saved_tensors
        return scale * grad_output, ((x * grad_output).sum(),)


class Gate(ops.BasicOperation):
    """x·gate, and as extra outputs x + gate and where x is largest."""

    num_extra_inputs, num_extra_outputs = 1, 2

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **unused):
        (gate,) = basic_op_extra_inputs[0]
        basic_op_ctxs[0].save_for_backward(input_, gate)
        return input_ * gate, [(input_ + gate, input_.argmax(-1))]

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        (x, gate), further = basic_op_ctxs[0].saved_tensors, basic_op_grad_extra_outputs[0][0]
        return grad_output * gate + further, [()], [(grad_output * x + further,)]
