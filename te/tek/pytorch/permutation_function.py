"""The two moves along a `row_id_map`, each as the other's gradient, for plain and quantized rows."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.launching import launch
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.storage import QuantizedTensorStorage, public_arrays
from tek_kernels.permute import PERMUTE, UNPERMUTE, Move

MOVES = {form: Move(form) for form in ("mask", "index")}
_MARKING = {form: Move(form, mark=True) for form in MOVES}


def movable(x: Any, name: str) -> Tensor:
    """x as a matrix. It stays quantized if each row's bytes and scales mean the same in another place."""
    if isinstance(x, QuantizedTensorStorage) and x._is_built_in() and "scale" in x._COPIES["row"] and x._has("row"):
        spec = x._spec()
        x = plain(x, name) if spec.swizzled or spec.square or x._maker_spec().square else x
    else:
        x = plain(x, name)
    if len(x.shape) != 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; accepted: [rows, hidden]")
    return x


def _permute_quantized(x: Any, move: Move, probs: Tensor | None, **route: Tensor | None) -> list[Tensor]:
    """The row copy alone: a column copy's blocks would be torn apart."""
    spec, arrays, (tokens, width) = x._spec(), x._arrays("row"), x.shape
    arrays["data"], *carried = launch(PERMUTE, move, x=arrays["data"], **route, probs=probs)
    shape = len(arrays["data"]), width
    if spec.block:
        scales = arrays["scale"].T if spec.scaling == "block" else arrays["scale"]
        (scales,) = launch(PERMUTE, move, x=scales[:tokens], **route)
        rows, cols = public_arrays(spec, shape, "row")["scale"].shape
        scales = scales.T if spec.scaling == "block" else scales
        arrays["scale"] = arrays_on(x.device).pad(scales[:rows, :cols], rows, cols).contiguous()
    else:
        arrays["scale"] = arrays["scale"].clone()
    if spec.row_scaled:
        arrays["amax"] = launch(PERMUTE, move, x=arrays["amax"][:tokens, None], **route)[0].view(-1)
    elif "amax" in arrays:
        arrays["amax"] = arrays["amax"].clone()
    values = dict.fromkeys(x._COPIES["col"].values()) | {x._COPIES["row"][name]: one for name, one in arrays.items()}
    fields = x.get_metadata() | {x._KEYWORDS.get(name, name[1:]): one for name, one in values.items()}
    result: Any = type(x)(shape, x.dtype, **fields) if isinstance(x, Tensor) else type(x)(**fields)
    result._shape = shape
    return [result, *carried]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor | None, row_id_map: Tensor, used: Tensor, offsets: Tensor | None, form: str
    ) -> tuple[Tensor, ...]:
        ctx.move = move = MOVES[form]
        ctx.save_for_backward(row_id_map, offsets)
        if isinstance(x, QuantizedTensorStorage):
            return tuple(_permute_quantized(x, move, probs, row_id_map=row_id_map, used=used, pad_offsets=offsets))
        return tuple(launch(PERMUTE, move, x=x, row_id_map=row_id_map, used=used, pad_offsets=offsets, probs=probs))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, dprobs: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (row_id_map, offsets), grad = ctx.saved_tensors, plain(grad, "the gradient")
        dprobs = dprobs if ctx.needs_input_grad[1] else None
        dx, *carried = launch(UNPERMUTE, ctx.move, x=grad, row_id_map=row_id_map, pad_offsets=offsets, probs=dprobs)
        return dx if ctx.needs_input_grad[0] else None, carried[0] if carried else None, None, None, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor | None, row_id_map: Tensor, used: Any, offsets: Tensor | None, form: str
    ) -> Tensor:
        ctx.move, kept = MOVES[form], x if ctx.needs_input_grad[1] else None
        move = _MARKING[form] if used is None and any(ctx.needs_input_grad) else ctx.move
        out, *marked = launch(UNPERMUTE, move, x=x, row_id_map=row_id_map, pad_offsets=offsets, weights=weights)
        ctx.save_for_backward(row_id_map, marked[0] if marked else used, offsets, weights, kept)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row_id_map, used, offsets, weights, rows = ctx.saved_tensors
        route = {"row_id_map": row_id_map, "used": used, "pad_offsets": offsets}
        if weights is None and isinstance(grad := movable(grad, "the gradient"), QuantizedTensorStorage):
            return _permute_quantized(grad, ctx.move, None, **route)[0], None, None, None, None, None
        dx, *dots = launch(PERMUTE, ctx.move, x=plain(grad, "the gradient"), **route, weights=weights, rows=rows)
        return dx, dots[0] if dots else None, None, None, None, None


#: (x, probs, row_id_map, used, pad_offsets, form) to the rows and, if there are probs, theirs.
permute = fast_apply(_Permute)
#: (x, weights, row_id_map, used or None, pad_offsets, form) to the tokens.
unpermute = fast_apply(_Unpermute)


def remember(row_id_map: Tensor, used: Tensor, offsets: Tensor | None) -> None:
    """The gradient of `unpermute` must know which rows a map fills. Finding that out again adds a tenth to its time."""
    if not row_id_map.is_inference():
        vars(row_id_map)["_filled"] = used, offsets, _versions(row_id_map, offsets)


def recall(row_id_map: Tensor, offsets: Tensor | None, rows: int) -> Tensor | None:
    """What `remember` was told, if it still holds. A CUDA graph may be replayed with another map in this memory."""
    if row_id_map.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    used, own, versions = vars(row_id_map).get("_filled", (None, None, None))
    alike = used is not None and own is offsets and used.shape[0] == rows
    return used if alike and versions == _versions(row_id_map, offsets) else None


def _versions(row_id_map: Tensor, offsets: Tensor | None) -> tuple[int, int]:
    return row_id_map._version, 0 if offsets is None else offsets._version
