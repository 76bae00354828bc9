"""`Sequential`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor
from torch.nn import Module

from tek.pytorch.mode import untraced
from tek.pytorch.ops.fuser import OperationFuser
from tek.pytorch.ops.op import BasicOperation, FusibleOperation
from tek.pytorch.ops.wiring import count_given


def _modules_only(modules: Iterable[Any]) -> list[Module]:
    listed = list(modules)
    for module in listed:
        if not isinstance(module, Module):
            raise TypeError(f"module is a {type(module).__name__}; accepted: a torch.nn.Module")
    return listed


class Sequential(Module):
    """Runs modules in order, and fuses neighbouring fusible ops. Give it the modules, or one dict of them by name."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else {str(i): m for i, m in enumerate(args)}
        for name, module in zip(named, _modules_only(named.values()), strict=True):
            super().add_module(name, module)
        self._regroup()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("_members", "_module_groups")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._regroup()

    @untraced
    def _regroup(self) -> None:
        """At once, and not in the first call, which `torch.compile` may be tracing."""
        members: list[Any] = list(self._modules.values())
        groups: list[Any] = []
        for fusible, run in itertools.groupby(members, lambda module: isinstance(module, FusibleOperation)):
            modules = list(run)
            groups += [OperationFuser(modules)] if fusible else modules
        self._members, self._module_groups = members, groups

    def _position(self, idx: Any) -> int:
        if not isinstance(idx, int) or not -len(self) <= idx < len(self):
            raise IndexError(f"idx is {idx!r}; accepted: an index of the {len(self)} modules")
        return idx % len(self)

    def add_module(self, name: str, module: Module | None) -> None:
        super().add_module(name, *_modules_only([module]))
        self._regroup()

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return Sequential(*list(self._modules.values())[idx])
        return list(self._modules.values())[self._position(idx)]

    def __setitem__(self, idx: int, module: Module) -> None:
        self.add_module(list(self._modules)[self._position(idx)], module)

    def __delitem__(self, idx: int | slice) -> None:
        """The other modules keep their names."""
        names = list(self._modules)
        for name in names[idx] if isinstance(idx, slice) else [names[self._position(idx)]]:
            del self._modules[name]
        self._regroup()

    def __add__(self, modules: Iterable[Module]) -> "Sequential":
        return Sequential(dict(self._modules)).extend(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def append(self, module: Module) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Each is named by the number after the highest so far."""
        first = max((int(name) + 1 for name in self._modules if name.isdecimal()), default=0)
        self._modules.update({str(number): module for number, module in enumerate(_modules_only(modules), first)})
        self._regroup()
        return self

    def insert(self, idx: int, module: Module) -> Self:
        """Later modules move on to the next name."""
        modules = list(self)
        modules.insert(len(self) if idx == len(self) else self._position(idx), *_modules_only([module]))
        self._modules.update(zip(self._modules, modules, strict=False))
        return self.append(modules[-1])

    def pop(self, idx: int | slice) -> Any:
        module = self[idx]
        del self[idx]
        return module

    def _keywords(self, op_kwargs: Any) -> list[tuple[Module, Any]]:
        if not isinstance(op_kwargs, Mapping):
            raise TypeError(f"op_kwargs is a {type(op_kwargs).__name__}; accepted: a dict from ops or indices to dicts")
        found = [(self[target] if isinstance(target, int) else target, kwargs) for target, kwargs in op_kwargs.items()]
        ops = [op for group in self._module_groups if isinstance(group, OperationFuser) for op in group._basic_ops]
        for op, _ in found:
            if not isinstance(op, BasicOperation) or not any([op is other for other in ops]):  # noqa: C419
                raise ValueError(f"op_kwargs names a {type(op).__name__}; accepted: a basic op of this Sequential")
        return found

    def forward(
        self, input: Tensor, *extra_inputs: Tensor, op_kwargs: Mapping[Any, dict[str, Any]] | None = None
    ) -> Any:
        """The output or, if any op has extra outputs for the caller, a tuple of it and those, in order.

        Ops take their `extra_inputs` in order. `op_kwargs` maps a basic op, or its index, to keywords for it.
        """
        if self._members != list(self._modules.values()):  # as after `setattr`
            self._regroup()
        groups = self._module_groups
        if len(groups) == 1 and op_kwargs is None and type(groups[0]) is OperationFuser:
            return groups[0].forward(input, extra_inputs, None)
        keywords = [] if op_kwargs is None else self._keywords(op_kwargs)
        counts = [count_given(group._basic_ops) if type(group) is OperationFuser else 0 for group in groups]
        if len(extra_inputs) != sum(counts):
            raise ValueError(f"extra_inputs has {len(extra_inputs)} tensors; accepted by these ops: {sum(counts)}")
        x, extra_outputs = input, []
        for group, count in zip(groups, counts, strict=True):
            if type(group) is not OperationFuser:
                x = group(x)
                continue
            kwargs = [_merged(op, keywords) for op in group._basic_ops] if keywords else None
            x, extra_inputs = group.forward(x, extra_inputs[:count], kwargs), extra_inputs[count:]
            if isinstance(x, tuple):
                x, *further = x
                extra_outputs += further
        return (x, *extra_outputs) if extra_outputs else x


def _merged(op: Module, keywords: list[tuple[Module, Any]]) -> dict[str, Any]:
    return {name: value for target, kwargs in keywords if target is op for name, value in kwargs.items()}
