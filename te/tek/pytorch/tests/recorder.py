"""CUDA graphs for the CPU, so that the code around them is tested where there is no GPU.

A capture notes every op that torch dispatches and then undoes their writes. A replay runs them again on the same
tensors, and no Python of the layers.
"""

import contextlib
import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tek.pytorch.graph import make


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.undo, self.skippable, self.whole = [], [], False, True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags or "empty" in op.__name__:
            return op(*args, **kwargs)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        names = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        self.undo += [(x.data, x.clone()) for x in tensors_in([given.get(name) for name in names])]
        result = op(*args, **kwargs)
        aliases = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs, result))
        self.ops.append((self.skippable, op, *aliases[:2], [] if names else tensors_in(aliases[2])))
        return result

    @contextlib.contextmanager
    def capturing(self):
        with self:
            yield
        while self.undo:
            x, before = self.undo.pop()
            x.copy_(before)

    @contextlib.contextmanager
    def optional(self):
        self.skippable = True
        yield
        self.skippable = False

    def switch(self, whole):
        self.whole = whole

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for skippable, op, args, kwargs, results in self.ops:
                if self.whole or not skippable:
                    for target, value in zip(results, tensors_in(op(*args, **kwargs)), strict=False):
                        target.copy_(value)


@contextlib.contextmanager
def recording(device, pool):
    yield RecordedGraph


def stand_in(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(make, "_graphing", recording)
        monkeypatch.setattr(gc, "collect", lambda *_, collect=gc.collect: collect(0))  # a whole one takes 0.2 s
