"""FSDP2's all-gather of a quantized weight. Each gather sends one copy: the one that its pass multiplies by."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.mode import Mode
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.parallel.copies import joined, pack_of
from tek.pytorch.tensor.base import aten
from tek.pytorch.tensor.packed import packed, packed_spec
from tek.pytorch.tensor.shards import Shard, Write, alias, settle, why_indivisible
from tek.pytorch.tensor.storage import public_arrays
from tek_kernels.layout import is_flipped

_numbers: "weakref.WeakKeyDictionary[Any, itertools.count[int]]" = weakref.WeakKeyDictionary()


class Sent(NamedTuple):
    side: str
    group: dist.ProcessGroup


def send(shard: Any, group: dist.ProcessGroup) -> tuple[tuple[Tensor], Sent]:
    """`fsdp_pre_all_gather`. FSDP wants the same number of bytes each time, so the shorter copy is padded."""
    if reason := why_indivisible(shard, len(shard)):
        raise ValueError(f"this shard cannot be gathered quantized, as {reason}; accepted: shards of whole blocks")
    if shard._sharding is None:  # its maker may have cast it with an amax of its own
        shard._sharding = Shard(shard._dequantized(shard.dtype))
    if group not in shard._sharding.compared:
        # The number has every rank compare. One that did not would wait in FSDP's all-gather, which nothing watches.
        facts = {"number": next(_numbers.setdefault(group, itertools.count(1))), "shard": tuple(shard.shape)}
        agree(group, "the first gather of a quantized weight", format=shard._format(), **facts)
        shard._sharding.compared.add(group)
    if (pending := shard._sharding.pending) is not None and shard._maker_spec().measured:
        if pending.is_cuda:  # FSDP calls this on a stream of its own, and a prefetch runs beside the layers
            pending.record_stream(torch.cuda.current_stream(pending.device))
        settle([Write(shard, pending)], group)
    shard._sharding.pending = None
    spec, side = packed_spec(shard._maker_spec(), shard.device), shard._sides()[-1 if _in_backward() else 0]
    nbytes, copy = max(pack_of(spec, own, *shard.shape).nbytes for own in shard._sides()), packed(shard, side, spec)
    return (copy if len(copy) == nbytes else torch.nn.functional.pad(copy, (0, nbytes - len(copy))),), Sent(side, group)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Gathered:
    """The whole weight's copies, as GEMMs read them. FSDP frees their memory on each reshard, and then gives it back.

    So what a layer saves of them for its backward pass holds nothing in between.
    """

    def __init__(self, shard: Any, group: dist.ProcessGroup, device: torch.device) -> None:
        """`device` decides the layout. A shard that is offloaded is on another."""
        self.spec, self.group, self._shard = packed_spec(shard._maker_spec(), device), group, shard
        self.shape, self._present = (group.size() * len(shard), shard.shape[1]), set[str]()
        self._packs = {side: pack_of(self.spec, side, *self.shape) for side in shard._sides()}
        self.copies: dict[str, Tensor] = {}
        self._checked: Mode | None = None

    def weight(self, dtype: torch.dtype, device: torch.device) -> Any:
        """A tensor whose arrays are views of the copies."""
        quantizer, arrays = self._shard._quantizer.copy(), {}
        quantizer.optimize_for_gemm = self.spec.swizzled
        for side, pack in self._packs.items():
            self.copies[side] = torch.empty(pack.nbytes, dtype=torch.uint8, device=device)
            views, own = pack.views(self.copies[side]), quantizer._spec()
            if is_flipped(own, side):
                views = {"data": views["data"].T, "scale": views["scale"] if own.swizzled else views["scale"].T}
            wanted = public_arrays(own, self.shape, side)
            arrays[side] = {name: view[tuple(map(slice, wanted[name].shape))] for name, view in views.items()}
        result = quantizer._wrap(arrays, self.shape, dtype, False)
        result._quantizer, result._sharding = self._shard._quantizer, self
        return result

    def receive(self, shard: Any, side: str, shards: Tensor) -> None:
        self._shard, self._present = shard, set()
        self._join(side, shards)

    def _join(self, side: str, shards: Tensor) -> None:
        rows, cols = self._shard.shape
        shards = shards.view(self.group.size(), -1)[:, : pack_of(self.spec, side, rows, cols).nbytes]
        joined(self.spec, side, shards, rows, cols, self.copies[side].data)  # which a backward pass may have saved
        self._present.add(side)

    def need(self, side: str) -> None:
        """Gather a copy that FSDP did not: the columns if it never resharded, or the rows to recompute."""
        if not self.copies[side].untyped_storage().nbytes():
            raise RuntimeError("this weight has been resharded, which freed it; accepted: one that FSDP has gathered")
        if side not in self._present:
            own = packed(self._shard, side, self.spec).to(self.copies[side].device)
            self._join(side, comm.all_gather(own, self.group).wait())

    def check(self, mode: Mode) -> None:
        """Shards share a delayed scale only if their ranks pool the amaxes."""
        if mode is self._checked or self.spec.scaling != "delayed" or not mode.scheme.delayed:
            return
        ranks, pooled = (dist.get_process_group_ranks(comm.resolved(group)) for group in (self.group, mode.group))
        if len(ranks) > 1 and not (mode.scheme.delayed.reduce_amax and set(ranks) <= set(pooled)):
            given = (
                f"amax_reduction_group has ranks {pooled}"
                if mode.scheme.delayed.reduce_amax
                else "reduce_amax is False"
            )
            raise ValueError(
                f"{given}; accepted for a quantized weight that ranks {ranks} shard: reduction over them all"
            )
        self._checked = mode

    def write(self, x: Any, values: Tensor, noop_flag: Tensor | None) -> None:
        raise RuntimeError("this weight is a gathered copy, which FSDP will discard; accepted: a write to its shard")

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x = args[0]
        if func in (aten.detach.default, aten.alias.default) or (
            func is aten.as_strided.default and (tuple(args[1]), tuple(args[2])) == (x.shape, x.stride())
        ):
            return alias(x)
        if func in (aten.clone.default, aten._to_copy.default):
            for side in x._sides():
                self.need(side)
            return NotImplemented
        return func(x._dequantized(x.dtype), *args[1:], **kwargs) if func.is_view else NotImplemented

    def __reduce__(self) -> Any:
        raise TypeError("a gathered weight cannot be copied or pickled; accepted: its clone(), or a resharded module")


def receive(shard: Any, outputs: tuple[Tensor, ...], sent: Sent, dtype: torch.dtype, out: Any) -> Any:
    """`fsdp_post_all_gather`."""
    if out is not None:
        getattr(out, "_local_tensor", out)._sharding.receive(shard, sent.side, outputs[0])
        return None
    gathered = Gathered(shard, sent.group, outputs[0].device)
    with torch.inference_mode(False):
        weight = gathered.weight(dtype, outputs[0].device)
    gathered.receive(shard, sent.side, outputs[0])
    return weight, tuple(gathered.copies.values())
