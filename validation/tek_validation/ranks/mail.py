"""What a pool, its agents and their ranks tell each other: JSON in a store, so that no message can run code."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

Store = dist.Store
StoreError = dist.DistError

#: Holds the `Address` of the agents that a launcher started. Without it a pool starts its own.
ADDRESS_VARIABLE = "TEK_RANKS"
JOIN_LIMIT = timedelta(minutes=5)
#: A number that goes up whenever the ranks are to start afresh, and under `generation/NUMBER` their `Generation`.
GENERATION = "generation"
#: The exit status, once there is no more work.
STOP = "stop"


@dataclass(frozen=True)
class Address:
    """A file on this machine, or a host and port."""

    slots: int
    file: str = ""
    host: str = ""
    port: int = 0
    prefix: str = "tek"

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Address":
        return cls(**json.loads(text))

    def connect(self, serve: bool = False) -> dist.Store:
        store: dist.Store
        if self.file:
            store = dist.FileStore(self.file, -1)
        else:
            store = dist.TCPStore(self.host, self.port, is_master=serve, timeout=JOIN_LIMIT, wait_for_workers=False)
        return dist.PrefixStore(self.prefix, store)


class Generation(NamedTuple):
    """The slots make as many worlds of `size` as they can. Each takes every n-th slot, and so spans the nodes."""

    size: int
    worlds: int
    use_gpu: bool
    nccl: bool  # where the ranks have a card each
    preload: str
    variables: dict[str, str]

    @property
    def slots(self) -> range:
        return range(self.size * self.worlds)


def post(store: dist.Store, key: str, value: Any) -> None:
    store.set(key, json.dumps(value))


def peek(store: dist.Store, key: str) -> Any:
    return json.loads(store.get(key)) if store.check([key]) else None


def until(ready: Callable[[], Any]) -> Any:
    """Poll, less often as time passes. An orphan has nobody to wait for."""
    started, parent = time.monotonic(), os.getppid()
    while not (result := ready()):
        if os.getppid() != parent:
            os._exit(1)
        time.sleep(min(0.002 + (time.monotonic() - started) / 20, 0.2))
    return result
