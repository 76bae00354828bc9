"""Tile tables: which one is in force, and which are refused."""

import json
import shutil
from pathlib import Path

import pytest

from tek_kernels import choices, tuning
from tek_kernels.plan import Array
from tek_kernels.quantize import QUANTIZE, Quantize
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import Tile, table_for, tile_for

SAMPLE = Path(__file__).with_name("tiles_v1.json")
TUNED, SHIPPED = Tile(128, 64, 4, 4, 128), table_for(90)["tensor"]


@pytest.fixture(autouse=True)
def _fresh(monkeypatch, tmp_path):
    monkeypatch.delenv("TEK_TILES", raising=False)
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(tuning, "triton_version", lambda: "3.6.0")
    monkeypatch.setattr(choices, "_made", {})
    tuning._installed.cache_clear()
    yield
    tuning._installed.cache_clear()


@pytest.mark.parametrize("place", ["cache", "folder", "file"])
def test_plans_use_the_table(monkeypatch, tmp_path, place):
    if place != "cache":
        monkeypatch.setenv("TEK_TILES", str(tmp_path / ("mine.json" if place == "file" else "mine")))
    (path := tuning.table_path(90)).parent.mkdir(exist_ok=True)
    shutil.copy(SAMPLE, path)
    launch = QUANTIZE.plan(Quantize(QuantSpec("current")), {"x": Array((512, 512), "bfloat16")}, 90).launches[-1]
    assert (launch.constants["TILE_ROWS"], launch.constants["TILE_COLS"], launch.warps) == TUNED[:3] != SHIPPED[:3]
    assert [choice.backend for choice in choices.made()] == [str(path)]
    assert tile_for("tensor", 90, "norm") == tile_for("tensor", 0) == SHIPPED
    with tuning.using({}):
        assert tile_for("tensor", 90) == SHIPPED


@pytest.mark.parametrize("arch, triton", [(100, "3.6.0"), (90, "3.7.1")])
def test_a_foreign_table_is_passed_over_aloud(monkeypatch, arch, triton):
    monkeypatch.setenv("TEK_TILES", str(SAMPLE))
    monkeypatch.setattr(tuning, "triton_version", lambda: triton)
    with pytest.warns(UserWarning, match=f"tuned for sm_90 with Triton 3.6.0; accepted: sm_{arch} with {triton}"):
        assert tile_for("tensor", arch) == SHIPPED


def test_a_missing_table_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("TEK_TILES", str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="TEK_TILES is .*absent', which does not exist"):
        tile_for("tensor", 90)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text[:40], "not a usable tile table"),
        (lambda text: text + " " * 100_000, "larger than the limit"),
        (lambda text: "[" * 50_000, "not a usable tile table"),
        (lambda text: "[]", "not a JSON object"),
        (lambda text: json.dumps({"format_version": 2}), "format_version is 2; accepted: 1"),
        (lambda text: text.replace("90", '"90"'), "arch is '90'"),
        (lambda text: text.replace("tensor", "tensors"), "it has the kind 'tensors'"),
        (lambda text: text.replace("tensor", "block"), "block is .*; accepted: a tile that `tek tune` tries"),
    ],
)
def test_a_damaged_table_is_refused(monkeypatch, tmp_path, change, message):
    (path := tmp_path / "tiles.json").write_text(change(SAMPLE.read_text()))
    monkeypatch.setenv("TEK_TILES", str(path))
    with pytest.raises(ValueError, match=message):
        tile_for("tensor", 90)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_survives_an_editor(tmp_path, encoding):
    (path := tmp_path / "tiles.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert tuning.read_table(path).to_json() == json.loads(SAMPLE.read_text())
