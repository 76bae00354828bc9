"""A TMA descriptor that reaches any address, and moves only as many rows as it is told to.

An ordinary one has a fixed base and a fixed end, so each group would need its own. Here two outer dimensions, with
strides of 2^34 and 16 bytes, spell any distance from the base, modulo 2^64. The rows' dimension is one box high: a copy
that starts part of the way down it is cut off at its end, and the distance takes the skipped rows back.
"""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma


@gluon.constexpr_function
def _layout(dtype: gl.dtype, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, rank)


@gluon.jit
def allocate(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLS: gl.constexpr) -> gl.tensor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, COLS], _layout(DTYPE, 2))


@gluon.jit
def describe(x: gl.tuple, boxes: gl.shared_memory_descriptor) -> gl.tensor:
    """The window between a `Matrix` and the boxes that `allocate` made."""
    SIZE: gl.constexpr = boxes.dtype.primitive_bitwidth // 8
    return tma.make_tensor_descriptor(
        x.data.to(gl.pointer_type(boxes.dtype)),
        [2**30, 2**30, boxes.shape[1], x.stride],
        [2**34 // SIZE, 16 // SIZE, x.stride, 1],
        [1, 1, boxes.shape[1], boxes.shape[2]],
        _layout(boxes.dtype, 4),
    )


@gluon.jit
def _box(boxes: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return boxes.index(index)._reinterpret(boxes.dtype, [1, 1, boxes.shape[1], boxes.shape[2]], _layout(boxes.dtype, 4))


@gluon.jit
def place(
    x: gl.tuple, boxes: gl.shared_memory_descriptor, origin: gl.tensor, row: gl.tensor, end: gl.tensor
) -> gl.tuple:
    """Three of the coordinates of a box from `row` to `end` at most, in a matrix that starts at element `origin`."""
    skipped = boxes.shape[1] - gl.minimum(gl.maximum(end - row, 0), boxes.shape[1])
    distance = (origin + (row - skipped) * x.stride) * (boxes.dtype.primitive_bitwidth // 8)
    return ((distance >> 34) & (2**30 - 1)).to(gl.int32), ((distance >> 4) & (2**30 - 1)).to(gl.int32), skipped


@gluon.jit
def load(window: gl.tensor, at: gl.tuple, col: gl.tensor, boxes: gl.tensor, index: gl.tensor, done: gl.tensor) -> None:
    """What is cut off arrives as zeros."""
    tma.async_copy_global_to_shared(window, [at[0], at[1], at[2], col], done, _box(boxes, index))


@builtin
def _add_to_global(window: Any, coordinates: Any, box: Any, _semantic: Any = None) -> None:
    """Gluon's compiler has this operation, but its language has no name for it yet."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, window.handle, coordinates, box.handle)


@gluon.jit
def store(
    window: gl.tensor, at: gl.tuple, col: gl.tensor, boxes: gl.tensor, index: gl.tensor, ADD: gl.constexpr
) -> None:
    if ADD:
        _add_to_global(window, [at[0], at[1], at[2], col], _box(boxes, index))
    else:
        tma.async_copy_shared_to_global(window, [at[0], at[1], at[2], col], _box(boxes, index))
