"""`TransformerLayer`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention.block import Block, all_ours, fusible
from tek.pytorch.attention.multi_head_attention import MultiheadAttention
from tek.pytorch.device import DEFAULT_DEVICE
from tek.pytorch.dropout import DropPath, dropout_add
from tek.pytorch.module import LayerNorm, LayerNormMLP, Linear, RMSNorm, checks
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.module.weighted import Initializer
from tek.pytorch.onnx import functional
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import INLINE, Result, compilable, exporting
from tek.pytorch.watch import watch


def _sum(a: Tensor, b: Tensor) -> Tensor:
    return functional.add(a, b) if exporting.on else a + b


class TransformerLayer(Block):
    """Self attention, cross attention in a decoder, and an MLP, each with its norm, dropout and residual.

    `ub_bulk_*`, `seq_length` and `micro_batch_size` are performance hints, and are ignored.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-05,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: torch.device | str = DEFAULT_DEVICE,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-06,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        self.layer_type = checks.choice("layer_type", layer_type, ("encoder", "decoder"))
        self.hidden_dropout = checks.probability("hidden_dropout", hidden_dropout)
        name = watch.named(name)
        self.name, self.layer_number, self.attn_input_format = name, layer_number, attn_input_format
        self.self_attn_mask_type, self.enc_dec_attn_mask_type = self_attn_mask_type, enc_dec_attn_mask_type
        self.window_size, self.enc_dec_window_size = window_size, enc_dec_window_size
        self.apply_residual_connection_post_layernorm = post = apply_residual_connection_post_layernorm
        self.output_layernorm, self.parallel_attention_mlp = output_layernorm, parallel_attention_mlp
        if parallel_attention_mlp and (post or output_layernorm or layer_type == "decoder"):
            raise ValueError(
                "parallel_attention_mlp is True; accepted only in an encoder with neither output_layernorm nor "
                "apply_residual_connection_post_layernorm"
            )
        common: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "params_dtype": params_dtype,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "ub_overlap_ag": ub_tp_comm_overlap and ub_overlap_ag,
            "ub_overlap_rs": ub_tp_comm_overlap and ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_tp_comm_overlap and ub_overlap_rs_dgrad,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": post,
            "return_bias": not parallel_attention_mlp,
            "bias": bias,
            "normalization": normalization,
            "device": device,
        }
        attention: dict[str, Any] = {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "num_gqa_groups": num_gqa_groups,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
        }

        def attend(child: str, mask: str, window: Any, corner: bool | None, **options: Any) -> MultiheadAttention:
            options |= {"attn_mask_type": mask, "window_size": window, "bottom_right_diagonal": corner}
            return MultiheadAttention(**common, **attention, **options, name=name and f"{name}.{child}")

        masks = self_attn_mask_type, window_size, bottom_right_diagonal
        self.self_attention = attend("self_attention", *masks, input_layernorm=not output_layernorm)
        if layer_type == "decoder":
            masks = enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal
            self.inter_attention = attend("inter_attention", *masks, input_layernorm=True, attention_type="cross")
        common |= {"activation": activation, "activation_params": activation_params}
        common["name"] = name and f"{name}.layernorm_mlp"
        self.layernorm_mlp = LayerNormMLP(hidden_size, ffn_hidden_size, layernorm_epsilon, **common)
        self.tp_size, self.sequence_parallel = self.layernorm_mlp.tp_size, self.layernorm_mlp.sequence_parallel
        self.drop_path = DropPath(drop_path_rate) if checks.probability("drop_path_rate", drop_path_rate) else None
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size, layernorm_epsilon, sequence_parallel, params_dtype, zero_centered_gamma, device=device
            )

    def reset_fp8_meta_tensors(self) -> None:
        for module in self.modules():
            if isinstance(module, TransformerEngineBaseModule):
                module.reset_fp8_meta_tensors()

    def _drops(self) -> bool:
        return self.training and (self.hidden_dropout > 0 or self.drop_path is not None)

    def _own_bounds(self, bounds: Tensor, tokens: int) -> Tensor:
        """Where the packed sequences start among the tokens that context and sequence parallelism leave this rank."""
        mlp, context = self.layernorm_mlp, getattr(self.self_attention.core_attention, "context", None)
        rank, ranks = (mlp.tp_group.rank(), mlp.tp_size) if mlp._divided and mlp.sequence_parallel else (0, 1)
        bounds = bounds if context is None else context.own_bounds(bounds, tokens * ranks)
        return bounds - rank * tokens if rank else bounds

    def _join(self, branch: Tensor, residual: Tensor, bounds: Tensor | None, skippable: bool = True) -> Tensor:
        """The residual, plus what dropout and drop path leave of the branch. `bounds` are those of packed sequences."""
        if skippable and self.drop_path is not None:
            bounds = None if bounds is None else self._own_bounds(bounds, len(branch))
            branch = self.drop_path(branch, self.attn_input_format, bounds)
        return dropout_add(branch, residual, self.hidden_dropout if self.training else 0.0)

    def _join_outputs(self, outputs: tuple[Tensor, ...], x: Tensor, bounds: Any, skippable: bool = True) -> Tensor:
        """`_join`, for what a module's `forward` gave: its output, its bias, and perhaps its normalized input."""
        out, bias, *normalized = outputs
        branch = out if bias is None else _sum(out, bias)
        return self._join(branch, normalized[0] if normalized else x, bounds, skippable)

    def _attend(
        self,
        module: Any,
        x: Tensor,
        encoded: Any,
        first: bool | None,
        rotary: Any,
        options: dict[str, Any],
        bounds: Any,
    ) -> Tensor:
        """An attention block and its residual.

        Where no hook is watching, the last GEMM adds the residual, and the norm's backward kernel adds its gradient.
        """
        skippable = encoded is None
        if not (fusible(module, MultiheadAttention) and fusible(module.proj, Linear)):
            outputs = module(x, encoder_output=encoded, is_first_microbatch=first, rotary_pos_emb=rotary, **options)
            return self._join_outputs(outputs, x, bounds, skippable)
        context, normalized, x = module._context(x, encoded, first, rotary, options, not module.return_layernorm_output)
        residual = normalized[0] if normalized else x
        if self._drops():
            return self._join(module.proj._run(context, first, True), residual, bounds, skippable)
        return module.proj._run(context, first, True, residual)

    def _feed_forward(self, x: Tensor, first: bool | None, bounds: Any) -> Tensor:
        module = self.layernorm_mlp
        if module.return_layernorm_output or not fusible(module, LayerNormMLP):
            return self._join_outputs(module(x, is_first_microbatch=first), x, bounds)
        if self._drops():
            branch, x = module._run(x, first, True, False, True)
            return self._join(branch, x, bounds)
        return module._run(x, first, True, True, False)[0]

    def _results(self, hidden_states: Tensor, *_: Any, **__: Any) -> Result | str:
        dtype = checks.autocast_type(hidden_states) or hidden_states.dtype
        return Result(hidden_states.shape, dtype) if all_ours(self) else INLINE

    @compilable(_results, replayable=True)
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Any = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Any = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Tensor:
        x, first = plain(hidden_states, "hidden_states"), is_first_microbatch
        if self.layer_type == "decoder" and encoder_output is None:
            raise ValueError("encoder_output is None; accepted in a decoder: a tensor")
        if (mixed := checks.autocast_type(x)) and x.is_floating_point():
            x = x.to(mixed)
        common: dict[str, Any] = {
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_kv": max_seqlen_kv,
        }
        own = {
            **common,
            "attention_mask": attention_mask,
            "attn_mask_type": self.self_attn_mask_type if self_attn_mask_type is None else self_attn_mask_type,
            "window_size": self.window_size if window_size is None else window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "inference_params": inference_params,
        }
        bounds = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
        if self.parallel_attention_mlp:
            attended = self.self_attention(x, is_first_microbatch=first, rotary_pos_emb=rotary_pos_emb, **own)
            return self._join(_sum(attended, self.layernorm_mlp(x, is_first_microbatch=first)), x, bounds)
        if self.layer_type == "decoder":  # the keys' lengths are the encoder's, and not those of self attention
            own |= {"cu_seqlens_kv": cu_seqlens_q, "cu_seqlens_kv_padded": cu_seqlens_q_padded}
            own["max_seqlen_kv"] = max_seqlen_q
        x = self._attend(self.self_attention, x, None, first, rotary_pos_emb, own, bounds)
        if self.layer_type == "decoder":
            common |= {
                "attention_mask": enc_dec_attn_mask,
                "attn_mask_type": enc_dec_attn_mask_type or self.enc_dec_attn_mask_type,
                "window_size": self.enc_dec_window_size if enc_dec_window_size is None else enc_dec_window_size,
                "bottom_right_diagonal": enc_dec_bottom_right_diagonal,
            }
            x = self._attend(self.inter_attention, x, encoder_output, first, rotary_pos_emb, common, bounds)
        x = self._feed_forward(x, first, bounds)
        return self.layernorm(x) if self.output_layernorm else x
