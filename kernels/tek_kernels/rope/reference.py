"""RoPE over an array namespace."""

import math
from typing import Any

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.quantize.producer import finish
from tek_kernels.rope.options import TABLES, MergeCast, Rope


def _angles(xp: Arrays, options: Rope, lead: tuple[int, ...], freqs: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    """Each token's row of the table, as [*lead, 1, R]."""
    token = xp.arange(math.prod(lead))
    if options.tensor_format == "thd":
        bounds = inputs["cu_seqlens"] // options.cp_size
        sequence = xp.searchsorted(bounds[1:-1], token, side="right")
        step, length = token - bounds[sequence], bounds[sequence + 1] - bounds[sequence]
    else:
        indices = token // max(lead[1], 1), token % max(lead[1], 1)
        axis = options.tensor_format.index("s")
        step, sequence, length = indices[axis], indices[1 - axis], lead[axis]
    half = length // 2
    position = step + xp.where(step < half, options.cp_rank, 2 * options.cp_size - 2 - options.cp_rank) * half
    if "start_positions" in inputs:
        position = position + inputs["start_positions"][sequence]
    listed = (position >= 0) & (position < len(freqs))
    angles = xp.where(listed[:, None], freqs[xp.where(listed, position, 0)], math.nan)
    return xp.where((step < length)[:, None], angles, 0.0).reshape(*lead, 1, freqs.shape[1])


def _quarter_turn(xp: Arrays, x: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    half = x.shape[-1] // 2
    if interleaved:
        return xp.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    return xp.concatenate((-x[..., half:], x[..., :half]), -1)


def _rotate(xp: Arrays, options: Rope, name: str, x: Tensor, inputs: dict[str, Tensor], transposed: bool) -> Tensor:
    if (freqs := inputs.get(f"{name}_freqs")) is None:
        return x
    angles, rotary = _angles(xp, options, tuple(x.shape[:-2]), freqs, inputs), freqs.shape[1]
    wide = xp.astype(x[..., :rotary], "float32")
    if transposed:
        wide = wide * xp.cos(angles) - _quarter_turn(xp, wide * xp.sin(angles), options.interleaved)
    else:
        wide = wide * xp.cos(angles) + _quarter_turn(xp, wide, options.interleaved) * xp.sin(angles)
    return xp.concatenate((xp.astype(wide, xp.dtype_name(x)), x[..., rotary:]), -1)


def split(xp: Arrays, options: Rope, qkv: Tensor, **inputs: Tensor) -> dict[str, Any]:
    lead, outputs = qkv.shape[:-1], {}
    for name, part in options.parts.items():
        runs = qkv.reshape(*lead, part.heads // part.run, part.stride)
        x = runs[..., part.first : part.first + part.run * part.width].reshape(*lead, part.heads, part.width)
        outputs[name] = _rotate(xp, options, name, x, inputs, False)
    return outputs


def merge(xp: Arrays, options: Rope, **inputs: Tensor) -> dict[str, Any]:
    lead = inputs["q"].shape[:-2]
    runs = [
        _rotate(xp, options, name, inputs[name], inputs, True).reshape(*lead, p.heads // p.run, p.run * p.width)
        for name, p in options.parts.items()
    ]
    return {"qkv": xp.concatenate(runs, -1).reshape(*lead, options.packed_width)}


def merge_cast(xp: Arrays, options: MergeCast, **inputs: Tensor) -> dict[str, Any]:
    rope, dtype = options.rope, xp.dtype_name(inputs["q"])
    parts = {name: xp.astype(inputs.pop(name), "float32") for name in rope.parts}
    merged = merge(xp, rope, **parts, **{name: inputs.pop(name) for name in TABLES if name in inputs})["qkv"]
    return finish(xp, options.output, merged.reshape(-1, rope.packed_width), dtype, **inputs)
