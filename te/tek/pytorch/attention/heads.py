"""The heads of an attention module, and a tensor-parallel rank's share of them."""

from typing import Any

from tek.pytorch.attention.settings import check_count
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.parallel.tensor import SharedByCopies, ranks_of


def head_sizes(kv_channels: Any) -> tuple[int, int]:
    """Of a key, and of a value."""
    pair = isinstance(kv_channels, tuple | list) and len(kv_channels) == 2
    key, value = kv_channels if pair else (kv_channels, kv_channels)
    return check_count("kv_channels", key), check_count("kv_channels", value)


class HeadsModule(TransformerEngineBaseModule):
    """Heads are independent, so a tensor-parallel rank just takes its share of them, and nothing is sent."""

    def __init__(self, name: str | None) -> None:
        super().__init__(name)
        self._shared_groups: dict[str, Any] = {}  # ahead of the groups themselves, where `deepcopy` meets it first

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Modules pickled by an earlier tek lack this."""
        super().__setstate__({"_shared_groups": {}, **state})

    def _divide(self, tp_group: Any, tp_size: Any, **heads: int) -> int:
        """Among how many ranks each of these numbers of heads is divided. A group has the last word."""
        self.tp_size = ranks = ranks_of(tp_group, tp_size)
        for name, count in heads.items():
            if count % ranks:
                raise ValueError(f"{name} is {count}; accepted: a multiple of the tensor-parallel size, {ranks}")
        HeadsModule.set_tensor_parallel_group(self, tp_group)
        return ranks

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """A module that was built with all of its heads keeps them, as in a layer that is not divided."""
        if (ranks := ranks_of(tp_group, self.tp_size)) != self.tp_size > 1:
            raise ValueError(f"tp_group has {ranks} ranks; accepted: tp_size, {self.tp_size}, which divided the heads")
        self._shared_groups["tensor"], self.tp_group = tp_group and SharedByCopies(tp_group), tp_group
