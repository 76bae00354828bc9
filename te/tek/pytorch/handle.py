"""How a compiled graph finds a module while it runs."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_HANDLES: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()
_serial = itertools.count()


class Handle:
    """Names an object by a tensor. That is an input of the graph and no constant, so one graph serves every layer."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.lock = weakref.ref(owner), threading.RLock()
        self.replays: dict[Any, Any] = {}
        _HANDLES[serial := next(_serial)] = self
        with torch.inference_mode(False):
            self.tensor = torch.tensor([serial], device="cpu")


def handle_of(tensor: Tensor) -> Handle:
    return _HANDLES[int(tensor)]


class Addressable:
    """Has a handle. A copy gets its own, and a pickle holds none."""

    def __init__(self) -> None:
        super().__init__()
        self._handle = Handle(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=Handle(self))


class Compilable(Addressable, torch.nn.Module):
    """A module whose methods may be `traced.compilable`."""

    forwarded_at_least_once = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in torch.nn.Module.__getstate__(self).items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state | {"_handle": Handle(self)})

    def _operand_names(self) -> Sequence[str]:
        """Parameters that a wrapper such as `weight_norm` or FSDP may have replaced with plain attributes."""
        return ()
