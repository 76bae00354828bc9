"""A layer on a mesh gives what it gives on one device. See `on_mesh` and `blocks_on_mesh`."""

import functools
import json
import os
import subprocess
import sys

import pytest

from tek.jax import cuda
from tek.jax.tests import blocks_on_mesh, on_mesh
from tek.jax.tests.support import python_on_cpus
from tek_kernels.hardware import why_no_triton


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(python_on_cpus("-m", on_mesh.__name__, devices=4).splitlines()[-1])


@pytest.mark.parametrize("name", on_mesh.CHECKS)
def test_on_four_devices(outcomes, name):
    if outcomes[name] == "skipped":
        pytest.skip(why_no_triton())
    assert outcomes[name] == "passed", outcomes[name]


@functools.cache
def on_eight_devices(*names):
    return json.loads(python_on_cpus("-m", blocks_on_mesh.__name__, *names, devices=8).splitlines()[-1])


@pytest.mark.parametrize(
    "name", [*blocks_on_mesh.CHECKS, *(pytest.param(name, marks=pytest.mark.full) for name in blocks_on_mesh.FULL)]
)
def test_blocks_on_eight_devices(name):
    outcome = on_eight_devices(*(blocks_on_mesh.CHECKS if name in blocks_on_mesh.CHECKS else blocks_on_mesh.FULL))[name]
    if outcome == "skipped":
        pytest.skip("it needs Triton, and to lower for CUDA also JAX's plugin")
    assert outcome == "passed", outcome


@pytest.mark.full
@pytest.mark.claim("te-2.19", 3429)
def test_tuples_of_mesh_axes_divide_the_rows_and_the_contracted_axis_with_data_parallelism_and_fsdp():
    names = "mlp-data", "mlp-fsdp", "layer-tensor"
    assert on_eight_devices(*names) == dict.fromkeys(names, "passed")


@pytest.mark.gpu
@pytest.mark.full
def test_a_layer_compiles_for_eight_gpus_with_its_kernels_on_shards():
    if cuda.architecture() != 90:
        pytest.skip("it expects Hopper's kernels")
    script = f"from {blocks_on_mesh.__name__} import on_mock_gpus; on_mock_gpus()"
    environment = os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-3000:]
