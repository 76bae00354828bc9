"""Newton-Schulz orthogonalization, as Muon uses it, of a matrix that may be sharded over a process group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.tensor.base import FLOAT_TYPES

Coefficients = Sequence[tuple[float, float, float]]

#: The published (a, b, c) of each step, and whether they start over after the last, which otherwise repeats.
_SCHEDULES: dict[str, tuple[Coefficients, bool]] = {
    "simple": ([(3.4445, -4.7750, 2.0315)], True),
    "quintic": (
        [
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        ],
        True,
    ),
    "polar_express": (
        [
            (8.2051, -22.9019, 16.4607),
            (4.0664, -2.8612, 0.5184),
            (3.9096, -2.8234, 0.5250),
            (3.2856, -2.4153, 0.4853),
            (2.2779, -1.6198, 0.3985),
            (1.8726, -1.2307, 0.3585),
            (1.8564, -1.2132, 0.3568),
            (1.8750, -1.2500, 0.3750),
        ],
        False,
    ),
    "cans": (
        [
            (8.4703, -25.1081, 18.6293),
            (4.1828, -3.1087, 0.5806),
            (3.9619, -2.9541, 0.5630),
            (3.2866, -2.4647, 0.5074),
            (2.2737, -1.6447, 0.4162),
        ],
        False,
    ),
    "aol": (
        [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
        True,
    ),
}


def get_coefficients(steps: int, coefficient_type: str = "quintic") -> list[tuple[float, float, float]]:
    """(a, b, c) for each step, which takes a singular value s to a·s + b·s³ + c·s⁵."""
    if coefficient_type not in _SCHEDULES:
        raise ValueError(f"coefficient_type is {coefficient_type!r}; accepted: {', '.join(_SCHEDULES)}")
    if not isinstance(steps, int) or steps < 0:
        raise ValueError(f"the number of steps is {steps!r}; accepted: an integer, 0 or more")
    schedule, cycles = _SCHEDULES[coefficient_type]
    return [schedule[step % len(schedule) if cycles else min(step, len(schedule) - 1)] for step in range(steps)]


class CusolverMpCtx:
    """The ranks that share a matrix. None is the default group, or this process alone if there is none."""

    def __init__(self, group: Any) -> None:
        alone = group is None and not dist.is_initialized()
        self.nranks, self.rank = (1, 0) if alone else (dist.get_world_size(group), dist.get_rank(group))
        self._group, self._destroyed = group, False

    @property
    def group(self) -> Any:
        return self._group

    def destroy(self) -> None:
        """End its use. The group is left as it is."""
        self._destroyed = True


def _checked(x: Tensor, ctx: CusolverMpCtx, steps: int, coefficients: Coefficients | None) -> Coefficients:
    if x.dim() != 2 or x.dtype not in FLOAT_TYPES:
        raise ValueError(f"x is {x.dtype}{list(x.shape)}; accepted: a 2D tensor of float32, bfloat16 or float16")
    if not isinstance(ctx, CusolverMpCtx):
        raise TypeError(f"ctx is a {type(ctx).__name__}; accepted: a CusolverMpCtx")
    if ctx._destroyed:
        raise RuntimeError("ctx has been destroyed; accepted: a CusolverMpCtx in use")
    coefficients = get_coefficients(steps) if coefficients is None else list(coefficients)
    if len(coefficients) != steps or not all(isinstance(one, Sequence) and len(one) == 3 for one in coefficients):
        raise ValueError(f"coefficients is {coefficients!r}; accepted: (a, b, c) for each of {steps} iterations")
    return coefficients


def _agree(ctx: CusolverMpCtx, x: Tensor, coefficients: Coefficients, how: str) -> None:
    """A model's matrices take turns, so each size has an entry of its own."""
    agree(ctx.group, f"newton_schulz on {len(x)} lines, {how}", dtype=x.dtype, coefficients=str(coefficients))


@torch.no_grad()
def _orthogonalized(x: Tensor, coefficients: Coefficients, ctx: CusolverMpCtx | None) -> Tensor:
    """With `ctx`, x is some of the columns. Only the Gram matrix travels, which is cheap if x is wide."""
    sharded = ctx is not None and ctx.nranks > 1

    def summed(part: Tensor) -> Tensor:
        return comm.all_reduce(part, ctx.group).wait() if ctx and sharded else part

    if ctx and sharded:
        _agree(ctx, x, coefficients, "distributed")
    if not sharded and x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T, coefficients, None).T
    norm = summed(torch.linalg.vector_norm(x, dtype=torch.float64).square()).sqrt()
    x = (x.float() / norm.clamp(min=torch.finfo(torch.float32).tiny)).to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        for a, b, c in coefficients:
            gram = summed(x @ x.T)
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def newton_schulz(
    x: Tensor, ctx: CusolverMpCtx, num_iterations: int = 5, coefficients: Coefficients | None = None
) -> None:
    """Bring the singular values of a matrix near 1, in place. x is this rank's columns of it."""
    coefficients = _checked(x, ctx, num_iterations, coefficients)
    x.detach().copy_(_orthogonalized(x, coefficients, ctx))


def newton_schulz_tp(
    x: Tensor,
    ctx: CusolverMpCtx,
    num_iterations: int = 5,
    coefficients: Coefficients | None = None,
    partition_dim: int | None = None,
    tp_mode: str = "duplicated",
) -> None:
    """The same for a matrix that every rank holds whole, or that is sharded equally along `partition_dim`.

    With `tp_mode` "duplicated" every rank gathers the matrix and does all the work. With "distributed" none does.
    """
    coefficients = _checked(x, ctx, num_iterations, coefficients)
    if partition_dim not in (None, 0, 1):
        raise ValueError(f"partition_dim is {partition_dim!r}; accepted: None, 0, 1")
    if tp_mode not in ("duplicated", "distributed"):
        raise ValueError(f"tp_mode is {tp_mode!r}; accepted: 'duplicated', 'distributed'")
    columns = x.detach().T if partition_dim == 0 else x.detach()
    if partition_dim is None or ctx.nranks == 1 or tp_mode == "distributed":
        columns.copy_(_orthogonalized(columns, coefficients, None if partition_dim is None else ctx))
        return
    _agree(ctx, columns, coefficients, f"duplicated in shards of {columns.shape[1]}")
    whole = torch.cat(comm.all_gather(columns[None], ctx.group).wait().unbind(), 1)
    columns.copy_(_orthogonalized(whole, coefficients, None).tensor_split(ctx.nranks, 1)[ctx.rank])
