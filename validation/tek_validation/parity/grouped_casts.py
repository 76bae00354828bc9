"""Comparing each group of a grouped cast with the ungrouped cast of that group. Places are worked out apart."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tek_kernels import host
from tek_kernels.activation import Activation
from tek_kernels.arrays import NUMPY
from tek_kernels.dequantize import DEQUANTIZE
from tek_kernels.dequantize.reference import unswizzle
from tek_kernels.grouped_quantize import (
    GROUPED_DEQUANTIZE,
    GROUPED_QUANTIZE,
    GROUPED_SUM,
    SCALED_ACTIVATION,
    GroupedDequantize,
    GroupedSum,
    ScaledActivate,
)
from tek_kernels.plan import Op, cdiv, round_up
from tek_kernels.quantize import QUANTIZE, Output, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.evidence import Evidence
from tek_validation.parity import samples
from tek_validation.parity.casts import copy_of, expect_column_sums
from tek_validation.parity.compare import Results, expect_identical
from tek_validation.parity.producers import Maker, activation_model, normal
from tek_validation.parity.targets import Frontend, Target

Inputs = dict[str, np.ndarray]
#: Between the groups' delayed-scaling slots.
STRIDE = 3


class Place(NamedTuple):
    group: int
    start: int
    size: int
    slot: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)


def _ints(values: list[int]) -> np.ndarray:
    return np.array(values, np.int32)


def places(splits: np.ndarray, rows: int) -> Iterator[Place]:
    start = slot = 0
    for group, wanted in enumerate(splits):
        size = min(max(int(wanted), 0), rows - start)
        yield Place(group, start, size, slot)
        start, slot = start + size, slot + round_up(size, 128)


def grouped_state(spec: QuantSpec, groups: int) -> Inputs:
    """Each slot differs, so that a group which takes another's shows."""
    state, growth = samples.cast_state(spec), np.linspace(1, 2, (groups - 1) * STRIDE + 1, dtype=np.float32)
    return {name: x * growth if spec.scaling == "delayed" else x for name, x in state.items()}


def _alone(options: Quantize, x: np.ndarray, place: Place, state: Inputs) -> Inputs:
    """The ungrouped cast of one group, by the reference."""
    step = STRIDE if options.spec.scaling == "delayed" else 1
    own = {name: x if name == "seed" else x[place.group * step :][:1] for name, x in state.items()}
    own |= {"origin": _ints([place.slot, 0])} if options.spec.stochastic else {}
    return host.run_reference(QUANTIZE, options, x=x, **own)


def _planes(spec: QuantSpec, copy: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """A code for each element, and a scale for each block of each row."""
    codes, scales = copy["data"], copy["scale"]
    if spec.fmt == "e2m1":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    if spec.scaling == "block":
        return codes, scales.repeat(128, 0) if spec.square else scales.T
    return codes, unswizzle(NUMPY, scales) if spec.swizzled else scales


def member(spec: QuantSpec, result: Results, side: str, place: Place, cols: int) -> Inputs:
    """One group's part of a ragged copy. An ungrouped copy is that of a group at 0."""
    copy, (group, _, size, slot) = copy_of(result, side), place
    (codes, scales), block, own = _planes(spec, copy), spec.block or 1, {}
    if side == "row":
        own["codes"] = codes[place.rows]
        own["scale"] = scales[slot : slot + size, : cdiv(cols, block)] if spec.block else scales[group : group + 1]
    else:
        blocks = slice(slot // block, slot // block + cdiv(size, block))
        own["codes"] = codes[:, slot : slot + round_up(size, 16)]
        own["scale"] = scales[:cols, blocks] if spec.block else scales[group : group + 1]
        padding = codes[:, slot + round_up(size, 16) : slot + round_up(size, 128)]
        assert np.isnan(own["scale"]).any() or not (padding & (7 if spec.fmt == "e2m1" else 127)).any(), "not padded"
    if spec.row_scaled:
        own["amax"] = copy["amax"][slot : slot + size] if side == "row" else np.atleast_2d(copy["amax"])[group]
    elif spec.scaling == "nvfp4":
        own["amax"] = copy["amax"][group : group + 1]
    return {f"{side}_{name}": x for name, x in own.items()}


def _expect_rest(
    evidence: Evidence, name: str, got: Results, want: Results, x: np.ndarray, group: int, state: Inputs
) -> None:
    """A group's bias gradient and running amax. The slots between the groups' must be as they were."""
    largest = np.abs(x.astype(np.float32)).max(initial=0.0)
    if "dbias" in got and (largest == 0 or 1e-5 < largest < 1e4):  # else the sum may leave its type's normal range
        expect_column_sums(evidence, f"{name} dbias", got["dbias"][group], x)
    if "amax" in want:
        slots = slice(group * STRIDE, (group + 1) * STRIDE)
        wanted = np.concatenate([want["amax"], state["amax"][slots][1:]])
        expect_identical(evidence, f"{name} state", {"amax": got["amax"][slots]}, {"amax": wanted})


def expect_groups(
    evidence: Evidence, name: str, options: Quantize, got: Results, x: np.ndarray, splits: np.ndarray, state: Inputs
) -> None:
    """Require of a ragged result the bits of each group's own cast."""
    spec, found, wanted = options.spec, Inputs(), Inputs()
    for place in places(splits, len(x)):
        want = _alone(options, x[place.rows], place, state)
        _expect_rest(evidence, f"{name}, group {place.group}", got, want, x[place.rows], place.group, state)
        for side in options.sides:
            for table, result, where in ((found, got, place), (wanted, want, Place(0, 0, place.size, 0))):
                table |= {f"{k}[{place.group}]": v for k, v in member(spec, result, side, where, x.shape[1]).items()}
    expect_identical(evidence, name, found, wanted)


def expect_ragged_cast(
    evidence: Evidence, target: Target, name: str, options: Quantize, x: np.ndarray, splits: np.ndarray
) -> Inputs:
    state = grouped_state(options.spec, len(splits))
    got = target.run(GROUPED_QUANTIZE, options, x=x, splits=splits, **state)
    expect_groups(evidence, name, options, got, x, splits, state)
    return got


def expect_stacked_cast(evidence: Evidence, target: Target, options: Quantize, x: np.ndarray, apart: bool) -> Inputs:
    state = grouped_state(options.spec, len(x))
    given = {f"x.{group}": matrix for group, matrix in enumerate(x)} if apart else {"x": x}
    got = target.run(GROUPED_QUANTIZE, options, **given, **state)
    for group, matrix in enumerate(x):
        want = _alone(options, matrix, Place(group, 0, 0, group * round_up(len(matrix) or 1, 128)), state)
        _expect_rest(evidence, f"matrix {group}", got, want, matrix, group, state)
        copies = {name: array for name, array in want.items() if name[:4] in ("row_", "col_")}
        found = {name: got[name][group].reshape(array.shape) for name, array in copies.items()}
        expect_identical(evidence, f"matrix {group}", found, copies)
    return got


def expect_ragged_values(
    evidence: Evidence, target: Target, options: GroupedDequantize, x: np.ndarray, splits: np.ndarray
) -> None:
    """Dequantize what the target itself cast, so that the unwritten parts hold whatever it left there."""
    cast, state = Quantize(options.spec), grouped_state(options.spec, len(splits))
    copy = copy_of(target.run(GROUPED_QUANTIZE, cast, x=x, splits=splits, **state), options.side)
    got = target.run(GROUPED_DEQUANTIZE, options, **copy, splits=splits)["values"]
    want = np.zeros_like(got)
    for place in places(splits, len(x)):
        own = copy_of(_alone(cast, x[place.rows], place, state), options.side)
        values = host.run_reference(DEQUANTIZE, options.single, **own)["values"]
        if options.side == "row":
            want[place.rows] = values[: place.size]
        elif place.size:
            want[:, place.slot : place.slot + values.shape[1]] = values
    expect_identical(evidence, options.side, {"values": got + 0}, {"values": want + 0})  # padding may be -0


def interleaved(x: np.ndarray, run: int) -> np.ndarray:
    """[gates | linear values] in alternating runs."""
    half = x.shape[1] // 2
    order = (
        [part + first + i for first in range(0, half, run) for part in (0, half) for i in range(run)] if run else ...
    )
    return x[:, order].copy() if run else x


def scaled_inputs(kind: Activation, backward: bool, rows: int, cols: int, dtype: str) -> Inputs:
    return Maker(kind, backward).inputs(rows, cols, dtype) | {"probs": normal((rows,), "float32", 7)}


def scaled_model(kind: Activation, inputs: Inputs, rows: int) -> Inputs:
    """`out`, and `dprobs` with the size of its sum, in FP64, for the first `rows` rows. The rest are zeros."""
    kept = (np.arange(len(inputs["x"])) < rows)[:, None]
    out = activation_model(kind, inputs["x"], inputs.get("grad")) * inputs["probs"][:, None] * kept
    if "grad" not in inputs:
        return {"out": out}
    terms = activation_model(kind, inputs["x"]) * inputs["grad"].astype(np.float64) * kept
    return {"out": out, "dprobs": terms.sum(1), "size": np.abs(terms).sum(1)}


def ragged_calls() -> Iterator[tuple[Op, Any, Inputs]]:
    """For the sanitizer: every kernel, with sizes that are right, short, negative and too large."""
    specs = QuantSpec("current"), QuantSpec("block", pow2=True), QuantSpec("nvfp4", "e2m1", row_scaled=True)
    swiglu, output = Activation("swiglu"), Output(Quantize(specs[0]), dbias="float32")
    for rows, sizes in ((261, (130, 0, 131)), (261, (1, -7, 100)), (133, (2**40, 5, 2**31)), (0, (0, 3, 0))):
        splits, x = np.array(sizes, np.int64), samples.uneven((rows, 143), "bfloat16")
        for spec in specs:
            options = Quantize(spec, dbias="float32")
            yield GROUPED_QUANTIZE, options if spec.measured else Quantize(spec), {"x": x, "splits": splits}
            yield GROUPED_QUANTIZE, options, {"x": np.stack([x, x])}
            for side in options.sides:
                copy = copy_of(host.run_reference(GROUPED_QUANTIZE, options, x=x, splits=splits), side)
                yield GROUPED_DEQUANTIZE, GroupedDequantize(spec, side=side), copy | {"splits": splits}
        yield GROUPED_SUM, GroupedSum("float32"), {"x": x, "splits": splits}
        for cols, run in ((128, 0), (70, 0), (96, 32)):
            inputs = scaled_inputs(swiglu, True, rows, cols, "bfloat16") | {"splits": splits}
            yield SCALED_ACTIVATION, ScaledActivate(swiglu, output, run), inputs


def expect_huge_groups(evidence: Evidence, frontend: Frontend, spec: QuantSpec, elements: int) -> None:
    """A small group whose rows lie beyond `elements`, and a small matrix at the end of such a stack."""
    cols, options, state = 4096, Quantize(spec), grouped_state(spec, 3)
    last, rows = samples.uneven((200, cols), "bfloat16"), elements // cols
    index = np.concatenate([np.zeros(rows + 5, np.int32), np.arange(200, dtype=np.int32)])
    given, splits = {name: frontend.put(x) for name, x in state.items()}, _ints([rows // 2, rows // 2 + 5, 200])
    x, sizes, place = frontend.put(last)[frontend.put(index)], frontend.put(splits), [*places(splits, len(index))][-1]
    result, want = (
        frontend.launch(GROUPED_QUANTIZE, options, x=x, splits=sizes, **given),
        _alone(options, last, place, state),
    )
    del x
    for side in options.sides:
        widen = GroupedDequantize(spec, "bfloat16", side)
        wanted = host.run_reference(DEQUANTIZE, widen.single, **copy_of(want, side))["values"]
        values = frontend.launch(GROUPED_DEQUANTIZE, widen, **copy_of(result, side), splits=sizes)["values"]
        got = frontend.get(values[place.rows] if side == "row" else values[:, place.slot : place.slot + 200])
        wanted = wanted[:200] if side == "row" else wanted[:, :200]
        expect_identical(evidence, f"{spec.label}: ragged {side} copy", {"values": got}, {"values": wanted})
        del values
    del result

    count, height = rows // 1024 + 1, 1024
    matrix, state = np.tile(last[:128], (height // 128, 1)), grouped_state(spec, count)
    x = frontend.put(np.stack([matrix * 0, matrix]))[frontend.put(_ints([0] * (count - 1) + [1]))]
    result = frontend.launch(GROUPED_QUANTIZE, options, x=x, **{name: frontend.put(x) for name, x in state.items()})
    want = _alone(options, matrix, Place(count - 1, 0, 0, (count - 1) * height), state)
    found = {name: frontend.get(result[name][-1:]).reshape(want[name].shape) for name in want if name != "amax"}
    expect_identical(evidence, f"{spec.label}: last matrix", found, {name: want[name] for name in found})


def expect_huge_activation(evidence: Evidence, frontend: Frontend, elements: int) -> None:
    """The gradient for rows that lie beyond `elements` equals that for the same rows alone."""
    options, small = (
        ScaledActivate(Activation("swiglu")),
        scaled_inputs(Activation("swiglu"), True, 200, 2048, "bfloat16"),
    )
    index = frontend.put(np.concatenate([np.zeros(elements // 4096 + 5, np.int32), np.arange(200, dtype=np.int32)]))
    large = {name: frontend.put(x)[index] for name, x in small.items()}
    result = frontend.launch(SCALED_ACTIVATION, options, **large, splits=frontend.put(_ints([7, len(index) - 7])))
    want = frontend.run(SCALED_ACTIVATION, options, **small, splits=_ints([7, 193]))
    expect_identical(evidence, "activation", {name: frontend.get(x[-200:]) for name, x in result.items()}, want)
