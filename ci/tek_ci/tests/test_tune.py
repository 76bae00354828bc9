"""`tek tune`. Without a GPU, the references stand in for the kernels, and the times are made up."""

import json

import pytest

from tek_ci import compiling, tune
from tek_ci.cli import main
from tek_kernels import tiles, tuning
from tek_kernels.plan import Array
from tek_perf import sweep
from tek_validation.gpus import Driver
from tek_validation.tests.made_up import H100

OTHER = {kind: next(t for t in tuning.candidates(kind) if t != tiles.table_for(90)[kind]) for kind in ("amax", "mx")}


@pytest.fixture
def tek(capsys):
    return lambda *words: (main(["tune", "--json", *map(str, words)]), json.loads(capsys.readouterr().out))


@pytest.fixture
def gains(monkeypatch):
    """The share of the time that each kind's `OTHER` tile saves."""
    torch, saved = pytest.importorskip("torch"), {}
    monkeypatch.setattr(compiling, "find_driver", lambda: H100)
    monkeypatch.setattr(tune, "_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(sweep, "compile_many", lambda variants, workers: dict.fromkeys(variants))
    monkeypatch.setattr(sweep, "MATRIX", Array((16, 32), "bfloat16"))
    monkeypatch.setattr(sweep, "_CHECKED", [Array((2, 6), "float16")])
    monkeypatch.setattr(
        sweep._Trials, "seconds", lambda self, tile: 1 - saved[self._kind] * (tile == OTHER[self._kind])
    )
    return saved


def test_only_a_clear_gain_is_written_and_other_kinds_are_kept(tek, gains, tmp_path):
    gains |= {"amax": 0.1, "mx": 0.01}
    status, document = tek("amax", "mx", "--out", tmp_path)
    assert (status, document["in_use"], [case["changed"] for case in document["cases"]]) == (0, False, [True, False])
    assert tuning.read_table(path := tuning.table_path(90, tmp_path)).tiles == {"amax": OTHER["amax"]}
    gains["mx"] = 0.2
    assert tek("mx", "--out", tmp_path)[0] == 0 and tuning.read_table(path).tiles == OTHER
    assert tek("--check", path)[0] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"], ids=["as timed", "as checked"])
def test_a_fast_tile_with_other_results_is_refused(tek, gains, tmp_path, monkeypatch, dtype):
    def miscompiled(self, chosen, program=sweep._Trials._program):
        wrong = chosen.get("amax") == OTHER["amax"] and self._problem[2]["x"].dtype == dtype
        return lambda *inputs: [x + wrong for x in program(self, chosen)(*inputs)]

    gains["amax"] = 0.5
    monkeypatch.setattr(sweep._Trials, "_program", miscompiled)
    _, document = tek("amax", "--out", tmp_path)
    assert not document["table"]["tiles"] and "other results" in document["cases"][0]["refused"][0]["reason"]


def test_a_foreign_or_damaged_file_is_neither_used_nor_replaced(tek, gains, tmp_path):
    (path := tmp_path / "tiles.json").write_text(text := json.dumps(tuning.Table(100, "3.6.0", "B200", {}).to_json()))
    status, document = tek("--check", path)
    assert status == 1 and "tuned for sm_100" in document["reason"]
    assert tek("amax", "--out", path)[0] == 2 and path.read_text() == text
    path.write_text("{")
    assert tek("--check", path)[0] == tek("amax", "--out", path)[0] == tek("amax", "--out", path / "x.json")[0] == 2


@pytest.mark.parametrize("words, status", [(["tensors"], 2), (["--workers", "0"], 2), (["mx"], 3)])
def test_bad_usage_comes_before_the_missing_gpu(tek, monkeypatch, words, status):
    monkeypatch.setattr(compiling, "find_driver", lambda: Driver(why_no_gpu="there is none"))
    assert tek(*words)[0] == status


@pytest.mark.parametrize("kind", tiles.table_for(90))
def test_every_kind_can_be_checked_on_ragged_shapes(kind):
    for x in sweep._CHECKED:
        assert sweep._variants(kind, tiles.table_for(90)[kind], x, 90)


@pytest.mark.gpu
@pytest.mark.full
def test_the_gpu_is_tuned(tek, tmp_path):
    pytest.importorskip("torch")
    status, document = tek("block", "--out", tmp_path)
    assert status == 0 and 0 < document["cases"][0]["seconds"] <= document["cases"][0]["shipped_seconds"]
    assert tek("--check", document["file"])[0] == 0
