"""One call of `DotProductAttention`, put together from its arguments. A plain call skips nearly all of this."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention import backends, score_mod
from tek.pytorch.attention.inference import InferenceParams
from tek.pytorch.attention.inputs import bias_of, check_reach, check_tensor, offsets_of, packing_of, padding_of
from tek.pytorch.attention.problem import NAMES, Inputs, describe
from tek.pytorch.attention.settings import Settings
from tek.pytorch.casting import draw_seed
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.device import dense
from tek.pytorch.module import checks
from tek.pytorch.tensor.base import FLOAT_TYPES, plain


class Call:
    """The steps before `add_cache` only check and gather, so a call that is refused changes no state."""

    packing: tuple[int, int, int] | None = None
    changes: tuple[tuple[str, Any], ...] = ()
    hidden_queries: Tensor | None = None
    sequences: int | None = None  # if the shapes do not say
    longest = 0, 0  # the most queries and keys of a sequence, if the shapes do not say and the host knows

    def __init__(self, settings: Settings, layers: Any, heads: tuple[int, int, int, int]) -> None:
        q, k, v = layers
        if not type(q) is type(k) is type(v) is Tensor:
            q, k, v = map(plain, layers, NAMES)
        if mixed := checks.autocast_type(q):
            q, k, v = (x.to(mixed) if x.dtype in FLOAT_TYPES else x for x in (q, k, v))
        self.operands = describe(q, k, v, settings.options.q_format, heads)
        if q.is_cuda and (not self.operands.tidy or (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15):
            q, k, v = (dense(x).view(-1).view(x.shape) for x in (q, k, v))
            self.operands = describe(q, k, v, settings.options.q_format)
        self.settings, self.q, self.k, self.v = settings, q, k, v
        self.inputs: Inputs = {}

    @property
    def scores(self) -> tuple[int | None, ...]:
        """(batch, heads, queries, keys), with None for a length that differs between sequences."""
        operands, heads = self.operands, self.q.shape[-2]
        if operands.layout == "thd":
            return self.sequences, heads, None, None
        queries, keys = operands.tokens
        return operands.batch, heads, queries, None if self.settings.options.kv_format == "paged" else keys

    @property
    def precision(self) -> tuple[tuple[str, Any], ...]:
        """The change of options that torch's setting for FP32 products asks for."""
        wide = self.operands.dtype is torch.float32 and self.q.is_cuda
        return (("tf32", True),) if wide and torch.backends.cuda.matmul.fp32_precision == "tf32" else ()

    def add_mask(self, mask: Any, offsets: Any, longest_q: Any, longest_kv: Any, cache: Any) -> None:
        """A cache has its own lengths. As in TE, a mask beside a causal type counts in FP32 only."""
        mask_type, operands = self.settings.mask_type, self.operands
        if cache is not None:
            if not isinstance(cache, InferenceParams):
                raise TypeError(f"inference_params is {cache!r}; accepted: None or an InferenceParams")
            self.sequences = cache.max_batch_size
            self.longest = 0, max(cache.sequences.values(), default=0)
        elif operands.layout == "thd":
            self.inputs = offsets_of(operands, offsets)
            self.packing = packing_of(operands, self.inputs, longest_q, longest_kv)
            self.sequences = self.packing[0]
            self.longest = self.packing[1] * (longest_q is not None), self.packing[2] * (longest_kv is not None)
        elif "padding" in mask_type:
            if offsets[0] is not None and offsets[1] is not None:
                self.inputs = offsets_of(operands, offsets[:2])
            else:
                self.inputs, self.hidden_queries = padding_of(operands, mask)
        beside_causal = mask is not None and mask_type.startswith("causal") and self.sequences is None
        if mask_type == "arbitrary" or (beside_causal and operands.dtype is torch.float32):
            self.inputs["mask"] = check_tensor("attention_mask", mask, (torch.bool,), self.scores, operands.device)
            check_reach("attention_mask", mask, self.longest)

    def add_bias(self, bias: Any, slopes: Any) -> None:
        self.inputs |= bias_of(self.settings.bias_type, bias, slopes, self.scores, self.operands.device)
        if bias is None:
            return
        check_reach("core_attention_bias", bias := self.inputs["bias"], self.longest)
        if bias.requires_grad and torch.is_grad_enabled():
            self.changes += (("bias_grad", True),)
            if bias.shape[-1:] in ((), (1,)):  # the kernel wants a column for each key
                if (keys := self.scores[3]) is None:
                    raise ValueError(
                        f"core_attention_bias has shape {tuple(bias.shape)} and needs a gradient; "
                        "accepted with thd or a cache: a column for each key"
                    )
                self.inputs["bias"] = bias.expand(*bias.shape[:-1], keys)

    def add_score_mod(self, *arguments: Any) -> None:
        forward, backward, inputs = score_mod.trace(arguments, self.scores, self.operands.device)
        for x in inputs.values():
            check_reach("a tensor of score_mod", x, self.longest)
        self.inputs |= inputs
        self.changes += ("score_mod", forward), ("score_grad", backward)

    def add_sink(self, offset: Tensor | None) -> None:
        heads, device = self.q.shape[-2], self.operands.device
        offset = torch.zeros(heads, dtype=torch.float32, device=device) if offset is None else offset
        self.inputs["sink"] = check_tensor("softmax_offset", offset, FLOAT_TYPES, (heads,), device).expand(heads)

    def add_cache(self, cache: InferenceParams, layer_number: int) -> None:
        layout = self.operands.layout
        if (tokens := self.operands.tokens)[0] != tokens[1]:
            raise ValueError(f"key_layer has {tokens[1]} tokens; accepted with inference_params: {tokens[0]}, like q")
        count = cache.max_batch_size if layout == "thd" else self.operands.batch
        self.k, self.v = cache.append(layer_number, self.k, self.v, layout)
        self.operands = describe(self.q, self.k, self.v, layout)
        cu_q, cu_kv, _, pages = cache.tables(self.operands.device)
        self.inputs |= {"cu_seqlens_q": cu_q[: count + 1], "cu_seqlens_kv": cu_kv[: count + 1]}
        self.inputs["page_table"] = pages[:count]

    def add_seed(self, get_tracker: Callable[[], Any] | None) -> None:
        if get_tracker:
            recorder.refuse()
        with get_tracker().fork() if get_tracker else contextlib.nullcontext():
            self.inputs["seed"] = draw_seed(self.operands.device)

    def run(self, deterministic: bool, bf16_backward: bool, names: tuple[str, ...]) -> tuple[Tensor, Tensor | None]:
        q, k, v, inputs, operands = self.q, self.k, self.v, self.inputs, self.operands
        if q.is_meta:
            top = q.new_empty(q.shape[-2]) if self.settings.options.max_logit else None
            return q.new_empty(operands.out_shape), top
        training = torch.is_grad_enabled() and (
            q.requires_grad or k.requires_grad or v.requires_grad or any(x.requires_grad for x in inputs.values())
        )
        if operands.dtype is torch.float32:
            self.changes += self.precision
        if self.hidden_queries is not None and self.settings.options.max_logit:
            hidden = self.hidden_queries[..., 0]
            inputs["hidden"] = (hidden if operands.layout == "bshd" else hidden.T)[:, None]
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        flags = training, deterministic, bool(bf16_backward)
        plan = backends.plan(self.settings, operands, tuple(inputs), self.packing, self.changes, *flags, names)
        out, top = backends.attend(plan, q, k, v, inputs)
        if self.hidden_queries is not None:
            out = out.masked_fill(self.hidden_queries, 0)
        return out, None if top is None else top.to(out.dtype)
