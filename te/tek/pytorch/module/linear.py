"""`Linear`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Caster
from tek.pytorch.cpp_extensions import general_gemm  # noqa: F401  (Megatron looks for it here)
from tek.pytorch.device import DEFAULT_DEVICE, dense, resolve_device
from tek.pytorch.linear_function import linear
from tek.pytorch.mode import local, untraced
from tek.pytorch.module import checks
from tek.pytorch.module.boundary import at_boundary
from tek.pytorch.module.projection import Projection
from tek.pytorch.module.weighted import _normal  # noqa: F401  (pickles of tek 0.1 name it here)
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.stored import follow_use
from tek.pytorch.tensor.base import as_weight, plain
from tek.pytorch.tensor.storage import QuantizedTensorStorage
from tek.pytorch.traced import INLINE, Result, compilable, exporting
from tek.pytorch.watch import watch

_is_compiling = torch.compiler.is_dynamo_compiling


class Linear(Projection):
    """y = x·Wᵀ + b, quantized inside `autocast`, for any shape and on any device.

    `ub_bulk_*`, `symmetric_ar_type` and `save_original_input` are performance hints, and are ignored.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Sequence[str] | Mapping[str, int] | None = None,
        device: torch.device | str = DEFAULT_DEVICE,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name, bias, return_bias, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        overlap = Overlap(ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_name)
        self._describe(
            in_features, out_features, init_method, parallel_mode, tp_group, tp_size, sequence_parallel, overlap
        )
        self.rng_tracker_name, self.save_original_input = rng_tracker_name, save_original_input
        self._create_parameters(parameters_split, checks.parameter_type(params_dtype), resolve_device(device))
        self.reset_parameters()

    @untraced
    def _run(self, inp: Tensor, is_first_microbatch: bool | None, biased: bool, addend: Tensor | None = None) -> Tensor:
        """The output, plus `addend`. The GEMM adds it, unless a hook has given it another shape or type."""
        inp, weight, bias, dtype = self._operands(inp, is_first_microbatch)
        division = self._division(inp) if self._divided else None
        quantizers, sink = (
            self._quantizers(inp, is_first_microbatch),
            self._sink(self.weight_names, is_first_microbatch),
        )
        lead = self._lead(inp, self.parallel_mode) if division else inp.shape[:-1]
        bias, fitting = bias if biased else None, ((*lead, weight.shape[0]), dtype, inp.device)
        if addend is not None and (addend.shape, addend.dtype, addend.device) == fitting:
            return linear(inp, weight, bias, quantizers, dtype, dense(addend), sink, division)
        out = linear(inp, weight, bias, quantizers, dtype, None, sink, division)
        return out if addend is None else addend + out

    def _output(self, inp: Tensor, is_first_microbatch: bool | None, key: str) -> Tensor:
        """`_run`, by a shorter way where there is one."""
        diverted = self.fuse_wgrad_accumulation or self.wgrad_store.enabled or watch.wrap
        if self._divided or (diverted and not inp.is_meta):
            return self._run(inp, is_first_microbatch, self.apply_bias)
        weight, bias = self._joined(self.weight_names), self._bias()
        dtype, added = checks.activation_type(inp, weight, bias), bias if self.apply_bias else None
        if key and not inp.is_meta:
            return linear(inp, as_weight(weight, "weight"), added, self._quantizers(inp, is_first_microbatch), dtype)
        if is_first_microbatch:
            self._state.forget()  # the weight has changed, and there is no recipe to cache it under
        if self.primary_weights_in_fp8 and not _is_compiling():
            follow_use(weight)
        return torch.nn.functional.linear(inp, weight, added)

    def _compiled_result(self, inp: Any, is_first_microbatch: bool | None) -> Result | str:
        """Where torch's own GEMM does all the work, the compiler may as well see it."""
        key = local.autocast.key
        diverted = self.fuse_wgrad_accumulation or self.wgrad_store.enabled or watch.wrap or self._divided
        quantized = isinstance(self._parameters.get(self.weight_names[0]), QuantizedTensorStorage)
        return self._product(inp, bool(key)) if key or is_first_microbatch or diverted or quantized else INLINE

    @compilable(_compiled_result, replayable=True)
    def _compiled_output(self, inp: Tensor, is_first_microbatch: bool | None) -> Tensor:
        """`_output`, keeping the promise that only a quantized copy of the input is saved."""
        key = local.autocast.key
        if key and not inp.is_meta:
            q = self._state.quantizers(key, inp.device)
            inp = inp.clone() if not isinstance(q.x, Caster) or q.backward_override or watch.wrap else inp
        return self._output(inp, is_first_microbatch, key)

    def onnx_forward(self, inp: Tensor, fp8_output: bool = False, is_grad_enabled: bool = False) -> Any:
        """`forward` in plain torch operations."""
        return self._exported(inp, fp8_output)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """The output or, with `return_bias`, (the output without the bias, the bias).

        `is_first_microbatch=True` quantizes the weight and caches it, False reuses that cache, and None caches nothing.
        Inside `autocast`, `fp8_output` and `fp8_grad` give the output and the input's gradient as quantized tensors.
        """
        if exporting.on:
            return self.onnx_forward(inp, fp8_output)
        checks.microbatch_flag(is_first_microbatch)
        key = local.autocast.key
        if fp8_grad and key:
            inp = at_boundary(inp, self, key, "grad_input")
        if key or not isinstance(inp, Tensor):
            inp = plain(inp, "inp")
        if _is_compiling():
            out = self._compiled_output(inp, is_first_microbatch)
        else:
            self.__dict__["forwarded_at_least_once"] = True
            out = self._output(inp, is_first_microbatch, key)
        if fp8_output and key and not inp.is_meta:
            out = at_boundary(out, self, key, "output")
        return (out, self._returned_bias(self._bias(), out.dtype, out.device)) if self.return_bias else out
