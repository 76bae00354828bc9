"""Rung 1 on a tensor of more than 2^31 elements."""

import pytest

from tek_kernels.spec import QuantSpec
from tek_validation.parity.catalogue import nvfp4
from tek_validation.parity.huge import expect_huge_cast

#: One for each kernel and each layout of the scales.
SPECS = [
    QuantSpec("delayed"),
    QuantSpec("current", "e5m2"),
    QuantSpec("block", pow2=True),
    QuantSpec("block", square=True, pow2=True),
    QuantSpec("mx"),
    nvfp4(hadamard=True, stochastic=True, swizzled=True),
]


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.usefixtures("large_gpu")
def test_beyond_32_bit_offsets(frontend, evidence):
    """Each frontend holds 9 GiB at once."""
    for spec in SPECS:
        expect_huge_cast(evidence, frontend, spec, 2**31)
