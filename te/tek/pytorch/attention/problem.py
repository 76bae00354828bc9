"""A call of attention without its values: what a backend needs in order to say whether it can run it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tek.pytorch.attention.flash import Forward, Gradients
from tek.pytorch.tensor.base import FLOAT_TYPES
from tek_kernels.attention import Attention

#: Any tensor besides q, k and v, under its name in `tek_kernels.attention`.
Inputs = dict[str, Tensor]
#: (q, k, v, inputs), and then (q, k, v, out, lse, dout, inputs). `out` and `dout` have their heads merged.
ForwardPass = Callable[[Tensor, Tensor, Tensor, Inputs], Forward]
BackwardPass = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Inputs], Gradients]

NAMES = "query_layer", "key_layer", "value_layer"
OFFSETS = "cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"


class Unsupported(Exception):
    """A backend cannot run a problem, for the reason given."""


@dataclass(frozen=True, eq=False)
class Operands:
    """How q, k and v lie in memory. Hashed by identity."""

    layout: str
    shapes: tuple[torch.Size, ...]
    strides: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def batch(self) -> int:
        """Of a layout that is not packed."""
        return self.shapes[0][self.layout.index("b")]

    @property
    def tokens(self) -> tuple[int, int]:
        """The queries and the keys: of each sequence, or of all if they are packed."""
        axis = self.layout == "bshd"
        return self.shapes[0][axis], self.shapes[1][axis]

    @property
    def out_shape(self) -> tuple[int, ...]:
        *tokens, heads, _ = self.shapes[0]
        return *tokens, heads * self.shapes[2][-1]

    @functools.cached_property
    def tidy(self) -> bool:
        """Whether each head is contiguous and a multiple of 16 bytes from the next, as every GPU backend wants."""
        steps = [step for strides in self.strides for step in strides[:-1]]
        return all(strides[-1] == 1 for strides in self.strides) and all(step and not step % 8 for step in steps)


@functools.lru_cache(maxsize=512)
def _operands(layout: str, heads: tuple[int, int, int, int] | None, *described: tuple) -> Operands:
    shapes, strides, dtypes, devices = zip(*described, strict=True)
    if heads is None:
        return Operands(layout, shapes, strides, dtypes[0], devices[0])
    q_heads, kv_heads, qk_size, v_size = heads
    ends = (q_heads, qk_size), (kv_heads, qk_size), (kv_heads, v_size)
    for name, shape, dtype, device, end in zip(NAMES, shapes, dtypes, devices, ends, strict=True):
        if len(shape) != len(layout) or shape[-2:] != end:
            wanted = ", ".join(map(str, (*layout[:-2], *end)))
            raise ValueError(f"{name} has shape {tuple(shape)}; accepted with qkv_format {layout!r}: ({wanted})")
        if dtype not in FLOAT_TYPES or dtype != dtypes[0]:
            accepted = f"one of {', '.join(map(str, FLOAT_TYPES))}, for the queries, keys and values alike"
            raise TypeError(f"{name} has type {dtype}; accepted: {accepted}")
        if device != devices[0]:
            raise ValueError(f"{name} is on {device}; accepted: {devices[0]}, where query_layer is")
    if shapes[2][:-1] != shapes[1][:-1]:
        raise ValueError(f"value_layer has shape {tuple(shapes[2])}; accepted: {(*shapes[1][:-1], v_size)}")
    if layout != "thd" and shapes[1][axis := layout.index("b")] != shapes[0][axis]:
        raise ValueError(f"key_layer has a batch of {shapes[1][axis]}; accepted: {shapes[0][axis]}, like query_layer")
    return Operands(layout, shapes, strides, dtypes[0], devices[0])


def describe(q: Tensor, k: Tensor, v: Tensor, layout: str, heads: tuple[int, int, int, int] | None = None) -> Operands:
    """They are checked if `heads` is given: the numbers of query and key heads, and the sizes of a key and a value."""
    return _operands(
        layout,
        heads,
        (q.shape, q.stride(), q.dtype, q.device),
        (k.shape, k.stride(), k.dtype, k.device),
        (v.shape, v.stride(), v.dtype, v.device),
    )


class Problem(NamedTuple):
    options: Attention
    operands: Operands
    inputs: tuple[str, ...]
    #: Of packed sequences: how many there are, and bounds on the lengths of their queries and keys.
    packing: tuple[int, int, int] | None
    training: bool
    deterministic: bool
