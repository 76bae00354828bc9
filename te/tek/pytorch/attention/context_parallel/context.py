"""The ranks among which a module's sequences are divided."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.attention.context_parallel import dealing
from tek.pytorch.attention.inputs import running_totals
from tek.pytorch.constants import CPLoadBalancingStrategy
from tek.pytorch.module import checks

SCHEMES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def _size(group: Any) -> int:
    return 1 if group is None else group.size()


class Context(NamedTuple):
    scheme: str
    heads: Any  # the group that trades tokens for heads, if any
    keys: Any  # the group that passes keys and values around, if any
    balanced: bool

    @property
    def groups(self) -> list[Any]:
        return [group for group in (self.heads, self.keys) if group is not None]

    @property
    def size(self) -> int:
        return _size(self.heads) * _size(self.keys)

    @property
    def rank(self) -> int:
        inner, outer = (0 if group is None else group.rank() for group in (self.heads, self.keys))
        return outer * _size(self.heads) + inner

    def check_tokens(self, name: str, tokens: int) -> None:
        if self.balanced and tokens % 2:
            raise ValueError(f"{name} has {tokens} tokens; accepted with load balancing: two chunks of one size")

    def angles(self, freqs: Tensor, tokens: int, packed: bool, starts: Any) -> tuple[Tensor, Tensor | None]:
        """RoPE's table for this rank's tokens in their order, and for thd the bounds that make them one sequence.

        `freqs` and `starts` are those of the whole sequences. A packed position beyond the table gives NaN.
        """
        whole, device = tokens * self.size, freqs.device
        self.check_tokens("hidden_states", tokens)
        if not packed and len(freqs) < whole:
            raise ValueError(f"rotary_pos_emb has {len(freqs)} positions; accepted: the whole sequence's {whole}")
        bounds = dealing.bounds_of(
            running_totals("cu_seqlens", starts, whole, device) if packed else None, whole, device
        )
        if self.balanced:
            index = dealing.dealt(bounds, whole, self.size, self.rank)
        else:
            index = torch.arange(self.rank * tokens, (self.rank + 1) * tokens, device=device)
        if not packed:
            return freqs[index], None
        table = torch.cat([freqs, freqs.new_full((1, *freqs.shape[1:]), torch.nan)])
        index = dealing.positions(bounds, index).clamp_(0, len(freqs))
        return table[index] if tokens else freqs, dealing.bounds_of(None, tokens, device).int()


def context_of(cp_group: Any, cp_comm_type: Any, strategy: Any) -> Context:
    scheme = checks.choice("cp_comm_type", cp_comm_type, SCHEMES)
    checks.choice("load_balancing_strategy", strategy, tuple(CPLoadBalancingStrategy))
    balanced = strategy is CPLoadBalancingStrategy.DUAL_CHUNK_SWAP
    if cp_group is None:
        return Context(scheme, None, None, balanced)
    groups = list(cp_group) if isinstance(cp_group, list | tuple) else [cp_group]
    if all(isinstance(group, dist.ProcessGroup) for group in groups):
        if scheme == "a2a+p2p" and len(groups) == 2:
            return Context(scheme, groups[0], groups[1], balanced)
        if scheme != "a2a+p2p" and len(groups) == 1:
            return Context(scheme, *((groups[0], None) if scheme == "a2a" else (None, groups[0])), balanced)
        if all(group.size() == 1 for group in groups):
            return Context(scheme, None, None, balanced)
    accepted = "[the a2a group, the p2p group]" if scheme == "a2a+p2p" else "a process group that this rank is in"
    raise ValueError(f"cp_group is {cp_group!r}; accepted with cp_comm_type {scheme!r}: None, or {accepted}")
