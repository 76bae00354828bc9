"""`fuse_wgrad_accumulation` and `delay_wgrad_compute`: weight gradients that do not go back to autograd."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tek.pytorch import backward_pass
from tek.pytorch.capture import Session, capture
from tek.pytorch.device import is_dense
from tek.pytorch.parallel.data import is_resharded
from tek.pytorch.tensor.base import FLOAT_TYPES, plain

#: The weight gradient's GEMM, given its type, bias, addend and output.
Compute = Callable[..., Tensor]
#: The last backward pass that overwrote each weight's `main_grad`.
_overwritten = WeakIdKeyDictionary()


class WeightGradStore:
    """The weight gradients that a module's backward passes have left for `backward_dw`, oldest first."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = bool(enabled)
        self.hooks: list[Callable[[], Any]] = []
        self.passes: deque[list[_Job]] = deque()

    def delay_wgrad_compute(self) -> bool:
        return self.enabled

    def run_oldest(self) -> None:
        if not self.passes:
            raise RuntimeError("backward_dw has no weight gradient to compute; accepted: one call per backward pass")
        with torch.no_grad():
            jobs = self.passes[0]
            while jobs:  # a job that fails stays owed
                jobs[0]()
                del jobs[0]
        self.passes.popleft()
        for hook in self.hooks:
            hook()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a module owes nothing."""
        return WeightGradStore, (self.enabled,)


@functools.cache
def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _main_grad(weight: Any) -> Tensor:
    main = weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)
    if not isinstance(main, Tensor) or (main.shape, main.device) != (weight.shape, weight.device):
        found = f"{tuple(main.shape)} on {main.device}" if isinstance(main, Tensor) else "missing"
        raise ValueError(
            f"weight.main_grad is {found}; accepted with fuse_wgrad_accumulation: "
            f"a tensor of shape {tuple(weight.shape)} on {weight.device}"
        )
    if main.dtype not in FLOAT_TYPES:
        raise TypeError(f"weight.main_grad has type {main.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
    if plain(main, "weight.main_grad") is not main:
        raise TypeError(f"weight.main_grad is a {type(main).__name__}; accepted: a torch.Tensor")
    return main


def _overwrites(part: Tensor, first: bool, task: int) -> bool:
    """Once in a pass: a weight may be used twice."""
    if not (first or getattr(part, "overwrite_main_grad", False)) or _overwritten.get(part) == task:
        return False
    _overwritten[part] = task
    return True


class _Job(NamedTuple):
    """One weight's gradient, from the backward pass `task`."""

    compute: Compute
    parts: Sequence[Tensor]
    fused: bool
    first: bool
    task: int | None  # None in a graph, which always adds
    operands: list[tuple[Tensor, int]]  # with their versions, if the job waits

    def _overwrites(self, part: Tensor) -> bool:
        return self.task is not None and _overwrites(part, self.first, self.task)

    def _mains(self) -> list[Tensor | None]:
        return [_main_grad(part) if self.fused and part.requires_grad else None for part in self.parts]

    def run_for_graph(self, session: Session) -> None:
        """A warm-up plans the same GEMM as the capture, but gives it other memory to write."""
        mains = self._mains()
        session.accumulated += [(part, main) for part, main in zip(self.parts, mains, strict=True) if main is not None]
        self._replace(task=None)._run(mains if session.graph else [x if x is None else x.clone() for x in mains])

    def __call__(self) -> None:
        if not self.fused and any(map(is_resharded, self.parts)):
            raise RuntimeError(
                "FSDP has resharded the weight, and would never see this gradient; accepted with delay_wgrad_compute: "
                "backward_dw before FSDP reshards and reduces"
            )
        if any(operand._version != version for operand, version in self.operands):
            raise RuntimeError("a layer's input or gradient was changed in place; accepted: a change after backward_dw")
        self._run(self._mains())

    def _run(self, mains: list[Tensor | None]) -> None:
        parts, whole = self.parts, mains[0] if len(mains) == 1 else None
        if whole is not None and is_dense(whole):
            self.compute(whole.dtype, None, None if self._overwrites(parts[0]) else whole, whole)
            return
        gradient = self.compute(torch.float32 if self.fused else parts[0].dtype, None, None)
        for part, main, rows in zip(parts, mains, gradient.split([len(part) for part in parts]), strict=True):
            if main is not None:
                (main.copy_ if self._overwrites(part) else main.add_)(rows)
            elif part.requires_grad:
                part.grad = rows if part.grad is None else part.grad.add_(rows)


class Sink:
    """Takes the gradient of one weight, whose rows are those of `parts`, in one call of its module."""

    _JOB = _Job

    def __init__(self, parts: Sequence[Tensor], fused: bool, first: bool, store: WeightGradStore) -> None:
        if not all(part.is_leaf for part in parts):
            argument = "fuse_wgrad_accumulation" if fused else "delay_wgrad_compute"
            raise ValueError(f"the weight is computed from other tensors; accepted with {argument}: a parameter")
        self.parts, self.fused, self.first, self.store = parts, fused, first, store

    def take(self, compute: Compute, operands: Sequence[Tensor], joins: bool) -> Tensor | None:
        """What autograd gets instead. With `joins`, the same backward pass has just given this store a gradient."""
        store, first = self.store, self.first and not capture.session
        session = capture.session if capture.session and not capture.session.foreign else None
        versions = [(operand, operand._version) for operand in operands if store.enabled and not session]
        job = self._JOB(compute, self.parts, self.fused, first, backward_pass.current().task, versions)
        if session:
            _report(session, store, job, joins)
        elif not store.enabled:
            job()
        elif joins:
            store.passes[-1].append(job)
        else:
            store.passes.append([job])
        marked: list[Any] = [part for part in self.parts if self.fused and hasattr(part, "grad_added_to_main_grad")]
        if not marked:
            return None
        if session:
            session.marked += marked
        else:
            _mark(marked)
        return self._stand_ins(marked, session)

    def _stand_ins(self, marked: list[Any], session: Session | None) -> Any:
        return stand_in(torch.Size((sum(len(part) for part in self.parts), marked[0].shape[1])), marked[0], session)


def stand_in(shape: torch.Size, like: Tensor, session: Session | None) -> Tensor:
    """Megatron's hooks run only for a parameter that gets a gradient. Its values mean nothing."""
    placeholder = _placeholder(shape, like.dtype, like.device).detach()
    if session:
        session.placeholders.add(placeholder.data_ptr())
    return placeholder.zero_() if getattr(like, "zero_out_wgrad", False) else placeholder


def _mark(weights: Sequence[Any]) -> None:
    for weight in weights:
        weight.grad_added_to_main_grad = True


def _report(session: Session, store: WeightGradStore, job: _Job, joins: bool) -> None:
    """Delayed GEMMs stay out of the graph: launching one costs no more than launching a graph of it would."""
    if not store.enabled:
        job.run_for_graph(session)
    elif joins:
        session.deferred[-1][1].append(job)
    else:
        session.deferred.append((store, [job]))


def before_replay(session: Session, first: bool) -> list[list[_Job]]:
    """Do on the host what a captured backward pass left undone. Gives the lists that `backward_dw` will empty."""
    task = backward_pass.current().task
    for weight, main in session.accumulated:
        if _main_grad(weight).data_ptr() != main.data_ptr():
            raise RuntimeError("weight.main_grad has been replaced; accepted: the one that the graph was captured with")
    for weight, main in session.accumulated:
        if _overwrites(weight, first, task):
            main.zero_()
    _mark(session.marked)
    owed = [[job._replace(first=first, task=task) for job in jobs] for _, jobs in session.deferred]
    for (store, _), jobs in zip(session.deferred, owed, strict=True):
        store.passes.append(jobs)
    return owed


def map_operands(session: Session, function: Callable[[Any], Any]) -> None:
    """Replace the arguments that a captured pass's delayed GEMMs hold."""
    for _, jobs in session.deferred:
        for index, job in enumerate(jobs):
            if isinstance(compute := job.compute, functools.partial):
                jobs[index] = job._replace(compute=functools.partial(compute.func, *map(function, compute.args)))
