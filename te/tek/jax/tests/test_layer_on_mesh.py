"""A transformer layer, `inspect_array` and the helpers of `sharding` on a mesh. The checks are in `layer_on_mesh`."""

import functools
import json

import pytest

from tek.jax.tests import layer_on_mesh
from tek.jax.tests.layer_on_mesh import FULL, QUICK
from tek.jax.tests.support import python_on_cpus

MARKS = dict.fromkeys(FULL, pytest.mark.full) | {"dumps": pytest.mark.claim("te-2.13", 2651)}


@functools.cache
def outcomes(*names):
    return json.loads(python_on_cpus("-m", layer_on_mesh.__name__, *names, devices=4).splitlines()[-1])


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in QUICK | FULL])
def test_on_four_devices(name):
    outcome = outcomes(*(QUICK if name in QUICK else FULL))[name]
    assert outcome == "passed", outcome
