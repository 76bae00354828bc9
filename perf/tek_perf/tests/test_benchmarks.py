"""The arithmetic and the plumbing of the benchmarks. Nothing here is timed."""

import itertools
from types import SimpleNamespace

import pytest

from tek_kernels import tiles
from tek_kernels.plan import Array
from tek_kernels.quantize import Quantize
from tek_perf import sweep, timing
from tek_perf.casts import SPECS, bytes_moved
from tek_perf.targets import target_for
from tek_validation.results import Speed


class Benchmark:
    def __init__(self):
        self.extra_info = {}

    def pedantic(self, target, setup, rounds):
        for _ in range(rounds):
            assert setup() is None  # pytest-benchmark would take anything else for the target's arguments
            target()


def test_rounds_alternate_and_give_the_median_step(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def work(name, costs):
        def call():
            clock[0] += next(costs)

        return timing.Work(call, lambda _: order.append(name))

    ours = work("ours", iter([100, 100, 1, 1, 2, 2, 50, 50]))
    assert timing.in_turns(Benchmark(), ours, work("theirs", itertools.repeat(3)), calls=2, rounds=3) == (2, 3)
    assert order[2:] == ["theirs", "ours"] * 3


@pytest.mark.parametrize(
    "report, figures, ratio, missed",
    [
        (timing.report_bandwidth, (2e12, 4e12, 0.6), 0.5, True),
        (timing.report_speedup, (1, 2, "peer", 1.6), 2, False),
        (timing.report_speedup, (2, 1, "peer", 1.6), 0.5, True),
        (timing.report_cost, (3, 1, "peer", 2.2), 3, True),
        (timing.report_cost, (3, 1, "peer", None), 3, False),
    ],
)
def test_ratios_point_the_right_way(report, figures, ratio, missed):
    report(benchmark := Benchmark(), *figures)
    speed = Speed.from_json(benchmark.extra_info)
    assert (speed.ratio, speed.missed) == (ratio, missed)


@pytest.mark.parametrize(
    "name, expected", [("delayed", 4), ("current", 6), ("block", 4 + 1 / 16), ("mx", 4 + 1 / 16), ("nvfp4", 5 + 1 / 8)]
)
def test_bytes_per_element(name, expected):
    moved = bytes_moved(Quantize(SPECS[name]), Array((1024, 1024), "bfloat16"))
    assert moved / 2**20 == pytest.approx(expected, abs=1e-4)


def test_targets_are_for_hopper_only():
    assert target_for("cast block", 90, "NVIDIA H100 80GB HBM3") > target_for("cast block", 90, "NVIDIA H200")
    assert target_for("cast block", 100, "NVIDIA B200") is None


@pytest.mark.parametrize("kind", tiles.table_for(90))
def test_the_sweep_reaches_the_kernel_of_each_tile(kind):
    op, options, inputs = sweep.problem(kind)
    shipped = tiles.tile_for(kind, 90)
    assert shipped in sweep.candidates(kind)
    for tile in sweep.candidates(kind):
        with sweep.trying(kind, tile, 90):
            plan = op.plan(options, inputs, 90)
        launch = plan.launches[sweep.launch_of(kind, plan)]
        assert (launch.constants["TILE_ROWS"], launch.constants["TILE_COLS"], launch.warps) == tile[:3]
    assert tiles.tile_for(kind, 90) == shipped
