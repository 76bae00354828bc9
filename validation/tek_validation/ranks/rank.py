"""One rank: join a world, then run each task that is posted for it."""

import importlib
import itertools
import math
import os
import time
import traceback
from dataclasses import astuple
from typing import Any, NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tek_validation.evidence import Evidence
from tek_validation.ranks import mail


class Seat(NamedTuple):
    """A process's number among all of them, and on its node."""

    slot: int
    local: int


class Rank:
    """A task's first argument. The default process group is its world."""

    def __init__(self, index: int, size: int, device: torch.device) -> None:
        self.index, self.size, self.device = index, size, device
        self.backend = str(dist.get_backend())
        self.evidence = Evidence()
        self._meshes: dict[Any, DeviceMesh] = {}

    @property
    def group(self) -> dist.ProcessGroup:
        assert dist.group.WORLD is not None
        return dist.group.WORLD

    def mesh(self, **sizes: int) -> DeviceMesh:
        """For example `mesh(cp=2, tp=2).get_group("tp")`. It is made once, since NCCL takes seconds over a group."""
        if math.prod(sizes.values()) != self.size:
            raise ValueError(f"the mesh is {sizes}; accepted: sizes whose product is {self.size}")
        if (key := tuple(sizes.items())) not in self._meshes:
            self._meshes[key] = init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return self._meshes[key]


def _join(store: dist.Store, generation: mail.Generation, seat: Seat) -> Rank:
    """NCCL needs a card for each rank. Ranks that share one, or have none, use gloo."""
    index, world = divmod(seat.slot, generation.worlds)
    device, backend = torch.device("cpu"), "gloo"
    if cards := generation.use_gpu and torch.cuda.device_count():
        torch.cuda.set_device(device := torch.device("cuda", seat.local % cards))
        mail.post(store, f"card/{seat.slot}", str(torch.cuda.get_device_properties(device).uuid))
        members = generation.slots[world :: generation.worlds]
        store.wait(keys := [f"card/{slot}" for slot in members], mail.JOIN_LIMIT)
        backend = "nccl" if generation.nccl and len({store.get(key) for key in keys}) == len(keys) else "gloo"
    dist.init_process_group(
        backend, store=dist.PrefixStore(f"world/{world}", store), rank=index, world_size=generation.size
    )
    return Rank(index, generation.size, device)


def _perform(rank: Rank, module: str, name: str, arguments: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    rank.evidence, started, result = Evidence(), time.monotonic(), {}
    try:
        result["value"] = getattr(importlib.import_module(module), name)(rank, *arguments, **options)
        if rank.device.type == "cuda":
            torch.cuda.synchronize()
    except pytest.skip.Exception as skip:
        result["skipped"] = skip.msg or "skipped"
    except (Exception, pytest.fail.Exception) as error:
        result |= {"error": f"{type(error).__name__}: {error}", "detail": traceback.format_exc()}
    card = torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else "CPU"
    facts = {"device": card, "backend": rank.backend, **rank.evidence.facts}
    errors = [astuple(error) for error in rank.evidence.errors]
    return result | {"seconds": time.monotonic() - started, "facts": facts, "errors": errors}


def serve(address: mail.Address, number: int, generation: mail.Generation, seat: Seat) -> None:
    """Runs until the agent kills it."""
    os.environ.update(generation.variables)
    store = dist.PrefixStore(str(number), address.connect())
    rank = _join(store, generation, seat)
    for count in itertools.count(1):
        task = mail.until(lambda: mail.peek(store, f"task/{count}"))  # noqa: B023
        if address.host and not task["module"].startswith("tek_validation.distributed."):
            raise ValueError(f"the task is in {task['module']}; accepted over a network: the suite's own")
        mail.post(store, f"result/{count}/{seat.slot}", _perform(rank, **task))
