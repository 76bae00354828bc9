"""Statistics between steps. They stay on the device, and merge exactly over microbatches and ranks."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

#: For each kind of summary, how two of them merge, and the statistic of its parts.
_KINDS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Callable[..., Tensor]]] = {
    "min": (torch.minimum, lambda least: least),
    "max": (torch.maximum, lambda most: most),
    "sum": (torch.add, lambda total: total),
    "root": (torch.add, torch.sqrt),
    "mean": (torch.add, lambda count, total: total / count),
    "std": (torch.add, lambda n, total, squares: ((squares - total**2 / n).clamp(min=0) / (n - 1).clamp(min=1)).sqrt()),
    "span": (torch.maximum, lambda top, negated_bottom: (top + negated_bottom).clamp(min=0)),
}


class Summary(NamedTuple):
    kind: str
    parts: Tensor  # FP64, in the order that `_KINDS` takes them

    def merged(self, other: "Summary") -> "Summary":
        return Summary(self.kind, _KINDS[self.kind][0](self.parts, other.parts.to(self.parts.device)))

    def value(self) -> float:
        return float(_KINDS[self.kind][1](*self.parts))


def summary(kind: str, *parts: Tensor | int) -> Summary:
    """The last part is a tensor."""
    like: Any = parts[-1]
    tensors = [x.double() if isinstance(x, Tensor) else like.new_full((), x, dtype=torch.float64) for x in parts]
    return Summary(kind, torch.stack(tensors))


_Key = tuple[str, str, str, int]  # the layer, the tensor, the statistic and the iteration
_entries: dict[_Key, Summary] = {}
_lock = threading.Lock()  # backward passes run in threads of their own


def _enter(entries: dict[_Key, Summary], key: _Key, new: Summary) -> None:
    """Every microbatch and data-parallel rank has the same weight, so it counts once."""
    if key not in entries:
        entries[key] = new
    elif key[1] != "weight":
        entries[key] = entries[key].merged(new)


def add(layer: str, tensor: str, iteration: int, summaries: dict[str, Summary]) -> None:
    with _lock:
        for stat, new in summaries.items():
            _enter(_entries, (layer, tensor, stat, iteration), new)


def clear() -> None:
    _entries.clear()


def take(gather: bool, group: Any) -> list[tuple[str, float, int]]:
    """Each statistic's name, value and iteration, which are then forgotten. With `gather`, all of `group` must call."""
    with _lock:
        entries = {key: Summary(kind, parts.cpu()) for key, (kind, parts) in _entries.items()}
        _entries.clear()
    if gather and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(ranks, {key: (kind, parts.tolist()) for key, (kind, parts) in entries.items()}, group)
        entries = {}
        for theirs in ranks:
            for key, (kind, parts) in theirs.items():
                _enter(entries, key, Summary(kind, torch.tensor(parts, dtype=torch.float64, device="cpu")))
    return [("_".join(key[:3]), found.value(), key[3]) for key, found in entries.items()]
