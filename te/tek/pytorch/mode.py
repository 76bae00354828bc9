"""What `autocast` has switched on in this thread."""

import functools
import hashlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from tek.common.recipe import Recipe
from tek.common.scheme import Scheme, rebuild, scheme_of

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Mode:
    """A recipe, resolved, and the process group that reduces its amaxes.

    Compiled graphs name a mode by its `key`. That starts with a digest of what shapes depend on, because Inductor
    caches graphs across processes.
    """

    key: str
    scheme: Scheme
    recipe: Recipe
    group: Any
    calibrating: bool = False  # nothing is quantized, and the forward scales follow the amaxes

    @functools.cached_property
    def label(self) -> str:
        """What ranks must agree on, in words that are the same in every process."""
        scheme = self.scheme
        parts = ["custom"] if scheme.factory else [spec.label for spec in (scheme.x, scheme.weight, scheme.grad)]
        if rule := scheme.delayed:
            parts.append(f"history {rule.length}, margin {getattr(self.recipe, 'margin', 0)}")
        return ", ".join(filter(None, [*parts, scheme.backward_override, "calibrating" * self.calibrating]))


MODES: weakref.WeakValueDictionary[str, Mode] = weakref.WeakValueDictionary()
_serial = itertools.count()


@functools.lru_cache(maxsize=256)
def _mode(snapshot: tuple[Any, ...], group: Any, calibrating: bool = False) -> Mode:
    if group is not None and not isinstance(group, dist.ProcessGroup) and group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"amax_reduction_group is {group!r}; accepted: None or a torch.distributed.ProcessGroup")
    recipe, scheme = rebuild(snapshot), scheme_of(snapshot)
    digest = hashlib.sha256(repr((scheme.x, scheme.weight, scheme.grad, scheme.backward_override)).encode()).hexdigest()
    if calibrating:
        vars(recipe).update(fp8_dpa=False, fp8_mha=False)
    mode = Mode(f"{digest[:12]}-{next(_serial)}", scheme, recipe, group, calibrating)
    MODES[mode.key] = mode
    return mode


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def untraced(function: _F) -> _F:
    """`torch.compiler.disable`, without importing Dynamo: until something else has, nothing can be tracing."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(_F, call)


def mode_key(snapshot: tuple[Any, ...], group: Any, calibrating: bool = False) -> str:
    """Empty if `calibrating` a recipe that has no scales to learn."""
    try:
        if calibrating:
            scheme = scheme_of(snapshot)
            return _mode(snapshot, group, True).key if scheme.delayed or scheme.factory else ""
        return _mode(snapshot, group).key
    except TypeError:
        # The cache's complaint about a list, say, names no argument. Without the cache, the checks get to speak.
        _mode.__wrapped__(snapshot, group)
        raise


class Autocast:
    """A plain object, since Dynamo can trace changes to one but not to a `threading.local`."""

    def __init__(self) -> None:
        self.key = ""  # of the innermost autocast's mode; empty if that is disabled, or there is none
        self.outer_keys: list[str] = []
        self.unclaimed = False  # see `FP8GlobalStateManager.is_first_fp8_module`


class _Local(threading.local):
    def __init__(self) -> None:
        self.autocast = Autocast()


local = _Local()
