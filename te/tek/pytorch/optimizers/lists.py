"""The runner of ops over lists of tensors. It reads every address anew on each call, so tensors may be replaced."""

import array
import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.cuda import driver
from tek.pytorch.device import arch_of, current_index, dtype_name, raw_stream
from tek.pytorch.experts.parameters import StackedParameter
from tek.pytorch.optimizers.tables import table_on
from tek.pytorch.packing import Pack
from tek.pytorch.parallel.data import local as local
from tek.pytorch.runner import Program
from tek.pytorch.tensor.base import QuantizedTensor, plain
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek_kernels import choices
from tek_kernels.compiler import compile_plan
from tek_kernels.hardware import why_no_kernels
from tek_kernels.multi_tensor import named
from tek_kernels.multi_tensor.options import scalars
from tek_kernels.plan import Array, Op

TensorLists = Mapping[str, Sequence[Tensor]]
_ORDINARY = {Tensor, torch.nn.Parameter, StackedParameter}
_dtype = operator.attrgetter("dtype")
#: For each list, its name, its type and its tensors' sizes.
_Layout = tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]


class _Launcher:
    """An op planned and compiled for one layout. The options' numbers are filled in at each launch."""

    def __init__(self, op: Op, options: Any, layout: _Layout, singles: _Layout, device: torch.device) -> None:
        lists = {name: [Array((size,), dtype_name(dtype)) for size in sizes] for name, dtype, sizes in layout}
        inputs = named(lists) | {name: Array(size, dtype_name(dtype)) for name, dtype, size in singles}
        self.plan = op.plan(options, inputs, arch_of(device))
        self.device, self.updated = device, {name.partition(".")[0] for name in self.plan.updated}
        self.binaries = () if why_no_kernels(arch_of(device)) else compile_plan(self.plan, arch_of(device))
        self._numbers = array.array(
            "q", [word for word in self.plan.tables["table"] if isinstance(word, int)]
        ).tobytes()
        self._scratch, self._kernels = Pack(self.plan.scratch), []
        if self.binaries:
            with torch.cuda.device(device):
                for launch, binary in zip(self.plan.launches, self.binaries, strict=True):
                    # A kernel then takes the scalars' bits with the addresses, each in the low half of its word.
                    self._kernels.append(driver.Kernel(binary, replace(launch, scalars={}), device.index))
            choices.record("pytorch", f"{op.name} {options.label}", "Triton kernel")

    def launch(self, options: Any, members: Sequence[int], singles: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`members` are the addresses of the lists' tensors, list by list."""
        plan, device, index = self.plan, self.device, self.device.index
        if current_index() != index:
            with torch.cuda.device(index):
                return self.launch(options, members, singles)
        stream, numbers = raw_stream(index), scalars(options)
        table = table_on(device, stream, self._numbers, tuple(members))
        outputs = {name: torch.empty(x.shape, dtype=torch.float32, device=device) for name, x in plan.outputs.items()}
        words = {name: x.data_ptr() for name, x in {"table": table, **singles, **outputs}.items()}
        words.update(zip(numbers, array.array("I", array.array("f", numbers.values()).tobytes()), strict=True))
        if plan.scratch:
            scratch = torch.empty(self._scratch.nbytes, dtype=torch.uint8, device=device)
            words |= {name: scratch.data_ptr() + offset for name, offset in self._scratch.offsets.items()}
        for name in plan.zeroed:
            driver.zero(words[name], plan.scratch[name].nbytes, stream, index)
        for kernel in self._kernels:
            kernel.launch(stream, [words[name] for name in kernel.pointers])
        return outputs


# A plan holds a name for each tensor, so few are kept.
_launcher = functools.lru_cache(maxsize=128)(_Launcher)


def _usable(x: Tensor, name: str) -> Tensor:
    """x itself where a kernel can use it, and otherwise a copy."""
    if isinstance(x, QuantizedTensor | GroupedTensor):
        return x.dequantize(dtype=torch.float32)
    if plain(x, name).layout is not torch.strided:
        raise TypeError(f"{name} is {x.layout}; accepted: a dense tensor")
    if x.numel() and not (x.data_ptr() or x.is_meta):
        raise ValueError(f"{name} has had its memory freed; accepted: a tensor with memory")
    return x.contiguous()


def _addresses(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, tensors))


@functools.lru_cache(maxsize=64)
def _recent(*kind: Any) -> deque[tuple[Any, list[Sequence[int]], list[_Launcher]]]:
    """The last calls of one op, lists and length: a test of whether tensors are like theirs, and their parts."""
    return deque(maxlen=8)


class Call:
    """An op on lists whose tensors are checked, and sorted into one part for each combination of types and device.

    Making one changes nothing, so a step can check all its calls before it runs any.
    """

    #: Those that each part has.
    indices: list[Sequence[int]]

    def __init__(self, op: Op, options: Any, lists: TensorLists, **singles: Tensor | None) -> None:
        self._op, self._options, self._copies = op, options, list[tuple[str, Tensor, Tensor]]()
        self._singles = {name: x for name, x in singles.items() if x is not None}
        self._fixed = type(options)(fmt=options.fmt) if hasattr(options, "fmt") else type(options)()
        recent = _recent(op, self._fixed, *lists, *self._singles, *map(len, lists.values()))
        tensors = [*itertools.chain(*lists.values(), self._singles.values())]
        for guard, indices, launchers in tuple(recent):
            if guard.check(*tensors) and all(addresses := _addresses(tensors)):
                self._lists, self.indices, self._launchers, self._addresses = lists, indices, launchers, addresses
                return
        for name, x in self._singles.items():
            if not isinstance(x, Tensor):
                raise TypeError(f"{op.name}: {name} is a {type(x).__name__}; accepted: a tensor of one element")
        count = len(next(iter(lists.values())))
        self._lists = {name: self._prepare(name, members, count) for name, members in lists.items()}
        self.indices = self._sort(self._lists) if count else []
        self._launchers = [self._plan(self._part(indices)) for indices in self.indices]
        self._addresses = _addresses(itertools.chain(*self._lists.values(), self._singles.values()))
        if count and not self._copies and _ORDINARY.issuperset(map(type, tensors)) and all(self._addresses):
            # Dynamo's test of types, devices, shapes and strides takes a sixth of the time that ours does.
            guard = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            recent.appendleft((guard, self.indices, self._launchers))

    def _prepare(self, name: str, members: Sequence[Tensor], count: int) -> list[Tensor]:
        if len(members) != count:
            raise ValueError(f"{self._op.name}: {name} has {len(members)} tensors; accepted: {count}, like the first")
        given = list(map(local, members))
        ready = [_usable(x, f"{self._op.name}: {name}[{index}]") for index, x in enumerate(given)]
        self._copies += [(name, x, copy) for x, copy in zip(given, ready, strict=True) if copy is not x]
        return ready

    def _part(self, indices: Sequence[int]) -> TensorLists:
        return {name: [members[index] for index in indices] for name, members in self._lists.items()}

    def _addresses_of(self, indices: Sequence[int]) -> Sequence[int]:
        end = len(self._addresses) - len(self._singles)
        if len(self.indices) == 1:
            return self._addresses[:end]
        return [self._addresses[first + index] for first in range(0, end, end // len(self._lists)) for index in indices]

    def _sort(self, lists: TensorLists) -> list[Sequence[int]]:
        (first, places), *others = ((name, [*map(Tensor.get_device, members)]) for name, members in lists.items())
        for name, found in others:
            if found != places:
                index = list(map(operator.eq, found, places)).index(False)
                got, wanted = (lists[key][index].device for key in (name, first))
                raise ValueError(f"{self._op.name}: {name}[{index}] is on {got}; accepted: {wanted}, like {first}")
        columns = [places, *(list(map(_dtype, members)) for members in lists.values())]
        if not (mixed := [column for column in columns if column.count(column[0]) < len(column)]):
            return [range(len(places))]
        parts: dict[tuple[Any, ...], list[int]] = {}
        for index, kind in enumerate(zip(*mixed, strict=True)):
            parts.setdefault(kind, []).append(index)
        return list(parts.values())

    def _plan(self, lists: TensorLists) -> _Launcher:
        layout = tuple((name, members[0].dtype, tuple(map(Tensor.numel, members))) for name, members in lists.items())
        singles = tuple((name, x.dtype, (x.numel(),)) for name, x in self._singles.items())
        device = next(iter(lists.values()))[0].device
        for name, x in self._singles.items():
            if x.device != device:
                raise ValueError(f"{self._op.name}: {name} is on {x.device}; accepted: {device}, like the lists")
        return _launcher(self._op, self._fixed, layout, singles, device)

    def run(self) -> list[dict[str, Tensor]]:
        """The outputs of each part."""
        results = []
        for launcher, indices in zip(self._launchers, self.indices, strict=True):
            if launcher.binaries:
                results.append(launcher.launch(self._options, self._addresses_of(indices), self._singles))
            else:
                program = Program(self._op, self._options, launcher.plan.inputs, launcher.device)
                outputs = program.call(*named(self._part(indices)).values(), *self._singles.values())
                results.append(dict(zip(program.results, outputs, strict=True)))
        for name, x, copy in self._copies:
            if name in self._launchers[0].updated:
                (x.quantize_ if isinstance(x, QuantizedTensor | GroupedTensor) else x.detach().copy_)(copy)
        return results
