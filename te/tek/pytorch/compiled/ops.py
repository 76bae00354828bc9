"""The ops that stand for a whole call of eager code in a compiled graph.

`tek::forward` runs the code, and hangs what its backward pass needs on a small tensor that the graph saves.
`tek::backward` finds it there. So scales are created, used and updated exactly as in eager mode, and the graph never
sees one change. Both are ordered effects: the compiler may not drop, repeat or reorder them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import delayed
from tek.pytorch.compiled import patches, replay
from tek.pytorch.compiled.site import SITES, Site
from tek.pytorch.compiled.tape import Tape
from tek.pytorch.tensor.base import plain

_library = torch.library.Library("tek", "FRAGMENT")
_users = torch._C._storage_Use_Count


def define(schema: str, run: Any, fake: Any) -> Any:
    """`torch.library.custom_op` would add checks that cost several launches' worth of host time to each call."""
    # Replaying a CUDA graph would skip the bookkeeping that these ops do on the host.
    name = _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tek::{name}", fake, lib=_library)
    _library._register_effectful_op(f"tek::{name}", torch._library.effects.EffectType.ORDERED)
    return getattr(torch.ops.tek, name).default


def composite(schema: str, function: Any) -> Any:
    """An op that Dynamo does not look into, and that AOTAutograd replaces with what `function` calls."""
    _library.impl(name := _library.define(schema), function, "CompositeImplicitAutograd")
    return getattr(torch.ops.tek, name).default


@functools.cache
def _alone() -> int:
    probe = torch.empty(1, device="cpu")
    return _users(probe.untyped_storage()._cdata)


def own(x: Tensor, shared: bool = False) -> Tensor:
    """x as the compiler assumes a result to be: dense, and in memory that it may overwrite."""
    x = plain(x, "a result")
    if x.is_contiguous() and not x.storage_offset() and (shared or _users(x.untyped_storage()._cdata) <= _alone()):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _forward(
    tensors: list[Tensor], handles: list[Tensor], numbers: list[int], sizes: list[int], name: str
) -> list[Tensor]:
    site = SITES[name]
    outputs, tape = replay.run(site, tensors, handles, numbers, sizes)
    outputs = [own(x, kept) for x, kept in zip(outputs, site.kept_results, strict=True)]
    if tape is not None:
        outputs.append(token := torch.empty(1, dtype=torch.uint8, device="cpu"))
        token.untyped_storage().tape = tape  # type: ignore[attr-defined]
    return outputs


def _fake_forward(tensors: list[Tensor], handles: Any, numbers: Any, sizes: list[int], name: str) -> list[Tensor]:
    patches.apply(forward, backward)  # not at import, which must not load the compiler
    site = SITES[name]
    outputs = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in site.outputs(sizes)]
    return [*outputs, torch.empty(1, dtype=torch.uint8, device="cpu")] if site.training else outputs


def _backward(
    grads: list[Tensor], kept: list[Tensor], token: Tensor, given: list[int], sizes: list[int], name: str
) -> list[Tensor]:
    site, storage = SITES[name], token.untyped_storage()
    tape: Tape | None = getattr(storage, "tape", None)
    if tape is None:
        raise RuntimeError(
            "a compiled module's saved state is gone; accepted: a second backward pass only after retain_graph=True, "
            "and saved-tensor hooks that do not copy CPU tensors"
        )
    retain = torch._C._autograd._get_current_graph_task_keep_graph()
    if not retain:
        del storage.tape  # type: ignore[attr-defined]
    if site.delays:  # they are read after this op, when the compiler may have reused their memory
        grads = [grad.clone() for grad in grads]
    found = tape.backward(dict(zip(given, grads, strict=True)), kept, retain)
    if any(x is None for x in found):
        wanted = zip(found, site.gradients(sizes), strict=True)
        found = [torch.zeros(shape, dtype=dtype, device=at) if x is None else x for x, (shape, dtype, at) in wanted]
    return [own(x) for x in found]


def _fake_backward(grads: Any, kept: Any, token: Tensor, given: Any, sizes: list[int], name: str) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device=at) for shape, dtype, at in SITES[name].gradients(sizes)]


_ARGUMENTS = "Tensor[] tensors, Tensor[] handles, SymInt[] numbers, SymInt[] sizes, str site"
forward = define(f"forward({_ARGUMENTS}) -> Tensor[]", _forward, _fake_forward)
backward = define(
    "backward(Tensor[] grads, Tensor[] kept, Tensor token, int[] given, SymInt[] sizes, str site) -> Tensor[]",
    _backward,
    _fake_backward,
)
#: The exit of an `autocast` that was itself traced. An op needs a tensor to be dispatched on.
end_forward = define(
    "end_forward(Tensor anchor, bool advance) -> ()",
    lambda anchor, advance: delayed.end_forward(advance),
    lambda anchor, advance: None,
)


class _Pair(torch.autograd.Function):
    """Joins the two ops while a graph is traced. A graph that AOTAutograd has compiled no longer runs this."""

    @staticmethod
    def forward(ctx: Any, site: Site, rest: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        *outputs, token = forward(list(tensors), *rest, site.name)
        # Whatever the tape may read goes to the backward op, so that the compiler leaves it intact until then.
        kept = [x for x, wanted in zip(outputs, site.kept_results, strict=True) if wanted and not site.recomputes]
        ctx.save_for_backward(token, *tensors[site.frees_first :], *kept)
        ctx.mark_non_differentiable(*[x for x, one in zip(outputs, site.results, strict=True) if not one.smooth])
        ctx.set_materialize_grads(False)
        ctx.site, ctx.count = site, len(tensors)
        ctx.sizes = [size for index in site.differentiable for size in tensors[index].shape]
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        site, (token, *kept) = ctx.site, ctx.saved_tensors
        given = [index for index, grad in enumerate(grads) if grad is not None]
        found = backward([grads[index] for index in given], kept, token, given, ctx.sizes, site.name)
        by_index = dict(zip(site.differentiable, found, strict=True))
        return None, None, *map(by_index.get, range(ctx.count))


def _call(tensors: list[Tensor], handles: Any, numbers: Any, sizes: Any, name: str) -> Sequence[Tensor]:
    if not (site := SITES[name]).training:
        return forward(tensors, handles, numbers, sizes, name)
    return list(_Pair.apply(site, (handles, numbers, sizes), *tensors))


#: What Dynamo puts in its graph: `forward`, differentiable.
call = composite(f"call({_ARGUMENTS}) -> Tensor[]", _call)
