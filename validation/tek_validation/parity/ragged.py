"""Calls that between them launch every kernel on shapes that end within a tile.

What a kernel reads and writes depends on shapes and on integer inputs alone, so what a forward pass would have saved
is filled with ones.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tek_kernels import host
from tek_kernels.activation import Activation
from tek_kernels.arrays import NUMPY
from tek_kernels.attention import ATTENTION
from tek_kernels.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT, CrossEntropy
from tek_kernels.delayed import DELAYED_UPDATE, DelayedUpdate, slot_table
from tek_kernels.dequantize import DEQUANTIZE
from tek_kernels.dropout import DROPOUT, Dropout
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.layout import copy_arrays
from tek_kernels.norm import NORM_GRADIENT, Norm, NormGradient
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import QUANTIZE, Output, Quantize
from tek_kernels.rope import ROPE_MERGE, ROPE_MERGE_CAST, ROPE_SPLIT, MergeCast, Rope
from tek_kernels.softmax import SOFTMAX, Softmax
from tek_kernels.spec import QuantSpec
from tek_validation.parity import (
    catalogue,
    flash,
    flash_model,
    gated_delta,
    grouped_casts,
    grouped_gemm,
    hyper,
    optimizers,
    rope,
    routing,
    samples,
)
from tek_validation.parity.producers import Maker

Inputs = dict[str, np.ndarray]
Calls = Iterator[tuple[Op, Any, Inputs]]

_BF16, _DELAYED, _BLOCK = "bfloat16", QuantSpec("delayed"), QuantSpec("block", pow2=True)
_ATTENTION = "thd-sink", "causal", "two-sided-window", "thd-192-128", "bias-bhss", "paged", "fp8", "fp8-thd-sink"


def _ones(arrays: Mapping[str, Array]) -> Inputs:
    return {name: np.ones(array.shape, NUMPY.dtype(array.dtype)) for name, array in arrays.items()}


def _outputs(op: Op, options: Any, inputs: Inputs) -> Inputs:
    return _ones(op.plan(options, host.describe(inputs), 0).outputs)


def _shapes(aligned: bool) -> list[tuple[int, int]]:
    """Kernels are compiled apart for widths that are multiples of 16, and for the rest."""
    return [(rows, cols - (not aligned)) for rows, cols in ((133, 272), (1, 16), (0, 48))]


def _casts() -> Calls:
    for cast in catalogue.QUICK_CASTS:
        for shape in _shapes(cast.aligned):
            yield QUANTIZE, cast.options, _ones({"x": Array(shape, cast.dtype)}) | samples.cast_state(cast.spec)
    for widening in catalogue.QUICK_WIDENINGS:
        for shape in _shapes(False):
            yield DEQUANTIZE, widening.options, _ones(copy_arrays(widening.spec, *shape, widening.side))
    state = _ones({"scale": Array((5,), "float32"), "history": Array((5 * 1027,), "float32")})
    slots = np.array(slot_table([(0, 3), (3, 2)]), np.int32)
    yield DELAYED_UPDATE, DelayedUpdate(448.0, 1027), {"slots": slots, **state}


def _producers() -> Calls:
    swiglu, seed = Activation("swiglu"), samples.cast_state(catalogue.nvfp4(stochastic=True))
    makers = Maker(Norm()), Maker(Norm(rms=True)), Maker(Activation("gelu")), Maker(swiglu), Maker(swiglu, True)
    for aligned, spec in ((True, QuantSpec("current")), (False, _BLOCK)):
        for rows, cols in _shapes(aligned):
            for maker in makers:
                for output in (Output(), Output(Quantize(spec), dbias=_BF16 * maker.backward)):
                    yield maker.op, maker.options(output), maker.inputs(rows, cols, _BF16)
            yield DROPOUT, Dropout(0.1), _ones(dict.fromkeys(("x", "residual"), Array((rows, cols), _BF16))) | seed
        for rows, cols in (*_shapes(aligned), (3, 16400 - (not aligned))):  # the last goes in chunks
            x, gamma, stats = Array((rows, cols), _BF16), Array((cols,), _BF16), Array((2, rows), "float32")
            yield makers[0].op, makers[0].options(Output()), makers[0].inputs(rows, cols, _BF16)
            saved = {"x": x, "grad": x, "gamma": gamma, "stats": stats, "residual": x}
            yield NORM_GRADIENT, NormGradient(Norm()), _ones(saved)


def _rotations() -> Calls:
    for problem in (
        rope.Problem(Rope(4, 64, 2, grouped=True, tensor_format="bshd"), (19, 19), (64, 64)),
        rope.Problem(Rope(2, 7, 1, 5, tensor_format="thd", interleaved=True), (3, 0, 18), (6, 4), shifted=True),
    ):
        tables, cast = problem.tables(), MergeCast(problem.options, Output(Quantize(_DELAYED), plain=False))
        yield ROPE_SPLIT, problem.options, problem.packed() | tables
        yield ROPE_MERGE, problem.options, problem.parts() | tables
        yield ROPE_MERGE_CAST, cast, problem.parts() | tables | samples.cast_state(_DELAYED)


def _losses() -> Calls:
    for vocabulary in (8301, 3):
        options, target = CrossEntropy(0.1, True), np.array([0, -100, vocabulary - 1, vocabulary, -1], np.int64)
        given = _ones({"logits": Array((len(target), vocabulary), _BF16)}) | {"target": target}
        saved = _outputs(CROSS_ENTROPY, options, given)
        yield CROSS_ENTROPY, options, given
        yield CROSS_ENTROPY_GRADIENT, options, given | {"upstream": saved.pop("loss"), **saved}


def _softmaxes() -> Calls:
    for rows, cols in (*_shapes(True), *_shapes(False)):
        x = Array((2, 3, rows, cols), _BF16)
        for other in ({"mask": Array((2, 1, rows, cols), "bool")}, {"grad": x}):
            yield SOFTMAX, Softmax(), _ones({"x": x, **other})


def _gemms() -> Calls:
    """On Hopper, only a GEMM that is given its amax takes the plain kernel."""
    rows, cols, depth, amax = 261, 256, 400, _ones({"amax": Array((1,), "float32")})
    for spec, backward, state in (
        (_DELAYED, False, samples.cast_state(_DELAYED)),
        (_DELAYED, True, samples.cast_state(_DELAYED) | _ones({"x": Array((rows, 2 * cols), _BF16)})),
        (_BLOCK, False, {}),
        (QuantSpec("current"), False, amax),
    ):
        weight, operands = QuantSpec(spec.scaling, square=spec is _BLOCK, pow2=spec.pow2), {}
        for name, kind, count in (("a", spec, rows), ("b", weight, cols * (2 - backward))):
            operands[f"{name}_data"] = Array((count, depth), "uint8")
            operands[f"{name}_scale"] = copy_arrays(kind, count, depth, "row")["scale"]
        options = GatedGemm(Activation("swiglu"), spec, weight, _BF16, backward, 2, Output(Quantize(spec), plain=False))
        yield GATED_GEMM, options, _ones(operands) | state


def _attention() -> Calls:
    for case in map(flash.CASES.__getitem__, _ATTENTION):
        given = flash_model.Problem(case).inputs
        for op, arrays in flash.calls_of(case):
            yield op, case.options, given if op is ATTENTION else _ones(arrays) | given


def calls() -> Calls:
    """The slowest to compile come first."""
    for some in (_attention, _gemms, _producers, _casts, _rotations, _losses, _softmaxes):
        yield from some()
    yield from gated_delta.ragged_calls()
    yield from routing.calls()
    yield from hyper.ragged_calls()
    yield from grouped_gemm.ragged_calls()
    yield from grouped_casts.ragged_calls()
    for call in optimizers.CALLS.values():
        yield call.op, call.options, call.inputs()
