"""Each check that takes `target` or `frontend` runs once for each way of running tek."""

import fcntl
import os

import pytest

from tek_validation.gpus import find_driver
from tek_validation.parity.targets import FRONTENDS, open_frontend, open_target

#: The largest checks, and the other workers beside them.
LARGE_MIB = 39_000


def pytest_configure(config):
    """JAX's usual allocator gives nothing back, so each worker would keep what its largest check had held."""
    if config.getoption("suite") == "full":
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")


def pytest_generate_tests(metafunc):
    """A test may name its own targets with an indirect `parametrize`."""
    named = ",".join(mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")).replace(" ", "")
    for fixture, names in (("target", ("interpreter", *FRONTENDS)), ("frontend", FRONTENDS)):
        if fixture in metafunc.fixturenames and fixture not in named.split(","):
            metafunc.parametrize(fixture, names, indirect=True)


@pytest.fixture
def use_gpu(request):
    return not request.config.getoption("tek_no_gpu", "")


@pytest.fixture
def target(request, evidence, use_gpu):
    opened = open_target(request.param, use_gpu)
    evidence.note(device=opened.device)
    return opened


@pytest.fixture
def frontend(request, evidence, use_gpu):
    opened = open_frontend(request.param, use_gpu, request.config.getoption("tek_impl", "tek"))
    evidence.note(device=opened.device)
    return opened


@pytest.fixture
def in_turn(frontend, request, tmp_path_factory):
    """For checks that hold gigabytes. The workers share one GPU, so they run these one at a time."""
    frontend.require_gpu()
    own = tmp_path_factory.getbasetemp()
    with ((own.parent if hasattr(request.config, "workerinput") else own) / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        frontend.release_memory()


@pytest.fixture
def large_gpu(in_turn):
    if (memory := find_driver().gpus[0].memory_mib) < LARGE_MIB:
        pytest.skip(f"needs a GPU with {LARGE_MIB} MiB, and this one has {memory}")
