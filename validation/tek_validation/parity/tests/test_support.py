import importlib.util
import itertools
from dataclasses import fields

import numpy as np
import pytest

from tek.common.recipe import Float8CurrentScaling
from tek_kernels import choices
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.quantize import QUANTIZE
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import TILES, amax_kind, cast_kind
from tek_validation.evidence import Evidence
from tek_validation.parity import catalogue, recordings, targets
from tek_validation.parity.compare import expect_identical, relative_error, worst_line_error
from tek_validation.parity.huge import expect_huge_cast
from tek_validation.parity.problems import uneven_problem
from tek_validation.suites.test_huge import SPECS


def test_the_quick_casts_use_every_tile_and_option():
    specs = [cast.spec for cast in catalogue.QUICK_CASTS]
    kinds = {*map(cast_kind, specs), *(amax_kind(spec, col=True) for spec in specs if spec.measured), "dequantize"}
    assert all(kinds | {"plain"} == {name.split()[-1] for name in table} for table in TILES.values())
    assert {cast.dtype for cast in catalogue.QUICK_CASTS} == FLOAT_MAX.keys()
    for option in fields(QuantSpec):
        among = catalogue.every_spec() if option.name == "signs" else specs
        assert len({getattr(spec, option.name) for spec in among}) > 1, option.name


def test_the_forms_cover_every_pair():
    for first, second in itertools.combinations(zip(*catalogue.FORMS, strict=True), 2):
        assert set(zip(first, second, strict=True)) == set(itertools.product(first, second))


def test_every_recording_is_checked():
    """Any file that is not a listed cast or `Linear` is taken for a call, and must be one."""
    files = {path.stem for path in recordings.FOLDER.glob("*.safetensors")}
    assert files == {*recordings.CASTS, *recordings.LAYERS, *recordings.CALLS}
    assert all(recordings.recorded_call(name).folder("want") for name in recordings.CALLS)


def test_identical_means_the_same_bits_but_for_nan():
    expect_identical(Evidence(), "nan", {"x": np.float32([np.nan])}, {"x": -np.float32([np.nan])})
    for wrong in ({"x": np.float32([-0.0])}, {"x": np.float16([0])}, {"x": np.float32([0, 0])}, {"y": np.float32([0])}):
        with pytest.raises(AssertionError):
            expect_identical(Evidence(), "zero", wrong, {"x": np.float32([0])})


def test_a_nan_is_within_no_budget():
    ones, spoiled = np.ones((2, 2)), np.array([[1, 1], [1, np.nan]])
    for error in (
        relative_error(spoiled, ones),
        relative_error(spoiled, 0 * ones),
        worst_line_error(spoiled, ones, ones),
    ):
        with pytest.raises(AssertionError):
            Evidence().error("nan", error, 1e9)


@pytest.mark.parametrize("name, package", [("pytorch", "torch"), ("jax", "flax")])
def test_a_missing_framework_is_not_run(name, package, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda wanted: None if wanted == package else object())
    with pytest.raises(pytest.skip.Exception, match=f"{package} is not installed"):
        targets.open_target(name)


@pytest.mark.parametrize("name", targets.FRONTENDS)
def test_on_a_gpu_the_reference_does_not_pass_for_the_kernel(name, monkeypatch):
    frontend, spec = targets.open_frontend(name, use_gpu=False), QuantSpec("mx")
    monkeypatch.setattr(choices, "_made", {})
    frontend.arch = 90
    with pytest.raises(AssertionError, match=r"ran on \['reference'\]"):
        frontend.quantize(spec, np.ones((33, 35), np.float32))
    choices.record(name, choices.made()[0].op, targets.KERNEL_BACKEND)
    frontend.expect_kernel(QUANTIZE, spec.label)
    with pytest.raises(AssertionError, match="ran on nothing"):  # one variant does not vouch for another
        frontend.expect_kernel(QUANTIZE, QuantSpec("mx", square=True).label)


def test_a_gemm_that_xla_kept_does_not_pass_for_cublaslt(monkeypatch):
    frontend, recipe = targets.open_frontend("jax", use_gpu=False), Float8CurrentScaling()
    monkeypatch.setattr(choices, "_made", {})
    frontend.train(recipe, *uneven_problem(recipe, (32, 48, 16), "float32"))
    choices.record("jax", "gemm current", "cuBLASLt")
    assert "cuBLASLt" not in frontend.gemm_backends("current")


@pytest.mark.parametrize("name", targets.FRONTENDS)
@pytest.mark.parametrize("spec", [SPECS[0], SPECS[3], SPECS[-1]], ids=lambda spec: spec.label)
def test_the_huge_check_holds_at_a_small_size(name, spec):
    evidence = Evidence()
    expect_huge_cast(evidence, targets.open_frontend(name, use_gpu=False), spec, 1 << 21)
    assert len(evidence.errors) > 6
