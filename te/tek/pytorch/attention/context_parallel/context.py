"""The ranks among which a module's sequences are divided."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.attention.context_parallel.dealing import Whole
from tek.pytorch.attention.inputs import running_totals
from tek.pytorch.attention.rope import apply_rotary_pos_emb
from tek.pytorch.constants import CPLoadBalancingStrategy
from tek.pytorch.mode import MODES, local
from tek.pytorch.module import checks
from tek.pytorch.parallel.agreement import agree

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

    def agree(self, what: str, /, **facts: Any) -> None:
        for group in self.groups:
            agree(group, what, **facts)

    def agree_on_recipe(self, layer_number: int) -> None:
        """Ahead of a layer's projections, which send amaxes under some recipes and not under others."""
        if not torch.compiler.is_dynamo_compiling():
            recipe = MODES[key].label if (key := local.autocast.key) else "none"
            self.agree(f"context-parallel layer {layer_number}", recipe=recipe)

    def own_bounds(self, bounds: Tensor, tokens: int) -> Tensor:
        """Where the packed sequences start among a rank's tokens, given where they do in the whole."""
        return bounds // self.size if self.balanced else bounds - self.rank * tokens

    def rotate(self, x: Tensor, freqs: Tensor, layout: str, interleaved: bool, bounds: Any) -> Tensor:
        """RoPE of this rank's tokens. `freqs` and thd's `bounds` are those of the whole sequences."""
        if self.balanced:
            return apply_rotary_pos_emb(x, freqs, layout, None, interleaved, True, bounds, self.size, self.rank)
        tokens, starts = x.shape[layout == "bshd"], None
        if layout == "thd":
            whole = running_totals("cu_seqlens", bounds, tokens * self.size, x.device)
            starts, _, bounds = Whole(tokens * self.size, whole.diff(), whole, False).chunk(self.rank, self.size)
            starts = starts * (bounds.diff() > 0)
        elif len(freqs) < tokens * self.size:
            raise ValueError(f"rotary_pos_emb has {len(freqs)} positions; accepted: all ranks' {tokens * self.size}")
        else:
            freqs = freqs[self.rank * tokens :]
        return apply_rotary_pos_emb(x, freqs, layout, starts, interleaved, True, bounds)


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
            heads, keys = (groups[0], None) if scheme == "a2a" else (None, groups[0])
            return Context(scheme, heads, keys, balanced)
        if all(group.size() == 1 for group in groups):
            return Context(scheme, None, None, balanced)
    accepted = "[the a2a group, the p2p group]" if scheme == "a2a+p2p" else "a process group that this rank is in"
    raise ValueError(f"cp_group is {cp_group!r}; accepted with cp_comm_type {scheme!r}: None, or {accepted}")
