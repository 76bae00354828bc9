"""`LogNvfp4TensorStats`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tek.debug.features.api import Config, Scheduled, api_method
from tek.debug.features.log_fp8_tensor_stats import LogFp8TensorStats
from tek.debug.pytorch import statistics


class LogNvfp4TensorStats(Scheduled):
    """Logs the `stats` of `LogFp8TensorStats`, such as underflows% and mse, for NVFP4 tensors. Others are skipped."""

    def check_if_stat_is_supported(self, stat: str) -> bool:
        """True, or a `ValueError`."""
        if not isinstance(stat, str) or stat.removesuffix("_columnwise") not in statistics.OF_ROUNDING:
            raise ValueError(f"stats has {stat!r}; accepted: {', '.join(statistics.OF_ROUNDING)}")
        return True

    def get_stat_with_prefix(self, stat: str) -> str:
        """A statistic's name in the log."""
        return f"nvfp4_{stat}"

    @contextlib.contextmanager
    def update_aux_dict(
        self, aux_dict: dict[str, Any], quantized_tensor: Any, quantizer: Any, original_tensor: Tensor
    ) -> Iterator[dict[str, Any]]:
        aux_dict.update(nvfp4=quantized_tensor, original_tensor=original_tensor)
        yield aux_dict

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
        stats = list(map(self.get_stat_with_prefix, filter(self.check_if_stat_is_supported, statistics.listed(config))))
        if statistics.recipe_of(quantizer) != "nvfp4":
            statistics.skip(self, layer_name, tensor_name, "it is not quantized to NVFP4")
            return
        copies = rowwise_quantized_tensor, columnwise_quantized_tensor, quantizer
        LogFp8TensorStats().inspect_tensor({"stats": stats}, layer_name, tensor_name, iteration, None, tensor, *copies)
