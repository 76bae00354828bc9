"""What an op is, and the plan that tells any runner how to launch it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tek_kernels.formats import ITEMSIZE

#: Sizes are passed to kernels as 32-bit integers. Element counts may be larger: offsets are 64-bit.
MAX_DIM = 2**31 - 1024


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


class Array(NamedTuple):
    """The shape and type of a dense, row-major array."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Launch:
    """One kernel launch over a 1-D grid.

    A kernel's parameters are named after the plan's arrays, and come in the order reads, updates, writes (XLA hands
    buffers over so). One that is named nowhere here is the constant None. Pointers are aligned to 16 bytes unless
    `unaligned` names them. `sizes` are 32-bit run-time arguments: their values never cause a compilation, only
    whether `multiples` declares them divisible by 16. `scalars` are FP32 run-time arguments, and `strides` 64-bit ones.
    A parameter in `bundles` is a tuple, named or nested, of the arguments and constants whose names it holds.
    """

    kernel: str  # "module:function", so that planning never imports Triton
    grid: int
    warps: int
    reads: tuple[str, ...]
    updates: tuple[str, ...]
    writes: tuple[str, ...]
    sizes: Mapping[str, int]
    constants: Mapping[str, Any]
    multiples: tuple[str, ...] = ()
    unaligned: tuple[str, ...] = ()
    scalars: Mapping[str, float] = field(default_factory=dict)
    strides: Mapping[str, int] = field(default_factory=dict)
    bundles: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    stages: int = 3  # of the software pipeline of each loop
    fused: bool = False  # allow fused multiply-adds, which round once where the references round twice
    registers: int | None = None  # a cap for each thread, so that more programs run at once

    @property
    def pointers(self) -> tuple[str, ...]:
        return self.reads + self.updates + self.writes

    @property
    def numbers(self) -> dict[str, tuple[str, float]]:
        """The run-time arguments that are not pointers, each with its type as Triton spells it."""
        kinds = {"i32": self.sizes, "i64": self.strides, "fp32": self.scalars}
        return {name: (kind, value) for kind, values in kinds.items() for name, value in values.items()}


def map_bundle(function: Callable[[Any, tuple[int, ...]], Any], bundle: Any, path: tuple[int, ...] = ()) -> Any:
    """The bundle with `function(name, indices)` in place of each name."""
    if not isinstance(bundle, tuple):
        return function(bundle, path)
    parts = [map_bundle(function, part, (*path, index)) for index, part in enumerate(bundle)]
    return getattr(bundle, "_make", tuple)(parts)


@dataclass(frozen=True)
class Plan:
    """The launches of one op on one set of shapes, in order, and the arrays that they use.

    An op's result holds its `outputs`, each written in full, and the new value of every input in `updated`.
    `zeroed` names the outputs and scratch arrays that must hold zeros before the first launch. `strides` has those,
    in elements, of inputs that are views. `tables` are int64 vectors that the runner fills: a number stands for
    itself, and an array's name for its address.
    """

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]
    launches: tuple[Launch, ...]
    scratch: Mapping[str, Array] = field(default_factory=dict)
    zeroed: tuple[str, ...] = ()
    updated: tuple[str, ...] = ()
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    tables: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Array]:
        tables = {name: Array((len(words),), "int64") for name, words in self.tables.items()}
        return {**self.inputs, **self.outputs, **self.scratch, **tables}


@dataclass(frozen=True)
class Op:
    """`plan(options, inputs, arch)` and `reference(xp, options, **inputs)` give the same results.

    `options` is hashable. The plan checks its inputs, so runners plan first even when they run the reference.
    """

    name: str
    plan: Callable[[Any, Mapping[str, Array], int], Plan]
    reference: Callable[..., dict[str, Any]]


def check_inputs(op: str, given: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    """Refuse any difference between the arrays that an op was given and those that it needs."""
    for name in sorted(given.keys() | expected.keys()):
        if given.get(name) != expected.get(name):
            got, want = (f"{a.dtype}{list(a.shape)}" if a else "nothing" for a in (given.get(name), expected.get(name)))
            raise ValueError(f"{op}: {name} is {got}; accepted: {want}")
