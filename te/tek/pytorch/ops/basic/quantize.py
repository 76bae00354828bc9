"""`Quantize`."""

from typing import Any

from torch import Tensor

from tek.pytorch.mode import MODES, local
from tek.pytorch.ops.builtin import Builtin
from tek.pytorch.tensor.base import QuantizedTensor


class Quantize(Builtin):
    """Inside `autocast`, gives a quantized tensor in the forward pass, the backward pass or both.

    The formats are those of a linear layer's input and of its output's gradient.
    """

    _direct = False

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self._quantize_forward, self._quantize_backward = bool(forward), bool(backward)

    def num_quantizers(self, mode: str) -> int:
        return int(self._quantize_forward if mode == "forward" else self._quantize_backward)

    def _rehearse(self, x: Tensor, extra: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
        """A graph would hand over a quantized input by its values, which would then be quantized again."""
        return None if isinstance(x, QuantizedTensor) else super()._rehearse(x, extra, kwargs)

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return x

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        """An exported linear layer rounds its own input."""
        return input_

    def op_forward(  # type: ignore[override]
        self, ctx: Any, input_: Tensor, prev_op_grad_output_quantizer: Any, next_op_input_quantizer: Any
    ) -> Tensor:
        active = bool(local.autocast.key) and not input_.is_meta
        forward = self.get_input_quantizer() if active else None
        if active and MODES[local.autocast.key].calibrating:
            if forward is not None:
                forward.calibrate(input_)
            forward, active = None, False
        ctx.quantizer = self.get_grad_output_quantizer() if active else None
        return _quantized(forward, input_)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return _quantized(ctx.quantizer, grad_output), ()


def _quantized(quantizer: Any, x: Tensor) -> Tensor:
    return x if quantizer is None or isinstance(x, QuantizedTensor) else quantizer(x)
