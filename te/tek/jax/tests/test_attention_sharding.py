"""Attention on a mesh gives what it gives on one device. The checks are in `attention_on_mesh`."""

import functools
import json

import pytest

from tek.jax.tests import attention_on_mesh
from tek.jax.tests.attention_on_mesh import CHECKS, MORE_CHECKS
from tek.jax.tests.support import python_on_cpus


@functools.cache
def outcomes(*names):
    return json.loads(python_on_cpus("-m", attention_on_mesh.__name__, *names, devices=8).splitlines()[-1])


@pytest.mark.parametrize("name", [*CHECKS, *(pytest.param(name, marks=pytest.mark.full) for name in MORE_CHECKS)])
def test_on_eight_devices(name):
    outcome = outcomes(*(CHECKS if name in CHECKS else MORE_CHECKS))[name]
    if outcome == "skipped":
        pytest.skip("JAX's CUDA plugin or Triton is missing")
    assert outcome == "passed", outcome
