"""The experts' contests run to their reports on the CPU, at a tiny size."""

import pytest

from tek_perf.benchmarks import bench_grouped_linear as bench
from tek_perf.tests import test_rehearsal as rehearsal
from tek_perf.tests.test_rehearsal import tiny  # noqa: F401


@pytest.mark.parametrize("function", [bench.test_linear, bench.test_mlp], ids=["linear", "mlp"])
def test_a_case_runs_on_every_side(tiny, monkeypatch, function):  # noqa: F811
    monkeypatch.setattr(bench, "LINEAR", (96, 32, 16))
    monkeypatch.setattr(bench, "MLP", (96, 32, 16))
    rehearsal.test_a_case_runs_on_every_side(None, (function, "4-skewed-delayed-single"))


def test_skewed_splits_keep_the_tokens_and_leave_experts_idle():
    sizes = bench.split_sizes(32768, 32, True)
    assert sum(sizes) == 32768 and sizes[0] > 9 * 1024 and sizes[-1] == 0 and not any(size % 16 for size in sizes)
