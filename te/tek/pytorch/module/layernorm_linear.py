"""`LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention.rope import QKVSplit
from tek.pytorch.cpp_extensions import general_gemm  # noqa: F401  (Megatron looks for it here)
from tek.pytorch.device import DEFAULT_DEVICE, resolve_device
from tek.pytorch.fused_functions import norm_linear
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.module.boundary import at_boundary, with_quantized_output
from tek.pytorch.module.normed import NormedModule
from tek.pytorch.module.projection import Projection, Split
from tek.pytorch.module.weighted import Initializer
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.parallel.tensor import gather
from tek.pytorch.traced import INLINE, Result, compilable


class LayerNormLinear(Projection, NormedModule):
    """A norm, then `Linear`. Inside `autocast`, the norm writes the GEMM's quantized input directly.

    `ub_bulk_*` and `symmetric_ar_type` are performance hints, and are ignored.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-05,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: torch.device | str = DEFAULT_DEVICE,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name, bias, return_bias, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_name)
        self._describe(
            in_features, out_features, init_method, parallel_mode, tp_group, tp_size, sequence_parallel, overlap
        )
        if self._divided and parallel_mode == "row":
            raise ValueError("parallel_mode is 'row', which would divide the norm's features; accepted: None, 'column'")
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        place = checks.parameter_type(params_dtype), resolve_device(device)
        width = "in_features", in_features
        self._create_norm(width, normalization, eps, zero_centered_gamma, return_layernorm_output, *place)
        self._create_parameters(parameters_split, *place)
        self.reset_parameters()

    def _initialize(self) -> None:
        self.reset_layer_norm_parameters()
        super()._initialize()

    def _mark_parallel(self) -> None:
        self._mark_norm()
        super()._mark_parallel()

    def _run(
        self, inp: Tensor, is_first_microbatch: bool | None, split: QKVSplit | None = None, give_input: bool = False
    ) -> tuple[Tensor, ...]:
        """The output, whole or as `split` divides it, and then the further outputs of `Front`."""
        inp, weight, bias, dtype = self._operands(inp, is_first_microbatch)
        bias, sink = bias if self.apply_bias else None, self._sink(self.weight_names, is_first_microbatch)
        arguments, front = self._front(inp, weight, bias, dtype, is_first_microbatch, sink, give_input)
        return norm_linear(*arguments, front, split)

    _operand_names = NormedModule._operand_names

    def _results(
        self, inp: Tensor, is_first_microbatch: Any = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        if (fp8_output or fp8_grad) and local.autocast.key:
            return INLINE
        out = self._product(inp)
        bias = [Result((out.shape[-1] if self.use_bias else 0,), out.dtype)] if self.return_bias else []
        normalized = [Result(self._normalized_shape(inp), out.dtype)] if self.return_layernorm_output else []
        return (out, *bias, *normalized) if bias or normalized else out

    def onnx_forward(self, inp: Tensor, fp8_output: bool = False, is_grad_enabled: bool = False) -> Any:
        """`forward` in plain torch operations."""
        out = self._exported(normalized := self._exported_norm(inp), fp8_output)
        if not self.return_layernorm_output:
            return out
        return (*out, normalized) if self.return_bias else (out, normalized)

    def _to_export(
        self, inp: Tensor, is_first_microbatch: Any = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        return self.onnx_forward(inp, fp8_output)

    @compilable(_results, _to_export, replayable=True)
    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """As `Linear`. With `return_layernorm_output`, the normalized input comes last."""
        if (fp8_output or fp8_grad) and (key := local.autocast.key):
            inp = at_boundary(inp, self, key, "grad_input") if fp8_grad else inp
            outputs = LayerNormLinear.forward(self, inp, is_first_microbatch)
            return with_quantized_output(outputs, self, key) if fp8_output else outputs
        out, *normalized = self._run(inp, is_first_microbatch)
        if normalized and self._gathers_norm():
            normalized = [gather(normalized[0], self.tp_group)]
        if self.return_bias:
            return out, self._returned_bias(self._bias(), out.dtype, out.device), *normalized
        return (out, *normalized) if normalized else out
