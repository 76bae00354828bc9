"""Casts of one shard of a matrix that give the bytes which the whole matrix would get."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Caster, draw_seed
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.mixed import Split, Unfused
from tek.pytorch.parallel import comm
from tek.pytorch.runner import Program, cached
from tek_kernels.plan import Array, round_up
from tek_kernels.quantize import AMAX, QUANTIZE, Quantize
from tek_kernels.quantize.plan import own_state

_Call = Callable[..., list[Tensor]]


@cached
def _programs(options: Quantize, x: Array, device: torch.device) -> tuple[_Call, _Call]:
    measure = Program(AMAX, options, {"x": x}, device)
    noise = own_state(options.spec) | ({"origin": Array((2,), "int32")} if options.spec.stochastic else {})
    results = options.sides + ("dbias",) * bool(options.dbias)
    return measure.call, Program(QUANTIZE, options, {"x": x, **measure.plan.outputs, **noise}, device, results).call


def share_amaxes(amaxes: list[Tensor], row_scaled: bool, axis: int, group: comm.Group) -> list[Tensor]:
    """The whole matrix's `amax` and perhaps `amax_t`, from those of a shard along `axis`, in one collective."""
    if row_scaled:  # only the lines that cross the shards
        for amax in amaxes[1 - axis : 2 - axis]:
            comm.all_amax(amax, group).wait()
        return amaxes
    return list(comm.all_amax(torch.cat(amaxes) if len(amaxes) > 1 else amaxes[0], group).wait().split(1))


class Shared(Caster):
    """A caster that measures its tensor, for a matrix that is divided equally along `axis` among a group.

    Ranks exchange their amaxes between measuring and casting, so a producer writes its matrix down first. What
    the group holds may itself be a shard: then `whole` is a `Shared` too.
    """

    def __init__(self, whole: Caster, axis: int, group: comm.Group) -> None:
        vars(self).update(vars(whole))
        self.whole = whole
        self._cuts: tuple[tuple[int, comm.Group], ...] = (*getattr(whole, "_cuts", ()), (axis, group))

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        options, x = Quantize(self.spec, row, col, dtype_name(dbias) if dbias else ""), dense(x)
        measure, cast = _programs(options, Array((rows, cols), dtype_name(x.dtype)), x.device)
        recorder.refuse()
        amaxes, place = measure(x), [0, 0]
        for axis, group in self._cuts:
            amaxes = share_amaxes(amaxes, self.spec.row_scaled, axis, group)
            place[axis] = place[axis] * comm.size(group) + comm.rank(group)
        if not self._stochastic:
            return cast(x, *amaxes)
        origin = torch.zeros(2, dtype=torch.int32, device=x.device)
        for axis in {axis for axis, _ in self._cuts}:
            origin[axis].fill_(place[axis] * round_up((rows, cols)[axis], 16))
        return cast(x, *amaxes, draw_seed(x.device), origin)

    produce = Unfused.produce  # type: ignore[assignment]


def shared(caster: Any, axis: int, group: comm.Group) -> Any:
    """The caster of a shard. Block scales are local, and delayed ones are reduced for all layers at once."""
    if type(caster) is Split:
        return Split(shared(caster.row, axis, group), shared(caster.col, axis, group), caster.chained)
    return Shared(caster, axis, group) if type(caster) in (Caster, Shared) and caster.spec.measured else caster
