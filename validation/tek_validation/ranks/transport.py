"""Which links NCCL chose, from its own log, and whether the node has better ones."""

import re
from pathlib import Path
from typing import NamedTuple

RDMA_FOLDER = Path("/sys/class/infiniband")
#: With these, NCCL logs each connection.
VARIABLES = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,P2P,SHM"}
_SOCKETS = "NET/Socket"


class Transport(NamedTuple):
    host: str
    started: bool
    network: str
    """What NCCL would use between nodes."""
    links: list[str]
    """What it did use, such as P2P, SHM or NET/IB."""
    rdma: list[str]


def rdma_devices(folder: Path = RDMA_FOLDER) -> list[str]:
    """The kernel lists them in a container too, even if their device files were not passed in."""
    return sorted(path.name for path in folder.glob("*"))


def read(host: str, log: str, rdma: list[str]) -> Transport:
    network = re.findall(r"NCCL INFO Using network (.+)", log)
    links = re.findall(r"NCCL INFO Channel .*? via (NET/[^/\n]+|\w+)", log)
    return Transport(host, "Init COMPLETE" in log, "".join(network[-1:]).strip(), sorted(set(links)), rdma)


def problems(ranks: list[Transport]) -> list[str]:
    found = []
    for rank in ranks:
        if not rank.started or (len(ranks) > 1 and not rank.links):
            found.append(f"NCCL's log on {rank.host} names no connection, so its transport is unknown")
        elif _SOCKETS in rank.links and rank.rdma:
            found.append(
                f"NCCL uses TCP sockets on {rank.host}, which has the RDMA devices {', '.join(rank.rdma)}. Pass "
                "/dev/infiniband into the container, install libibverbs or the fabric's NCCL plugin, and check "
                "NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET"
            )
    return list(dict.fromkeys(found))
