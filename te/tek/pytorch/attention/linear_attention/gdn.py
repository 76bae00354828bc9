"""`GatedDeltaNetAttention`."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention.heads import HeadsModule, head_sizes
from tek.pytorch.attention.inputs import check_exact, running_totals
from tek.pytorch.attention.problem import NAMES, describe
from tek.pytorch.attention.settings import LAYOUTS, check_count
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.module import checks
from tek.pytorch.runner import run
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek.pytorch.traced import Result, compilable
from tek.pytorch.watch import watch
from tek_kernels.gated_delta import GATED_DELTA, GATED_DELTA_BACKWARD, GatedDelta
from tek_kernels.gated_delta.options import MAX_KEY_SIZE


class _GatedDelta(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: GatedDelta, names: tuple[str, ...], *tensors: Tensor) -> Any:
        results = run(GATED_DELTA, options, **dict(zip(names, tensors, strict=True)))
        ctx.options, ctx.names = options, names
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return results["out"], results.get("final")

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        inputs["dout"] = torch.zeros_like(inputs["v"]) if dout is None else plain(dout, "the gradient")
        results = run(GATED_DELTA_BACKWARD, ctx.options, **inputs, **({} if dfinal is None else {"dfinal": dfinal}))
        return None, None, *(results.get(f"d{name}") for name in ctx.names)


_apply = fast_apply(_GatedDelta)


class GatedDeltaNetAttention(HeadsModule):
    """Causal linear attention by the gated delta rule, which docs/linear-attention.md describes."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        qkv_format: str = "sbhd",
        tp_size: int = 1,
        tp_group: Any = None,
        layer_number: int | None = None,
        scale: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(watch.named(name))
        self.num_attention_heads = heads = check_count("num_attention_heads", num_attention_heads)
        self._divide(tp_group, tp_size, num_attention_heads=heads)
        self.qk_head_dim, self.v_head_dim = head_sizes(kv_channels)
        if self.qk_head_dim > MAX_KEY_SIZE:
            raise ValueError(f"kv_channels is {kv_channels!r}; accepted: keys of up to {MAX_KEY_SIZE} elements")
        if scale is not None and not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise ValueError(f"scale is {scale!r}; accepted: None or a finite number")
        self.scale = self.qk_head_dim**-0.5 if scale is None else float(scale)
        self.qkv_format = checks.choice("qkv_format", qkv_format, LAYOUTS)
        self.layer_number = 1 if layer_number is None else layer_number

    def extra_repr(self) -> str:
        return f"heads={self.num_attention_heads}, qkv_format={self.qkv_format}"

    def _results(
        self,
        query_layer: Tensor,
        *_: Any,
        qkv_format: str | None = None,
        cu_seqlens: Tensor | None = None,
        output_final_state: bool = False,
        **rest: Any,
    ) -> Any:
        *tokens, heads, size = query_layer.shape
        out = Result((*tokens, heads * self.v_head_dim), checks.autocast_type(query_layer) or query_layer.dtype)
        if not output_final_state:
            return out
        batch = tokens[(qkv_format or self.qkv_format) == "sbhd"] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        return out, Result((batch, heads, self.v_head_dim, size), torch.float32)

    @compilable(_results, replayable=True)
    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        g: Tensor | None = None,
        beta: Tensor | None = None,
        *,
        qkv_format: str | None = None,
        cu_seqlens: Tensor | None = None,
        checkpoint_core_attention: bool = False,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
    ) -> Any:
        """The output, with its heads merged or, with `output_final_state`, (the output, the FP32 state).

        `checkpoint_core_attention` changes nothing: only the inputs are ever kept for the backward pass.
        """
        layout = self.qkv_format if qkv_format is None else checks.choice("qkv_format", qkv_format, LAYOUTS)
        q, k, v = map(plain, (query_layer, key_layer, value_layer), NAMES)
        if mixed := checks.autocast_type(q):
            q, k, v = (x.to(mixed) if x.dtype in FLOAT_TYPES else x for x in (q, k, v))
        heads = self.num_attention_heads // self.tp_size
        operands = describe(q, k, v, layout, (heads, heads, self.qk_head_dim, self.v_head_dim))
        inputs = {"q": q, "k": check_exact("key_layer", k, q.shape, q.device), "v": v}
        inputs |= {name: check_exact(name, x, q.shape[:-1], q.device) for name, x in (("g", g), ("beta", beta))}
        if layout == "thd":
            inputs["cu_seqlens"] = running_totals("cu_seqlens", cu_seqlens, len(q), q.device)
        elif cu_seqlens is not None:
            raise ValueError(f"cu_seqlens is given; accepted with qkv_format {layout!r}: None")
        batch = len(inputs["cu_seqlens"]) - 1 if layout == "thd" else operands.batch
        state = batch, heads, self.v_head_dim, self.qk_head_dim
        if initial_state is not None:
            inputs["initial"] = check_exact("initial_state", initial_state, state, q.device).float()
        if q.is_meta:
            out, final = torch.empty_like(v), q.new_empty(state, dtype=torch.float32)
        else:
            options = GatedDelta(layout, self.scale, bool(use_qk_l2norm_in_kernel), bool(output_final_state))
            out, final = _apply(options, tuple(inputs), *inputs.values())
        return (out.flatten(-2), final) if output_final_state else out.flatten(-2)
