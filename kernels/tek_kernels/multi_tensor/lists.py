"""Lists of arrays as an op's inputs, and the table through which a kernel finds them."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from tek_kernels.multi_tensor.options import scalars
from tek_kernels.plan import Array, Launch, cdiv
from tek_kernels.tiles import LIST_TILES

_T = TypeVar("_T")
_SINGLES = {"flag": "int32", "step_tensor": "int32"}
#: In a kernel's `LISTS`, the type of a list whose tensors are each one FP32 number.
NUMBER = "number"


def named(lists: Mapping[str, Sequence[_T]]) -> dict[str, _T]:
    return {f"{name}.{index}": x for name, members in lists.items() for index, x in enumerate(members)}


def gathered(inputs: Mapping[str, _T]) -> tuple[dict[str, list[_T]], dict[str, _T]]:
    """Undo `named`: the lists, and the inputs that belong to none."""
    members = [name.partition(".")[0] for name in inputs if "." in name]
    lists = {name: [inputs[f"{name}.{i}"] for i in range(members.count(name))] for name in dict.fromkeys(members)}
    return lists, {name: x for name, x in inputs.items() if "." not in name}


class Lists:
    """An op's inputs, checked against the types that each list may have, and cut into chunks.

    The table has a column for each tensor, and these rows: its first chunk, its size, and its address in each list.
    A program takes one chunk, and an empty tensor has one too.
    """

    def __init__(
        self,
        op: str,
        inputs: Mapping[str, Array],
        types: Mapping[str, Collection[str]],
        required: Sequence[str],
        singles: Collection[str],
    ) -> None:
        self.op, self.tile = op, LIST_TILES[op]
        lists, self.singles = gathered(inputs)
        for name in required:
            if name not in lists:
                raise ValueError(f"{op}: {name} is empty; accepted: at least one tensor")
        self.sizes = [math.prod(x.shape) for x in lists[required[0]]]
        self.count = len(self.sizes)
        self.types = {name: self._type_of(name, members, types.get(name, ())) for name, members in lists.items()}
        for name, x in self.singles.items():
            dtype = _SINGLES.get(name, "float32")
            if name not in singles or x.dtype != dtype or math.prod(x.shape) != 1:
                accepted = f"one {dtype}" if name in singles else "nothing"
                raise ValueError(f"{op}: {name} is {x.dtype}{list(x.shape)}; accepted: {accepted}")
        *firsts, self.chunks = itertools.accumulate((cdiv(n or 1, self.tile.chunk) for n in self.sizes), initial=0)
        self.tables: dict[str, tuple[Any, ...]] = {"table": (*firsts, *self.sizes, *named(lists))}

    def _type_of(self, name: str, members: Sequence[Array], accepted: Collection[str]) -> str:
        if len(members) != self.count:
            raise ValueError(f"{self.op}: {name} has {len(members)} tensors; accepted: {self.count}, like the first")
        number, first = NUMBER in accepted, members[0].dtype
        accepted = ["float32"] if number else [first] if first in accepted else accepted
        for index, (x, size) in enumerate(zip(members, [1] * self.count if number else self.sizes, strict=True)):
            if x.dtype not in accepted:
                raise TypeError(f"{self.op}: {name}[{index}] is {x.dtype}; accepted: {', '.join(accepted) or 'none'}")
            if math.prod(x.shape) != size:
                raise ValueError(f"{self.op}: {name}[{index}] has shape {x.shape}; accepted: {size} elements")
        return NUMBER if number else first

    def members(self, *names: str) -> tuple[str, ...]:
        """The inputs in those of the named lists that are present."""
        return tuple(named({name: self.sizes for name in names if name in self.types}))

    def launch(
        self, kernel: str, options: Any, arch: int, updates: Sequence[str] = (), writes: Sequence[str] = (), **more: Any
    ) -> Launch:
        """Over every chunk. `more` are constants."""
        layout = " ".join(f"{name}:{dtype}" for name, dtype in self.types.items())
        return Launch(
            f"{__package__}.{kernel}",
            grid=self.chunks,
            warps=self.tile.warps,
            reads=("table", *(name for name in self.singles if name not in updates)),
            updates=tuple(updates),
            writes=tuple(writes),
            sizes={"count": self.count},
            scalars=scalars(options),
            constants={"LISTS": layout, "CHUNK": self.tile.chunk, "BLOCK": self.tile.block, "ARCH": arch, **more},
            unaligned=tuple(self.singles),
        )
