"""The norm at the front of `LayerNormLinear` and `LayerNormMLP`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.fused_functions import Front
from tek.pytorch.linear_function import describe
from tek.pytorch.module import checks
from tek.pytorch.module.normalization import NORMALIZATIONS, checked_parameters, norm_of, reset_norm
from tek.pytorch.module.weighted import WeightedModule
from tek.pytorch.norm_function import normalizer
from tek.pytorch.onnx import functional
from tek.pytorch.parallel.tensor import mark
from tek.pytorch.weight_gradient import Sink
from tek_kernels.norm import MAX_WIDTH, Norm


class NormedModule(WeightedModule):
    return_layernorm_output_gathered: bool

    def _create_norm(
        self,
        width: tuple[str, int],
        normalization: str,
        eps: float,
        zero_centered_gamma: bool,
        return_layernorm_output: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`width` is an argument's name and value."""
        self.normalization = checks.choice("normalization", normalization, NORMALIZATIONS)
        self.eps, self.zero_centered_gamma = Norm(eps=eps).eps, bool(zero_centered_gamma)
        self.return_layernorm_output = bool(return_layernorm_output)
        self.layer_norm_weight = Parameter(torch.empty(checks.size(*width, MAX_WIDTH), dtype=dtype, device=device))
        self.layer_norm_bias = (
            None if normalization == "RMSNorm" else Parameter(torch.empty_like(self.layer_norm_weight))
        )

    def reset_layer_norm_parameters(self) -> None:
        reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _mark_norm(self) -> None:
        for name in ("layer_norm_weight", "layer_norm_bias"):
            mark(self._parameters.get(name), sequence_parallel=self.sequence_parallel)

    def _gathers_norm(self) -> bool:
        """Whether the normalized input that is returned is all ranks'."""
        gathers = self._divided and self.sequence_parallel and self.return_layernorm_output_gathered
        return bool(gathers and self.return_layernorm_output)

    def _normalized_shape(self, inp: Tensor) -> tuple[int, ...]:
        return (*self._lead(inp, "column"), inp.shape[-1]) if self._gathers_norm() else inp.shape

    def _operand_names(self) -> list[str]:
        names = [*self.weight_names, *(self.bias_names if self.use_bias else ()), "layer_norm_weight"]
        return names if self.normalization == "RMSNorm" else [*names, "layer_norm_bias"]

    def _exported_norm(self, inp: Tensor) -> Tensor:
        out = functional.norm(inp, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        return out.to(checks.autocast_type(inp) or inp.dtype)

    def _front(
        self,
        inp: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        is_first_microbatch: bool | None,
        sink: Sink | None,
        give_input: bool,
        whole: bool = False,
    ) -> tuple[tuple[Any, ...], Front]:
        """The first arguments of a fused function, and its `Front`. For `whole`, see `Division.layer`."""
        gamma, beta = checked_parameters(self.layer_norm_weight, self.layer_norm_bias, weight.shape[1:], inp.device)
        x = inp if inp.dtype == dtype else inp.to(dtype)
        needed = x.requires_grad or gamma.requires_grad or (beta is not None and beta.requires_grad)
        norm = normalizer(norm_of(beta is None, self.eps, self.zero_centered_gamma), x, gamma)
        division = self._division(x) if self._divided else None
        q = self._quantizers(x, is_first_microbatch)
        layer = describe(q, tuple(x.shape)[:-1], dtype if needed else None, weight, bias, dtype, sink)
        if division:
            layer = division.layer(layer, whole)
        return (x, gamma, beta, weight, bias), Front(norm, layer, self.return_layernorm_output, give_input)
