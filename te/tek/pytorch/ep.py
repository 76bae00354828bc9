"""Expert parallelism: each rank holds some experts, and tokens travel to them by all-to-all."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.common.scheme import resolve
from tek.pytorch.constants import DType
from tek.pytorch.device import resolve_device
from tek.pytorch.ep_function import Combine, Dispatch
from tek.pytorch.ep_memory import is_symm_backed, symm_mem_alloc
from tek.pytorch.ep_routes import Routes, Sizes
from tek.pytorch.handle import Addressable
from tek.pytorch.module.checks import size
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer
from tek.pytorch.traced import UNTRACED, Result, compilable
from tek_kernels.router import MAX_EXPERTS

__all__ = [
    "EpBuffer",
    "ep_bootstrap",
    "ep_combine",
    "ep_dispatch",
    "ep_finalize",
    "is_ep_bootstrapped",
    "is_symm_backed",
    "symm_mem_alloc",
]


class _Settings(NamedTuple):
    num_experts: int
    max_tokens_per_rank: int
    hidden_dim: int
    num_topk: int
    recv_capacity_per_rank: int | None
    drop_on_overflow: bool
    max_token_dtype: torch.dtype


class _Context(NamedTuple):
    group: Any
    settings: _Settings


_context: _Context | None = None
#: Megatron reads this where `is_ep_bootstrapped` is missing.
_BOOTSTRAPPED = False


def _capacity(rows: int | None) -> int | None:
    return None if rows is None else size("recv_capacity_per_rank", rows)


def _float_type(name: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
    return dtype


def ep_bootstrap(
    ep_group: Any,
    num_experts: int,
    max_tokens_per_rank: int,
    hidden_dim: int,
    num_topk: int,
    recv_capacity_per_rank: int | None = None,
    max_num_sms: int = 0,
    zero_copy: bool = False,
    drop_on_overflow: bool = False,
    max_token_dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Set this process up for expert parallelism. Every rank of `ep_group` calls it, with the same arguments.

    Rank r holds the r-th share of the experts. With `recv_capacity_per_rank` a dispatch gives that many rows, and reads
    nothing back from the device; more are an error, or with `drop_on_overflow` are dropped. Without, it gives as many
    as arrive. The other sizes bound those of an `EpBuffer`. `max_num_sms` and `zero_copy` are ignored.
    """
    global _context, _BOOTSTRAPPED
    if _context is not None:
        raise RuntimeError("ep_bootstrap has been called already; accepted: one call, or another after ep_finalize")
    group = comm.resolved(ep_group)
    settings = _Settings(
        size("num_experts", num_experts, MAX_EXPERTS * group.size()),
        size("max_tokens_per_rank", max_tokens_per_rank),
        size("hidden_dim", hidden_dim),
        size("num_topk", num_topk, MAX_EXPERTS),
        _capacity(recv_capacity_per_rank),
        bool(drop_on_overflow),
        _float_type("max_token_dtype", max_token_dtype),
    )
    agree(group, "ep_bootstrap", **settings._asdict())
    if num_experts % group.size():
        raise ValueError(f"num_experts is {num_experts}; accepted: a multiple of the group's {group.size()} ranks")
    if drop_on_overflow and recv_capacity_per_rank is None:
        raise ValueError("drop_on_overflow is True with no recv_capacity_per_rank; accepted: False, or a capacity")
    _context, _BOOTSTRAPPED = _Context(group, settings), True


def is_ep_bootstrapped() -> bool:
    return _context is not None


def ep_finalize() -> None:
    """Let go of the group. It sends nothing, and may be repeated."""
    global _context, _BOOTSTRAPPED
    _context, _BOOTSTRAPPED = None, False


def _quantizer(name: str, recipe: Recipe | None, role: str, width: int) -> MXFP8Quantizer | None:
    if recipe is None:
        return None
    if not isinstance(recipe, Recipe) or not recipe.mxfp8():
        raise ValueError(f"{name} is a {type(recipe).__name__}; accepted: None or MXFP8BlockScaling")
    if width % 32:
        raise ValueError(f"hidden_dim is {width}; accepted with {name}: a multiple of 32")
    wide = getattr(resolve(recipe), role).fmt == "e5m2"
    return MXFP8Quantizer(DType.kFloat8E5M2 if wide else DType.kFloat8E4M3, columnwise=False)


class EpBuffer(Addressable):
    """The routes of one layer's dispatch, kept for its combination. Batches that are under way at once each need one.

    Each expert's rows are padded with zeros to a multiple of `alignment`. The recipes send the tokens, and the gradient
    of the combination, as MXFP8.
    """

    def __init__(
        self,
        top_k: int,
        max_tokens_per_rank: int,
        hidden_dim: int,
        num_local_experts: int,
        recv_capacity_per_rank: int | None = None,
        alignment: int = 0,
        payload_dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        dispatch_fwd_quant_recipe: Recipe | None = None,
        combine_bwd_quant_recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.top_k, self.hidden_dim = size("top_k", top_k, MAX_EXPERTS), size("hidden_dim", hidden_dim)
        self.max_tokens_per_rank = size("max_tokens_per_rank", max_tokens_per_rank)
        self.num_local_experts = size("num_local_experts", num_local_experts, MAX_EXPERTS)
        if recv_capacity_per_rank is None and _context is not None:
            recv_capacity_per_rank = _context.settings.recv_capacity_per_rank
        self.recv_capacity_per_rank = _capacity(recv_capacity_per_rank)
        self.alignment = 0 if alignment == 0 else size("alignment", alignment, 2**16)
        self.payload_dtype = _float_type("payload_dtype", payload_dtype)
        self.dispatch_fwd_quant_recipe = dispatch_fwd_quant_recipe
        self.combine_bwd_quant_recipe = combine_bwd_quant_recipe
        self._forward = _quantizer("dispatch_fwd_quant_recipe", dispatch_fwd_quant_recipe, "x", hidden_dim)
        self._backward = _quantizer("combine_bwd_quant_recipe", combine_bwd_quant_recipe, "grad", hidden_dim)
        self._empty = torch.empty(0, dtype=torch.int64, device=resolve_device(device))
        self.device = self._empty.device
        self._routes: Routes | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Routes hold a process group, which cannot be copied."""
        return super().__getstate__() | {"_routes": None}

    @property
    def tokens_per_expert(self) -> Tensor:
        """How many rows each local expert got in the last dispatch, with their padding."""
        return _tally(self, self._empty, "counts", self.num_local_experts)

    @property
    def total_recv_tokens(self) -> Tensor:
        """How many rows this rank would have needed in the last dispatch to drop none."""
        return _tally(self, self._empty, "needed", 1)

    @property
    def eager(self) -> bool:
        """Whether a dispatch gives just the rows that arrive."""
        return self.recv_capacity_per_rank is None

    def _sizes(self, context: _Context) -> Sizes:
        settings, local = context.settings, context.settings.num_experts // context.group.size()
        for name, value, most in (
            ("top_k", self.top_k, settings.num_topk),
            ("max_tokens_per_rank", self.max_tokens_per_rank, settings.max_tokens_per_rank),
            ("hidden_dim", self.hidden_dim, settings.hidden_dim),
            ("payload_dtype's size", self.payload_dtype.itemsize, settings.max_token_dtype.itemsize),
        ):
            if value > most:
                raise ValueError(f"the buffer's {name} is {value}; accepted: up to ep_bootstrap's, {most}")
        if self.num_local_experts != local:
            raise ValueError(f"the buffer's num_local_experts is {self.num_local_experts}; accepted: {local}")
        capacity, alignment = self.recv_capacity_per_rank, self.alignment or 1
        return Sizes(local, self.max_tokens_per_rank, capacity, alignment, settings.drop_on_overflow)

    def _matrix(self, name: str, x: Tensor, width: int, rows: int | None = None) -> Tensor:
        x = plain(x, name)
        count = math.prod(x.shape[:-1])
        if x.dim() < 2 or x.shape[-1] != width or rows not in (None, count) or x.device != self.device:
            wanted = f"[{'tokens' if rows is None else rows}, {width}] on {self.device}"
            raise ValueError(f"{name} has shape {tuple(x.shape)} on {x.device}; accepted: {wanted}")
        return x.flatten(0, -2)

    def _destination(self, name: str, x: Tensor | None, dtype: torch.dtype, *shape: int | None) -> Tensor | None:
        if x is not None and self.eager:
            raise ValueError(f"{name} is given with no recv_capacity_per_rank; accepted: None")
        if x is not None and (x.shape, x.dtype, x.device) != (shape, dtype, self.device):
            wanted = f"{dtype} {shape} on {self.device}"
            raise ValueError(f"{name} is {x.dtype} {tuple(x.shape)} on {x.device}; accepted: {wanted}")
        return x


@compilable(lambda buffer, like, name, length: Result((length,), like.dtype, smooth=False))
def _tally(buffer: EpBuffer, like: Tensor, name: str, length: int) -> Tensor:
    """An op, since a compiled graph would read a plain attribute before it ran the dispatch that sets it."""
    return like.new_zeros(length) if buffer._routes is None else getattr(buffer._routes, name).clone()


def _current(buffer: EpBuffer) -> _Context:
    if not isinstance(buffer, EpBuffer):
        raise TypeError(f"buffer is a {type(buffer).__name__}; accepted: an EpBuffer")
    if _context is None:
        raise RuntimeError("expert parallelism is not set up; accepted: a call after ep_bootstrap")
    return _context


def _differentiated(*tensors: Tensor) -> bool:
    """The backward pass is a collective too, so every rank must have one, or none."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _dispatched(buffer: EpBuffer, tokens: Any, ids: Any, weights: Any, recv_tokens: Any, recv_topk_weights: Any) -> Any:
    if buffer.eager or buffer._forward or recv_tokens is not None or recv_topk_weights is not None:
        return UNTRACED
    rows, counts = buffer.recv_capacity_per_rank, Result((buffer.num_local_experts,), torch.int64, smooth=False)
    return Result((rows, buffer.hidden_dim), buffer.payload_dtype), Result((rows,), torch.float32), counts


@compilable(_dispatched)
def _dispatch(
    buffer: EpBuffer, tokens: Tensor, ids: Tensor, weights: Tensor, recv_tokens: Any, recv_topk_weights: Any
) -> tuple[Tensor, Tensor, Tensor]:
    sizes = buffer._sizes(context := _current(buffer))
    x, dtype = buffer._matrix("tokens", tokens, buffer.hidden_dim), buffer.payload_dtype
    if x.dtype != dtype or len(x) > sizes.max_tokens:
        raise ValueError(f"tokens is {len(x)} rows of {x.dtype}; accepted: up to {sizes.max_tokens} of {dtype}")
    ids = buffer._matrix("topk_idx", ids, buffer.top_k, len(x))
    weights = buffer._matrix("topk_weights", weights, buffer.top_k, len(x))
    if ids.dtype not in (torch.int16, torch.int32, torch.int64):
        raise TypeError(f"topk_idx has type {ids.dtype}; accepted: int16, int32, int64")
    _float_type("topk_weights' type", weights.dtype)
    outs = (
        None if buffer._forward else buffer._destination("recv_tokens", recv_tokens, dtype, sizes.capacity, x.shape[1]),
        buffer._destination("recv_topk_weights", recv_topk_weights, torch.float32, sizes.capacity),
    )
    facts = {"top_k": buffer.top_k, "hidden_dim": x.shape[1], "payload": buffer._forward and buffer._forward.dtype}
    agree(context.group, "ep_dispatch", **facts, **sizes._asdict(), dtype=dtype, needs_grad=_differentiated(x, weights))
    buffer._routes = routes = Routes(context.group, sizes, ids)
    return *Dispatch.apply(x, weights.float(), routes, buffer._forward, outs), routes.counts


def ep_dispatch(
    buffer: EpBuffer,
    tokens: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    *,
    recv_tokens: Tensor | None = None,
    recv_topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of this rank's experts, the FP32 weight of each, and how many each expert has.

    `topk_idx` and `topk_weights` are [tokens, top_k]; an index that names no expert, such as -1, is dropped. An
    expert's rows are in the order of the ranks and then of their tokens, and unused rows are zeros. With a recipe they
    are a `GroupedTensor`. The results are written to `recv_tokens`, unless quantized, and `recv_topk_weights`.
    """
    return _dispatch(buffer, tokens, topk_idx, topk_weights, recv_tokens, recv_topk_weights)


def _combined(buffer: EpBuffer, rows: Tensor, count: int, grad_out: Tensor | None) -> Result | str:
    return UNTRACED if buffer._backward or grad_out is not None else Result((count, buffer.hidden_dim), rows.dtype)


@compilable(_combined)
def _combine(buffer: EpBuffer, rows: Tensor, count: int, grad_out: Tensor | None) -> Tensor:
    context, routes, quantizer = _current(buffer), buffer._routes, buffer._backward
    if routes is None or routes.group is not context.group:
        raise RuntimeError("the buffer holds no routes; accepted: one that ep_dispatch has been called with")
    rows = buffer._matrix("expert_out", rows, buffer.hidden_dim, routes.rows)
    dtype = _float_type("expert_out's type", rows.dtype)
    if not routes.tokens <= count <= buffer.max_tokens_per_rank:
        most = buffer.max_tokens_per_rank
        raise ValueError(f"num_local_tokens is {count}; accepted: from the {routes.tokens} dispatched to {most}")
    out = None if quantizer else buffer._destination("grad_out", grad_out, dtype, *rows.shape)
    facts = {"hidden_dim": rows.shape[1], "dtype": dtype, "payload": quantizer and quantizer.dtype}
    agree(context.group, "ep_combine", **facts, needs_grad=_differentiated(rows))
    y = Combine.apply(rows, routes, quantizer, (out,))
    return y if count == len(y) else torch.nn.functional.pad(y, (0, 0, 0, count - len(y)))


def ep_combine(
    buffer: EpBuffer, expert_out: Tensor, *, num_local_tokens: int | None = None, grad_out: Tensor | None = None
) -> Tensor:
    """The unweighted sum of each token's rows of `expert_out`, on the rank that it came from.

    The result has `num_local_tokens` rows, by default `max_tokens_per_rank`, with zeros after the tokens. The gradient
    of `expert_out` is a `GroupedTensor` if the buffer has a recipe for it, and otherwise is copied to `grad_out`.
    """
    count = buffer.max_tokens_per_rank if num_local_tokens is None else num_local_tokens
    return _combine(buffer, expert_out, count, grad_out)
