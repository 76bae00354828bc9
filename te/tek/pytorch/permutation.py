"""Sort tokens by expert, and bring the experts' results back."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.launching import launch
from tek.pytorch.permutation_function import MOVES, movable, permute, recall, remember, unpermute
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import Result, compilable
from tek_kernels.permute import CHUNK_MAP, INDEX_MAP, MASK_MAP, Layout

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_INTEGERS = torch.int32, torch.int64
_MASK_TYPES = torch.bool, torch.uint8, *_INTEGERS
_is_compiling = torch.compiler.is_dynamo_compiling
_layout = functools.lru_cache(maxsize=256)(Layout)


def _check_form(map_type: str) -> None:
    if map_type not in MOVES:
        raise ValueError(f"map_type is {map_type!r}; accepted: {', '.join(MOVES)}")


def _integers(x: Tensor, name: str) -> Tensor:
    if x.dtype in _INTEGERS:
        return x
    if x.is_floating_point() or x.is_complex() or x.dtype is torch.bool:
        raise TypeError(f"{name} has type {x.dtype}; accepted: an integer type")
    return x.int()


def _weights(probs: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    if (probs := plain(probs, name)).shape != shape or not probs.is_floating_point():
        raise ValueError(f"{name} is {probs.dtype} {tuple(probs.shape)}; accepted: floating point {tuple(shape)}")
    return probs.float() if probs.dtype is torch.float64 else probs


def _carried(x: Tensor, probs: Tensor | None, shape: Sequence[int], *route: Any) -> tuple[Tensor, Tensor | None]:
    if probs is None:
        return permute(x, None, *route)[0], None
    weights = _weights(probs, "probs", shape)
    out, moved = permute(x, weights if weights.dim() == 2 else weights[:, None], *route)
    return out, moved.double() if probs.dtype is torch.float64 else moved


def _routing(inp: Any, routing_map: Tensor) -> Tensor:
    if not hasattr(inp, "shape"):
        raise TypeError(f"inp is a {type(inp).__name__}; accepted: a torch.Tensor")
    if (routing := plain(routing_map, "routing_map")).dim() != 2 or routing.shape[:1] != inp.shape[:1]:
        shapes = f"routing_map has shape {tuple(routing.shape)}, and inp {tuple(inp.shape)}"
        raise ValueError(f"{shapes}; accepted: matrices with a row for each token")
    return routing


def _permuted(inp: Tensor, probs: Tensor | None, routing: Tensor, rows: int, align: int, form: str) -> Any:
    tokens, slots = routing.shape
    shape = (tokens, 2 * slots + 1) if form == "mask" else (tokens * slots,)
    return (
        Result((rows, inp.shape[-1]), inp.dtype, frees_input=True),
        None if probs is None else Result((rows,), probs.dtype),
        Result(shape, torch.int32, smooth=False, saved=True),
        Result((slots,), torch.int64, smooth=False, saved=True) if align else None,
    )


@compilable(_permuted)
def _permute(inp: Tensor, probs: Tensor | None, routing: Tensor, rows: int, align: int, form: str) -> Any:
    x, layout, offsets = movable(inp, "inp"), _layout(rows, align or 1, align > 0), None
    if form == "index":
        row_id_map, used = launch(INDEX_MAP, layout, routing=_integers(routing, "routing_map"))
        remember(flat := row_id_map.view(-1), used, None)
        return permute(x, None, row_id_map, used, None, form)[0], None, flat, None
    routing = routing if routing.dtype in _MASK_TYPES else routing != 0
    row_id_map, used, *counted = launch(MASK_MAP, layout, routing=routing)
    if align:
        offsets = counted[1].long()
    remember(row_id_map, used, offsets)
    return *_carried(x, probs, routing.shape, row_id_map, used, offsets, form), row_id_map, offsets


def _read(count: Tensor) -> int:
    """A size that is in a tensor. Under `torch.compile` it is symbolic."""
    rows: Any = count.item()
    torch._check(rows >= 0, lambda: "the number of rows is negative; accepted: counts of 0 or more")
    return rows


def _rows(num_out_tokens: int | Tensor | None, routing: Tensor, form: str) -> int:
    if isinstance(num_out_tokens, Tensor):
        return _read(num_out_tokens.long())
    if num_out_tokens is not None and num_out_tokens != -1 and (num_out_tokens != 0 or form == "mask"):
        return num_out_tokens
    return routing.numel() if form == "index" else _read(torch.count_nonzero(routing))


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """`num_out_tokens` rows that hold each expert's tokens in turn, and the `row_id_map` that `moe_unpermute` takes.

    `routing_map` is a "mask" [tokens, experts], or an "index" [tokens, k] of experts in which -1 is a dropped route.
    Routes beyond `num_out_tokens` are dropped, and rows beyond the routes are zeros. -1, or 0 for an index, stands for
    all routes, which in a mask must be counted on the host. `max_token_num` is ignored.
    """
    _check_form(map_type)
    routing = _routing(inp, routing_map)
    out, _, row_id_map, _ = _permute(inp, None, routing, _rows(num_out_tokens, routing, map_type), 0, map_type)
    return out, row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask: the rows, each one's entry of `probs` [tokens, experts], and the `row_id_map`."""
    routing = _routing(inp, routing_map)
    return _permute(inp, probs, routing, _rows(num_out_tokens, routing, "mask"), 0, "mask")[:3]


def _rounded_up(counts: Tensor, step: int) -> Tensor:
    return (counts.long() + (step - 1)) // step * step


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with zeros that fill each expert's rows to a multiple of `align_size`.

    Also gives the `pad_offsets` that `moe_unpermute` needs, or None if nothing is padded, and the padded counts.
    `tokens_per_expert` decides the result's size, and so is read on the host: keep it on the CPU not to wait.
    """
    routing, counts = _routing(inp, routing_map), torch.as_tensor(tokens_per_expert)
    if counts.shape != routing.shape[1:]:
        raise ValueError(f"tokens_per_expert has shape {tuple(counts.shape)}; accepted: {tuple(routing.shape[1:])}")
    if align_size < 1:
        raise ValueError(f"align_size is {align_size}; accepted: 1 or more")
    padded = _rounded_up(counts, align_size)
    if _is_compiling():
        rows, align = _read(padded.sum()), align_size
    else:
        rows, routes = torch.stack([padded, counts.long()]).sum(1).tolist()
        align = align_size if rows != routes else 0
    out, moved, row_id_map, offsets = _permute(inp, probs, routing, rows, align, "mask")
    if padded.device != routing.device:  # a CUDA graph could not capture a copy from the host
        padded = _rounded_up(torch.count_nonzero(routing, 0), align_size)
    return out, moved, row_id_map, offsets, padded


def _tokens(row_id_map: Tensor, weights: Tensor | None, shape: Sequence[int] | None, form: str) -> int:
    """An index map does not say how many routes a token has. If nothing else does, each is a token of its own."""
    if form == "index" and weights is not None and weights.dim():
        return weights.shape[0]
    return math.prod(shape[:-1]) if form == "index" and shape is not None else row_id_map.shape[0]


@compilable(lambda inp, row_id_map, weights, offsets, tokens, form: Result((tokens, inp.shape[-1]), inp.dtype))
def _unpermute(
    inp: Tensor, row_id_map: Tensor, weights: Tensor | None, offsets: Tensor | None, tokens: int, form: str
) -> Tensor:
    x = movable(plain(inp, "inp"), "inp")
    used = recall(row_id_map, offsets, x.shape[0])
    if form == "index":
        if row_id_map.dim() != 1 or (len(row_id_map) % tokens if tokens else len(row_id_map)):
            raise ValueError(f"row_id_map has shape {tuple(row_id_map.shape)}; accepted: [{tokens} tokens x routes]")
        slots = len(row_id_map) // tokens if tokens else 1 if weights is None else weights.shape[-1]
        row_id_map = row_id_map.view(slots, tokens)
    elif row_id_map.dim() != 2:
        raise ValueError(f"row_id_map has shape {tuple(row_id_map.shape)}; accepted for a mask: a matrix")
    if weights is not None:
        weights = _weights(weights, "merging_probs", MOVES[form].sizes(row_id_map.shape))
    return unpermute(x, weights, row_id_map, used, offsets, form)


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """The sum of each token's rows, each times its entry of `merging_probs`, which is shaped like the `routing_map`.

    A token with no row gets zeros. `probs` is the old name of `merging_probs`.
    """
    _check_form(map_type)
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("both merging_probs and probs are given; accepted: merging_probs alone")
        if not _is_compiling():  # a warning would break the graph
            warnings.warn("probs is deprecated: use merging_probs", FutureWarning, stacklevel=2)
        merging_probs = probs
    if pad_offsets is not None and map_type == "index":
        raise ValueError("pad_offsets is given with an index map; accepted: None")
    row_id_map = plain(row_id_map, "row_id_map")
    tokens = _tokens(row_id_map, merging_probs, restore_shape, map_type)
    if restore_shape is not None and (math.prod(restore_shape[:-1]), restore_shape[-1]) != (tokens, inp.shape[-1]):
        raise ValueError(f"restore_shape is {tuple(restore_shape)}; accepted: {(tokens, inp.shape[-1])}")
    out = _unpermute(inp, row_id_map, merging_probs, pad_offsets, tokens, map_type)
    return out if restore_shape is None or len(restore_shape) == 2 else out.view(restore_shape)


def _sorted(inp: Tensor, probs: Tensor | None, *_: Tensor) -> tuple[Result, Result | None]:
    return Result(inp.shape, inp.dtype, frees_input=True), None if probs is None else Result(probs.shape, probs.dtype)


@compilable(_sorted)
def _sort_chunks(inp: Tensor, probs: Tensor | None, sizes: Tensor, order: Tensor) -> tuple[Tensor, Any]:
    x = movable(inp, "inp")
    if sizes.dim() != 1 or order.shape != sizes.shape:
        shapes = f"split_sizes has shape {tuple(sizes.shape)}, and sorted_index {tuple(order.shape)}"
        raise ValueError(f"{shapes}; accepted: two vectors with an entry for each chunk")
    sizes = _integers(sizes, "split_sizes").to(x.device, non_blocking=x.device.type == "cuda")
    order = _integers(order, "sorted_index").to(x.device, non_blocking=x.device.type == "cuda")
    row_id_map, used = launch(CHUNK_MAP, Layout(x.shape[0]), sizes=sizes, order=order)
    return _carried(x, probs, x.shape[:1], row_id_map, used, None, "index")


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cut the rows into chunks of `split_sizes`, and put chunk `sorted_index[j]` in place j. Any rest is zeros."""
    return _sort_chunks(inp, None, torch.as_tensor(split_sizes), torch.as_tensor(sorted_index))[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` for the rows, and for `probs` [rows]."""
    return _sort_chunks(inp, probs, torch.as_tensor(split_sizes), torch.as_tensor(sorted_index))
