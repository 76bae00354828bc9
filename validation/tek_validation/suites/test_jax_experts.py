"""JAX's router, `grouped_dense` and `moe`, against the recordings, FP64 models and PyTorch."""

import importlib

import numpy as np
import pytest

from tek.common.scheme import resolve
from tek_kernels.arrays import NUMPY
from tek_validation.parity import budgets
from tek_validation.parity.casts import expect_column_sums
from tek_validation.parity.catalogue import DEFAULT_RECIPES, NO_SLOW_FALLBACK, RECIPES, deterministic
from tek_validation.parity.compare import expect_identical, relative_error, worst_line_error
from tek_validation.parity.models import arithmetic_budget, gemms, quantized_linear
from tek_validation.parity.problems import uneven_problem
from tek_validation.parity.recordings import CALLS, recorded_call
from tek_validation.parity.targets import Batch, open_frontend
from tek_validation.suites.test_frontends import ALIKE

pytestmark = [pytest.mark.full, NO_SLOW_FALLBACK, pytest.mark.parametrize("frontend", ["jax"], indirect=True)]

#: A group of more than one tile, an empty one and a short one; then K and N.
SIZES, FEATURES = [150, 0, 37], (208, 144)
RUNS = {0: slice(0, 150), 2: slice(150, 187)}
BLOCK = {"num_experts": 4, "num_experts_per_tok": 2, "score_function": "sigmoid", "scaling_factor": 2.5}


@pytest.fixture
def experts(frontend):
    return importlib.import_module("tek_validation.parity.jax_experts")


@pytest.fixture
def pytorch(use_gpu):
    return open_frontend("pytorch", use_gpu)


@pytest.fixture
def model(pytorch):
    return importlib.import_module("tek_validation.parity.moe_model")


@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("router_")])
def test_recorded_router(frontend, experts, name, evidence):
    recording = recorded_call(name)
    got, want = experts.replay_router(frontend, recording), recording.folder("want")
    expect_identical(evidence, "routing map", {"map": got.pop("out1")}, {"map": want.pop("out1")})
    for key in want:
        evidence.error(key, relative_error(got[key], want[key]), recording.allowance)


def test_recorded_layer(frontend, experts, evidence):
    recording = recorded_call("grouped_linear")
    arrays, sizes = recording.arrays, recording.case["args"][1]
    weight, bias, dw, db = (
        np.stack([arrays[f"{folder}/{name}{group}"] for group in range(len(sizes))])
        for folder in ("state", "want/grad")
        for name in ("weight", "bias")
    )
    (got,) = experts.train_grouped(frontend, None, weight, bias, sizes, [Batch(arrays["arg0"], arrays["grad_out0"])])
    for key, want in {"y": arrays["want/out0"], "dx": arrays["want/grad/arg0"], "dw": dw, "db": db}.items():
        evidence.error(key, relative_error(got.results[key], want), recording.allowance)


def grouped_problem(recipe, dtype):
    """The groups' weights differ in size, so that a scale of the wrong group shows."""
    weight, bias, batches = uneven_problem(recipe, (sum(SIZES), *FEATURES), dtype)
    weights, biases = (
        NUMPY.astype(np.stack([np.roll(x, group, 0) * gain for group, gain in enumerate((1.0, 4.0, 0.125))]), dtype)
        for x in (weight, bias)
    )
    return weights, biases, SIZES, batches


def expected_products(recipe, weight, bias, _, batches):
    """For each group with rows, each step, and each GEMM: where its result lies, and what it should be."""
    for group, run in RUNS.items():
        own = [Batch(batch.x[run], batch.grad[run]) for batch in batches]
        for number, want in enumerate(quantized_linear(resolve(recipe), weight[group], bias[group], own)):
            yield number, f" of group {group}, step {number + 1}", {"y": run, "dx": run, "dw": group}, want


@pytest.mark.parametrize("name", RECIPES)
def test_products(frontend, experts, name, evidence):
    """Rung 2. Each group is a linear layer of its own."""
    recipe, dtype = deterministic(RECIPES[name]), "bfloat16" if name in DEFAULT_RECIPES else "float32"
    problem = grouped_problem(recipe, dtype)
    steps = experts.train_grouped(frontend, recipe, *problem)
    for number, suffix, places, want in expected_products(recipe, *problem):
        (got, state), group = steps[number], places["dw"]
        for key, gemm in gemms(resolve(recipe)).items():
            exact, size, depth = want.products[key]
            error = worst_line_error(got[key][places[key]], exact, size)
            evidence.error(key + suffix, error, arithmetic_budget(gemm, depth, dtype, frontend.arch))
        expect_column_sums(evidence, "db" + suffix, got["db"][group], problem[3][number].grad[places["y"]])
        if recipe.delayed():
            expect_identical(
                evidence, "scaling state" + suffix, {key: x[group] for key, x in state.items()}, want.state
            )
        assert not got["dw"][1].any() and not got["db"][1].any()


@pytest.mark.parametrize("name", DEFAULT_RECIPES)
def test_same_products_as_pytorch(frontend, experts, pytorch, model, name, evidence):
    """The operands are the same, so only the order and rounding of each frontend's sums may differ."""
    recipe = deterministic(RECIPES[name])
    problem = grouped_problem(recipe, "bfloat16")
    runs = experts.train_grouped(frontend, recipe, *problem), model.grouped_in_pytorch(pytorch, recipe, *problem)
    for number, suffix, places, want in expected_products(recipe, *problem):
        for key, gemm in gemms(resolve(recipe)).items():
            _, size, depth = want.products[key]
            budget = sum(arithmetic_budget(gemm, depth, "bfloat16", side.arch) for side in (frontend, pytorch))
            first, second = (steps[number].results[key][places[key]] for steps in runs)
            evidence.error(key + suffix, worst_line_error(first, second, size), budget)


CLAIMS = {"mx": pytest.mark.claim("te-2.19", 3354)}


def block_problem(dtype, tokens=150, hidden=160, width=144):
    """The arguments of `moe`, and the gradient of its output."""
    rng, count = np.random.default_rng(0), BLOCK["num_experts"]
    matrices = {"gate_kernel": (hidden, count), "wi": (count, hidden, 2 * width), "wo": (count, width, hidden)}
    biases = {"wi_0_bias": (count, width), "wi_1_bias": (count, width), "wo_bias": (count, hidden)}
    arrays = {name: rng.standard_normal(shape) / shape[-2] ** 0.5 for name, shape in matrices.items()}
    arrays |= {name: rng.standard_normal(shape) / 4 for name, shape in biases.items()}
    arrays["x"], grad = rng.standard_normal((2, tokens, hidden))
    return {name: NUMPY.astype(x, dtype) for name, x in arrays.items()}, NUMPY.astype(grad, dtype)


@pytest.mark.parametrize(
    "name, dtype",
    [
        ("unquantized", "float32"),
        *(pytest.param(name, "bfloat16", marks=CLAIMS.get(name, ())) for name in ("unquantized", *DEFAULT_RECIPES)),
    ],
)
def test_block(frontend, experts, model, name, dtype, evidence):
    """Rung 3. Under a recipe, an error far below its budget would mean that nothing was quantized."""
    recipe, problem = RECIPES.get(name), (*block_problem(dtype), BLOCK)
    got, (want, allowed) = (
        experts.train_block(frontend, recipe, *problem),
        model.modelled(recipe, *problem, frontend.arch),
    )
    for key in want:
        assert got[key].dtype.name == dtype
        evidence.error(key, relative_error(got[key], want[key]), allowed[key])
    assert not recipe or relative_error(got["y"], want["y"]) > allowed["y"] / 5


@pytest.mark.parametrize("name", DEFAULT_RECIPES)
def test_same_block_as_pytorch(frontend, experts, pytorch, model, name, evidence):
    """Both quantize alike, so they differ by a small share of what quantizing costs."""
    recipe, problem = deterministic(RECIPES[name]), (*block_problem("bfloat16"), BLOCK)
    first, second = experts.train_block(frontend, recipe, *problem), model.block_in_pytorch(pytorch, recipe, *problem)
    allowed = model.modelled(recipe, *problem, frontend.arch)[1]
    for key in second:
        evidence.error(key, relative_error(first[key], second[key]), ALIKE * allowed[key])


@pytest.mark.gpu
@pytest.mark.usefixtures("large_gpu")
def test_beyond_32_bit_offsets(frontend, experts, evidence):
    """A prime number of distinct tokens, over and over. Their amaxes are those of one copy, and so are their codes."""
    arrays, recipe = block_problem("bfloat16", 13, 4096, 128)[0], RECIPES["current"]
    copies = 2**31 // (arrays["x"].size * BLOCK["num_experts_per_tok"]) + 9
    got, want = (experts.last_tokens(frontend, recipe, arrays, count, BLOCK) for count in (copies, 1))
    for key in want:
        evidence.error(key, relative_error(got[key], want[key]), 2 * budgets.gemm(2**19, "bfloat16", narrow=True))
