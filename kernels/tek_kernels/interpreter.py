"""The interpreter runner: executes a plan's real kernels on NumPy arrays. Call it through `host.run_interpreter`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tek_kernels.arrays import NUMPY
from tek_kernels.plan import Array, Launch, Plan, map_bundle

_POISON = 0xA5
_GUARD = 256


class _Buffer:
    """Memory that starts poisoned and has guards on both sides, so that unwritten and stray bytes show."""

    def __init__(self, array: Array, strides: tuple[int, ...] | None) -> None:
        dtype, nbytes = np.dtype(NUMPY.dtype(array.dtype)), array.nbytes
        if strides := strides if nbytes else None:
            strides = tuple(stride * dtype.itemsize for stride in strides)
            nbytes = int(np.dot(np.array(array.shape) - 1, strides)) + dtype.itemsize
        self.memory = np.full(nbytes + 2 * _GUARD, _POISON, np.uint8)
        self.values = np.ndarray(array.shape, dtype, self.memory, _GUARD, strides)
        kind = tl.pointer_type(tl.uint8 if array.dtype == "bool" else getattr(tl, array.dtype))
        # Handed anything with a `data_ptr`, the interpreter would take it for a torch tensor.
        self.pointer = tl.tensor(TensorHandle(np.array([self.address], np.uint64), kind), kind)

    @property
    def address(self) -> int:
        return self.memory.ctypes.data + _GUARD

    def overrun(self) -> bool:
        return bool((self.memory[:_GUARD] != _POISON).any() or (self.memory[-_GUARD:] != _POISON).any())


def _arguments(launch: Launch, buffers: Mapping[str, _Buffer]) -> dict[Any, Any]:
    values = {name: buffers[name].pointer for name in launch.pointers} | {**launch.sizes, **launch.constants}
    # Left to itself, the interpreter would type an integer by its value, and take a float for a constant.
    for numbers, dtype in ((launch.strides, "int64"), (launch.scalars, "float32")):
        kind = getattr(tl, dtype)
        values |= {name: tl.tensor(TensorHandle(np.array([x], dtype), kind), kind) for name, x in numbers.items()}

    def member(name: str, _: object) -> Any:
        return tl.constexpr(values[name]) if name in launch.constants else values.get(name)

    return values | {name: map_bundle(member, bundle) for name, bundle in launch.bundles.items()}


def execute(plan: Plan, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    buffers = {name: _Buffer(array, plan.strides.get(name)) for name, array in plan.arrays.items()}
    for name, values in {**inputs, **dict.fromkeys(plan.zeroed, 0)}.items():
        buffers[name].values[...] = values
    for name, words in plan.tables.items():
        buffers[name].values[...] = [buffers[word].address if isinstance(word, str) else word for word in words]
    for launch in plan.launches:
        kernel = pkgutil.resolve_name(launch.kernel)
        arguments = _arguments(launch, buffers)
        with np.errstate(all="ignore"):
            kernel[(launch.grid,)](**{name: arguments.get(name) for name in kernel.arg_names})
        if overrun := [name for name, buffer in buffers.items() if buffer.overrun()]:
            raise RuntimeError(f"{launch.kernel} wrote outside {', '.join(overrun)}")
    return {name: buffers[name].values for name in (*plan.outputs, *plan.updated)}
