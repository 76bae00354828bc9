"""Fork the ranks of one node. The agent has imported torch and never touches a GPU, so a fork takes no time."""

import contextlib
import ctypes
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence

import torch.distributed as dist

from tek_validation.processes import describe_exit
from tek_validation.ranks import mail, rank


class Agent:
    def __init__(self, address: mail.Address, seats: Sequence[rank.Seat]) -> None:
        self._address, self._seats, self._store = address, seats, address.connect()
        self._number = 0
        self._children: dict[int, int] = {}  # the slot of each process id

    def _fork(self, generation: mail.Generation, seat: rank.Seat) -> int:
        if pid := os.fork():
            return pid
        try:
            if sys.platform == "linux":  # PR_SET_PDEATHSIG: a rank that hangs must not outlive its agent
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)
            rank.serve(self._address, self._number, generation, seat)
        finally:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        raise AssertionError

    def _kill(self) -> None:
        for pid in self._children:
            os.kill(pid, signal.SIGKILL)
        while self._children:
            os.waitpid(self._children.popitem()[0], 0)

    def _renew(self) -> None:
        self._kill()
        generation = mail.Generation(*mail.peek(self._store, f"{mail.GENERATION}/{self._number}"))
        if not generation.use_gpu and not self._address.host:  # a module may start CUDA, which no fork survives
            with contextlib.suppress(Exception):  # the ranks report it
                importlib.import_module(generation.preload)
        for seat in self._seats:
            if seat.slot in generation.slots:
                self._children[self._fork(generation, seat)] = seat.slot

    def _look(self) -> bool:
        if (number := self._store.add(mail.GENERATION, 0)) != self._number:
            self._number = number
            self._renew()
        for pid, slot in list(self._children.items()):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                del self._children[pid]
                how = describe_exit(os.waitstatus_to_exitcode(ended[1]))
                mail.post(dist.PrefixStore(str(self._number), self._store), f"died/{slot}", how)
        return self._store.check([mail.STOP])

    def run(self) -> None:
        for seat in self._seats:
            mail.post(self._store, f"agent/{seat.slot}", os.uname().nodename)
        try:
            mail.until(self._look)
        finally:
            self._kill()


if __name__ == "__main__":
    Agent(mail.Address.parse(sys.argv[1]), [rank.Seat(*map(int, seat.split(","))) for seat in sys.argv[2:]]).run()
