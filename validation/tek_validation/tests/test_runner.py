"""The plugin, the recorder and the runner together, on made-up suites in real child processes."""

import json
import math
import os
import time
from pathlib import Path

import pytest

from tek_validation import processes, runner
from tek_validation.gpus import Gpu
from tek_validation.recorder import check_id
from tek_validation.results import Claim, Measurement, Status
from tek_validation.runner import Selection, Stage, run_stage
from tek_validation.tests.made_up import BENCHMARK, write_files

EVERY_ENDING = """
    @pytest.mark.claim("te-2.19", 3275)
    def test_within(evidence):
        evidence.error("output", 0.25, 1.0)
        evidence.error("bytes", 0, 0)
        evidence.note(threads=os.environ["OMP_NUM_THREADS"], preallocate=os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])

    def test_over(evidence): evidence.error("output", 2.0, 1.0)
    def test_nan(evidence): evidence.error("output", float("nan"), 1.0)
    def test_bits(evidence): evidence.error("bytes", 3, 0)
    def test_built(evidence): evidence.compiled_only(registers=40)
    def test_built_then_failed(evidence): evidence.compiled_only(); raise ValueError("spills")
    def test_meaningless(evidence): evidence.not_applicable("no such layout")
    def test_skipped(): pytest.skip("no Triton")
    def test_crash(): os._exit(9)

    @pytest.mark.xfail
    def test_known(): raise ValueError("known")

    @pytest.mark.gpu
    def test_on_gpu(): pass

    @pytest.fixture
    def leaky():
        yield
        raise ValueError("in teardown")

    def test_teardown(leaky): pass

    @pytest.mark.parametrize("size", ["small", pytest.param("large", marks=pytest.mark.full)])
    def test_sizes(size): pass
"""


def run(folder, selection=None, **sources):
    outcome = run_stage(Stage("parity", write_files(folder, **sources)), selection or Selection())
    return {check.id: check for check in outcome.checks}


def run_timed(folder, source):
    return run_stage(Stage("benchmarks", write_files(folder, bench_x=source), "bench_*.py", timed=True), Selection())


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = write_files(
        tmp_path_factory.mktemp("suites"),
        test_a=EVERY_ENDING,
        test_absent="pytest.importorskip('no_such_framework')",
        test_broken="import no_such_module",
    )
    outcome = run_stage(Stage("parity", folder), Selection(why_no_gpu="none here"), workers=2)
    assert len({check.id for check in outcome.checks}) == len(outcome.checks)
    return {check.id: check for check in outcome.checks}


def test_every_ending_has_its_status_and_reason(endings):
    assert {name: (check.status, check.reason) for name, check in endings.items()} == {
        "a/within": (Status.PASSED, ""),
        "a/over": (Status.FAILED, "output: error 2 against a budget of 1"),
        "a/nan": (Status.FAILED, "output: error nan against a budget of 1"),
        "a/bits": (Status.FAILED, "bytes: 3 elements differ"),
        "a/built": (Status.COMPILED_ONLY, ""),
        "a/built_then_failed": (Status.FAILED, "ValueError: spills"),
        "a/meaningless": (Status.NOT_APPLICABLE, "no such layout"),
        "a/skipped": (Status.NOT_RUN, "no Triton"),
        "a/crash": (Status.FAILED, "the process running this check crashed"),
        "a/known": (Status.FAILED, "ValueError: known"),
        "a/on_gpu": (Status.NOT_RUN, "none here"),
        "a/teardown": (Status.FAILED, "ValueError: in teardown"),
        "a/sizes[small]": (Status.PASSED, ""),
        "absent": (Status.NOT_RUN, "could not import 'no_such_framework': No module named 'no_such_framework'"),
        "broken": (Status.FAILED, "could not be collected: ModuleNotFoundError: No module named 'no_such_module'"),
    }


def test_evidence_crosses_from_the_workers(endings):
    within = endings["a/within"]
    assert within.errors == [Measurement("output", 0.25, 1.0), Measurement("bytes", 0, 0)]
    assert within.claims == [Claim("te-2.19", 3275)]
    assert within.facts == {"threads": "1", "preallocate": "false"}
    assert endings["a/built"].facts == {"registers": 40}
    assert math.isnan(endings["a/nan"].errors[0].error)


def test_the_full_suite_and_a_keyword_select_by_id(tmp_path):
    checks = run(tmp_path, Selection("full", "a/sizes"), test_a=EVERY_ENDING)
    assert list(checks) == ["a/sizes[small]", "a/sizes[large]"]


TURNS = """
    from unittest.mock import Mock
    from tek_validation.suites.conftest import in_turn, pytest_configure

    @pytest.fixture
    def frontend(): return Mock()
"""
LARGE = """
    @pytest.mark.parametrize("number", range(4))
    def test_large(number, in_turn, worker_id, evidence):
        start = time.time()
        time.sleep(0.3)
        evidence.note(span=[start, time.time()], worker=worker_id, allocator=os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"])
"""


def test_large_checks_take_turns_and_jax_gives_their_memory_back(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_ALLOCATOR", raising=False)
    stage = Stage("parity", write_files(tmp_path, conftest=TURNS, test_a=LARGE))
    facts = [check.facts for check in run_stage(stage, Selection("full"), workers=2).checks]
    assert {(own["worker"], own["allocator"]) for own in facts} == {("gw0", "platform"), ("gw1", "platform")}
    moments = [moment for span in sorted(own["span"] for own in facts) for moment in span]
    assert len(moments) == 8 and moments == sorted(moments)


def test_the_users_surroundings_change_nothing(tmp_path, monkeypatch):
    write_files(tmp_path, conftest="raise SystemExit('conftest')", pytest="raise SystemExit('shadowed')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --collect-only\n")
    stray = tmp_path / "site" / "stray-1.dist-info"
    stray.mkdir(parents=True)
    (stray / "METADATA").write_text("Name: stray\nVersion: 1\n")
    (stray / "entry_points.txt").write_text("[pytest11]\nstray = no_such_plugin\n")
    write_files(stray.parent, helper="def half(x): assert x % 2 == 0, 'odd'")
    inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["site", *inherited]))
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    monkeypatch.setenv("PYTEST_PLUGINS", "no_such_plugin")
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    checks = run(tmp_path / "suites", test_a="import helper\ndef test_odd(): helper.half(3)")
    assert {name: check.reason for name, check in checks.items()} == {"a/odd": "odd"}
    assert {path.name for path in (tmp_path / "suites").iterdir()} <= {"test_a.py", "__pycache__"}


@pytest.mark.parametrize("ending", ["os._exit(0)", "os.kill(os.getpid(), 9)", "pytest.exit('enough', 0)"])
def test_a_child_that_ends_early_is_a_failure(tmp_path, ending):
    outcome = run_timed(tmp_path, f"def test_a(): pass\ndef test_b(): {ending}\ndef test_c(): pass")
    assert {check.id: check.status for check in outcome.checks} == {
        "benchmarks/process": Status.FAILED,
        "bench_x/a": Status.PASSED,
        "bench_x/b": Status.FAILED,
        "bench_x/c": Status.NOT_RUN,
    }


def test_a_hung_child_is_stopped(tmp_path, monkeypatch):
    def impatient(outcome):
        if outcome.running:
            monkeypatch.setattr(runner, "SILENCE_LIMIT_SECONDS", 0.2)

    stage = Stage("parity", write_files(tmp_path, test_a="def test_hang(): time.sleep(600)"))
    process, hung = run_stage(stage, Selection(), watch=impatient).checks
    assert (process.status, hung.status) == (Status.FAILED, Status.FAILED)
    assert hung.reason == "was running when pytest was stopped after 0.2 s without a result"


def test_a_broken_conftest_and_a_missing_folder_are_failures(tmp_path):
    (check,) = run(tmp_path, conftest="raise ValueError('planted')", test_a="def test_a(): pass").values()
    assert check.status == Status.FAILED and "planted" in check.detail
    (check,) = run_stage(Stage("parity", tmp_path / "absent"), Selection()).checks
    assert check.status == Status.FAILED and "no test_*.py in" in check.reason


def test_a_benchmark_is_timed_and_a_missed_target_still_passes(tmp_path):
    outcome = run_timed(tmp_path, BENCHMARK + "\n    def test_silent(benchmark): benchmark.pedantic(int)")
    cast, silent = outcome.checks
    assert (cast.status, cast.speed.ratio, cast.speed.missed) == (Status.PASSED, 0.5, True)
    assert silent.status == Status.FAILED and "extra_info" in silent.reason
    assert json.loads(outcome.timings)["benchmarks"][0]["stats"]["rounds"] == 2


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads /proc")
def test_no_process_outlives_its_stage(tmp_path):
    source = "import subprocess\ndef test_a(evidence): evidence.note(pid=subprocess.Popen(['sleep', '60']).pid)"
    status = Path("/proc", str(run(tmp_path, test_a=source)["a/a"].facts["pid"]), "status")
    time.sleep(0.5)
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize(
    ("nodeid", "expected"),
    [
        ("test_casts.py::test_exact", "casts/exact"),
        ("deep/test_casts.py::test_exact[a/b::test_c[1]]", "casts/exact[a/b::test_c[1]]"),
        ("bench_linear.py::TestStep::test_delayed", "bench_linear/TestStep/delayed"),
    ],
)
def test_check_ids(nodeid, expected):
    assert check_id(nodeid) == expected


@pytest.mark.parametrize(
    ("cores", "memory_mib", "expected"), [(2, 0, 2), (200, 0, 16), (16, 81559, 8), (16, 9984, 3), (16, 2048, 1)]
)
def test_workers_fit_the_cores_and_the_gpu(monkeypatch, cores, memory_mib, expected):
    monkeypatch.setattr(runner, "usable_cores", lambda: cores)
    assert runner.worker_count(Gpu("any", 90, memory_mib) if memory_mib else None) == expected


@pytest.mark.parametrize(("quota", "expected"), [("150000 100000", 2), ("max 100000", 64)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(processes, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert processes.usable_cores() == expected
