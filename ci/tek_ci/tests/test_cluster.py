"""The distributed suite as an operator starts it, with real processes on this machine."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytest.importorskip("torch")

LOCAL = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def words(out, *more):
    return ["-m", "tek_ci", "validate", "--suite", "distributed", "--out", str(out), *more]


def checks(out):
    report = json.loads((out / "report.json").read_text())
    assert report["suite"] == "distributed"
    return {check["id"]: check for check in report["checks"] if check["stage"] == "distributed"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.full
def test_by_itself(tmp_path):
    command = [sys.executable, *words(tmp_path, "-k", "network and bandwidth", "--require", "network/bandwidth")]
    ended = subprocess.run(command, env=LOCAL, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and "GB/s" in ended.stdout, ended.stdout + ended.stderr
    assert [check["facts"]["ranks"] for check in checks(tmp_path).values()] == [4] * 4


@pytest.mark.full
def test_torchrun_fills_its_ranks_with_worlds(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", *words(tmp_path, "-k", "collectives/sums")]
    ended = subprocess.run(command, env=LOCAL, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    found = checks(tmp_path)
    assert found["collectives/sums[2ranks-float32]"]["facts"]["worlds"] == 2
    assert found["collectives/sums[4ranks-float32]"]["status"] == "passed"


def test_under_srun_every_task_has_the_verdict(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1]", "MASTER_PORT": free_port()}
    command = [sys.executable, *words(tmp_path, "-k", "network/bandwidth or collectives/sums", "--min-bandwidth=1e6")]
    tasks = [
        subprocess.Popen(command, env=LOCAL | step | {"SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"
    ]
    try:
        assert [task.wait(300) for task in tasks] == [1, 1]
    finally:
        for task in tasks:
            task.kill()
    found = checks(tmp_path)
    assert "--min-bandwidth is 1e+06" in found["network/bandwidth[allranks-all_reduce]"]["reason"]
    assert found["collectives/sums[2ranks-float32]"]["status"] == "passed"
    assert found["collectives/sums[4ranks-float32]"]["reason"] == "needs 4 ranks, and the launcher started 2"


@pytest.mark.parametrize("more", [["--min-bandwidth=nan"], ["--min-bandwidth=1", "--suite=quick"], ["--all-gpus"]])
def test_options_that_do_not_fit_are_refused(tmp_path, more):
    ended = subprocess.run([sys.executable, *words(tmp_path, *more)], capture_output=True, text=True)
    assert ended.returncode == 2 and more[0].partition("=")[0] in ended.stderr
