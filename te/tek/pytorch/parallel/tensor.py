"""How a module's weight is divided among a tensor-parallel group, and the marks that tell a trainer so."""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.linear_function import Layer
from tek.pytorch.mode import MODES, local
from tek.pytorch.module import checks
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.parallel.sharded import LAYERS
from tek.pytorch.parallel.shared import shared

#: Smaller groups take the path of one GPU. Checks lower it, to run the collectives under NCCL on one card.
FEWEST_RANKS = 2
#: The axis along which each tensor is divided: without sequence parallelism, and with it.
_AXES = {
    "column": {"x": (None, 0), "weight": (0, 0), "grad": (1, 1), "output": (1, 1), "grad_input": (None, 0)},
    "row": {"x": (1, 1), "weight": (1, 1), "grad": (None, 0), "output": (None, 0), "grad_input": (1, 1)},
}
_numbers: "weakref.WeakKeyDictionary[Any, itertools.count[int]]" = weakref.WeakKeyDictionary()


def ranks_of(group: Any, size: Any = 1, name: str = "tp_group") -> int:
    """The size of a group or, until there is one, `tp_size`."""
    if group is None:
        return checks.size("tp_size", size)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is {group!r}; accepted: None, or a torch.distributed.ProcessGroup that has this rank")
    return group.size()


def ranks_of_op(group: Any, divided: bool) -> int:
    """How many ranks share an op's parameters. There, a group of None is the default one."""
    if not divided:
        return 1
    return comm.size(None) if group is None else ranks_of(group, name="tensor_parallel_group")


def is_several(ranks: int) -> bool:
    return ranks >= FEWEST_RANKS


def share_of(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{name} is {size}; accepted: a multiple of tp_size, {ranks}")
    return size // ranks


def mark(parameter: Any, **attributes: Any) -> None:
    """Set those attributes that a trainer has not."""
    if isinstance(parameter, torch.nn.Parameter):
        vars(parameter).update(attributes | vars(parameter))


def mark_divided(parameter: Any, dim: int) -> None:
    mark(parameter, tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


class SharedByCopies:
    """Has `deepcopy` share a process group, which cannot be copied, if it meets this first."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedByCopies":
        memo[id(self.group)] = self.group
        return self


class Division:
    """One linear layer's part in its group."""

    def __init__(self, mode: str, group: dist.ProcessGroup, sequence: bool, overlap: Overlap) -> None:
        self.mode, self.group, self.sequence, self.overlap = mode, group, sequence, overlap
        self._name = ""

    def caster(self, caster: Any, slot: str) -> Any:
        axis = _AXES[self.mode][slot][self.sequence]
        return caster if axis is None else shared(caster, axis, self.group)

    def layer(self, layer: Layer, whole: bool = False) -> Layer:
        """A call on this rank's operands, with its collectives. With `whole`, its output's GEMM is never chunked."""
        chunked = self.overlap.chunked(self.mode)
        self._agree(layer, chunked)
        ranks = comm.size(self.group) if self.mode == "row" else 1
        if self.sequence and (not layer.lead or layer.lead[0] % ranks):
            first = f"that is a multiple of tp_size, {ranks}" if ranks > 1 else "of tokens"
            raise ValueError(
                f"inp has shape {(*layer.lead, layer.k)}; accepted with sequence_parallel: a first dimension {first}"
            )
        return LAYERS[self.mode](layer, self.group, self.sequence, (chunked[0] and not whole, chunked[1]))

    def _agree(self, layer: Layer, chunked: tuple[bool, bool]) -> None:
        """Ranks compare notes when a fact has changed. Tokens change for all layers of a kind at once."""
        recorder.refuse()
        kind = f"{self.mode}-parallel layer"
        self._name = self._name or f"{kind} {next(_numbers.setdefault(self.group, itertools.count(1)))}"
        agree(
            self.group,
            self._name if torch.is_grad_enabled() else f"{self._name} under no_grad",
            weight=(layer.n, layer.k),
            dtype=layer.dtype,
            recipe=MODES[key].label if (key := local.autocast.key) else "none",
            sequence_parallel=self.sequence,
            gradients=(layer.x_dtype, layer.weight_dtype),
            overlap=chunked,
        )
        agree(self.group, f"a {kind} of {layer.n}x{layer.k}", tokens=layer.lead)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: comm.Group) -> Tensor:
        ctx.group = group
        return comm.all_gather(x, group).wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return comm.reduce_scatter(grad, ctx.group).wait(), None


#: All ranks' x along the first dimension, given x and the group. The ranks' gradients are summed.
gather = _Gather.apply
