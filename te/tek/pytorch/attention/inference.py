"""`InferenceParams`: the keys and values of earlier steps, kept for generation."""

import itertools
import numbers
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tek.pytorch.attention.settings import LAYOUTS, check_count
from tek.pytorch.device import resolve_device
from tek.pytorch.handle import Addressable
from tek.pytorch.mode import untraced
from tek.pytorch.module import checks
from tek.pytorch.tensor.base import FLOAT_TYPES, plain


class Tables(NamedTuple):
    """A step's bookkeeping, for `max_batch_size` sequences. Steps overwrite it in place, as CUDA graphs need."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    before: Tensor  # the tokens that each sequence had before this step
    page_table: Tensor


class InferenceParams(Addressable):
    """A KV cache for every layer of a model. Call `pre_step` before each forward pass.

    A contiguous cache is a paged one whose pages are `max_sequence_length` long. So a sequence stays where it is when
    others leave, and nothing is ever moved. A layer's cache is on the device of the first keys that it gets.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
    ) -> None:
        super().__init__()
        if custom_cache_manager is not None:
            raise NotImplementedError(f"custom_cache_manager is {custom_cache_manager!r}; accepted: None")
        if dtype not in FLOAT_TYPES:
            raise TypeError(f"dtype is {dtype!r}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
        self.max_batch_size = check_count("max_batch_size", max_batch_size)
        self.max_sequence_length = check_count("max_sequence_length", max_sequence_length)
        self.num_heads_kv = check_count("num_heads_kv", num_heads_kv)
        self.head_dim_k = check_count("head_dim_k", head_dim_k)
        self.head_dim_v = check_count("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v)
        self.dtype, self.is_paged = dtype, bool(is_paged)
        self.page_size = check_count("page_size", page_size) if is_paged else self.max_sequence_length
        self.total_num_pages = check_count("total_num_pages", total_num_pages) if is_paged else self.max_batch_size
        self.max_ctx_len = None if max_ctx_len is None else check_count("max_ctx_len", max_ctx_len)
        self.input_qkv_format = checks.choice("qkv_format", qkv_format, LAYOUTS)
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._device = resolve_device(None)
        self._tables: dict[torch.device, tuple[Tensor, Tables]] = {}
        self._width = -(-self.max_sequence_length // self.page_size)
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """Pickling would part the tables' views from their memory, so a copy makes them anew."""
        return {**super().__getstate__(), "_tables": {}, "_rows": {}}

    def __repr__(self) -> str:
        paging = f", total_num_pages={self.total_num_pages}, page_size={self.page_size}" if self.is_paged else ""
        return (
            f"InferenceParams(max_batch_size={self.max_batch_size}, max_sequence_length={self.max_sequence_length}, "
            f"num_heads_kv={self.num_heads_kv}, head_dim_k={self.head_dim_k}, head_dim_v={self.head_dim_v}, "
            f"dtype={self.dtype}, is_paged={self.is_paged}{paging})"
        )

    def reset(self) -> None:
        """Forget every sequence, and keep the memory."""
        self.sequences: OrderedDict[int, int] = OrderedDict()
        self._pages: dict[int, list[int]] = {}
        self._free = list(reversed(range(self.total_num_pages)))
        self.pre_step({})

    @untraced
    def allocate_memory(self, layer_number: int) -> None:
        """Create a layer's cache, unless it has one."""
        if layer_number not in self.cache:
            # One more row takes the writes of padding, so that no step has to pick out its real tokens.
            shape = self.total_num_pages * self.page_size + 1, self.num_heads_kv
            with torch.inference_mode(False):
                k, v = (
                    torch.zeros(*shape, width, dtype=self.dtype, device=self._device)
                    for width in (self.head_dim_k, self.head_dim_v)
                )
            self.cache[layer_number] = k, v

    def _lengths_after(self, step_dict: Mapping[int, int]) -> OrderedDict[int, int]:
        counts = step_dict.values() if isinstance(step_dict, Mapping) else [None]
        if not all(isinstance(count, numbers.Integral) and count >= 0 for count in counts):
            raise ValueError(f"step_dict is {step_dict!r}; accepted: a dict of sequence ids to numbers of new tokens")
        if len(step_dict) > self.max_batch_size:
            raise ValueError(f"step_dict has {len(step_dict)} sequences; accepted: up to {self.max_batch_size}")
        lengths = OrderedDict((key, self.sequences.get(key, 0) + int(count)) for key, count in step_dict.items())
        if (longest := max(lengths.values(), default=0)) > self.max_sequence_length:
            limit = f"max_sequence_length, {self.max_sequence_length}"
            raise ValueError(f"step_dict makes a sequence {longest} tokens long; accepted: up to {limit}")
        if (pages := sum(-(-length // self.page_size) for length in lengths.values())) > self.total_num_pages:
            raise ValueError(f"step_dict needs {pages} pages; accepted: up to total_num_pages, {self.total_num_pages}")
        return lengths

    @untraced
    def pre_step(self, step_dict: Mapping[int, int]) -> None:
        """Give each sequence's id and its number of new tokens, in the batch's order. Any other sequence has ended."""
        lengths = self._lengths_after(step_dict)
        self.sequences_pre_step = OrderedDict((key, self.sequences.get(key, 0)) for key in lengths)
        self.sequences, self.batch_size, self._new = lengths, len(lengths), [int(n) for n in step_dict.values()]
        for key in [key for key in self._pages if key not in lengths]:
            self._free += self._pages.pop(key)
        table = np.zeros((self.max_batch_size, self._width), np.int32)
        for row, (key, length) in enumerate(lengths.items()):
            pages = self._pages.setdefault(key, [])
            while len(pages) * self.page_size < length:
                pages.append(self._free.pop())
            table[row, : len(pages)] = pages
        absent = [0] * (self.max_batch_size - self.batch_size)
        totals = (itertools.accumulate([0, *counts, *absent]) for counts in (self._new, lengths.values()))
        head = np.array([*itertools.chain(*totals), *self.sequences_pre_step.values(), *absent], np.int32)
        self._numbers = torch.from_numpy(np.concatenate([head, table.ravel()]))
        self._rows: dict[tuple[Any, ...], Tensor] = {}
        for memory, _ in self._tables.values():
            memory.copy_(self._numbers, non_blocking=True)

    @untraced
    def tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            with torch.inference_mode(False):
                memory, count = self._numbers.to(device, copy=True), self.max_batch_size
                *vectors, pages = memory.split([count + 1, count + 1, count, count * self._width])
                self._tables[device] = memory, Tables._make([*vectors, pages.view(count, self._width)])
        return self._tables[device][1]

    def get_seqlens_pre_step(self) -> Tensor:
        """int32 [max_batch_size]: each sequence's length before this step, which is its first new token's position."""
        return self.tables(self._device).before

    def _check_new(self, k: Tensor, v: Tensor, layout: str) -> None:
        checks.choice("qkv_format", layout, LAYOUTS)
        for name, x, width in (("keys", k, self.head_dim_k), ("values", v, self.head_dim_v)):
            wanted = (*k.shape[: len(layout) - 2], self.num_heads_kv, width)
            if x.shape != wanted or x.dtype != self.dtype or x.device != k.device:
                found = f"{x.dtype}{list(x.shape)} on {x.device}"
                raise ValueError(f"the new {name} are {found}; accepted: {self.dtype}{list(wanted)} on {k.device}")
        if not self.batch_size:
            raise ValueError("inference_params has no sequences; accepted: a call of pre_step before each step")
        if layout == "thd":
            fits = len(k) >= sum(self._new)
        else:
            batch, length = k.shape[layout.index("b")], k.shape[layout.index("s")]
            fits = self.batch_size <= batch <= self.max_batch_size and length >= max(self._new)
        if not fits:
            wanted_room = f"room for pre_step's new tokens {self._new}, in up to {self.max_batch_size} sequences"
            raise ValueError(f"the new keys have the {layout} shape {list(k.shape)}; accepted: {wanted_room}")

    def _rows_of(self, sizes: tuple[int, ...], layout: str, device: torch.device) -> Tensor:
        """The cache's row for each new token."""
        cu, _, before, pages = self.tables(device)
        if layout == "thd":
            token = torch.arange(sizes[0], dtype=torch.int32, device=device)
            sequence = torch.searchsorted(cu[1:-1], token, right=True)
            place = token - cu[sequence]
        else:
            first, second = (torch.arange(size, device=device) for size in sizes)
            sequence, place = (first[:, None], second) if layout == "bshd" else (second, first[:, None])
        position = before[sequence] + place
        page = pages[sequence, (position // self.page_size).clamp(max=self._width - 1)].long()
        rows = page * self.page_size + position % self.page_size
        return rows.where(place < cu.diff()[sequence], self.total_num_pages * self.page_size)

    def append(self, layer_number: int, k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
        """Store a step's keys and values. Gives the layer's caches, as [pages, page size, heads, size]."""
        self._check_new(k, v, layout)
        self._device = k.device
        self.allocate_memory(layer_number)
        if self.cache[layer_number][0].device != k.device:
            with torch.inference_mode(False):
                self.cache[layer_number] = (
                    self.cache[layer_number][0].to(k.device),
                    self.cache[layer_number][1].to(k.device),
                )
        key = tuple(k.shape[:-2]), layout, k.device
        # Layers share the rows, but a CUDA graph has to work them out anew whenever it is replayed.
        if k.is_cuda and torch.cuda.is_current_stream_capturing():
            rows = self._rows_of(*key)
        elif (known := self._rows.get(key)) is not None:
            rows = known
        else:
            rows = self._rows[key] = self._rows_of(*key)
        for cache, new in zip(self.cache[layer_number], (k, v), strict=True):
            cache.index_put_((rows,), new.detach())
        return self._paged(layer_number)

    def _paged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        if layer_number not in self.cache:
            raise ValueError(f"layer_number is {layer_number!r}; accepted: a layer with a cache, {list(self.cache)}")
        k, v = (x[:-1].unflatten(0, (-1, self.page_size)) for x in self.cache[layer_number])
        return k, v

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        """Copies of a layer's keys and values, [batch, max_sequence_length, heads, size], zero-padded."""
        caches = self._paged(layer_number)
        _, totals, _, pages = self.tables(caches[0].device)
        lengths, pages = totals.diff()[: self.batch_size], pages[: self.batch_size]
        unused = torch.arange(self.max_sequence_length, device=pages.device) >= lengths[:, None]
        k, v = (
            x[pages].flatten(1, 2)[:, : self.max_sequence_length].masked_fill(unused[..., None, None], 0)
            for x in caches
        )
        return k, v

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Store a step's keys and values, for a caller that does its own attention.

        Gives the keys, the values, `cu_seqlens_q`, `cu_seqlens_kv`, `max_seqlen_kv`, and TE's name for the pair of
        formats. The keys and values are the pages if `is_paged`, and otherwise bshd copies in the batch's order.
        """
        k, v = self.append(layer_number, plain(new_k, "new_k"), plain(new_v, "new_v"), qkv_format)
        if not self.is_paged:
            k, v = self.convert_paged_to_nonpaged(layer_number)
        formats = qkv_format if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return k, v, *self.tables(k.device)[:2], self.max_sequence_length, formats
