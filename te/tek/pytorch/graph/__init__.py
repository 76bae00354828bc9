"""CUDA graphs of modules' forward and backward passes."""

from tek.pytorch.graph.make import make_graphed_callables
from tek.pytorch.graph.manual import (
    is_graph_capturing,
    restore_fp8_tensors,
    save_fp8_tensors,
    set_capture_end,
    set_capture_start,
)

__all__ = [
    "is_graph_capturing",
    "make_graphed_callables",
    "restore_fp8_tensors",
    "save_fp8_tensors",
    "set_capture_end",
    "set_capture_start",
]
