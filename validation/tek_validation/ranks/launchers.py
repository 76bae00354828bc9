"""Where a process stands among those that `torchrun` or `srun` started."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tek_validation.storage import BadInput


class Launch(NamedTuple):
    slot: int
    slots: int
    local: int
    """Its number on its node, which chooses its card."""
    host: str
    port: int
    serves: bool
    """Whether it has to start the store. `torchrun` has one of its own."""
    attempt: str


def _number(variables: Mapping[str, str], name: str, below: int = 2**31, default: str = "") -> int:
    text = variables.get(name, default).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) < below):
        raise BadInput(f"{name} is {text!r}; accepted under a launcher: a whole number below {below}")
    return int(text)


def first_host(nodes: str) -> str:
    """Of a Slurm list such as `gpu-[007-010,012],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()


def find(variables: Mapping[str, str]) -> Launch | None:
    """None for a process that is alone. A batch script's own shell has Slurm's variables, but not a step's."""
    by_torch = "WORLD_SIZE" in variables and "RANK" in variables
    names = (
        ("WORLD_SIZE", "RANK", "LOCAL_RANK") if by_torch else ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
    )
    if (slots := _number(variables, names[0], default="1")) < 2:
        return None
    slot, local = _number(variables, names[1], slots), _number(variables, names[2], slots)
    if not (host := variables.get("MASTER_ADDR") or first_host(variables.get("SLURM_STEP_NODELIST", ""))):
        raise BadInput("MASTER_ADDR is not set; accepted under a launcher: the name of rank 0's host")
    # Steps that share a node get different ports.
    step = 16 * _number(variables, "SLURM_JOB_ID", 2**32, "0") + _number(variables, "SLURM_STEP_ID", 2**32, "0")
    port = _number(variables, "MASTER_PORT", 2**16, "" if by_torch else str(20000 + step % 10000))
    serves = slot == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Launch(slot, slots, local, host, port, serves, variables.get("TORCHELASTIC_RESTART_COUNT", "0"))
