"""Transformer Engine's packed tensors, masks, lengths and biases, as the kernel library's inputs."""

import functools
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention.problem import OFFSETS, Inputs, Operands
from tek.pytorch.attention.settings import check_count
from tek.pytorch.module import checks
from tek.pytorch.tensor.base import FLOAT_TYPES, plain

_INTEGERS = torch.int32, torch.int64


def _found(x: Any) -> str:
    if isinstance(x, tuple | list):
        return f"({', '.join(map(_found, x))})"
    return f"{x.dtype}{list(x.shape)} on {x.device}" if isinstance(x, Tensor) else repr(x)


def check_tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...], on: Any) -> Tensor:
    """x, if it broadcasts to `shape`, in which None is any size."""
    if isinstance(x, Tensor) and x.dtype in dtypes and x.device == on and x.dim() <= len(shape):
        if all(full is None or size in (1, full) for size, full in zip(x.shape[::-1], shape[::-1], strict=False)):
            return plain(x, name)
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    accepted = f"a tensor of {' or '.join(map(str, dtypes))} on {on} that broadcasts to [{sizes}]"
    raise ValueError(f"{name} is {_found(x)}; accepted: {accepted}")


def check_exact(name: str, x: Any, shape: tuple[int, ...], on: torch.device) -> Tensor:
    if isinstance(x, Tensor) and x.dtype in FLOAT_TYPES and x.device == on and x.shape == shape:
        return plain(x, name)
    accepted = f"a tensor of {' or '.join(map(str, FLOAT_TYPES))} on {on} with shape {list(shape)}"
    raise ValueError(f"{name} is {_found(x)}; accepted: {accepted}")


def unpack(q: Any, k: Any, v: Any, qkv: Any, kv: Any, dim: int) -> tuple[Tensor, ...]:
    """Views of the parts of `qkv_layer` or `kv_layer`."""
    checks.choice("qkv_interleave_dim", dim, (-3, -2))
    name, packed, count, others = ("kv_layer", kv, 2, (k, v)) if qkv is None else ("qkv_layer", qkv, 3, (q, k, v, kv))
    if any(x is not None for x in others):
        raise ValueError(f"{name} is given beside a tensor that it holds; accepted: one or the other")
    packed = plain(packed, name)
    if packed.dim() < 4 or packed.shape[dim] != count:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; accepted: size {count} in dimension {dim}")
    return (q,) * (3 - count) + packed.unbind(dim)


def _offsets(name: str, x: Any, count: int | None, device: torch.device) -> Tensor:
    fits = isinstance(x, Tensor) and x.dtype in _INTEGERS and x.dim() == 1 and x.device == device and len(x)
    if not fits or count not in (None, len(x) - 1):
        size = "sequences + 1" if count is None else count + 1
        raise ValueError(f"{name} is {_found(x)}; accepted: torch.int32[{size}] on {device}")
    return x.int().contiguous()


def _check_totals(name: str, offsets: Tensor, limit: int, each: bool) -> None:
    """Values are checked only where reading them costs nothing."""
    if offsets.is_cpu and len(offsets) > 1:
        lengths = offsets.diff()
        if offsets[0] < 0 or lengths.min() < 0 or (lengths.max() if each else offsets[-1]) > limit:
            bound = f"of lengths up to {limit}" if each else f"that end at {limit} or before"
            raise ValueError(f"{name} is {offsets.tolist()}; accepted: running totals {bound}")


def running_totals(name: str, x: Any, tokens: int, device: torch.device) -> Tensor:
    """Of the lengths of sequences that are packed into so many tokens."""
    offsets = _offsets(name, x, None, device)
    _check_totals(name, offsets, tokens, each=False)
    return offsets


def offsets_of(operands: Operands, given: tuple[Any, ...]) -> Inputs:
    """Those of `OFFSETS` that are given, checked."""
    packed, inputs = operands.layout == "thd", {}
    count = None if packed else operands.batch
    for name, x in zip(OFFSETS, given, strict=False):
        if x is not None or (packed and not name.endswith("padded")):
            inputs[name] = _offsets(name, x, count, operands.device)
            count = len(inputs[name]) - 1
            _check_totals(name, inputs[name], operands.tokens["kv" in name], each=not packed)
            if name.endswith("padded") and x.is_cpu and (x.diff() < inputs[name.removesuffix("_padded")].diff()).any():
                raise ValueError(f"{name} is {x.tolist()}; accepted: room for the length of each sequence")
    return inputs


def packing_of(operands: Operands, inputs: Inputs, longest_q: Any, longest_kv: Any) -> tuple[int, int, int]:
    """With no `max_seqlen`, the number of tokens is the bound: the true one would have to be read from the device."""
    bounds = []
    for side, given, tokens in zip(("q", "kv"), (longest_q, longest_kv), operands.tokens, strict=True):
        given = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
        bounds.append(tokens if given is None else min(check_count(f"max_seqlen_{side}", given, 0), tokens))
        _check_totals(f"cu_seqlens_{side}", inputs[f"cu_seqlens_{side}"], bounds[-1], each=True)
    return len(inputs["cu_seqlens_q"]) - 1, bounds[0], bounds[1]


def check_reach(name: str, x: Tensor, longest: tuple[int, int]) -> None:
    """A tensor over the scores must cover the longest sequence's queries and keys, or broadcast along them."""
    if any(1 != size < needed for size, needed in zip(x.shape[::-1], longest[::-1], strict=False)):
        raise ValueError(f"{name} is {_found(x)}; accepted: last dimensions of 1, or of at least {list(longest)}")


def _extent(hidden: Tensor) -> Tensor:
    """Where each row's last visible token ends."""
    if not hidden.shape[1]:
        return hidden.new_zeros(len(hidden), dtype=torch.int32)
    return torch.arange(1, hidden.shape[1] + 1, dtype=torch.int32, device=hidden.device).masked_fill(hidden, 0).amax(1)


def padding_of(operands: Operands, mask: Any) -> tuple[Inputs, Tensor]:
    """A padding mask's inputs, and which queries it hides, shaped to mask the output.

    Lengths let the kernel skip the padding at the end. The mask itself covers any that comes earlier.
    """
    pair = mask if isinstance(mask, tuple | list) else (mask, mask)
    shapes = [(operands.batch, 1, 1, tokens) for tokens in operands.tokens]
    fits = len(pair) == 2 and all(
        isinstance(x, Tensor) and (x.dtype, x.shape, x.device) == (torch.bool, shape, operands.device)
        for x, shape in zip(pair, shapes, strict=True)
    )
    if not fits:
        wanted = f"a pair of torch.bool{list(shapes[0])} and torch.bool{list(shapes[1])} on {operands.device}"
        others = ", one such tensor" * (shapes[0] == shapes[1]) + ", or cu_seqlens_q and cu_seqlens_kv instead"
        raise ValueError(f"attention_mask is {_found(mask)}; accepted with a padding mask type: {wanted}{others}")
    queries, keys = (x[:, 0, 0] for x in pair)
    lengths_q = _extent(queries)
    lengths_kv = lengths_q if pair[0] is pair[1] else _extent(keys)
    hidden = queries if operands.layout == "bshd" else queries.T
    return {"lengths_q": lengths_q, "lengths_kv": lengths_kv, "mask": pair[1]}, hidden[..., None]


def alibi_slopes(heads: int) -> list[float]:
    """Those of the ALiBi paper: a geometric series for a power of two, then every other term of the next one's."""
    base = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * base + 1, 2), *range(1, 2 * (heads - base), 2)]
    return [2 ** (-4 * step / base) for step in steps]


@functools.cache
def default_slopes(heads: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(alibi_slopes(heads), dtype=torch.float32, device=device)


def bias_of(bias_type: str, bias: Any, slopes: Any, scores: tuple[int | None, ...], device: torch.device) -> Inputs:
    """`scores` is (batch, heads, queries, keys)."""
    for name, x, wanted in (("core_attention_bias", bias, "scale"), ("alibi_slopes", slopes, "alibi")):
        if x is not None and wanted not in bias_type:
            raise ValueError(f"{name} is {_found(x)}; accepted with core_attention_bias_type {bias_type!r}: None")
    if bias_type == "no_bias":
        return {}
    if bias_type != "alibi":
        return {"bias": check_tensor("core_attention_bias", bias, FLOAT_TYPES, scores, device)}
    if slopes is None:
        return {"slopes": default_slopes(scores[1], device)}
    return {"slopes": check_tensor("alibi_slopes", slopes, FLOAT_TYPES, scores[:2], device).detach()}
