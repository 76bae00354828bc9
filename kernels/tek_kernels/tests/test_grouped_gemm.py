"""The grouped GEMM's plan: what it refuses, and what it launches."""

from dataclasses import replace

import pytest

from tek_kernels.compiler import variant_of
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm, operand_arrays
from tek_kernels.hardware import has_gluon
from tek_kernels.plan import Array
from tek_kernels.spec import QuantSpec

FP8, RUNS, MX = QuantSpec("delayed"), QuantSpec("block"), QuantSpec("mx")
OPTIONS = GroupedGemm("forward", FP8, FP8, 4, 100, 48, 32, "bfloat16")


def planned(options, arch=90, **others):
    inputs = operand_arrays(options) | {"splits": Array((options.groups,), "int32")} | others
    return GROUPED_GEMM.plan(options, inputs, arch)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("form", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize("kind", [FP8, RUNS, MX, "bfloat16"])
def test_one_kernel_serves_any_tokens_and_groups(kind, form, arch):
    variants = set()
    for groups, m in ((1, 1), (4, 100), (16, 4096), (4096, 2**20 + 1)):
        plan = planned(replace(OPTIONS, form=form, a=kind, b=kind, groups=groups, m=m), arch)
        variants.add((len(plan.launches), variant_of(plan, plan.launches[-1], arch)))
    ((launches, variant),) = variants
    assert ("hopper" in variant.kernel) == (arch == 90 and has_gluon())
    assert launches == 1 or kind is MX


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"form": "nt"}, ValueError, "form is 'nt'; accepted: forward"),
        ({"dtype": "int8"}, TypeError, "dtype is 'int8'"),
        ({"b": RUNS}, ValueError, "a and b are delayed-e4m3 and block-e4m3"),
        ({"a": "float16", "b": "bfloat16"}, ValueError, "a and b are float16 and bfloat16"),
        ({"a": MX, "b": replace(MX, transposed=False)}, ValueError, "b is mx-e4m3-transposed=False"),
        ({"groups": 0}, ValueError, "groups is 0"),
        ({"m": 2**31 - 1024, "groups": 64}, ValueError, "less 127 for each group"),
        ({"accumulate": True}, ValueError, "out is nothing"),
        ({"m": 2**30, "n": 2**20}, ValueError, "tiles"),
    ],
)
def test_bad_options(change, error, message):
    with pytest.raises(error, match=message):
        planned(replace(OPTIONS, **change))


@pytest.mark.parametrize(
    "name, array, error",
    [
        ("splits", Array((5,), "int32"), ValueError),
        ("splits", Array((4,), "float32"), TypeError),
        ("b_scale", Array((1,), "float32"), ValueError),
        ("bias", Array((48,), "bfloat16"), ValueError),
        ("bias_scale", Array((100,), "float32"), ValueError),
        ("out", Array((100, 48), "float32"), ValueError),
    ],
)
def test_bad_inputs(name, array, error):
    with pytest.raises(error, match=f"grouped gemm: {name} is {array.dtype}.*; accepted"):
        planned(OPTIONS, **{name: array})
