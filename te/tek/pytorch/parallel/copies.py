"""Quantized copies of a matrix whose rows are divided equally among ranks: gathering them, and dividing them again.

A shard's bytes and scales are those that the whole matrix would have, so long as no block spans two shards.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Form
from tek.pytorch.packing import Pack, copy_pack
from tek.pytorch.parallel import comm
from tek_kernels.dequantize.reference import unswizzle
from tek_kernels.layout import padded
from tek_kernels.quantize.reference import swizzle
from tek_kernels.spec import QuantSpec


def is_aligned(form: Form, side: str, rows: int) -> bool:
    """Whether shards of this many rows hold whole blocks of their `side` copies."""
    return form is None or not rows % (form.block_rows if side == "row" else form.block or 1)


def pack_of(spec: QuantSpec, side: str, rows: int, cols: int) -> Pack:
    return copy_pack(spec, rows, cols) if side == "row" else copy_pack(spec, cols, rows)


def _arrays(spec: QuantSpec, pack: Pack, copies: Tensor) -> dict[str, Tensor]:
    """The arrays of copies [count, bytes], each [count, ...]. All are views, but for scales that are swizzled."""
    arrays = {
        name: copies.narrow(1, pack.offsets[name], array.nbytes)
        .view(getattr(torch, array.dtype))
        .unflatten(1, array.shape)
        for name, array in pack.arrays.items()
    }
    if spec.swizzled:
        arrays["scale"] = unswizzle(arrays_on(copies.device), arrays["scale"].flatten(0, 1)).reshape(
            arrays["scale"].shape
        )
    return arrays


def extents(spec: QuantSpec, side: str, rows: int) -> dict[str, tuple[int, int]]:
    """The axis and the length that a shard's rows take in each array. The other arrays are the same in all shards."""
    axis = int(side == "col")
    spans = {"data": (axis, rows // 2 if axis and spec.fmt == "e2m1" else rows)}
    if spec.scaling == "block":
        spans["scale"] = axis if spec.square else 1 - axis, rows // (spec.block if axis else spec.block_rows)
    elif spec.block:
        spans["scale"] = axis, rows // spec.block if axis else rows
    return spans | ({"amax": (0, rows)} if spec.row_scaled and not axis else {})


def _repacked(
    spec: QuantSpec, side: str, source: Tensor, count: int, rows: int, cols: int, joins: bool, out: Tensor | None = None
) -> Tensor:
    """[1, bytes] from the `count` shards [count, bytes] of `rows` rows each if `joins`, and otherwise the reverse."""
    packs = pack_of(spec, side, rows, cols), pack_of(spec, side, count * rows, cols)
    pack, length = (packs[1], count * rows) if joins else (packs[0], rows)
    target = source.new_empty(1 if joins else count, pack.nbytes) if out is None else out[None]
    target[:, pack.offsets["scale"] * (padded(spec, length) == length) :].zero_()
    old, new, spans = _arrays(spec, packs[not joins], source), _arrays(spec, pack, target), extents(spec, side, rows)
    for name in new.keys() - spans.keys():
        new[name].copy_(old[name][:1])
    for name, (axis, size) in spans.items():
        shards, whole = (old[name], new[name][0]) if joins else (new[name], old[name][0])
        if name == "data" and not (axis and size % 8):  # torch copies strided bytes one at a time
            shards, whole, size = shards.view(torch.int64), whole.view(torch.int64), size // 8 if axis else size
        shards = shards.narrow(axis + 1, 0, size)
        whole = whole.narrow(axis, 0, count * size).unflatten(axis, (count, size)).movedim(axis, 0)
        whole.copy_(shards) if joins else shards.copy_(whole)
    if spec.swizzled:
        scales = swizzle(arrays_on(source.device), new["scale"].flatten(0, 1)).reshape(len(target), -1)
        target.narrow(1, pack.offsets["scale"], scales.shape[1]).copy_(scales)
    return target


def joined(spec: QuantSpec, side: str, shards: Tensor, rows: int, cols: int, out: Tensor | None = None) -> Tensor:
    """The whole matrix's copy, from shards [ranks, bytes] of `rows` rows each. They share any tensor-wide scale."""
    return _repacked(spec, side, shards, len(shards), rows, cols, True, out)[0]


def divided(form: Form, row_copy: Tensor, count: int, rows: int, cols: int) -> Tensor:
    """The row copies of `count` shards of `rows` rows each."""
    if form is None:
        return row_copy.reshape(count, rows, cols)
    return _repacked(form, "row", row_copy[None], count, rows, cols, False)


class Gathered:
    """One copy of each rank's [rows, cols] shard, on its way to every rank.

    It starts at once as one all-gather or, with `ring`, moves a step each time that `shards` gives one.
    """

    def __init__(self, form: Form, side: str, own: Tensor, rows: int, cols: int, group: comm.Group, ring: bool) -> None:
        self.form, self._side, self.rows, self._cols, self._group = form, side, rows, cols, group
        self._own = own if form else own.reshape(rows, cols).contiguous()
        self._whole: Tensor | None = None
        self._pending: comm.Pending | None = None
        ranks = comm.size(group)
        if form and not (ring or form.block or side == "col" or padded(form, rows) != rows):
            self._gather_in_place(form, ranks)
        else:
            self._shards = own.new_empty(ranks, *self._own.shape)
            self._pending = None if ring else comm.all_gather(self._own[None], group, self._shards)
        self._arrived = not ring

    def _gather_in_place(self, spec: QuantSpec, ranks: int) -> None:
        """Rows with one scale need no joining."""
        own, pack = copy_pack(spec, self.rows, self._cols), copy_pack(spec, ranks * self.rows, self._cols)
        self._whole = whole = self._own.new_empty(pack.nbytes)
        self._pending = comm.all_gather(
            self._own[: own.arrays["data"].nbytes], self._group, whole[: pack.arrays["data"].nbytes]
        )
        whole[pack.offsets["scale"] :].copy_(self._own[own.offsets["scale"] :])

    def shards(self) -> Iterator[tuple[int, Tensor]]:
        """Each rank's number and copy, this one's first. The next is under way while the caller works on one."""
        ranks, owner = len(self._shards), comm.rank(self._group)
        self._shards[owner].copy_(self._own)
        for step in range(1, ranks + 1):
            copy, source = self._shards[owner], (owner - 1) % ranks
            pending = comm.shift(copy, self._group, out=self._shards[source]) if step < ranks else None
            yield owner, copy
            if pending:
                pending.wait()
            owner = source
        self._arrived = True

    def whole(self) -> Tensor:
        if not self._arrived:
            list(self.shards())
        if self._pending:
            self._pending.wait()
        if self._whole is None:
            form, shards = self.form, self._shards
            self._whole = joined(form, self._side, shards, self.rows, self._cols) if form else shards.flatten(0, 1)
        return self._whole
