"""Context parallelism and collective GEMMs give what one device gives. The checks are in `context_on_mesh`."""

import functools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tek.jax import cuda
from tek.jax.tests import context_on_mesh
from tek.jax.tests.context_on_mesh import CHECKS, FULL
from tek.jax.tests.support import python_on_cpus

_MODULE = context_on_mesh.__name__
#: Each process has a time limit.
_BATCHES = [tuple(CHECKS), *(tuple(FULL)[start : start + 8] for start in range(0, len(FULL), 8))]


@functools.cache
def outcomes(*names):
    return json.loads(python_on_cpus("-m", _MODULE, *names, devices=8).splitlines()[-1])


@pytest.mark.parametrize("name", [*CHECKS, *(pytest.param(name, marks=pytest.mark.full) for name in FULL)])
def test_on_eight_devices(name):
    outcome = outcomes(*next(batch for batch in _BATCHES if name in batch))[name]
    assert outcome == "passed", outcome


@pytest.mark.full
def test_in_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    scripts = [f"import {_MODULE} as checks; checks.as_one_of_two_processes({port}, {index})" for index in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda script: python_on_cpus("-c", script, devices=4), scripts))


@pytest.mark.gpu
@pytest.mark.full
def test_the_rings_compile_for_eight_gpus():
    if cuda.architecture() != 90:
        pytest.skip("it expects Hopper's kernels")
    environment = os.environ | {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"}
    command = [sys.executable, "-c", f"import {_MODULE} as checks; checks.on_mock_gpus()"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-3000:]
