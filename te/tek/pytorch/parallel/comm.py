"""Every collective that the layers use, for any type, on NCCL or gloo.

Each starts at once and returns a `Pending`, so that work can overlap it. None is differentiable. Tensors are divided
and joined along their first dimension. A group of None is the default group.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.parallel.agreement import LIMIT_VARIABLE, RankError, ledger_of

Group = dist.ProcessGroup | None
_POLL = timedelta(seconds=0.25)


class Sent(NamedTuple):
    kind: str
    bytes: int
    group: dist.ProcessGroup


@dataclass(eq=False)
class Traffic:
    """What this rank sent, as a ring sends it: (n - 1) / n of the whole tensor, and twice that in an all-reduce."""

    calls: list[Sent] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(call.bytes for call in self.calls)

    def of(self, *kinds: str, group: Group = None) -> "Traffic":
        """Only these kinds of collective, which are this module's function names, and only this group's."""
        return Traffic([c for c in self.calls if (not kinds or c.kind in kinds) and group in (None, c.group)])


_counters: list[Traffic] = []


@contextlib.contextmanager
def counting() -> Iterator[Traffic]:
    """Record the collectives of every thread, autograd's included."""
    _counters.append(traffic := Traffic())
    try:
        yield traffic
    finally:
        _counters.remove(traffic)


def resolved(group: Group) -> dist.ProcessGroup:
    if (group := group or dist.group.WORLD) is None:
        raise RuntimeError("there is no process group; accepted: a call after torch.distributed.init_process_group")
    return group


def size(group: Group) -> int:
    """1 where there is no process group."""
    return group.size() if (group := group or dist.group.WORLD) else 1


def rank(group: Group) -> int:
    return group.rank() if (group := group or dist.group.WORLD) else 0


def through_host(group: Group) -> bool:
    """Whether gloo takes a GPU's tensors. `get_backend` says "undefined" of a group whose backend torch chose."""
    return "cuda:gloo" in dist.get_backend_config(group)


class Pending:
    """A collective under way. Its input must not change until `wait`."""

    def __init__(self, kind: str, group: Group, x: Tensor, out: Tensor, sent: float) -> None:
        self.kind, self.group, self._out = kind, resolved(group), out
        self._ledger = ledger_of(self.group)
        self._ledger.check()
        for traffic in _counters:
            traffic.calls.append(Sent(kind, int(sent), self.group))
        # gloo has only some collectives for a GPU's tensors.
        staged = x.is_cuda and through_host(self.group)
        self.source = x.cpu() if staged else x
        self.target = self.source if out is x else torch.empty_like(out, device="cpu") if staged else out
        #: What each rank sent to this one, where `wait` has to add them.
        self.shares: Tensor | None = None
        self._work: Any = None

    def start(self, collective: Any, *arguments: Any, **options: Any) -> "Pending":
        self._work = collective(*arguments, **options, group=self.group, async_op=True)
        return self

    def wait(self) -> Tensor:
        """The result. Under NCCL the stream waits for it, and the host does not."""
        work, self._work = self._work, None
        if work is not None:
            try:
                if not self.target.is_cuda:
                    self._watch(work)
                work.wait()
            except RankError:
                raise
            except RuntimeError as error:
                raise self._ledger.fail(
                    f"{self.kind} among ranks {self._ledger.ranks} failed, so one of them has probably died: {error}"
                ) from error
            if self.shares is not None:
                torch.sum(self.shares, 0, dtype=self.target.dtype, out=self.target)
            if self.target is not self._out:
                self._out.copy_(self.target)
        return self._out

    def _watch(self, work: Any) -> None:
        started = time.monotonic()
        while not work.is_completed():
            self._ledger.check()
            if time.monotonic() - started > self._ledger.limit:
                raise self._ledger.fail(
                    f"{self.kind} among ranks {self._ledger.ranks} did not end within {self._ledger.limit:g} s "
                    f"({LIMIT_VARIABLE}): one of them hangs, or makes other calls"
                )
            with contextlib.suppress(RuntimeError):  # not yet, or a failure that the caller's `wait` raises again
                work.wait(_POLL)


def _bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor, whose lone element may have any stride. Neither backend knows every type."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def _newest(name: str, older: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older)


def _output(out: Tensor | None, x: Tensor, rows: int) -> Tensor:
    shape = (rows, *x.shape[1:])
    if out is None:
        return x.new_empty(shape)
    if out.shape != shape or out.dtype != x.dtype or not out.is_contiguous():
        raise ValueError(f"out is {out.dtype} {tuple(out.shape)}; accepted: contiguous {x.dtype} {shape}")
    return out


def _share(x: Tensor, ranks: int) -> int:
    if x.ndim == 0 or len(x) % ranks:
        raise ValueError(f"the tensor has shape {tuple(x.shape)}; accepted: rows that divide among {ranks} ranks")
    return len(x) // ranks


def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Pending:
    """In place, if x is contiguous. `op` is "sum", "max" or "min"; the last two may drop a NaN."""
    x, ranks = x.detach().contiguous(), size(group)
    pending = Pending("all_reduce", group, x, x, 2 * x.nbytes * (ranks - 1) // ranks)
    return pending.start(dist.all_reduce, pending.source, getattr(dist.ReduceOp, op.upper()))


def all_amax(amax: Tensor, group: Group) -> Pending:
    """The largest of contiguous FP32 magnitudes, in place. Their bits are compared, which keeps a NaN."""
    amax, ranks = amax.detach(), size(group)
    pending = Pending("all_amax", group, amax, amax, 2 * amax.nbytes * (ranks - 1) // ranks)
    bits = pending.source.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return pending.start(dist.all_reduce, bits, dist.ReduceOp.MAX)


def all_gather(x: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    x, ranks = torch.atleast_1d(x.detach()).contiguous(), size(group)
    pending = Pending("all_gather", group, x, _output(out, x, ranks * len(x)), x.nbytes * (ranks - 1))
    gather = _newest("all_gather_single", "all_gather_into_tensor")
    return pending.start(gather, _bytes(pending.target), _bytes(pending.source))


def reduce_scatter(x: Tensor, group: Group, out: Tensor | None = None) -> Pending:
    x, ranks = x.detach().contiguous(), size(group)
    out = _output(out, x, _share(x, ranks))
    pending = Pending("reduce_scatter", group, x, out, out.nbytes * (ranks - 1))
    if not pending.source.is_cuda:  # gloo's own sends the whole tensor twice, and cannot be watched
        pending.shares = pending.source.new_empty((ranks, *out.shape))
        return pending.start(dist.all_to_all_single, _bytes(pending.shares), _bytes(pending.source))
    scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")
    return pending.start(scatter, pending.target.view(-1), pending.source.view(-1))


def _exchange(kind: str, x: Tensor, group: Group, send: Sequence[int], receive: Sequence[int], out: Any) -> Pending:
    x = x.detach().contiguous()
    if len(send) != size(group) or len(receive) != size(group) or sum(send) != len(x) or min(*send, *receive) < 0:
        raise ValueError(f"the rows to send and receive are {send} and {receive}; accepted: {len(x)} in all, by rank")
    row = x.shape[1:].numel() * x.itemsize
    pending = Pending(kind, group, x, _output(out, x, sum(receive)), (len(x) - send[rank(group)]) * row)
    sizes = ([rows * row for rows in counts] for counts in (receive, send))
    return pending.start(dist.all_to_all_single, _bytes(pending.target), _bytes(pending.source), *sizes)


def all_to_all(
    x: Tensor,
    group: Group,
    send: Sequence[int] | None = None,
    receive: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Pending:
    """`send[r]` rows go to rank r, and `receive[r]` come from it. By default, equal shares."""
    send = [_share(x, size(group))] * size(group) if send is None else send
    return _exchange("all_to_all", x, group, send, send if receive is None else receive, out)


def shift(x: Tensor, group: Group, by: int = 1, out: Tensor | None = None) -> Pending:
    """Send x to the rank `by` further round the ring, and receive a tensor like it.

    NCCL makes one send and one receive of it. gloo's own sends could not be watched while they wait.
    """
    ranks, me = size(group), rank(group)
    send, receive = ([len(x) * (peer == (me + way) % ranks) for peer in range(ranks)] for way in (by, -by))
    return _exchange("shift", x, group, send, receive, out)


def broadcast(x: Tensor, group: Group, source: int = 0) -> Pending:
    """In place, if x is contiguous, from that rank of the group. In a chain, all ranks but the last send it."""
    x = x.detach().contiguous()
    pending = Pending("broadcast", group, x, x, x.nbytes * (rank(group) != (source - 1) % size(group)))
    return pending.start(dist.broadcast, _bytes(pending.source), dist.get_global_rank(pending.group, source))
