"""Attention with its whole matrix of scores, as [batch, heads, queries, keys]. Packed sequences are a batch of one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.attention.inputs import alibi_slopes, padding_of
from tek.pytorch.attention.problem import Operands
from tek.pytorch.attention.settings import Settings
from tek.pytorch.onnx.functional import places, result_type
from tek.pytorch.onnx.rounding import power_below, to_fp8

_HIDDEN = torch.finfo(torch.float32).min


class _Side(NamedTuple):
    """The queries' or keys' sequence, position, sequence length and visibility. Each broadcasts to [batch, tokens]."""

    sequence: Tensor
    position: Tensor
    length: Tensor
    seen: Tensor


def _sides(settings: Settings, operands: Operands, given: Mapping[str, Any]) -> list[_Side]:
    offsets: list[Any] = [given.get(f"cu_seqlens_{side}") for side in ("q", "kv")]
    mask: Any = given.get("attention_mask")
    padded, sides = "padding" in settings.mask_type, []
    for index, (side, tokens, totals) in enumerate(zip(("q", "kv"), operands.tokens, offsets, strict=True)):
        position, hidden = torch.arange(tokens, device=operands.device)[None], None
        sequence, length = position * 0, position[:, -1:] + 1
        if operands.layout == "thd":
            bounds = given.get(f"cu_seqlens_{side}_padded")
            sequence, position = (x[None] for x in places(tokens, totals if bounds is None else bounds))
            length = (totals[1:] - totals[:-1])[sequence]
        elif padded and all(x is not None for x in offsets):
            length = (totals[1:] - totals[:-1])[:, None]
        elif padded:
            length = padding_of(operands, mask)[0][f"lengths_{side}"][:, None]
            hidden = (mask[index] if isinstance(mask, tuple | list) else mask)[:, 0, 0]
        sides.append(_Side(sequence, position, length, position < length if hidden is None else ~hidden))
    return sides


def _bias(settings: Settings, given: Mapping[str, Any], ahead: Tensor, heads: int) -> Any:
    options, packed = settings.options, settings.options.q_format == "thd"
    if settings.bias_type == "no_bias":
        return 0.0
    if packed and (settings.bias_type != "alibi" or getattr(given.get("alibi_slopes"), "ndim", 1) > 1):
        raise NotImplementedError("packed sequences have a bias; accepted in onnx_export: none, or ALiBi by head")
    if settings.bias_type != "alibi":
        return given["core_attention_bias"].float() * (options.scale if options.pre_scale_bias else 1.0)
    slopes = given.get("alibi_slopes")
    slopes = torch.tensor(alibi_slopes(heads), device=ahead.device) if slopes is None else slopes.float()
    return -slopes[..., None, None] * ahead.abs()


def _rows_to_fp8(x: Tensor) -> Tensor:
    step = power_below(x.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)) / 128
    return to_fp8(x / step) * step


def _scores(settings: Settings, operands: Operands, q: Tensor, k: Tensor, given: Any) -> tuple[Tensor, Tensor]:
    """The scores, and which of them count."""
    options, (rows, columns) = settings.options, _sides(settings, operands, given)
    rows, columns = _Side(*(x[:, None, :, None] for x in rows)), _Side(*(x[:, None, None] for x in columns))
    ahead = columns.position - rows.position - (columns.length - rows.length if options.bottom_right else 0)
    seen = rows.seen & columns.seen & (rows.sequence == columns.sequence)
    for limit, distance in zip(options.window, (-ahead, ahead), strict=True):
        seen = seen & (distance <= limit) if limit >= 0 else seen
    beside_causal = settings.mask_type.startswith("causal") and operands.layout != "thd"
    mask = given.get("attention_mask")
    if settings.mask_type == "arbitrary" or (mask is not None and beside_causal and operands.dtype is torch.float32):
        seen = seen & ~mask
    scores = q @ k.mT * options.scale_for(q.shape[-1]) + _bias(settings, given, ahead, q.shape[1])
    return torch.where(seen, scores, _HIDDEN), seen


def attend(settings: Settings, layers: Any, sink: Tensor | None, given: Mapping[str, Any]) -> Any:
    """What `DotProductAttention` returns. `given` holds the arguments of its `forward`, by name."""
    for name in ("inference_params", "score_mod", "fp8_output"):
        if given.get(name):
            raise NotImplementedError(f"{name} is given; accepted in onnx_export: its default")
    options, first, dtype = settings.options, layers[0], result_type(layers[0], layers[0].dtype)
    layout = options.q_format
    operands = Operands(layout, tuple(x.shape for x in layers), (), dtype, first.device)
    axes = (1, 2, 0, 3) if layout == "sbhd" else (0, 2, 1, 3)
    q, k, v = ((x[None] if layout == "thd" else x).float().permute(axes) for x in layers)
    if options.fp8:
        q, k, v = map(_rows_to_fp8, (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    scores, seen = _scores(settings, operands, q, k, given)
    if sink is None:
        weights = scores.softmax(-1)
    else:
        column = sink.float()[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat((scores, column), -1).softmax(-1)[..., :-1]
    weights = torch.where(seen, weights, 0.0)  # a query that sees no key gives zeros
    out = (torch.nn.functional.dropout(weights, options.dropout) if options.dropout else weights) @ v
    out = out.permute((2, 0, 1, 3) if layout == "sbhd" else axes).reshape(operands.out_shape).to(dtype)
    return (out, scores.amax((0, 2, 3)).to(dtype)) if options.max_logit else out
