"""The arithmetic and the plumbing of the benchmarks. Nothing here is timed."""

import pytest

from tek_kernels import tiles, tuning
from tek_kernels.plan import Array
from tek_kernels.quantize import Quantize
from tek_perf import sweep
from tek_perf.casts import SPECS, bytes_moved
from tek_perf.targets import target_for


@pytest.mark.parametrize(
    "name, expected", [("delayed", 4), ("current", 6), ("block", 4 + 1 / 16), ("mx", 4 + 1 / 16), ("nvfp4", 5 + 1 / 8)]
)
def test_bytes_per_element(name, expected):
    moved = bytes_moved(Quantize(SPECS[name]), Array((1024, 1024), "bfloat16"))
    assert moved / 2**20 == pytest.approx(expected, abs=1e-4)


def test_targets_are_for_hopper_only():
    assert target_for("cast block / device copy", 90, "NVIDIA H100 80GB HBM3") > target_for(
        "cast block / device copy", 90, "NVIDIA H200"
    )
    assert target_for("cast block / device copy", 100, "NVIDIA B200") is None


@pytest.mark.parametrize("kind", tiles.table_for(90))
def test_the_sweep_reaches_the_kernel_of_each_tile(kind):
    op, options, inputs = sweep.problem(kind)
    shipped = tiles.tile_for(kind, 90)
    assert shipped in tuning.candidates(kind)
    for tile in tuning.candidates(kind):
        with tuning.using({kind: tile}):
            plan = op.plan(options, inputs, 90)
        launch = plan.launches[sweep.launch_of(kind)]
        assert (launch.constants["TILE_ROWS"], launch.constants["TILE_COLS"], launch.warps) == tile[:3]
    assert tiles.tile_for(kind, 90) == shipped
