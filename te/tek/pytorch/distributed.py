"""Recomputing activations, gathering them, and the random streams of model parallelism."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tek.pytorch import recompute, rng
from tek.pytorch.capture import capture
from tek.pytorch.ep_memory import symm_mem_alloc
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.activations import (
    SavedInShares,
    _NVFP4AllGatherAsyncHandle,
    gather_along_first_dim,
    reduce_scatter_along_first_dim,
)
from tek.pytorch.parallel.data import prepare_te_modules_for_fsdp
from tek.pytorch.rng import CudaRNGStatesTracker, get_all_rng_states

__all__ = [
    "CudaRNGStatesTracker",
    "_NVFP4AllGatherAsyncHandle",
    "activation_recompute_forward",
    "checkpoint",
    "gather_along_first_dim",
    "get_all_rng_states",
    "in_fp8_activation_recompute_phase",
    "is_fp8_activation_recompute_enabled",
    "prepare_te_modules_for_fsdp",
    "reduce_scatter_along_first_dim",
    "symm_mem_alloc",
]


class activation_recompute_forward(contextlib.ContextDecorator):
    """Marks the first pass of a checkpoint that is not tek's or torch's or, with `recompute_phase`, the second.

    A module's second passes get the delayed scales of its first passes, oldest first. The caller restores `autocast`.
    """

    def __init__(self, activation_recompute: bool = False, recompute_phase: bool = False) -> None:
        self.activation_recompute, self.recompute_phase = activation_recompute, recompute_phase
        self._entered: list[Any] = []

    def __enter__(self) -> None:
        context: Any = contextlib.nullcontext()
        if self.activation_recompute and self.recompute_phase:
            context = recompute.QueuedRegion().second_pass()
        # Under `no_grad` no second pass follows, and its scales would be left at the head of the queue.
        elif self.activation_recompute and all(ctx.next_functions for ctx in [*recompute.reentrant_contexts()][-1:]):
            context = recompute.QueuedRegion().first_pass()
        context.__enter__()
        self._entered.append(context)

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a checkpoint, inside an enabled `autocast`."""
    return bool(local.autocast.key and (recompute.here.replay or recompute.look_around()))


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this is the second pass of a checkpoint."""
    return recompute.here.replay is not None


@contextlib.contextmanager
def _rewound(tracker: Any, states: Any) -> Iterator[None]:
    now = tracker.get_states()
    tracker.set_states(states)
    try:
        yield
    finally:
        tracker.set_states(now)


class _Twice:
    """A call, as a function of its tensors that gives a flat tuple. It runs as a first pass once, then as a second."""

    def __init__(self, function: Callable[..., Any], arguments: Any, contexts: Any, tracker: Any, random: bool) -> None:
        values, self._arguments = tree_flatten(arguments)
        self.tensors = [x for x in values if isinstance(x, Tensor)]
        self._constants = [(isinstance(x, Tensor), None if isinstance(x, Tensor) else x) for x in values]
        self._function, self._contexts, self._region = function, contexts, recompute.Region()
        self.structure: Any = None
        self._rewinds = [rng.Snapshot(rng.tracked_generators()).revisited] if random else []
        if random and tracker is not None and not isinstance(tracker, CudaRNGStatesTracker):
            self._rewinds.append(functools.partial(_rewound, tracker, tracker.get_states()))

    def _call(self, *tensors: Tensor) -> tuple[Any, ...]:
        remaining = iter(tensors)
        values = [next(remaining) if is_tensor else x for is_tensor, x in self._constants]
        args, kwargs = tree_unflatten(values, self._arguments)
        outputs, self.structure = tree_flatten(self._function(*args, **kwargs))
        if torch.is_grad_enabled():
            return tuple(outputs)
        # The reentrant form would become the `grad_fn` of a returned parameter, and its backward pass would never end.
        return tuple(x.detach() if isinstance(x, torch.nn.Parameter) else x for x in outputs)

    def __call__(self, *tensors: Tensor) -> tuple[Any, ...]:
        if self.structure is None:
            with self._region.first_pass(), self._contexts[0]:
                return self._call(*tensors)
        with contextlib.ExitStack() as stack:
            for context in (*(rewind() for rewind in self._rewinds), self._contexts[1]):
                stack.enter_context(context)
            return self._region.rerun(self._call, *tensors)


def _saved_in_shares(tensors: list[Tensor], group: Any) -> Any:
    """Hooks under which the first tensor, which all ranks of the group hold alike, is saved in shares."""
    if not tensors or comm.size(group) == 1:
        return contextlib.nullcontext()
    hooks = SavedInShares(tensors[0], group)
    return torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, keeping only the arguments, and running it again in the backward pass.

    The second pass has the first one's recipe, scales and random numbers. These keywords are not passed on:
    `use_reentrant` (True), `context_fn`, `determinism_check` and `debug`, which are `torch.utils.checkpoint`'s;
    `get_rng_state_tracker`, for a tracker that is not tek's; and `distribute_saved_activations`, by which
    each rank of `tp_group` keeps only its share of the first tensor, which they must all hold alike.
    """
    from torch.utils import checkpoint as torch_checkpoint

    reentrant, context_fn = kwargs.pop("use_reentrant", True), kwargs.pop("context_fn", None)
    get_tracker = checks.optional_callable("get_rng_state_tracker", kwargs.pop("get_rng_state_tracker", None))
    distribute, group = kwargs.pop("distribute_saved_activations", False), kwargs.pop("tp_group", None)
    options = {"determinism_check": kwargs.pop("determinism_check", "default"), "debug": kwargs.pop("debug", False)}
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; accepted: a module or a function")
    if reentrant not in (True, False):
        raise TypeError(f"use_reentrant is {reentrant!r}; accepted: True or False")
    checks.choice("determinism_check", options["determinism_check"], ("default", "none"))
    if torch.compiler.is_dynamo_compiling():
        options |= {"context_fn": context_fn} if context_fn else {}
        return torch_checkpoint.checkpoint(function, *args, use_reentrant=False, **options, **kwargs)
    contexts = (checks.optional_callable("context_fn", context_fn) or torch_checkpoint.noop_context_fn)()
    if not torch.is_grad_enabled():
        with contexts[0]:
            return function(*args, **kwargs)
    graphed = capture.session is not None and not capture.session.foreign
    twice = _Twice(function, (args, kwargs), contexts, get_tracker and get_tracker(), not graphed)
    tensors, twice.tensors = twice.tensors, []
    # The reentrant form would give the parameters no gradient if no argument needs one, and cannot be graphed.
    with _saved_in_shares(tensors if distribute else [], group):
        if reentrant and not graphed and any(x.requires_grad for x in tensors):
            outputs = torch_checkpoint.CheckpointFunction.apply(twice, True, *tensors)
        else:
            outputs = torch_checkpoint.checkpoint(
                twice, *tensors, use_reentrant=False, preserve_rng_state=not graphed, **options
            )
    return tree_unflatten(outputs, twice.structure)
