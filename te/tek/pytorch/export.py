"""Export to ONNX, in standard operators only."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tek.pytorch.handle import Compilable
from tek.pytorch.onnx.rounding import round_fp8
from tek.pytorch.traced import exporting

__all__ = ["assert_warmed_up", "is_in_onnx_export_mode", "onnx_export", "te_translation_table"]


@contextlib.contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """While enabled, modules run as plain torch operations, in every thread, and leave their state alone.

    Call `torch.onnx.export(..., dynamo=True, custom_translation_table=te_translation_table)` inside it.
    """
    if enabled not in (True, False):
        raise TypeError(f"enabled is {enabled!r}; accepted: True or False")
    before, exporting.on = exporting.on, bool(enabled)
    try:
        yield
    finally:
        exporting.on = before


def is_in_onnx_export_mode() -> bool:
    return exporting.on


def assert_warmed_up(module: torch.nn.Module) -> None:
    """Raise unless a module of ours has run, or every one in a model has. Until then delayed scales mean nothing."""
    if not isinstance(module, Compilable):
        for child in module.children():
            assert_warmed_up(child)
    elif not module.forwarded_at_least_once:
        raise AssertionError(f"a {type(module).__name__} has never run; accepted: one forward pass before the export")


def _quantize_and_dequantize(x: Any, step: Any, fmt: str, paired: bool = True) -> Any:
    from onnxscript import ir
    from onnxscript import opset19 as op

    kind = ir.DataType.FLOAT8E4M3FN if fmt == "e4m3" else ir.DataType.FLOAT8E5M2
    zero = op.Constant(value=ir.tensor(np.zeros(tuple(step.shape), kind.numpy())))
    codes = op.QuantizeLinear(x, step, zero, axis=-1)
    if paired:
        return op.DequantizeLinear(codes, step, zero, axis=-1)
    return op.Mul(op.Cast(codes, to=ir.DataType.FLOAT), step)


#: For `torch.onnx.export`'s `custom_translation_table`.
te_translation_table: dict[Any, Any] = {round_fp8: _quantize_and_dequantize}
