"""Autograd inside an op: a call's own graph, cut off from the tensors that went in and came out."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from tek.pytorch.backward_pass import same_backward
from tek.pytorch.compiled.site import Site

_KEYS = torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView
#: Makes a result need a gradient although no input of the graph does.
ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


class Tape(Protocol):
    def backward(self, grads: Mapping[int, Tensor], kept: Sequence[Tensor], retain: bool) -> list[Any]:
        """The gradients of the site's differentiable tensors, or None, from those of some of its outputs."""


@contextlib.contextmanager
def _with_autograd(enabled: bool) -> Iterator[None]:
    """Under a dispatch mode, such as the one that checks a graph's first run, an op starts below autograd."""
    with contextlib.ExitStack() as stack:
        for key in () if torch.is_inference_mode_enabled() else _KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.set_grad_enabled(enabled))
        yield


class _Enter(torch.autograd.Function):
    """Starts a graph, and collects its gradients. Leaves would do, but the graph would keep their memory."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: Sequence[Tensor], found: list[Any]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.found = found
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, None, None]:
        ctx.found[:] = grads
        return None, None, None


def _entered(site: Site, tensors: Sequence[Tensor], found: list[Any]) -> list[Tensor]:
    entered = _Enter.apply(ANCHOR, [tensors[index] for index in site.differentiable], found)
    by_index = dict(zip(site.differentiable, entered, strict=True))
    return [by_index.get(index, x) for index, x in enumerate(tensors)]


class Nested:
    """Runs any code, with a backward pass nested in the graph's. Parameters that the op was not given accumulate their
    gradients in that pass.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._found: list[Any] = []
        self._inputs: list[Tensor] = []  # of a checkpoint, only while they are being read

    def forward(self, tensors: Sequence[Tensor], objects: Sequence[Any], numbers: Sequence[int]) -> list[Tensor]:
        site, inputs = self._site, self._inputs
        with _with_autograd(site.training):
            if not site.training:
                return [x.detach() for x in site.run(tensors, objects, numbers)]
            if site.delays:  # it is read after the backward op, when the compiler may have reused its memory
                tensors = [tensors[0].clone(), *tensors[1:]]
            tensors = _entered(site, tensors, self._found)
            if site.recomputes:
                inputs += tensors
                # The empty tensor says whose random state to restore.
                outputs = torch.utils.checkpoint.checkpoint(
                    lambda _: site.run(inputs, objects, numbers), tensors[0].detach().new_empty(0), use_reentrant=False
                )
                inputs.clear()
            else:
                outputs = site.run(tensors, objects, numbers)
            self._edges = [get_gradient_edge(x) if x.requires_grad else None for x in outputs]
            return [x.detach() for x in outputs]

    def backward(self, grads: Mapping[int, Tensor], kept: Sequence[Tensor], retain: bool) -> list[Any]:
        site, found = self._site, self._found
        found[:] = [None] * len(site.differentiable)
        pairs = [(edge, grad) for index, grad in grads.items() if (edge := self._edges[index]) is not None]
        # On this thread, where `same_backward` and the recorder hold, whichever device the outer node is for.
        with _with_autograd(True), same_backward(), torch.autograd.set_multithreading_enabled(False):
            self._inputs[:] = _entered(site, kept, []) if site.recomputes else ()
            if pairs:
                torch.autograd.backward([edge for edge, _ in pairs], [grad for _, grad in pairs], retain)
            self._inputs.clear()
            gradients = [None if x is None else x.detach() for x in found]
        found.clear()
        return gradients
