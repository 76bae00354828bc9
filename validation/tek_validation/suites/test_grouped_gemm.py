"""Rung 2 for the grouped GEMM: each expert's product against FP64."""

from dataclasses import replace

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.grouped_gemm import GROUPED_GEMM, operand_arrays
from tek_kernels.grouped_quantize.layout import capacity
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.plan import Array
from tek_validation.parity.catalogue import EVERY_TARGET, case
from tek_validation.parity.grouped_gemm import SCHEMES, Problem, expect_product
from tek_validation.suites.test_compile import LOCAL, expect_builds

FORMS = "forward", "dgrad", "wgrad"
BIASED = "bias", "bias_scale"
PROBLEMS = {
    **{f"{s}-{form}": Problem(s, form, s if "float" in s else "bfloat16") for s in SCHEMES for form in FORMS},
    "bias": Problem("tensor", "forward", extras=("bias", "int64")),
    "bias-scaled-block": Problem("block", "forward", "float16", (*BIASED, "out")),
    "bias-fp32": Problem("bfloat16", "dgrad", "float32", (*BIASED, "accumulate")),
    "weights-listed": Problem("bfloat16", "forward", extras=("lists",)),
    "weights-listed-dgrad": Problem("float16", "dgrad", "float16", ("lists",)),
    "main-grad": Problem("tensor", "wgrad", "float32", ("accumulate",)),
    "main-grads": Problem("tensor", "wgrad", "float32", ("accumulate", "lists")),
    "main-grads-bf16": Problem("block", "wgrad", extras=("accumulate", "lists")),
    "main-grads-overwritten": Problem("bfloat16", "wgrad", "float32", ("out", "lists")),
    **{f"odd-{form}": Problem("tensor", form, n=131, k=45) for form in FORMS},
    **{f"odd-bf16-{form}": Problem("bfloat16", form, n=3, k=131) for form in FORMS},
    **{f"odd-nvfp4-{form}": Problem("nvfp4", form, n=131, k=45) for form in FORMS},
    "odd-block-bias": Problem("block", "forward", extras=BIASED, n=131, k=45),
    "odd-main-grads": Problem("mx", "wgrad", "float32", ("accumulate", "lists"), n=131, k=45),
}
#: Sizes compile nothing, so these reuse the kernels of `PROBLEMS`. Each is (splits, M).
ROUTINGS = {
    "one-expert": ((0, 0, 300, 0), 300),
    "all-dropped": ((0, 0), 130),
    "no-tokens": ((0, 0), 0),
    "bad-splits": ((-5, 130, 2**31 - 1, 2**31 - 1, 7), 200),
    "1030-experts": (tuple((group % 103 == 102) * (group // 103 + 1) for group in range(1030)), 60),
}
TRAINING = [f"{scheme}-{form}" for scheme in ("tensor", "block", "bfloat16") for form in FORMS]
#: The last two take the plain kernel on Hopper too.
HUGE = "tensor-forward block-wgrad bfloat16-dgrad bfloat16-wgrad mx-forward nvfp4-rows-forward nvfp4-rows-wgrad".split()
TARGETS = pytest.mark.parametrize("target", EVERY_TARGET, indirect=True)


def multiplied(target, problem, drawn):
    if "lists" in problem.extras and target.name == "jax":
        problem = replace(problem, extras=tuple(set(problem.extras) - {"lists"}))  # JAX has no addresses
    return problem.result(target.run(GROUPED_GEMM, problem.options, **problem.inputs(drawn)))


def marks_of(name):
    own = pytest.mark.claim("te-2.19", 3475, differs="its grouped GEMM is its own kernel, and never calls cuBLAS's")
    return [pytest.mark.full] * (name != "tensor-forward") + [own] * (name == "mx-forward")


def expect_right(evidence, target, problem):
    drawn = problem.draw()
    expect_product(evidence, problem, drawn, multiplied(target, problem, drawn), target.arch)


@TARGETS
@pytest.mark.parametrize("problem", [pytest.param(p, id=name, marks=marks_of(name)) for name, p in PROBLEMS.items()])
def test_product(target, problem, evidence):
    expect_right(evidence, target, problem)


@TARGETS
@pytest.mark.full
@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("name", ["bias", "block-dgrad", "main-grad", "block-wgrad", "bfloat16-wgrad", "nvfp4-wgrad"])
def test_routing(target, name, routing, evidence):
    splits, m = ROUTINGS[routing]
    if len(splits) > 1000 and not target.arch and (target.name == "jax" or name not in ("bias", "bfloat16-wgrad")):
        splits = splits[-40:]
    elif len(splits) > 1000 and target.slow:
        splits = splits[-260:]
    expect_right(evidence, target, replace(PROBLEMS[name], splits=splits, m=m, n=8, k=24))


@TARGETS
@pytest.mark.full
@pytest.mark.parametrize("name", [*TRAINING, "mx-wgrad", "nvfp4-dgrad"])
@pytest.mark.parametrize("operand", "ab")
def test_nan_stays_with_its_expert(target, name, operand):
    """The NaN is in the first row of a group whose neighbour ends within a tile."""
    problem = replace(PROBLEMS[name], splits=(70, 20, 30), m=120, n=24, k=40)
    drawn = problem.draw()
    clean = multiplied(target, problem, drawn).astype(float)
    drawn[operand][(70, 0) if drawn[operand].ndim == 2 else (1, 0, 0)] = np.nan
    got, own = multiplied(target, problem, drawn).astype(float), 1 if problem.form == "wgrad" else slice(70, 90)
    assert np.isnan(got[own]).any() and np.isfinite(clean).all()
    got[own] = clean[own]
    np.testing.assert_array_equal(got, clean)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch", "jax"], indirect=True)
@pytest.mark.parametrize("name", [*TRAINING, "main-grads", "mx-dgrad", "nvfp4-wgrad"])
def test_many_tiles(frontend, name, evidence):
    frontend.require_gpu()
    splits = 40, 0, 257, 1500, 64, 129
    expect_right(evidence, frontend, replace(PROBLEMS[name], splits=splits, m=2100, n=520, k=776, programs=7))


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend):
    """Experts repeat with a period of three, so that an offset which wraps around finds other values."""
    for name in HUGE:
        few = replace(PROBLEMS[name], splits=(1024,) * 3, m=3 * 1024, n=1024, k=1024, programs=132)
        times = 2**31 // (few.m * few.n) + 2
        many = replace(few, splits=few.splits * times, m=few.m * times)
        inputs = {name: frontend.put(x) for name, x in few.inputs(few.draw()).items()}
        want = frontend.launch(GROUPED_GEMM, few.options, **inputs)["out"]
        shapes = operand_arrays(many.options) | {"splits": Array((3 * times,), "int32")}
        inputs = {name: repeated(x, shapes[name].shape, few.m, times) for name, x in inputs.items()}
        got = frontend.launch(GROUPED_GEMM, many.options, **inputs)["out"]
        assert all(part.equal(want) for part in got.view(times, *want.shape)), many.options.label
        del inputs, got


def repeated(x, shape, rows, times):
    """A torch tensor of three groups, without its spare slots, over and over along the dimension that grows."""
    axis = next(axis for axis, size in enumerate(shape) if size != x.shape[axis])
    period = x.shape[axis] if shape[axis] == times * x.shape[axis] else x.shape[axis] * rows // capacity(rows, 3)
    return x.index_select(axis, x.new_ones(shape[axis], dtype=int).cumsum(0).sub(1) % period)


@pytest.mark.parametrize(
    "arch, problem",
    [
        case(f"sm_{arch}-{name}", arch, problem, quick=(arch, name) == (LOCAL, "tensor-forward"))
        for arch in ARCHITECTURES
        for name, problem in PROBLEMS.items()
        if arch == 90
        or name in ("tensor-forward", "tensor-dgrad", "block-wgrad", "mx-dgrad", "nvfp4-rows-wgrad", "bfloat16-wgrad")
    ],
)
def test_builds(arch, problem, evidence):
    problem = replace(problem, n=problem.n + 8, k=problem.k + 8) if arch != 90 else problem
    expect_builds(evidence, arch, GROUPED_GEMM, problem.options, host.describe(problem.inputs(problem.draw())))
