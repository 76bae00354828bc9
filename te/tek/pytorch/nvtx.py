"""NVTX ranges around modules, attention, GEMMs and kernel launches, for Nsight.

`enable` puts wrappers in place and `disable` takes them out, so no op ever checks whether ranges are wanted.
NVTE_NVTX_ENABLED=1, set before `tek.pytorch` is imported, enables them too.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tek.pytorch import delayed, runner
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.gemm import Gemm
from tek.pytorch.unquantized import PlainGemm

_is_compiling = torch.compiler.is_dynamo_compiling
_originals: dict[tuple[Any, str], Any] = {}


def enable() -> None:
    """Emit ranges from now on, in every thread. Ops are planned again on their next call."""
    if _originals:
        return
    if _library() is None:
        warnings.warn("NVTX ranges need a CUDA build of torch, or the package nvtx", stacklevel=2)
        return
    for owner, attribute, wrap in _targets():
        _originals[owner, attribute] = original = vars(owner)[attribute]
        wrapper = wrap(getattr(owner, attribute))
        setattr(owner, attribute, staticmethod(wrapper) if isinstance(original, staticmethod) else wrapper)
    runner.clear_cache()


def disable() -> None:
    if _originals:
        for (owner, attribute), original in _originals.items():
            setattr(owner, attribute, original)
        _originals.clear()
        runner.clear_cache()


def range_push(msg: str) -> None:
    """Open a range, if ranges are enabled."""
    if _originals and not _is_compiling():
        _library()[0](msg)


def range_pop(msg: str | None = None) -> None:
    """Close this thread's latest range, whatever `msg` is."""
    if _originals and not _is_compiling():
        _library()[1]()


@functools.cache
def _library() -> Any:
    """The functions that push and pop, or None."""
    try:
        torch.cuda.nvtx.mark("tek")
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    except RuntimeError:  # a build without CUDA
        try:
            nvtx = importlib.import_module("nvtx")
        except ImportError:
            return None
        return nvtx.push_range, nvtx.pop_range


def _ranged(label: Callable[..., str], function: Callable[..., Any]) -> Callable[..., Any]:
    """`label` is given the positional arguments."""
    push, pop = _library()

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if _is_compiling() or not _originals:  # a range would break the graph; a plan can outlive `disable`
            return function(*arguments, **keywords)
        recorder.refuse()
        push("tek." + label(*arguments))
        try:
            return function(*arguments, **keywords)
        finally:
            pop()

    return wrapper


def _labelled(label: str | Callable[..., str]) -> Callable[..., Any]:
    return functools.partial(_ranged, (lambda *_: label) if isinstance(label, str) else label)


def _with_ranged_call(initialize: Callable[..., None]) -> Callable[..., None]:
    def wrapper(program: runner.Program, *arguments: Any, **keywords: Any) -> None:
        initialize(program, *arguments, **keywords)
        program.call = _labelled(program.label)(program.call)

    return wrapper


def _module_label(module: torch.nn.Module, *_: Any) -> str:
    name = getattr(module, "name", None)
    return f"{type(module).__name__} {name}" if name else type(module).__name__


def _ours(base: type) -> set[type]:
    children: list[type] = base.__subclasses__()
    found = {cls for cls in children if cls.__module__.startswith("tek.pytorch")}
    found -= {cls for cls in found if cls.__module__.startswith("tek.pytorch.compiled")}
    return found.union(*map(_ours, found))


def _targets() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    yield runner.Program, "__init__", _with_ranged_call
    yield Gemm, "multiply", _labelled(lambda gemm, *_: f"gemm {gemm.a.label} x {gemm.b.label}")
    yield PlainGemm, "multiply", _labelled(lambda _, a, *__: f"gemm {str(a.dtype).removeprefix('torch.')}")
    yield delayed._Pool, "update", _labelled("scale update")
    for module in _ours(torch.nn.Module):
        if "forward" in vars(module):
            yield module, "forward", _labelled(_module_label)
    for function in _ours(torch.autograd.Function):
        for side in ("forward", "backward"):  # a fused layer skips its children's `forward`, but not these
            yield function, side, _labelled(f"{function.__name__.lstrip('_')} {side}")


def _enable_if_asked() -> None:
    if os.environ.get("NVTE_NVTX_ENABLED", "0") == "1":
        enable()
