"""What `make_graphed_callables` hands back."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tek.pytorch.capture import capture
from tek.pytorch.graph.recording import Recording
from tek.pytorch.graph.sample import FLAG
from tek.pytorch.mode import local, untraced
from tek.pytorch.module import checks

#: With these, a caller lets later work start before a replay ends. Ours is on the current stream, so none does.
_HINTS = ("cuda_graph_stream", "cuda_graph_event")


def _arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-in functions do not say
        return []


def _itself(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


class _Reentered(BaseException):
    """A module's own `__call__` has come back to the graph that called it."""


class Graphed:
    """Replays a recording. With no graphs, as on the CPU, it makes the same checks and calls the function."""

    def __init__(self, recording: Recording, owner: Any, captured: bool, caching: bool, unstated: bool) -> None:
        self.function, self._scope, self._sample = recording.function, recording.scope, recording.sample
        self._recording, self._stores = recording if captured else None, recording.stores
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._training = self._module is not None and self._module.training
        self._forward_only = not torch.is_grad_enabled()
        self._caching, self._unstated = caching, unstated
        arguments = _arguments(owner.forward if self.function is self._module else self.function)
        self._takes_flag = any(x.name == FLAG or x.kind is x.VAR_KEYWORD for x in arguments)
        self._defaults = {x.name: x.default for x in arguments if x.default is not x.empty}
        self._calling = False
        self.__wrapped__ = self.function  # for `inspect.signature`

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hint in _HINTS:
            kwargs.pop(hint, None)
        if self._module is not None and self._module.training != self._training:
            return self._eager(args, kwargs)
        checks.microbatch_flag(first := kwargs.get(FLAG))
        if first is None and self._caching:
            raise ValueError(f"{FLAG} is None; accepted with cache_quantized_params: True or False")
        tensors = self._sample.gather(args, kwargs, self._defaults)
        if self._unstated and local.autocast.key:
            self._unstated = False
            warnings.warn("autocast has no effect on a callable that was graphed without enabled=True", stacklevel=3)
        if self._recording and capture.session is None and not (self._forward_only and torch.is_grad_enabled()):
            return self._recording.replay(tensors, first)
        with self._scope:
            return self._eager(args, kwargs)

    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A module whose `__call__` picks a graph is run by its `forward`, so that nothing around it is done twice."""
        kwargs = kwargs if self._takes_flag else {name: value for name, value in kwargs.items() if name != FLAG}
        if self._module is None or self.function is not self._module:
            return self.function(*args, **kwargs)
        if self._calling:
            raise _Reentered
        self._calling = True
        try:
            return self._module(*args, **kwargs)
        except _Reentered:
            return self._module.forward(*args, **kwargs)
        finally:
            self._calling = False

    def backward_dw(self) -> None:
        """Compute the weight gradients that the oldest backward pass left, in every layer that delays them."""
        for store in self._stores:
            store.run_oldest()

    def reset(self) -> None:
        """Free the graphs. Later calls run the function itself."""
        self._recording = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a graphed module is an ordinary one: the graphs point to the original's weights."""
        return _itself, (self.function,)
