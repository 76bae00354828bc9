"""Where a rank's tokens are in the whole. No length is read back, and wrong ones give no index outside an array."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.common.context_parallel import chunks_of
from tek.pytorch.attention.inputs import running_totals
from tek.pytorch.attention.settings import check_count


def bounds_of(starts: Tensor | None, tokens: int, device: torch.device) -> Tensor:
    """Of all that is dealt out: each packed sequence, and any tokens before and after them. A dense one is alone."""
    ends = torch.arange(2, device=device) * tokens
    return ends if starts is None else torch.cat([ends[:1], starts.clamp(0, tokens), ends[1:]])


def _sequence_of(bounds: Tensor, token: Tensor) -> Tensor:
    return torch.searchsorted(bounds[1:-1], token, right=True)


def dealt(bounds: Tensor, tokens: int, ranks: int, rank: int | None = None) -> Tensor:
    """The index in the whole of each token that a rank holds under load balancing, or of every rank's in turn."""
    share, starts = torch.arange(tokens // ranks, device=bounds.device), bounds // ranks
    sequence = _sequence_of(starts, share)
    step, half = share - starts[sequence], starts.diff()[sequence] // 2
    whose: Any = torch.arange(ranks, device=bounds.device)[:, None] if rank is None else rank
    early, late = chunks_of(whose, ranks, True)
    index = bounds[sequence] + step + torch.where(step < half, early * half, (late - 1) * half)
    return index.flatten().clamp_(0, max(tokens - 1, 0))


def inverse(order: Tensor) -> Tensor:
    return torch.zeros_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def halves(bounds: Tensor, tokens: int) -> Tensor:
    """The order that puts the first half of every sequence ahead of all the second halves."""
    share, starts = torch.arange(tokens // 2, device=bounds.device), bounds // 2
    sequence = _sequence_of(starts, share)
    return torch.cat([share + starts[sequence], share + starts[sequence + 1]]).clamp_(0, max(tokens - 1, 0))


def check_divisible(name: str, starts: Tensor, chunks: int) -> None:
    """Values are checked only where reading them costs nothing."""
    if starts.is_cpu and (starts % chunks).any():
        raise ValueError(f"{name} is {starts.tolist()}; accepted: multiples of {chunks}, twice the number of ranks")


def thd_get_partitioned_indices(cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int) -> Tensor:
    """The int32 indices of the tokens of a packed batch that a rank holds under load balancing.

    `cu_seqlens` says where each sequence starts, and so is the padded one if there are gaps.
    """
    tokens, ranks = check_count("total_tokens", total_tokens, 0), check_count("world_size", world_size)
    if check_count("rank", rank, 0) >= ranks:
        raise ValueError(f"rank is {rank}; accepted: 0 to {ranks - 1}")
    if tokens % (2 * ranks):
        raise ValueError(f"total_tokens is {tokens}; accepted: a multiple of {2 * ranks}, twice world_size")
    device = cu_seqlens.device if isinstance(cu_seqlens, Tensor) else torch.device("cpu")
    starts = running_totals("cu_seqlens", cu_seqlens, tokens, device)
    check_divisible("cu_seqlens", starts, 2 * ranks)
    return dealt(bounds_of(starts, tokens, device), tokens, ranks, rank).int()


class Chunk(NamedTuple):
    """The same chunk of every sequence of a batch, or one run of a packed array. Its tensors are int32."""

    first: Tensor  # the position, in each sequence, of the chunk's first token
    lengths: Tensor
    starts: Tensor | None  # if the chunk is packed

    def real(self, tokens: int) -> Tensor:
        """Which of its tokens are not padding: [tokens] if it is packed, and otherwise [tokens, batch]."""
        token = torch.arange(tokens, dtype=torch.int32, device=self.lengths.device)
        if self.starts is None:
            return token[:, None] < self.lengths
        ends = torch.nn.functional.pad(self.starts[:-1] + self.lengths, (1, 0))
        return token < ends[torch.searchsorted(self.starts[:-1], token, right=True)]


class Whole(NamedTuple):
    """The queries, or the keys, of all ranks."""

    tokens: int
    lengths: Tensor
    starts: Tensor | None
    balanced: bool

    def chunk(self, number: int, count: int) -> Chunk:
        size, starts = self.tokens // count, self.starts
        if starts is None:
            first = torch.full_like(self.lengths, number * size)
            return Chunk(first, (self.lengths - first).clamp_(0, size), None)
        if self.balanced:
            starts = starts // count
            first = starts.diff() * number
        else:
            first = (number * size - starts[:-1]).clamp_(min=0)
            starts = (starts - number * size).clamp_(0, size)
        return Chunk(first, torch.minimum(self.lengths - first, starts.diff()).clamp_(min=0), starts)
