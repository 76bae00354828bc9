"""Frontends on the GPU, with their memory given back after each case."""

import gc

import pytest

from tek_validation.parity.targets import open_frontend


def pytest_addoption(parser):
    group = parser.getgroup("tek")
    group.addoption("--tek-against", metavar="PEERS", help="time these peers too, and list kernels and memory")
    group.addoption("--tek-rounds", type=int, default=8, metavar="N", help="how often each side of a contest is timed")


def on_gpu(name, evidence):
    frontend = open_frontend(name)
    frontend.require_gpu()
    evidence.note(device=frontend.device)
    yield frontend
    gc.collect()
    frontend.release_memory()


@pytest.fixture
def pytorch(evidence):
    yield from on_gpu("pytorch", evidence)


@pytest.fixture
def jax_frontend(evidence):
    yield from on_gpu("jax", evidence)


@pytest.fixture
def contest(request, benchmark, evidence, pytorch):
    import torch

    from tek_perf.contest import Contest

    against, rounds = (request.config.getoption(f"tek_{name}") for name in ("against", "rounds"))
    peers, device = (against or "").split(","), torch.device("cuda")
    yield Contest(benchmark, evidence, device, pytorch.arch, pytorch.device, peers, rounds, against is not None)
    try:
        torch.cuda.synchronize()
    except RuntimeError:  # a fault on the GPU is permanent, and would fail every later case in this process
        request.session.shouldstop = "the GPU faulted"
        raise
