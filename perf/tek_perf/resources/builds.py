"""The calls whose kernels are gated: every kernel of the library at least once, as training would launch it."""

from typing import Any, NamedTuple

from tek.common.recipe import DelayedScaling
from tek.common.scheme import resolve
from tek_kernels import host
from tek_kernels.activation import ACTIVATION, Activate, Activation
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_kernels.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT, CrossEntropy
from tek_kernels.delayed import DELAYED_UPDATE
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.dropout import DROPOUT, Dropout
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.layout import copy_arrays
from tek_kernels.norm import NORM, NORM_GRADIENT, Norm, Normalize, NormGradient
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import QUANTIZE, Quantize
from tek_kernels.quantize.options import Output
from tek_kernels.rope import ROPE_MERGE, ROPE_MERGE_CAST, ROPE_SPLIT, MergeCast, Rope
from tek_kernels.softmax import SOFTMAX, Softmax
from tek_perf.casts import SPECS, state_for
from tek_perf.resources import gated_delta, grouped_casts, grouped_gemm, routing
from tek_validation.parity import hyper
from tek_validation.parity.optimizers import CALLS

_BF16, _TOKENS, _HIDDEN = "bfloat16", 8192, 4096
_X, _GAMMA = Array((_TOKENS, _HIDDEN), _BF16), Array((_HIDDEN,), _BF16)
_HEADS = {name: Array((2, _TOKENS // 2, count, 128), _BF16) for name, count in (("q", 32), ("k", 8), ("v", 8))}
_DELAYED, _SWIGLU, _RMS = SPECS["delayed"], Activation("swiglu"), Norm(rms=True)
_CAST, _STATE = Output(Quantize(_DELAYED), plain=False), host.describe(state_for(_DELAYED))


class Build(NamedTuple):
    op: Op
    options: Any
    inputs: dict[str, Array]
    #: The one kernel to compile, where the call's others are slow to compile and much like another call's.
    only: str = ""

    @property
    def outputs(self) -> dict[str, Array]:
        return dict(self.op.plan(self.options, self.inputs, 0).outputs)


def _casts() -> dict[str, Build]:
    def cast(name: str, dbias: str = "") -> Build:
        return Build(QUANTIZE, Quantize(SPECS[name], dbias=dbias), {"x": _X} | host.describe(state_for(SPECS[name])))

    rule = resolve(DelayedScaling()).delayed
    assert rule
    update, mx = rule.update(_DELAYED), SPECS["mx"]
    history = {"history": Array((3 * update.length,), "float32"), "scale": Array((3,), "float32")}
    return {
        **{f"quantize[{name}]": cast(name) for name in ("delayed", "block", "mx", "nvfp4", "nvfp4-hadamard")},
        "quantize[current-dbias]": cast("current", _BF16),
        "dequantize[mx]": Build(
            DEQUANTIZE, Dequantize(mx, _BF16, outer=False), copy_arrays(mx, _TOKENS, _HIDDEN, "row")
        ),
        "delayed_update": Build(DELAYED_UPDATE, update, {"slots": Array((3, 3), "int32")} | history),
    }


def _producers() -> dict[str, Build]:
    norm = Build(NORM, Normalize(_RMS, _CAST), {"x": _X, "gamma": _GAMMA} | _STATE)
    saved = {"x": _X, "grad": _X, "gamma": _GAMMA, "stats": norm.outputs["stats"]}
    half, seed = Array((_TOKENS, _HIDDEN // 2), _BF16), Array((2,), "int32")
    rope, qkv = Rope(32, 128, 8, tensor_format="bshd"), Array((2, _TOKENS // 2, 48 * 128), _BF16)
    angles = dict.fromkeys(("q_freqs", "k_freqs"), Array((_TOKENS // 2, 128), "float32"))
    return {
        "norm[delayed]": norm,
        "norm_gradient": Build(NORM_GRADIENT, NormGradient(_RMS), saved),
        "activation[gelu]": Build(ACTIVATION, Activate(Activation("gelu")), {"x": _X}),
        "activation_gradient[swiglu-delayed]": Build(
            ACTIVATION, Activate(_SWIGLU, _CAST), {"x": _X, "grad": half} | _STATE
        ),
        "dropout": Build(DROPOUT, Dropout(0.1), {"x": _X, "seed": seed, "residual": _X}),
        "rope_split": Build(ROPE_SPLIT, rope, {"qkv": qkv} | angles),
        "rope_merge": Build(ROPE_MERGE, rope, _HEADS | angles),
        "rope_merge[delayed]": Build(ROPE_MERGE_CAST, MergeCast(rope, _CAST), _HEADS | angles | _STATE),
    }


def _losses() -> dict[str, Build]:
    given = {"logits": Array((_TOKENS, 128256), _BF16), "target": Array((_TOKENS,), "int64")}
    loss = Build(CROSS_ENTROPY, CrossEntropy(mean=True), given)
    saved = {"upstream" if name == "loss" else name: array for name, array in loss.outputs.items()}
    scores = Array((2, 16, 2048, 2048), _BF16)
    return {
        "cross_entropy": loss,
        "cross_entropy_gradient": Build(CROSS_ENTROPY_GRADIENT, loss.options, given | saved),
        "softmax[mask]": Build(SOFTMAX, Softmax(), {"x": scores, "mask": Array((2, 1, 2048, 2048), "bool")}),
        "softmax_gradient": Build(SOFTMAX, Softmax(), {"x": scores, "grad": scores}),
    }


def _products() -> dict[str, Build]:
    operands = {
        f"{name}_{part}": array
        for name, rows in (("a", _TOKENS), ("b", 28672))
        for part, array in copy_arrays(_DELAYED, rows, _HIDDEN, "row").items()
    }
    causal = Attention(window=(-1, 0))
    forward = Build(ATTENTION, causal, _HEADS)
    saved = _HEADS | forward.outputs | {"dout": _HEADS["q"]}
    biased = saved | {"bias": Array((1, 32, _TOKENS // 2, _TOKENS // 2), _BF16)}
    gemm = GatedGemm(_SWIGLU, _DELAYED, _DELAYED, _BF16, False, 132, _CAST)
    return {
        "gated_gemm[delayed]": Build(GATED_GEMM, gemm, operands | _STATE),
        **{name: Build(*call) for name, call in grouped_gemm.calls().items()},
        **{name: Build(*call) for name, call in grouped_casts.calls().items()},
        "attention": forward,
        "attention[fp8]": Build(ATTENTION, Attention(window=(-1, 0), fp8=True), _HEADS),
        "attention_backward": Build(ATTENTION_BACKWARD, causal, saved),
        "attention_backward[bias]": Build(
            ATTENTION_BACKWARD, Attention(bias_grad=True), biased, "attention_dbias_kernel"
        ),
    }


def _lists() -> dict[str, Build]:
    calls = {name: CALLS[name] for name in ("adam-master", "sgd-momentum", "scale", "l2norm")}
    return {
        f"multi_tensor[{name}]": Build(call.op, call.options, host.describe(call.inputs([1])))
        for name, call in calls.items()
    }


def _gated_delta() -> dict[str, Build]:
    return {name: Build(*call) for name, call in gated_delta.CALLS.items()}


def _routing() -> dict[str, Build]:
    return {name: Build(*call) for name, call in routing.calls().items()}


def _hyper() -> dict[str, Build]:
    return {name: Build(*call) for name, call in hyper.gated_calls().items()}


def builds() -> dict[str, Build]:
    return _casts() | _producers() | _losses() | _products() | _lists() | _routing() | _hyper() | _gated_delta()
