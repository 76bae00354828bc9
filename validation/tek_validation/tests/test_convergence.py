"""The machinery of the convergence study. The training itself is `tek validate --suite convergence`."""

import importlib
import json
import math
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tek_validation.convergence import corpus, study
from tek_validation.convergence.study import SETUPS, Plan, Run
from tek_validation.reports import html, plots
from tek_validation.results import Check, Status
from tek_validation.tests.made_up import report_of

EXAMPLES = Path(__file__).parents[3] / "examples"
VERSION_1 = json.loads(Path(__file__).with_name("run_v1.json").read_text())
COUNTING = corpus.Text(np.arange(900), np.arange(1000, 1900))


def test_no_text_is_on_both_sides(tmp_path):
    for number in range(100):
        for folder in (tmp_path, tmp_path / "copies"):
            folder.mkdir(exist_ok=True)
            (folder / f"m{number}.py").write_text(f"x = {number}")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "other.py").write_text("not Python's own")
    training, held_out = corpus.files(tmp_path)
    assert sorted(training + held_out) == sorted(f"x = {number}" for number in range(100))
    assert 3 <= len(held_out) <= 20


def test_the_seed_orders_the_batches_and_none_repeats_within_an_epoch():
    first, again, other = (COUNTING.training_batches(25, 4, 8, seed) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert sorted(first.flat) == list(range(900))
    assert COUNTING.held_out_batches(2, 4, 8).min() >= 1000
    with pytest.raises(corpus.TooLittleText, match="100 windows of 8 tokens, and 104 are needed"):
        COUNTING.held_out_batches(26, 4, 8)


def test_version_1_is_still_read_and_written():
    assert Run.from_json(VERSION_1).to_json() == VERSION_1


def test_a_diverged_run_is_strict_json():
    run = replace(Run.from_json(VERSION_1), held_out_quantized=math.nan)
    assert math.isnan(Run.from_json(json.loads(json.dumps(run.to_json(), allow_nan=False))).held_out_quantized)


def test_a_recipe_reaches_the_llama_and_leaves_its_start_alone():
    pytest.importorskip("torch")
    from tek_validation.convergence.on_pytorch import llama_trainer

    size, plan = study.Size(2, 32, 32, 1, 1), Plan(4, 2, 16, 1e-2, 2, 1)
    text = corpus.Text(np.arange(900) % 7, np.arange(900) % 7)
    plain, quantized = (
        study.train(llama_trainer(size, setup, 0), text, plan, setup, 0)
        for setup in (SETUPS["bf16"], SETUPS["current"])
    )
    assert plain.held_out[0] == quantized.held_out[0]
    assert plain.loss != quantized.loss < 0.8 * quantized.held_out[0]
    assert quantized.was_quantized and not plain.was_quantized


def test_the_report_draws_a_curve_up_to_where_it_diverged():
    curves = {"PyTorch": {"bf16": [[0, 5.0], [10, 1.0]], "<b>": [[0, 5.0], [5, 3.0], [10, "nan"]]}}
    checks = [Check("a", Status.PASSED, facts={"curves": curves}), Check("b", Status.PASSED, facts={"curves": 3})]
    (panel,) = plots.curve_panels(checks)
    assert panel.lines == {"bf16: 1.0000": "35.0,8.0 395.0,185.0", "<b>: nan": "35.0,8.0 215.0,96.5"}
    assert "&lt;b&gt;: nan" in html.render(report_of(*checks))


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """Runs examples/compare.py on made-up runs, each of which holds unless it is changed, or None to leave it out."""
    if not EXAMPLES.is_dir():
        pytest.skip("the examples are only in a clone")
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["compare.py", "llama_jax", "--out", str(tmp_path), "--only"])
    program = importlib.import_module("compare")
    (folder := tmp_path / "llama_jax").mkdir()

    def run(changes):
        for name, (setup, seed) in program.RUNS.items():
            loss = {"bf16": 1.0, "nvfp4": 1.029, "broken": 3.0}.get(name, 1.009)
            record = Run(setup, seed, "CPU", [0, 9], [5.0, loss], [2.0], loss + 1e-4, ["gemm"]).to_json()
            if (change := changes.get(name, {})) is not None:
                (folder / f"{name}.json").write_text(json.dumps(record | change))
        try:
            status = program.main()
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({}, 0, "spread over 0.90%"),
        ({"block": {"held_out": [5.0, 1.011]}}, 1, "1%: FAILS"),
        ({"block": {"held_out_quantized": 1.011}}, 1, "1%: FAILS"),
        ({"nvfp4": {"held_out": [5.0, "nan"]}}, 1, "3%: FAILS"),
        ({"mxfp8": {"held_out_quantized": 1.009}}, 1, "1%: FAILS"),  # so nothing was quantized
        ({"broken": {"held_out": [5.0, 1.02], "held_out_quantized": 1.02}}, 1, "must miss: FAILS"),
        ({"bf16": None}, 3, "Not run: bf16"),
        ({"block": {"steps": [0, 8]}}, 2, "block.json is of another model"),
        ({"block": {"job": "with 2 plain blocks"}}, 2, "block.json is of another model"),
        ({"block": {"format_version": 2}}, 2, "format_version is 2"),
        ({"bf16": {"held_out": [5.0, 0]}}, 2, "not positive"),
    ],
)
def test_the_comparison_judges_saved_runs(compare, tmp_path, changes, status, words):
    found, output = compare(changes)
    assert (found, words in output) == (status, True), output
    assert (tmp_path / "llama_jax.png").exists() == (status < 2)


@pytest.mark.parametrize(("steps", "status", "file"), [(9, 0, "current.json"), (8, 2, "current.refused.json")])
def test_a_run_replaces_only_one_of_the_same_job(compare, tmp_path, monkeypatch, steps, status, file):
    run = Run("current", 0, "CPU", [0, steps], [5.0, 1.002], [2.0], 1.003, ["gemm"])
    monkeypatch.setitem(sys.modules, "llama_jax", types.SimpleNamespace(train=lambda *unused: run))
    sys.argv.append("current")
    assert compare({})[0] == status
    saved = {path.name: json.loads(path.read_text()) for path in (tmp_path / "llama_jax").glob("current*")}
    assert saved[file]["held_out"][1] == 1.002 and saved["current.json"]["steps"] == [0, 9]
