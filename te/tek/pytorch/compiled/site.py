"""A call of eager code in a compiled graph: all that is known of it while tracing, and how to make it later."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch import recompute
from tek.pytorch.handle import Compilable
from tek.pytorch.mode import MODES, local


class Output(NamedTuple):
    rank: int
    dtype: torch.dtype
    smooth: bool  # whether it has a gradient
    saved: bool  # for the backward pass


@dataclass(eq=False)
class Site:
    """The op's tensors are the call's own, then the module's parameters, then perhaps one that only needs a gradient.

    `arguments` is a tree of (kind, content) pairs, whose leaves are constants or indices into the op's lists.
    """

    function: Callable[..., Any]
    arguments: tuple[str, Any]
    parameters: tuple[tuple[int, tuple[str, ...], str], ...]  # the tensor, the path to its module, and its name there
    wanted: tuple[tuple[int, int, torch.dtype, torch.device], ...]  # each tensor with a gradient: index, rank, ...
    results: tuple[Output, ...]
    key: str  # of `autocast`
    mixed: tuple[str, torch.dtype | None]  # of `torch.autocast`
    training: bool
    frees_first: bool  # whether the backward pass can do without the first tensor
    delays: bool  # whether operands are read after the backward pass, by `backward_dw`
    recomputes: bool  # whether it lies in a checkpoint
    replayable: bool  # see `replay`
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.differentiable = tuple(index for index, *_ in self.wanted)
        self.kept_results = tuple(one.saved and self.training for one in self.results)
        self._mode = MODES.get(self.key)  # the graph holds only its key
        # Inductor caches graphs across processes by their text, which must therefore settle what the fake ops give.
        facts = self.wanted, self.results, self.training, self.frees_first, self.recomputes
        stem = f"{self.function.__qualname__}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
        self.name = next(name for serial in itertools.count() if (name := f"{stem}-{serial}") not in SITES)
        SITES[self.name] = self

    def outputs(self, sizes: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        rest = iter(sizes)
        return [(tuple(itertools.islice(rest, one.rank)), one.dtype) for one in self.results]

    def gradients(self, sizes: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype, torch.device]]:
        rest = iter(sizes)
        return [(tuple(itertools.islice(rest, rank)), dtype, device) for _, rank, dtype, device in self.wanted]

    def run(self, tensors: Sequence[Tensor], objects: Sequence[Any], numbers: Sequence[int]) -> list[Tensor]:
        """Make the call, in the modes that it was traced in, and give the tensors that it returns."""
        lists = {"tensor": tensors, "number": numbers, "object": objects}
        args, kwargs = _decode(self.arguments, lists)
        if args and isinstance(args[0], Compilable):
            vars(args[0])["forwarded_at_least_once"] = True
        state, (kind, dtype) = local.autocast, self.mixed
        if state.key != self.key:
            recompute.look_around()  # as `autocast` does on entry
        before, state.key = state.key, self.key
        try:
            with contextlib.ExitStack() as stack:
                if dtype or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
                if self.parameters:
                    stack.enter_context(self._substituted(args[0], tensors))
                result = self.function(*args, **kwargs)
        finally:
            state.key = before
        return [x for x in (result if isinstance(result, tuple | list) else (result,)) if x is not None]

    @contextlib.contextmanager
    def _substituted(self, module: Any, tensors: Sequence[Tensor]) -> Iterator[None]:
        """The module with the op's tensors as its parameters, as in `torch.func.functional_call`."""
        originals = []
        with module._handle.lock:
            try:
                for index, path, name in self.parameters:
                    owner = functools.reduce(lambda parent, child: parent._modules[child], path, module)
                    holder = owner._parameters if name in owner._parameters else vars(owner)
                    originals.append((holder, name, holder.get(name)))
                    holder[name] = tensors[index]
                yield
            finally:
                for holder, name, original in reversed(originals):
                    holder[name] = original

    def check(self, outputs: Sequence[Tensor], sizes: Sequence[int]) -> None:
        found, promised = [(tuple(x.shape), x.dtype) for x in outputs], self.outputs(sizes)
        if found != promised:
            raise RuntimeError(f"{self.function.__qualname__} gave {found}; accepted in a compiled graph: {promised}")


SITES: dict[str, Site] = {}


def _decode(tree: tuple[str, Any], lists: dict[str, Sequence[Any]]) -> Any:
    kind, content = tree
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: _decode(branch, lists) for key, branch in content}
    if kind in ("tuple", "list"):
        items = [_decode(branch, lists) for branch in content]
        return items if kind == "list" else tuple(items)
    return lists[kind][content]
