"""The arguments that a callable is captured with, and the check that a later call's are like them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLAG = "is_first_microbatch"


class _Slot(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.device}"


def _slot(x: Tensor) -> _Slot:
    return _Slot(x.shape, x.dtype, x.device, x.requires_grad)


def _rebuilt(value: Any, leaf: Any) -> Any:
    if isinstance(value, (Tensor, _Slot)):
        return leaf(value)
    if isinstance(value, dict):
        return {key: _rebuilt(item, leaf) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_rebuilt(item, leaf) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _described(value: Any) -> str:
    return str(_slot(value) if isinstance(value, Tensor) else value if type(value) is _Slot else repr(value))[:200]


def _gather(sample: Any, given: Any, name: str, found: list[Tensor]) -> None:
    if type(sample) is _Slot:
        if isinstance(given, Tensor) and (given.shape, given.dtype, given.device) == sample[:3]:
            if given.requires_grad and not sample.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient; accepted: one that does not, like the sample")
            found.append(given)
            return
    elif isinstance(sample, (tuple, list)):
        if isinstance(given, (tuple, list)) and len(given) == len(sample):
            for index, item in enumerate(sample):
                _gather(item, given[index], f"{name}[{index}]", found)
            return
    elif isinstance(sample, dict):
        if isinstance(given, dict) and given.keys() == sample.keys():
            for key, item in sample.items():
                _gather(item, given[key], f"{name}[{key!r}]", found)
            return
    elif given is sample or (not isinstance(given, Tensor) and given == sample):
        return
    raise ValueError(f"{name} is {_described(given)}; accepted: {_described(sample)}, like the sample")


class Sample:
    """Tensors may lie in tuples, lists and dicts. Everything else is a constant of the graph."""

    def __init__(self, args: Any, kwargs: Any, name: str) -> None:
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"{name} is a {type(args).__name__}; accepted: a tuple of arguments")
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"{name.replace('args', 'kwargs')} is a {type(kwargs).__name__}; accepted: a dict")
        self.tensors: list[Tensor] = []
        self._args, self._kwargs = _rebuilt((tuple(args), dict(kwargs)), self._take)
        self._names = [f"args[{index}]" for index in range(len(args))]
        self._flag = {FLAG: self._kwargs.pop(FLAG)} if FLAG in self._kwargs else {}

    def _take(self, x: Tensor) -> _Slot:
        self.tensors.append(x)
        return _slot(x)

    def filled(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining: Iterator[Tensor] = iter(tensors)
        return _rebuilt((self._args, self._kwargs | self._flag), lambda _: next(remaining))

    def gather(self, args: tuple[Any, ...], kwargs: dict[str, Any], defaults: Mapping[str, Any]) -> list[Tensor]:
        """A call's tensors, in the sample's order."""
        found: list[Tensor] = []
        if len(args) != len(self._args):
            raise TypeError(f"the call has {len(args)} positional arguments; accepted: {len(self._args)}, as sampled")
        for name, sample, given in zip(self._names, self._args, args, strict=True):
            _gather(sample, given, name, found)
        for name, sample in self._kwargs.items():
            if name not in kwargs and sample is not None:
                raise TypeError(f"{name} is missing; accepted: a call with every keyword of sample_kwargs")
            _gather(sample, kwargs.get(name), name, found)
        for name, value in kwargs.items():
            if name in self._kwargs or name == FLAG or value is (default := defaults.get(name)):
                continue
            if isinstance(value, Tensor) or value != default:
                raise TypeError(f"{name} is not in sample_kwargs, so the graph would ignore it; accepted: {default!r}")
        return found
