"""The autograd node that runs ops through `fuser_forward` and `fuser_backward`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import recompute
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.mode import MODES, local
from tek.pytorch.ops.context import OperationContext
from tek.pytorch.ops.wiring import Link
from tek.pytorch.tensor.base import plain, prepare_for_saving, restore_from_saved

#: Basic or fused ops, each with the positions of the basic ops that it stands for.
Schedule = list[tuple[Any, list[int]]]


class Span:
    """Neighbouring basic ops, and the ops that run them in each direction. Positions count all of `links`."""

    def __init__(self, links: Sequence[Link], forward: Schedule, backward: Schedule) -> None:
        self.forward, self.backward = forward, backward
        self.links = {position: links[position] for _, positions in forward for position in positions}
        self.ops = {position: link.op for position, link in enumerate(links)}
        self.outputs = [slot for link in self.links.values() for slot in link.outputs]
        self.inputs = sorted({slot for link in self.links.values() for slot in link.inputs} - {*self.outputs})

    def run(self, x: Tensor, slots: list[Any], kwargs: Sequence[dict[str, Any]] | None) -> Tensor:
        training = torch.is_grad_enabled()
        contexts, parameters, needed = {}, {}, training and x.requires_grad
        for position, (op, inputs, _) in self.links.items():
            op._follow_recipe(x.device)
            own = parameters[position] = list(op.parameters())
            operands = [*own, *(slots[slot] for slot in inputs)]
            needed = needed or (training and any(getattr(operand, "requires_grad", False) for operand in operands))
            op.pre_fuser_forward(requires_grad=needed)
            contexts[position] = OperationContext(needed)
            if local.autocast.key and (binding := op._bound_quantizers()):
                recompute.look_around()
                contexts[position]._reports = binding.reports["backward"]
                for report in binding.reports["forward"]:
                    report()
        counts = {position: len(own) for position, own in parameters.items()}
        tensors = [slots[slot] for slot in self.inputs] + [p for own in parameters.values() for p in own]
        x, *outputs = _apply(self, contexts, counts, kwargs, x, *tensors)
        for slot, output in zip(self.outputs, outputs, strict=True):
            slots[slot] = output
        return x

    def quantizers(self, op: Any, positions: list[int]) -> dict[str, Any]:
        """Those of an op's neighbours. Built-in ops fuse with theirs by other means."""
        wanted = (key := local.autocast.key) and not (op._built_in or MODES[key].calibrating)
        before, after = (self.ops.get(positions[0] - 1), self.ops.get(positions[-1] + 1)) if wanted else (None, None)
        return {
            "prev_op_grad_output_quantizer": None if before is None else before.get_grad_output_quantizer(),
            "next_op_input_quantizer": None if after is None else after.get_input_quantizer(),
        }


def _results(op: Any, method: str, results: Any, names: tuple[str, ...]) -> Sequence[Any]:
    if not isinstance(results, (tuple, list)) or len(results) != len(names):
        found = f"{len(results)} values" if isinstance(results, (tuple, list)) else f"a {type(results).__name__}"
        raise ValueError(f"{type(op).__name__}.{method} returned {found}; accepted: ({', '.join(names)})")
    return results


def _per_op(op: Any, what: str, given: Any, counts: list[int]) -> list[list[Any]]:
    """One list for each basic op, of the length that it must have. None stands for a list of None."""
    given = [None] * len(counts) if given is None else list(given)
    sizes = [*counts, *[0] * len(given)]
    lists = [[None] * size if own is None else list(own) for own, size in zip(given, sizes, strict=False)]
    if (found := [len(own) for own in lists]) != counts:
        raise ValueError(f"{type(op).__name__} returned {found} {what} for its basic ops; accepted: {counts}")
    return lists


def _as_tensor(op: Any, x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else plain(x, f"the output of {type(op).__name__}")


class _Ops(torch.autograd.Function):
    """`compiled.replay` never repeats this, since its dicts hold no tensors. Users' code thus runs in every call."""

    @staticmethod
    def forward(
        ctx: Any, span: Span, contexts: dict[int, Any], counts: dict[int, int], kwargs: Any, x: Tensor, *tensors: Any
    ) -> tuple[Any, ...]:
        slots = dict(zip(span.inputs, tensors, strict=False))
        for op, positions in span.forward:
            links = [span.links[position] for position in positions]
            results = op.fuser_forward(
                [contexts[position] for position in positions],
                x,
                basic_op_extra_inputs=[tuple(slots.get(slot) for slot in link.inputs) for link in links],
                basic_op_kwargs=[dict(kwargs[position]) if kwargs else {} for position in positions],
                **span.quantizers(op, positions),
            )
            x, extra = _results(op, "fuser_forward", results, ("output", "extra outputs"))
            x, extra = _as_tensor(op, x), _per_op(op, "extra outputs", extra, [len(link.outputs) for link in links])
            for link, outputs in zip(links, extra, strict=True):
                slots.update(zip(link.outputs, outputs, strict=True))
        saved, ctx.shells = [], {}
        for position, context in contexts.items():
            if context.requires_grad:
                own, ctx.shells[position] = prepare_for_saving(*context.to_save or ())
                saved += own
            context.to_save = None
        ctx.save_for_backward(*saved)
        ctx.span, ctx.contexts, ctx.counts = span, contexts, counts
        # A tensor that is returned twice would get both its gradients in one place.
        return x, *(None if slots[slot] is None else _as_tensor(op, slots[slot]).detach() for slot in span.outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Any, *further: Any) -> tuple[Any, ...]:
        span, counts, contexts = ctx.span, ctx.counts, _restored(ctx)
        slots = dict(zip(span.outputs, further, strict=True))
        parameters: dict[int, list[Any]] = {}
        for op, positions in reversed(span.backward):
            if not contexts[positions[-1]].requires_grad:
                grad = None
                break
            links = [span.links[position] for position in positions]
            results = op.fuser_backward(
                [contexts.pop(position) for position in positions],
                grad,
                basic_op_grad_extra_outputs=[tuple(slots[slot] for slot in link.outputs) for link in links],
            )
            names = "input's gradient", "parameters' gradients", "extra inputs' gradients"
            grad, own, extra = _results(op, "fuser_backward", results, names)
            grad = None if grad is None else _as_tensor(op, grad)
            own = _per_op(op, names[1], own, [counts[position] for position in positions])
            parameters.update(zip(positions, own, strict=True))
            for link, parts in zip(links, _per_op(op, names[2], extra, [len(k.inputs) for k in links]), strict=True):
                for slot, part in zip(link.inputs, parts, strict=True):
                    if part is not None:
                        slots[slot] = part if slots.get(slot) is None else slots[slot] + part
        gradients = [part for position, count in counts.items() for part in parameters.get(position, [None] * count)]
        return None, None, None, None, grad, *(slots.get(slot) for slot in span.inputs), *gradients


def _restored(ctx: Any) -> dict[int, Any]:
    """Copies of the contexts, with their tensors, so that the graph holds none once this pass has ended."""
    contexts, rest = {position: copy.copy(context) for position, context in ctx.contexts.items()}, ctx.saved_tensors
    for position, shells in ctx.shells.items():
        own, rest = restore_from_saved([copy.copy(shell) for shell in shells], rest, True)
        contexts[position].saved_tensors = tuple(own)
        for report in contexts[position]._reports:
            report()
    return contexts


_apply = fast_apply(_Ops)
