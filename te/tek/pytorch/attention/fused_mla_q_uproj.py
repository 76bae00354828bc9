"""The queries of multi-head latent attention: norm, up-projection, RoPE on each head's last channels, and MXFP8.

The GEMM is in MXFP8 if the weight is quantized, and otherwise in x's type, whatever `autocast` says. One kernel then
rotates its result and writes both MXFP8 copies. Backward, one kernel rotates the gradient and casts it for the GEMMs.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from tek.common.checks import choice
from tek.common.recipe import MXFP8BlockScaling
from tek.common.scheme import settings
from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Quantizers, Source, make_caster, make_gemms
from tek.pytorch.constants import DType
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.linear_function import Layer, describe, first_order
from tek.pytorch.mode import MODES, mode_key, untraced
from tek.pytorch.norm_function import normalizer
from tek.pytorch.runner import cached, run
from tek.pytorch.tensor import MXFP8Quantizer, MXFP8Tensor, MXFP8TensorStorage, QuantizedTensor
from tek.pytorch.tensor.base import FLOAT_TYPES, as_weight, plain
from tek.pytorch.tensor.packed import packed
from tek.pytorch.tensor.storage import public_arrays
from tek.pytorch.unquantized import UNQUANTIZED
from tek.pytorch.weight_gradient import Sink, WeightGradStore
from tek_kernels.mla import MLA_ROPE, Latent
from tek_kernels.norm import Norm
from tek_kernels.plan import Array
from tek_kernels.quantize import Output

__all__ = ["FusedMLAQUpProjFunction", "FusedMLAQUpProjRopeQuant"]

#: The channels of a head that `run` does not rotate: DeepSeek-V3's. The autograd function is told its own.
UNROTATED = 128
_BLOCK = 32


def _quantizer(columnwise: bool = True) -> MXFP8Quantizer:
    return MXFP8Quantizer(DType.kFloat8E4M3, columnwise=columnwise)


@cached
def _mxfp8(device: torch.device) -> Quantizers:
    mode = MODES[mode_key(settings(MXFP8BlockScaling(backward_override=None)), None)]
    x, weight, grad = (make_caster(mode, role, device, None, 0) for role in ("x", "weight", "grad"))
    return Quantizers(x, weight, grad, *make_gemms(mode, device), None)


def _layer(lead: tuple[int, ...], weight: Tensor, dtype: torch.dtype, trains: bool, sink: Sink | None) -> Layer:
    q = _mxfp8(weight.device) if isinstance(weight, QuantizedTensor) else UNQUANTIZED
    with torch.set_grad_enabled(trains):
        return describe(q, lead, dtype, weight, None, dtype, sink)


def _sink(weight: Tensor, store: WeightGradStore | None, fused: bool) -> Sink | None:
    store = store or WeightGradStore(False)
    return Sink([weight], bool(fused), False, store) if fused or store.enabled else None


def _check_alone(tp_group: Any) -> None:
    if tp_group is not None and (ranks := torch.distributed.get_world_size(tp_group)) != 1:
        raise NotImplementedError(f"tp_group has {ranks} ranks; accepted: None or a group of one")


def _check_operands(x: Any, name: str, weight: Tensor, s: int, b: int, width: int) -> None:
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"x has type {x.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
    if weight.dim() != 2 or weight.shape[0] % width or weight.device != x.device:
        found = f"{list(weight.shape)} on {weight.device}"
        raise ValueError(f"{name} is {found}; accepted: [heads · {width}, rank] on {x.device}")
    if tuple(x.shape) not in (shapes := ((s, b, weight.shape[1]), (s * b, weight.shape[1]))):
        raise ValueError(f"x has shape {tuple(x.shape)}; accepted: {shapes[0]} or {shapes[1]}")


def _tables(cos: Any, sin: Any, s: int, b: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As [s, R]. A matrix of exactly s·b rows has one for each token, and any other table one for each position."""
    tables = []
    for name, table in (("cos", plain(cos, "cos")), ("sin", plain(sin, "sin"))):
        flat = table.dim() >= 2 and math.prod(table.shape[1:-1]) == 1 and table.shape[0] >= s
        if not flat or table.dtype not in FLOAT_TYPES or table.device != device:
            found = f"{table.dtype}{list(table.shape)} on {table.device}"
            raise ValueError(f"{name} is {found}; accepted: floats [at least {s}, 1, 1, R] or [{s * b}, R] on {device}")
        rows = s * b if table.dim() == 2 and len(table) == s * b else s
        tables.append(dense(table.detach()[:rows].reshape(rows, table.shape[-1])))
    return tables[0], tables[1]


def _by_position(shape: tuple[int, ...], cos: Tensor) -> tuple[int, ...]:
    """The shape of the queries as the op sees it."""
    return len(cos), shape[0] * shape[1] // max(len(cos), 1), *shape[2:]


def _rotate_and_cast(y: Tensor, cos: Tensor, sin: Tensor, shape: tuple[int, ...]) -> MXFP8Tensor:
    quantizer = _quantizer()
    options = Latent(False, Output(quantizer._options(), plain=False))
    made = run(MLA_ROPE, options, x=y.view(_by_position(shape, cos)), cos=cos, sin=sin)
    arrays = {}
    for side in ("row", "col"):
        data = made[f"{side}_data"][: math.prod(shape[:-1]), : shape[-1]].contiguous().view(shape)
        rows, cols = public_arrays(quantizer._spec(), shape, side)["scale"].shape
        arrays[side] = {"data": data, "scale": made[f"{side}_scale"][:rows, :cols].contiguous()}
    return quantizer._wrap(arrays, shape, y.dtype, False)


@cached
def _unrotation(x: Array, table: Array, device: torch.device) -> Source:
    return Source(MLA_ROPE, functools.partial(Latent, True), {"x": x, "cos": table, "sin": table}, device)


def _copy(layer: Layer, x: Any, side: str) -> Tensor:
    """A copy of x for the layer's GEMMs: its own bytes if it has them."""
    spec = layer.q.x.spec
    if spec and isinstance(x, MXFP8TensorStorage) and x._has(side) and x._spec().fmt == spec.fmt:
        return packed(x, side, spec)
    values = plain(x, "x") if spec else plain(x, "x").to(layer.dtype)
    return layer.q.x.cast(values, layer.m, layer.k, side == "row", side == "col", None)[0]


class FusedMLAQUpProjRopeQuant:
    """The steps of `FusedMLAQUpProjFunction` after its norm, without autograd."""

    @classmethod
    def is_supported(cls) -> bool:
        """Always: MXFP8 is emulated where the hardware lacks it."""
        return True

    @classmethod
    @untraced
    @torch.no_grad()
    def run(cls, x: Tensor, w: Tensor, cos: Tensor, sin: Tensor, s: int, b: int) -> tuple[MXFP8Tensor, Tensor]:
        """The queries [s, b, heads, 128 + R] of x [s·b, rank], and the `x_saved` that `backward_linear` takes."""
        x, w = as_weight(x, "x"), as_weight(w, "w")
        cos, sin = _tables(cos, sin, s, b, x.device)
        width = UNROTATED + cos.shape[1]
        _check_operands(x, "w", w, s, b, width)
        layer = _layer((s, b), w, x.dtype, False, None)
        saved = _quantizer()(x) if layer.q.x.spec and not isinstance(x, QuantizedTensor) else x
        y = layer.forward([_copy(layer, saved, "row")], w, None, None)[0]
        return _rotate_and_cast(y, cos, sin, (s, b, layer.n // width, width)), saved

    @classmethod
    @untraced
    @torch.no_grad()
    def backward_linear(
        cls,
        grad_output: Tensor,
        x_saved: Any,
        w_q: Tensor,
        act_dtype: torch.dtype,
        wgrad_store: WeightGradStore | None,
        fuse_wgrad_accumulation: bool,
        tp_group: Any,
        sequence_parallel: bool,
    ) -> tuple[Tensor, Tensor | None, None]:
        """The gradients of x, the weight and the absent bias, given that of the product [tokens, heads · width]."""
        _check_alone(tp_group)
        grad, w_q = plain(grad_output, "grad_output"), as_weight(w_q, "w_q")
        lead, dtype = tuple(x_saved.shape[:-1]), choice("act_dtype", act_dtype, FLOAT_TYPES)
        if w_q.dim() != 2 or x_saved.shape[-1] != w_q.shape[1] or grad.numel() != math.prod(lead) * len(w_q):
            found = ", ".join(str(tuple(x.shape)) for x in (grad, x_saved, w_q))
            raise ValueError(f"grad_output, x_saved and w_q have shapes {found}; accepted: [M, N], [M, K] and [N, K]")
        layer = _layer(lead, w_q, dtype, True, _sink(w_q, wgrad_store, fuse_wgrad_accumulation))
        layer = layer._replace(weight_dtype=w_q.dtype)
        grads, weight = layer.cast_grad(grad.to(dtype)), layer.operands([grad], w_q, None)[1]
        dweight = layer.parameter_gradients(grads, _copy(layer, x_saved, "col"))[0]
        return layer.input_gradient(grads, weight), dweight, None

    @classmethod
    @untraced
    def wrap_mxfp8(
        cls,
        fp8_row: Tensor,
        scales_row: Tensor,
        fp8_col: Tensor | None,
        scales_col: Tensor | None,
        s: int,
        b: int,
        nh: int,
        d: int,
    ) -> MXFP8Tensor:
        """E4M3 codes and E8M0 scales as a tensor [s, b, nh, d]. Row blocks run along d, and column blocks along s.

        The row copy is shared. An `MXFP8Tensor` has its column blocks along s·b·nh, so that copy is cast again.
        """
        shape, blocks, xp = (s, b, nh, d), -(-d // _BLOCK), arrays_on(fp8_row.device)
        row = {
            "data": _bytes("fp8_row", fp8_row, shape),
            "scale": _bytes("scales_row", scales_row, (s * b * nh, blocks)),
        }
        arrays = {"row": row}
        if fp8_col is not None:
            scales = xp.decode_e8m0(_bytes("scales_col", scales_col, (-(-s // _BLOCK), b, nh, d)))
            values = xp.decode_fp8(_bytes("fp8_col", fp8_col, shape), "e4m3") * scales.repeat_interleave(_BLOCK, 0)[:s]
            arrays["col"] = MXFP8Quantizer(DType.kFloat8E4M3, rowwise=False)(values)._arrays("col")
        return _quantizer(fp8_col is not None)._wrap(arrays, shape, torch.bfloat16, False)


def _bytes(name: str, x: Any, shape: tuple[int, ...]) -> Tensor:
    if (x := plain(x, name)).element_size() != 1 or x.numel() != math.prod(shape):
        raise ValueError(f"{name} is {x.dtype}{list(x.shape)}; accepted: one byte for each of {list(shape)}")
    return x.contiguous().view(torch.uint8).view(shape)


class FusedMLAQUpProjFunction(torch.autograd.Function):
    """`apply` gives the queries [s, b, nh, q_head_dim] of x [s, b, rank], as an `MXFP8Tensor`."""

    @staticmethod
    @untraced
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        w_q: Tensor,
        cos: Tensor,
        sin: Tensor,
        wgrad_store: WeightGradStore | None,
        fuse_wgrad_accumulation: bool,
        nh: int,
        q_head_dim: int,
        qk_head_dim: int,
        qk_pos_emb_head_dim: int,
        s: int,
        b: int,
        tp_group: Any,
        sequence_parallel: bool,
        eps: float,
        normalization: str,
        zero_centered_gamma: bool,
    ) -> MXFP8Tensor:
        _check_alone(tp_group)
        rms = choice("normalization", normalization, ("RMSNorm", "LayerNorm")) == "RMSNorm"
        x, gamma, w_q = plain(x, "x"), plain(gamma, "gamma"), as_weight(w_q, "w_q")
        cos, sin = _tables(cos, sin, s, b, x.device)
        choice("qk_pos_emb_head_dim", qk_pos_emb_head_dim, (cos.shape[1],))
        _check_operands(x, "w_q", w_q, s, b, choice("q_head_dim", q_head_dim, (qk_head_dim + qk_pos_emb_head_dim,)))
        choice("nh", nh, (len(w_q) // q_head_dim,))
        if (gamma.shape, gamma.device) != (x.shape[-1:], x.device):
            raise ValueError(f"gamma is {list(gamma.shape)} on {gamma.device}; accepted: [{x.shape[-1]}] on {x.device}")
        trains = any(ctx.needs_input_grad[:3])
        sink = _sink(w_q, wgrad_store, fuse_wgrad_accumulation) if ctx.needs_input_grad[2] else None
        layer = _layer((s, b), w_q, x.dtype, trains, sink)
        norm = normalizer(Norm(rms, eps, bool(zero_centered_gamma)), x, gamma)
        beta = None if rms else torch.zeros_like(gamma)
        *copies, stats = norm.forward(layer.q.x, x, gamma, beta, True, layer.x_col, False)
        y, *operands = layer.forward(copies, w_q, None, None)
        ctx.save_for_backward(x, gamma, stats, cos, sin, *operands)
        ctx.facts = norm, layer
        return _rotate_and_cast(y, cos, sin, (s, b, nh, q_head_dim))

    @staticmethod
    def backward(ctx: Any, dq: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, dq), *[None] * 15


@untraced
@first_order
def _backward(ctx: Any, dq: Tensor) -> tuple[Tensor | None, ...]:
    (norm, layer), (x, gamma, stats, cos, sin, x_saved, weight) = ctx.facts, ctx.saved_tensors
    dq = dense(plain(dq, "the gradient").to(layer.dtype))
    arrays = Array(_by_position(dq.shape, cos), dtype_name(dq.dtype)), Array(tuple(cos.shape), dtype_name(cos.dtype))
    grads = layer.produce_grad(_unrotation(*arrays, dq.device), (dq, cos, sin))
    dweight, dnormed = layer.parameter_gradients(grads, x_saved)[0], layer.input_gradient(grads, weight)
    return *norm.backward(x, dnormed, gamma, stats, None, ctx.needs_input_grad[1])[:2], dweight
