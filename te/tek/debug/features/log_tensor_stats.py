"""`LogTensorStats`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from tek.debug.features.api import Config, Scheduled, api_method
from tek.debug.pytorch import ledger, statistics
from tek.debug.pytorch.ledger import Summary
from tek.pytorch.tensor.base import plain

_BLOCKWISE = "max_blockwise_dynamic_range"


def _statistic(stat: Any, both_ways: bool) -> tuple[str, Callable[[Tensor], Summary]]:
    """The name in the log, and the function."""
    if isinstance(stat, str) and stat.lower() in statistics.OF_VALUES:
        return stat.lower(), statistics.OF_VALUES[stat.lower()]
    if stat != _BLOCKWISE and not (isinstance(stat, Mapping) and list(stat) == [_BLOCKWISE]):
        raise ValueError(f"stats has {stat!r}; accepted: {', '.join(statistics.OF_VALUES)}, {_BLOCKWISE}")
    options = {} if stat == _BLOCKWISE else stat[_BLOCKWISE] or {}
    size, dims = (options.get("block_size", 32), options.get("dims", 1)) if isinstance(options, Mapping) else (0, 0)
    if not isinstance(size, int) or size < 1 or dims not in (1, 2) or options.keys() - {"block_size", "dims"}:
        raise ValueError(f"{_BLOCKWISE} is {options!r}; accepted: a positive block_size, and dims of 1 or 2")
    name = f"{_BLOCKWISE}_block_size_{size}_dims_{dims}" + "_max_over_orientations" * both_ways
    return name, functools.partial(statistics.blockwise_range, size=size, square=dims == 2, both_ways=both_ways)


class LogTensorStats(Scheduled):
    """Logs `stats` of the listed `tensors` before they are quantized, at each `debug_api.step()`.

    They are min, max, mean, std, l1_norm, l2_norm, cur_amax, dynamic_range, and max_blockwise_dynamic_range with its
    `block_size` and `dims`.
    """

    @api_method
    def inspect_tensor(
        self,
        config: Config,
        layer_name: str,
        tensor_name: str,
        iteration: int,
        tp_group: Any,
        tensor: Tensor | None,
        rowwise_quantized_tensor: Any = None,
        columnwise_quantized_tensor: Any = None,
        quantizer: Any = None,
        tp_size: int = 1,
    ) -> None:
        both_ways = tensor_name in ("activation", "weight")  # as in TE, whichever copies this call has made
        chosen = dict(_statistic(stat, both_ways) for stat in statistics.listed(config))
        values = plain(rowwise_quantized_tensor if tensor is None else tensor, "tensor").detach().float()
        if values.numel():
            ledger.add(layer_name, tensor_name, iteration, {name: measure(values) for name, measure in chosen.items()})
