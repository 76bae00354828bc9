"""A check that takes `ranks` runs in worlds of 2 and 4, or of the sizes in its `worlds` marker."""

import pytest

from tek_validation.gpus import find_driver

SIZES = (2, 4)


def pytest_addoption(parser):
    parser.addoption("--min-bandwidth", type=float, default=0.0, help="the least bus bandwidth, in GB/s")


def pytest_generate_tests(metafunc):
    """A world of 1 says something only under NCCL. "all" is every rank that there is."""
    if "ranks" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("worlds")
        sizes = [pytest.param(n, marks=[pytest.mark.gpu] * (n == 1)) for n in (marker.args if marker else SIZES)]
        metafunc.parametrize("world", sizes, ids=lambda size: f"{size}ranks", indirect=True, scope="package")


@pytest.fixture(scope="package")
def world(request):
    """Of wide scope, so that pytest runs the checks of one size together, and the ranks seldom start afresh."""
    return request.param


@pytest.fixture(scope="package")
def pool(request):
    pytest.importorskip("torch")
    from tek_validation.ranks.pool import opened

    driver = find_driver()
    with opened(not (request.config.getoption("tek_no_gpu", "") or driver.why_no_gpu), len(driver.gpus)) as pool:
        yield pool


@pytest.fixture
def ranks(pool, world, evidence):
    from tek_validation.ranks.pool import Ranks

    return Ranks(pool, pool.everyone if world == "all" else world, evidence)
