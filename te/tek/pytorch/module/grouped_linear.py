"""`GroupedLinear`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.common import environment
from tek.common.roles import QuantizerRole
from tek.pytorch.device import DEFAULT_DEVICE, resolve_device
from tek.pytorch.experts.functions import grouped_linear
from tek.pytorch.experts.layer import operand
from tek.pytorch.experts.parameters import output_type
from tek.pytorch.experts.rows import planned_rows
from tek.pytorch.experts.splits import as_splits, destination
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.module.grouped import MAX_EXPERTS, GroupedModule
from tek.pytorch.module.weighted import initializer
from tek.pytorch.parallel.tensor import mark, mark_divided, share_of
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek.pytorch.traced import UNTRACED, Result, compilable, exporting

_is_compiling = torch.compiler.is_dynamo_compiling


class GroupedLinear(GroupedModule):
    """`num_gemms` linear layers, each for its own range of the input's rows, in launches that they all share.

    `parallel_mode` and `tp_size` only divide the weights: the collectives belong to the dispatch and the combination of
    the tokens. `use_grouped_tensor`, `ub_name` and `save_original_input` are performance hints, and are ignored.
    """

    #: Megatron reads these before the first call.
    fp8 = fp8_calibration = False

    def __init__(
        self,
        num_gemms: int,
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
        device: torch.device | str = DEFAULT_DEVICE,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        self._num_gemms = self.num_gemms = checks.size("num_gemms", num_gemms, MAX_EXPERTS)
        super().__init__(name, bias, return_bias, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        if ub_overlap_rs or ub_overlap_ag:
            raise ValueError("ub_overlap_rs or ub_overlap_ag is set, but this layer sends nothing; accepted: False")
        if use_grouped_tensor is None:
            use_grouped_tensor = environment.flag("NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM")
        elif not isinstance(use_grouped_tensor, bool):
            raise TypeError(f"use_grouped_tensor is {use_grouped_tensor!r}; accepted: None, True, False")
        self.use_grouped_tensor, self.save_original_input = use_grouped_tensor, save_original_input
        self.init_method = self._method = initializer("init_method", init_method)
        self.rng_tracker_name, self.ub_name = rng_tracker_name, ub_name
        self.parallel_mode = checks.choice("parallel_mode", parallel_mode, (None, "column", "row"))
        self._divide_among(tp_group, tp_size, sequence_parallel, ())
        self._divide(in_features, out_features, parallel_mode)
        dtype, place = checks.parameter_type(params_dtype), resolve_device(device)
        self._create_parameters(single_grouped_weight, single_grouped_bias, dtype, place, True)
        for absent in () if self.use_bias else self.bias_names:
            setattr(self, absent, torch.empty(0, dtype=dtype, device=place))
        self.reset_parameters()

    def _divide(self, in_features: int, out_features: int, mode: str | None) -> None:
        ranks = self.tp_size
        if mode == "row" and ranks > 1 and self.apply_bias:
            raise ValueError(
                f"bias is True, and each of {ranks} ranks would add it to its part of the sum; "
                "accepted with parallel_mode='row': bias=False, or return_bias=True"
            )
        in_features, out_features = checks.size("in_features", in_features), checks.size("out_features", out_features)
        self.in_features = share_of("in_features", in_features, ranks if mode == "row" else 1)
        self.out_features = share_of("out_features", out_features, ranks if mode == "column" else 1)

    def _mark_parallel(self) -> None:
        row = self.parallel_mode == "row"
        for name in self._operand_names() if self.parallel_mode else ():
            if name.startswith("weight") or not row:
                mark_divided(self._parameters.get(name), row + name.isalpha())
            else:
                mark(self._parameters.get(name), sequence_parallel=self.sequence_parallel)

    def set_tensor_parallel_attributes(self, defer_init: bool = False) -> None:
        """Mark the parameters with how they are divided, as `reset_parameters` does."""
        if not defer_init:
            self._mark_parallel()

    def make_grouped_weights(self, defer_init: bool = False) -> None:
        """Replace `weight0`, `weight1` and so on by one `weight`, and with `single_grouped_bias`, the biases too."""
        if not defer_init:
            self._make_grouped()
            self._mark_parallel()

    def get_quantizer_roles(self, *, fwd: bool, num_quantizers: int) -> list[QuantizerRole | None]:
        """What a `CustomRecipe`'s factory is told of each slot: a linear layer's slots, for each expert in turn."""
        return [*self._linear_roles(fwd) * self.num_gemms][:num_quantizers]

    def _output(self, inp: Any, m_splits: Any, is_first_microbatch: bool | None, out: Any, dgrad_out: Any) -> Tensor:
        checks.microbatch_flag(is_first_microbatch)
        inp, operands = operand(inp, "inp"), self._checked_parameters()
        p, shape = operands[1], tuple(inp.shape)
        dtype = output_type(inp, p)
        if inp.is_meta:
            return inp.new_empty(*shape[:-1], p.n, dtype=dtype)
        splits = as_splits("m_splits", m_splits, p.groups, inp.numel() // p.k, p.device)
        if out is not None:
            out = destination("out", out, (*shape[:-1], p.n), dtype, p.device)
        if dgrad_out is not None:
            dgrad_out = destination("dgrad_out", dgrad_out, shape, inp.dtype, p.device)
        self.__dict__.update(forwarded_at_least_once=True, fp8=bool(local.autocast.key))
        dtypes = dtype, inp.dtype if inp.requires_grad else None
        rows = planned_rows(inp, self._exact_rows) if out is None and dgrad_out is None else 0
        call = self._call(inp, operands, dtypes, splits, is_first_microbatch, None, (out, dgrad_out), rows)
        return grouped_linear(inp, call)

    def _result(self, inp: Any, m_splits: Any, is_first_microbatch: Any, out: Any, dgrad_out: Any) -> Result | str:
        if out is not None or dgrad_out is not None or isinstance(inp, GroupedTensor):
            return UNTRACED
        return Result((*inp.shape[:-1], self.out_features), checks.autocast_type(inp) or inp.dtype)

    def _exported(self, *arguments: Any) -> Any:
        raise NotImplementedError("GroupedLinear has no ONNX form; accepted in onnx_export: other modules")

    _traced_output = compilable(_result, _exported)(_output)

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """The output or, with `return_bias`, (the output without the biases, the biases).

        `m_splits` says how many rows each expert takes. A tensor may add up to fewer than there are: the rest give
        zeros. `is_first_microbatch` is as in `Linear`. `out` and `dgrad_out` take the output and the input's gradient.
        """
        compute = self._traced_output if _is_compiling() or exporting.on else self._output
        y = compute(inp, m_splits, is_first_microbatch, out, dgrad_out)
        if not self.return_bias:
            return y
        biases = [getattr(self, name).to(y.dtype) for name in self.bias_names]
        return y, biases[0] if self.bias_names == ["bias"] else biases
