"""The way of one batch of tokens to their experts on other ranks, and back.

It has two hops. A token goes once to each rank that has one of its experts, and there it is copied into each such
expert's rows. On the way back, rows are summed at both hops.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.launching import launch
from tek.pytorch.parallel import comm
from tek_kernels.grouped_quantize.layout import STRIPE, capacity
from tek_kernels.permute import INDEX_MAP, PERMUTE, UNPERMUTE, Layout, Move

_MOVE = Move("index")


class Sizes(NamedTuple):
    """What all ranks agree on."""

    local_experts: int
    max_tokens: int
    capacity: int | None  # None is as many rows as arrive
    alignment: int
    drops: bool


def _counts(index: Tensor, length: int) -> Tensor:
    """How often each of 0 to length - 1 occurs, among those and -1. `bincount` would wait for the GPU."""
    index = index.reshape(-1) + 1
    return index.new_zeros(length + 1).scatter_add_(0, index, torch.ones_like(index))[1:]


class _Hop(NamedTuple):
    row_id_map: Tensor
    used: Tensor

    @classmethod
    def of(cls, rows: Tensor, live: Tensor, count: int) -> "_Hop":
        """From the row of each route, as [routes of a token, tokens]."""
        rows = torch.where(live, rows, -1)
        return cls(rows.int().contiguous(), live.new_zeros(count + 1).index_fill_(0, rows.reshape(-1) + 1, True)[1:])

    def spread(self, x: Tensor, probs: Tensor | None = None) -> list[Tensor]:
        return launch(PERMUTE, _MOVE, x=x, row_id_map=self.row_id_map, used=self.used, probs=probs)

    def collect(self, x: Tensor, probs: Tensor | None = None) -> list[Tensor]:
        return launch(UNPERMUTE, _MOVE, x=x, row_id_map=self.row_id_map, probs=probs)


class Routes:
    """Making it is a collective. With a capacity, every shape is fixed and nothing is read back from the device."""

    def __init__(self, group: Any, sizes: Sizes, ids: Tensor) -> None:
        self.group, self.tokens = group, len(ids)
        ranks, me, local = comm.size(group), comm.rank(group), sizes.local_experts
        ids = torch.where((ids >= 0) & (ids < ranks * local), ids, -1).long()
        visits = ids.new_zeros(len(ids), ranks + 1, dtype=torch.bool).scatter_(1, ids // local + 1, True)[:, 1:].T
        own = torch.cat([_counts(ids, ranks * local), visits.sum(1)])
        routed, travelling = comm.all_gather(own[None], group).wait().split([ranks * local, ranks], 1)
        counts = routed.sum(0).view(ranks, local)
        padded = counts + -counts % sizes.alignment
        needed = padded.sum(1)
        if sizes.capacity is None:
            *numbers, self.rows = torch.cat([travelling[me], travelling[:, me], needed[me : me + 1]]).tolist()
            self._send, self._receive, room = numbers[:ranks], numbers[ranks:], self.rows
            places = visits.reshape(-1).cumsum(0).view(visits.shape) - 1
        else:  # each rank has room for every token of every other
            self._send = self._receive = [sizes.max_tokens] * ranks
            self.rows, room = sizes.capacity, sizes.capacity // sizes.alignment * sizes.alignment
            places = torch.arange(ranks * sizes.max_tokens, device=ids.device).view(ranks, -1)[:, : len(ids)]
            if not sizes.drops:
                self._refuse_overflow(needed, room)
        self._to_ranks = _Hop.of(places, visits, sum(self._send))
        self.needed = needed[me : me + 1]
        self.counts = padded[me].cumsum(0).clamp(max=room).diff(prepend=counts.new_zeros(1))
        # Room that no token takes arrives as zeros, which then stand for no expert.
        arrived = self._outward((ids + 1).int()).wait() - (1 + me * local)
        here = (arrived >= 0) & (arrived < local)
        rows, _ = launch(INDEX_MAP, Layout(arrived.numel()), routing=torch.where(here, arrived, -1))
        self._experts = arrived.T.clamp(0, local - 1)
        rows = self._shifted(rows, padded[me] - counts[me])
        self._to_experts = _Hop.of(rows, here.T & (rows < room), self.rows)

    def _refuse_overflow(self, needed: Tensor, room: int) -> None:
        """Every rank knows every other's needs, so they all fail, and none is left waiting."""
        advice = f"recv_capacity_per_rank has room for {room} rows; accepted: more, None, or drop_on_overflow=True"
        if needed.is_cuda and not comm.through_host(self.group):
            torch._assert_async(needed.max() <= room, f"a rank is sent too many tokens: {advice}")
        elif (most := int(needed.max())) > room:
            raise RuntimeError(f"rank {int(needed.argmax())} is sent {most} rows, but {advice}")

    def _shifted(self, rows: Tensor, padding: Tensor) -> Tensor:
        """The routes' rows, with `padding` more after each expert's."""
        return rows + (padding.cumsum(0) - padding)[self._experts]

    def _outward(self, x: Tensor) -> comm.Pending:
        return comm.all_to_all(self._to_ranks.spread(x)[0], self.group, self._send, self._receive)

    def spread(self, x: Tensor, weights: Tensor | None, scales: Tensor | None = None) -> list[Tensor]:
        """The experts' rows and, of those given, their weights and their scales.

        As in a `GroupedTensor`, each expert's scales are padded to a multiple of 128 rows.
        """
        leaving = [None if part is None else self._outward(part) for part in (x, weights, scales)]
        arrived: list[Any] = [pending and pending.wait() for pending in leaving]
        results = self._to_experts.spread(*arrived[:2])
        if scales is not None:
            rows, count = self._to_experts.row_id_map, capacity(self.rows, len(self.counts))
            results += _Hop.of(self._shifted(rows, -self.counts % STRIPE), rows >= 0, count).spread(arrived[2])
        return results

    def collect(self, rows: Tensor, probs: Tensor | None = None) -> list[Tensor]:
        """The sum of each token's rows and, if given, the `probs` of its routes."""
        parts = self._to_experts.collect(rows, probs)
        returning = [comm.all_to_all(x, self.group, self._receive, self._send) for x in parts]
        return [self._to_ranks.collect(pending.wait())[0] for pending in returning]
