import re

import pytest

from tek_validation.ranks import launchers, transport
from tek_validation.storage import BadInput

TORCHRUN = {"WORLD_SIZE": "16", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
SRUN = {
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "gpu-[007-008]",
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_ID": "0",
}


def test_torchrun_keeps_its_own_store():
    assert launchers.find(TORCHRUN) == (0, 16, 0, "head", 29500, True, "0")
    assert not launchers.find(TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True"}).serves


def test_srun_meets_on_its_first_node_at_a_port_for_each_step():
    launch = launchers.find(SRUN)
    assert launch[:4] == (9, 16, 1, "gpu-007") and not launch.serves
    assert launch.port != launchers.find(SRUN | {"SLURM_STEP_ID": "1"}).port
    assert launchers.find(SRUN | TORCHRUN).slot == 0  # torchrun under srun


@pytest.mark.parametrize(
    "variables", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, TORCHRUN | {"WORLD_SIZE": "1"}, {"WORLD_SIZE": "8"}]
)
def test_a_process_that_is_alone(variables):
    assert launchers.find(variables) is None


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("n[03,07-09],m1", "n03"), ("r[1-2]n[01-04]", "r1n01")]
)
def test_first_host(nodes, first):
    assert launchers.first_host(nodes) == first


@pytest.mark.parametrize(
    ("name", "value"),
    [("RANK", "16"), ("RANK", "-1"), ("WORLD_SIZE", "²"), ("MASTER_PORT", "70000"), ("MASTER_ADDR", "")],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(BadInput, match=name):
        launchers.find(TORCHRUN | {name: value})


def log(network, *links):
    lines = [f"Using network {network}", *(f"Channel 00/0 : 0[0] -> 1[1] {link}" for link in links), "Init COMPLETE"]
    return "".join(f"node:7:9 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "rdma", "links", "problem"),
    [
        (log("IB", "[send] via NET/IB/0/GDRDMA", "via P2P/CUMEM"), ["mlx5_0"], ["NET/IB", "P2P"], ""),
        (log("Socket", "[receive] via NET/Socket/0"), ["mlx5_0"], ["NET/Socket"], "TCP sockets on node.*mlx5_0"),
        (log("Socket", "[send] via NET/Socket/0"), [], ["NET/Socket"], ""),
        (log("Socket", "via SHM/direct/direct"), ["mlx5_0"], ["SHM"], ""),
        (log("AWS Libfabric", "[send] via NET/AWS Libfabric/1/GDRDMA"), ["efa_0"], ["NET/AWS Libfabric"], ""),
        (log("IB"), [], [], "unknown"),
        ("", [], [], "unknown"),
    ],
)
def test_sockets_fail_only_where_they_are_used_beside_rdma(text, rdma, links, problem):
    found = transport.read("node", text, rdma)
    problems = transport.problems([found, found])
    assert found.links == links and len(problems) == bool(problem)
    assert not problem or re.search(problem, problems[0])


def test_ranks_that_never_answer_are_given_up(tmp_path):
    pytest.importorskip("torch")
    from tek_validation.ranks import mail
    from tek_validation.ranks.pool import Pool

    pool = Pool(mail.Address(4, file=str(tmp_path / "store")), use_gpu=False)  # with no agent
    errors = [pool.perform(size, {"module": "any"}, {}, 0.01, False)[0][0].error for size in (2, 2, 2, 4)]
    assert [error[:9] for error in errors] == ["no answer", "no answer", "not tried", "no answer"]


def test_rdma_devices(tmp_path):
    assert transport.rdma_devices(tmp_path / "absent") == []
    (tmp_path / "mlx5_1").mkdir()
    assert transport.rdma_devices(tmp_path) == ["mlx5_1"]
