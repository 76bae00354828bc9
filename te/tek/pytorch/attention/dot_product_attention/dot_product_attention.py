"""`DotProductAttention`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.common import environment
from tek.pytorch.attention import backends
from tek.pytorch.attention.call import Call
from tek.pytorch.attention.inference import InferenceParams
from tek.pytorch.attention.inputs import unpack
from tek.pytorch.attention.settings import (
    LAYOUTS,
    SOFTMAX_TYPES,
    Settings,
    check_count,
    check_mask_type,
    check_numbers,
    check_window,
    resolve,
)
from tek.pytorch.constants import CPLoadBalancingStrategy
from tek.pytorch.deprecated import warn_if_packed
from tek.pytorch.device import resolve_device
from tek.pytorch.mode import MODES, local, run_while_tracing
from tek.pytorch.module import checks
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.module.boundary import quantize_output, with_quantized_output
from tek.pytorch.onnx.attention import attend
from tek.pytorch.traced import UNTRACED, Result, compilable
from tek.pytorch.watch import watch


def _require_one_rank(name: str, group: Any, kind: str, size: int = 1) -> None:
    for part in group if isinstance(group, list | tuple) else [group]:
        if (ranks := size if part is None else torch.distributed.get_world_size(part)) != 1:
            raise NotImplementedError(f"{name} has {ranks} ranks, and tek has no {kind} parallelism; accepted: 1")


@run_while_tracing
def _wants_fp8(key: str) -> bool:
    recipe: Any = MODES[key].recipe
    return bool(recipe.fp8_dpa or recipe.fp8_mha)


class DotProductAttention(TransformerEngineBaseModule):
    """softmax(Q·Kᵀ·scale + bias)·V, with the heads merged in the output. docs/attention.md describes the options."""

    _num_gemms = 3
    _warns_of_views = True
    _bf16_backward = False

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(watch.named(name))
        heads = check_count("num_attention_heads", num_attention_heads)
        groups = heads if num_gqa_groups is None else check_count("num_gqa_groups", num_gqa_groups)
        if heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}; accepted: a divisor of num_attention_heads, {heads}")
        pair = isinstance(kv_channels, tuple | list) and len(kv_channels) == 2
        sizes: Any = kv_channels if pair else (kv_channels, kv_channels)
        qk_size, v_size = (check_count("kv_channels", size) for size in sizes)
        checks.optional_callable("get_rng_state_tracker", get_rng_state_tracker)
        _require_one_rank("tp_size" if tp_group is None else "tp_group", tp_group, "tensor", tp_size)

        self.num_attention_heads, self.num_gqa_groups, self.num_gqa_groups_per_partition = heads, groups, groups
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = qk_size, v_size
        self.qkv_format = checks.choice("qkv_format", qkv_format, LAYOUTS)
        self.attn_mask_type = check_mask_type(attn_mask_type)
        self.window_size = check_window(self.attn_mask_type, window_size)
        self.bottom_right_diagonal = checks.choice("bottom_right_diagonal", bottom_right_diagonal, (None, True, False))
        self.attention_type = checks.choice("attention_type", attention_type, ("self", "cross"))
        self.softmax_scale = qk_size**-0.5 if softmax_scale is None else softmax_scale
        check_numbers(self.softmax_scale, attention_dropout)
        self.attention_dropout, self.return_max_logit = attention_dropout, return_max_logit
        self.layer_number = 1 if layer_number is None else layer_number
        self.tp_group, self.tp_size, self.sequence_parallel = tp_group, 1, False
        # As in TE: ranks that split the sequence already differ in their default generators.
        self.get_rng_state_tracker = None if sequence_parallel else get_rng_state_tracker
        self.deterministic = not environment.flag("NVTE_ALLOW_NONDETERMINISTIC_ALGO")
        self._without_cudnn = not environment.flag("NVTE_FUSED_ATTN")
        self._bf16_backward = not environment.flag("NVTE_FP8_DPA_BWD")
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.softmax_type = checks.choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        self.softmax_offset: Tensor | None = None
        if softmax_type == "learnable":
            self.softmax_offset = torch.nn.Parameter(torch.zeros(heads, device=resolve_device(None)))

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        if self.softmax_offset is not None and not defer_init:
            self.softmax_offset.zero_()

    def extra_repr(self) -> str:
        return f"heads={self.num_attention_heads}, qkv_format={self.qkv_format}, attn_mask_type={self.attn_mask_type}"

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: Any,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        """Groups of one rank are accepted, and change nothing."""
        checks.choice("cp_comm_type", cp_comm_type, ("p2p", "all_gather", "a2a", "a2a+p2p"))
        _require_one_rank("cp_group", cp_group, "context")
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    def get_qkv_quantization_capabilities(self) -> tuple[bool, bool]:
        """Whether the active recipe asks for FP8 attention with current scaling, and whether with MXFP8."""
        if not (key := local.autocast.key) or not _wants_fp8(key):
            return False, False
        scaling = MODES[key].scheme.x.scaling
        return scaling == "current", scaling == "mx"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """TE once kept the state in a child module."""
        if (old := prefix + "fused_attention._extra_state") in state_dict:
            state_dict.setdefault(prefix + "_extra_state", state_dict.pop(old))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _settings(
        self, layout: Any, mask: Any, window: Any, corner: Any, bias: str, fp8: bool, cached: bool
    ) -> Settings:
        """Those of a call, whose first four override the module's."""
        arguments = (
            self.qkv_format if layout is None else layout,
            self.attn_mask_type if mask is None else mask,
            self.window_size if window is None else window,
            self.bottom_right_diagonal if corner is None else corner,
            bias,
            self.softmax_scale,
            self.attention_dropout if self.training else 0.0,
            self.return_max_logit,
            fp8,
            cached,
        )
        try:
            return resolve(*arguments)
        except TypeError:  # something that cannot be hashed, such as a list for the window
            return resolve(*(tuple(x) if isinstance(x, list) else x for x in arguments))

    def _operand_names(self) -> tuple[str, ...]:
        return ("softmax_offset",)

    def _results(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
        packed, heads = given.get("qkv_layer"), self.num_attention_heads
        q = given.get("query_layer") if packed is None else packed
        if q is None:
            return UNTRACED
        if given.get("fp8_output") and (key := local.autocast.key) and _wants_fp8(key):
            plainly = given | {"fp8_output": False}
            return lambda: with_quantized_output(DotProductAttention.forward(self, **plainly), self, key)
        shape = *q.shape[: -2 if packed is None else -3], heads * self.hidden_size_per_attention_head_v
        out = Result(shape, checks.autocast_type(q) or q.dtype, saved=True)
        return (out, Result((heads,), out.dtype, smooth=False)) if self.return_max_logit else out

    def _exported(self, *args: Any, **kwargs: Any) -> Any:
        given, key = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs, local.autocast.key
        layers: Any = [given.get(name) for name in (*_ARGUMENTS[:3], "qkv_layer", "kv_layer")]
        if layers[3] is not None or layers[4] is not None:
            layers = unpack(*layers, given.get("qkv_interleave_dim", -3))  # type: ignore[call-arg]
        layout, mask, window, corner = map(
            given.get, ("qkv_format", "attn_mask_type", "window_size", "bottom_right_diagonal")
        )
        bias = given.get("core_attention_bias_type", "no_bias")
        settings = self._settings(layout, mask, window, corner, bias, bool(key) and _wants_fp8(key), False)
        sink = self.softmax_offset
        if self.softmax_type == "off-by-one":
            sink = layers[0].new_zeros(self.num_attention_heads, dtype=torch.float32)
        return attend(settings, layers[:3], sink, given)

    @compilable(_results, _exported, replayable=True)
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: Callable[..., Any] | None = None,
        score_mod_bprop: Callable[..., Any] | None = None,
        score_mod_tensors: dict[str, Tensor] | None = None,
        score_mod_bprop_tensors: dict[str, Tensor] | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Any:
        """The output or, with `return_max_logit`, (the output, each head's largest logit).

        `checkpoint_core_attention`, `fast_zero_fill`, `pad_between_seqs` and `num_splits` are performance hints, and
        are ignored: no probabilities are ever kept, and padding always gives zeros.
        """
        layers: Any = query_layer, key_layer, value_layer
        if qkv_layer is not None or kv_layer is not None:
            layers = unpack(query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim)
        elif self._warns_of_views and warn_if_packed(key_layer, value_layer):
            self._warns_of_views = False
        key = local.autocast.key
        fp8 = bool(key) and _wants_fp8(key)
        masks = attn_mask_type, window_size, bottom_right_diagonal
        settings = self._settings(qkv_format, *masks, core_attention_bias_type, fp8, inference_params is not None)
        sizes = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        call = Call(settings, layers, (self.num_attention_heads, self.num_gqa_groups, *sizes))
        offsets = cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded
        call.add_mask(attention_mask, offsets, max_seqlen_q, max_seqlen_kv, inference_params)
        if core_attention_bias_type != "no_bias" or core_attention_bias is not None or alibi_slopes is not None:
            call.add_bias(core_attention_bias, alibi_slopes)
        if score_mod is not None or score_mod_bprop is not None or score_mod_tensors or score_mod_bprop_tensors:
            call.add_score_mod(score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors)
        if self.softmax_type != "vanilla":
            call.add_sink(self.softmax_offset)
        if inference_params is not None:
            call.add_cache(inference_params, self.layer_number)
        if settings.options.dropout:
            call.add_seed(self.get_rng_state_tracker)
        names = ("triton",) if self._without_cudnn else backends.allowed
        out, top = call.run(self.deterministic, bf16_backward or self._bf16_backward, names)
        if fp8 and fp8_output:
            self._state.quantizers(key, out.device)  # creates the state of delayed scaling
            out = quantize_output(out, self._state, key)
        return out if top is None else (out, top)


_ARGUMENTS = tuple(inspect.signature(DotProductAttention.forward).parameters)[1:]
