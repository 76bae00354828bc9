"""`DumpTensors`."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.debug.features.api import Config, Scheduled, api_method
from tek.debug.files import replacing
from tek.debug.pytorch.statistics import skip
from tek.pytorch.tensor import QuantizedTensor


class TensorLogger:
    """Writes `tensor_dumps/rank_R/iter_NNNNNN/LAYER_TENSOR.pt` under a folder."""

    def __init__(self) -> None:
        self.root_dir: Path | None = None

    def initialize(self, root_log_dir: str | os.PathLike[str]) -> None:
        self.rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self.root_dir = Path(root_log_dir, "tensor_dumps", f"rank_{self.rank}")
        self.root_dir.mkdir(parents=True, exist_ok=True)

    def ensure_initialized(self, root_log_dir: str | os.PathLike[str]) -> None:
        if self.root_dir is None or self.root_dir.parents[1] != Path(root_log_dir):
            self.initialize(root_log_dir)

    def save_tensor(self, tensor: Any, layer_name: str, tensor_name: str, iteration: int) -> None:
        if self.root_dir is None:
            raise RuntimeError("this TensorLogger has no folder: call initialize first")
        name = re.sub(r'[/\\:*?"<>|. \0]', "_", f"{layer_name}_{tensor_name}")
        path = self.root_dir / f"iter_{iteration:06d}" / f"{name}.pt"
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as unfinished:
            torch.save(tensor, unfinished)


class DumpTensors(Scheduled):
    """Saves the listed `tensors` in the log folder, as dicts with the keys "high_precision" and "quantized".

    `high_precision_tensor` and `quantized_tensor` ask for each. Of a step's microbatches, the last is kept.
    """

    def __init__(self) -> None:
        self.logger = TensorLogger()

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
        from nvdlfw_inspect.logging import get_logger

        if not (config.get("high_precision_tensor") or config.get("quantized_tensor")):
            skip(self, layer_name, tensor_name, "neither high_precision_tensor nor quantized_tensor is true")
        dump: dict[str, Any] = {}
        if config.get("high_precision_tensor") and tensor is not None:
            dump["high_precision"] = tensor.detach().clone()  # a view would be saved with all of its base
        copy = columnwise_quantized_tensor if rowwise_quantized_tensor is None else rowwise_quantized_tensor
        if config.get("quantized_tensor") and copy is not None and copy is not tensor:
            dump["quantized"] = copy.detach().clone()
            if isinstance(copy, QuantizedTensor) and hasattr(quantizer, "scale"):
                dump["quantized"].update_quantizer(None)  # its scale may be a view of every layer's state
        if dump:
            self.logger.ensure_initialized(get_logger().root_log_dir)
            self.logger.save_tensor(dump, layer_name, tensor_name, iteration)
