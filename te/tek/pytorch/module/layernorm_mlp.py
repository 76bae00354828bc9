"""`LayerNormMLP`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.device import DEFAULT_DEVICE, resolve_device
from tek.pytorch.fused_functions import Back, mlp
from tek.pytorch.linear_function import describe
from tek.pytorch.module import checks
from tek.pytorch.module.normed import NormedModule
from tek.pytorch.module.weighted import Initializer, initializer
from tek.pytorch.onnx import functional
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.parallel.tensor import gather, mark, mark_divided, share_of
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import as_weight, plain
from tek.pytorch.traced import Result, compilable
from tek_kernels.activation import Activation
from tek_kernels.plan import MAX_DIM

_CLAMP_PARAMETERS = ("limit", "alpha", "glu_linear_offset")
_kind = cached(Activation)


def _activation(name: str, parameters: Mapping[str, float] | None) -> Activation:
    if parameters is not None and (not isinstance(parameters, Mapping) or set(parameters) - set(_CLAMP_PARAMETERS)):
        raise ValueError(
            f"activation_params is {parameters!r}; accepted: None or a dict of {', '.join(_CLAMP_PARAMETERS)}"
        )
    return _kind(name, **parameters) if parameters else _kind(name)


class LayerNormMLP(NormedModule):
    """A norm, a linear layer, an activation and a second linear layer.

    `checkpoint` repeats the first GEMM in the backward pass instead of keeping its result. `ub_bulk_*`,
    `symmetric_ar_type`, `seq_length` and `micro_batch_size` are performance hints, and are ignored.
    """

    _num_gemms = 2
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-05,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: Initializer | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Initializer | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: torch.device | str = DEFAULT_DEVICE,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        super().__init__(name, bias, return_bias, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        gated = _activation(activation, activation_params).gated
        self.activation, self.activation_params, self.checkpoint = activation, activation_params, bool(checkpoint)
        self.ffn_hidden_size = checks.size("ffn_hidden_size", ffn_hidden_size, MAX_DIM // 2)
        self.init_method = initializer("init_method", init_method)
        self.output_layer_init_method = initializer("output_layer_init_method", output_layer_init_method)
        self.set_parallel_mode = self.parallel_mode = set_parallel_mode
        overlap = functools.partial(Overlap, ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad)
        gemms = [("column", overlap("fc1")), ("row", overlap("fc2"))] if set_parallel_mode else []
        ranks = self._divide_among(tp_group, tp_size, sequence_parallel, gemms)
        self.size_per_partition = share_of("ffn_hidden_size", self.ffn_hidden_size, ranks)
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        place = checks.parameter_type(params_dtype), resolve_device(device)
        width = "hidden_size", hidden_size
        self._create_norm(width, normalization, eps, zero_centered_gamma, return_layernorm_output, *place)
        self.hidden_size = int(hidden_size)
        self._create_parameters(gated, *place)
        self.reset_parameters()

    def _create_parameters(self, gated: bool, dtype: torch.dtype, device: torch.device) -> None:
        self.weight_names, self.bias_names = ["fc1_weight", "fc2_weight"], ["fc1_bias", "fc2_bias"]
        narrow, wide = self.hidden_size, self.size_per_partition
        for layer, shape in (("fc1", (wide * (1 + gated), narrow)), ("fc2", (narrow, wide))):
            setattr(self, f"{layer}_weight", Parameter(torch.empty(shape, dtype=dtype, device=device)))
            bias = torch.empty(shape[0] if self.use_bias else 0, dtype=dtype, device=device)
            setattr(self, f"{layer}_bias", Parameter(bias) if self.use_bias else bias)
        self._mark_delayed()

    def _initialize(self) -> None:
        self.reset_layer_norm_parameters()
        self._draw(self.init_method, self.get_parameter("fc1_weight"))
        self._draw(self.output_layer_init_method, self.get_parameter("fc2_weight"))
        for name in self.bias_names:
            getattr(self, name).zero_()

    def _mark_parallel(self) -> None:
        self._mark_norm()
        for name, dim in (("fc1_weight", 0), ("fc1_bias", 0), ("fc2_weight", 1)):
            mark_divided(self._parameters.get(name), dim)
        if self.set_parallel_mode:
            mark(self._parameters.get("fc2_bias"), sequence_parallel=self.sequence_parallel)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation}, bias={self.use_bias}"

    def _run(
        self, inp: Tensor, is_first_microbatch: bool | None, biased: bool, add_input: bool, give_input: bool
    ) -> tuple[Tensor, ...]:
        """The output, and then the further outputs of `Front`."""
        checks.microbatch_flag(is_first_microbatch)
        self.__dict__["forwarded_at_least_once"] = True
        inp = plain(inp, "inp")
        w1, w2 = as_weight(self.fc1_weight, "fc1_weight"), as_weight(self.fc2_weight, "fc2_weight")
        b1, b2 = (plain(self.fc1_bias, "fc1_bias"), plain(self.fc2_bias, "fc2_bias")) if self.use_bias else (None, None)
        dtype, activation = checks.activation_type(inp, w1, b1), _activation(self.activation, self.activation_params)
        if activation.gated and w1.shape[0] % 2:
            raise ValueError(f"fc1_weight has {w1.shape[0]} rows; accepted for {activation.name}: an even number")
        checks.companion("fc2_weight", w2, (w1.shape[1], w1.shape[0] // (1 + activation.gated)), w1.device)
        if b2 is not None:
            checks.companion("fc2_bias", b2, w2.shape[:1], w1.device)
        b2 = b2 if biased else None
        sinks = self._sink(("fc1_weight",), is_first_microbatch), self._sink(("fc2_weight",), is_first_microbatch)
        arguments, front = self._front(inp, w1, b1, dtype, is_first_microbatch, sinks[0], give_input, self.checkpoint)
        first, q = front.layer, self._quantizers(inp, is_first_microbatch, 1)
        needed = first.x_dtype or first.weight_dtype or first.bias_dtype
        second = describe(q, first.lead, dtype if needed else None, w2, b2, dtype, sinks[1])
        if self._divided:
            second = self._division(inp, 1).layer(second)
        return mlp(*arguments, w2, b2, front, Back(activation, second, add_input, self.checkpoint))

    def _results(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        out = Result(inp.shape, checks.autocast_type(inp) or inp.dtype)
        bias = [Result(inp.shape[-1:], out.dtype) if self.use_bias else None] if self.return_bias else []
        normalized = [Result(self._normalized_shape(inp), out.dtype)] if self.return_layernorm_output else []
        return (out, *bias, *normalized) if bias or normalized else out

    def onnx_forward(self, inp: Tensor, is_grad_enabled: bool = False) -> Any:
        """`forward` in plain torch operations."""
        self._assert_exportable()
        normalized, activation = self._exported_norm(inp), _activation(self.activation, self.activation_params)
        b1, b2 = (self.fc1_bias, self.fc2_bias) if self.use_bias else (None, None)
        hidden = functional.activate(activation, functional.linear(self, normalized, self.fc1_weight, b1))
        out = functional.linear(self, hidden, self.fc2_weight, b2 if self.apply_bias else None, 1)
        bias = [None if b2 is None else b2.to(out.dtype)] if self.return_bias else []
        further = [*bias, normalized] if self.return_layernorm_output else bias
        return (out, *further) if further else out

    @compilable(_results, lambda self, inp, is_first_microbatch=None: self.onnx_forward(inp), replayable=True)
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """The output; then the last bias, unapplied, with `return_bias`; then the normalized input, if asked for."""
        outputs = self._run(inp, is_first_microbatch, self.apply_bias, False, False)
        if self._divided and self._gathers_norm():
            outputs = outputs[0], gather(outputs[1], self.tp_group)
        if self.return_bias:
            bias = plain(self.fc2_bias, "fc2_bias").to(outputs[0].dtype) if self.use_bias else None
            return outputs[0], bias, *outputs[1:]
        return outputs if len(outputs) > 1 else outputs[0]
