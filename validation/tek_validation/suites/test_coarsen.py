"""Rung 1: the coarsen op rounds as a cast to E4M3 does."""

import ml_dtypes
import numpy as np
import pytest

from tek_kernels.arrays import NUMPY
from tek_kernels.coarsen import COARSEN, Coarsen
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.plan import Array
from tek_validation.parity.compare import expect_identical
from tek_validation.suites.test_compile import expect_builds

pytestmark = pytest.mark.full


@pytest.mark.parametrize("target", ["interpreter", "pytorch"], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_equals_a_scaled_cast(target, dtype, evidence):
    """Every FP16 value in E4M3's normal range, at two scales."""
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[(abs(values) >= 2**-6) & (abs(values) <= 448)].astype(NUMPY.dtype(dtype))
    cast = values.astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    special = np.array([np.nan, np.inf, -np.inf, 0], np.float32)
    x, want = (np.concatenate([a, a * 64, special]) for a in (values.astype(np.float32), cast.astype(np.float32)))
    got = target.run(COARSEN, Coarsen(), x=x.astype(values.dtype))
    expect_identical(evidence, "y", got, {"y": want.astype(values.dtype)})


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_builds(arch, evidence):
    expect_builds(evidence, arch, COARSEN, Coarsen(), {"x": Array((4096, 128), "bfloat16")})
