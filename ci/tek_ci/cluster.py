"""`tek validate --suite distributed` under a launcher: every process lends a rank, and the first runs the checks."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tek_ci.command import CommandError, Exit
from tek_validation.processes import describe_exit, log_tail, python_child
from tek_validation.ranks import mail
from tek_validation.ranks.launchers import Launch

#: For how long rank 0 keeps its store up, so that the others can read the result.
_PARTING_SECONDS = 10.0


def run(launch: Launch, examine: Callable[[], Exit]) -> Exit:
    """Every process exits with the status of the first."""
    address = mail.Address(launch.slots, host=launch.host, port=launch.port, prefix=f"tek/{launch.attempt}")
    try:
        return _take_part(launch, address, examine)
    except mail.StoreError as error:
        message = f"rank {launch.slot} cannot reach rank 0 at {launch.host}:{launch.port}: {str(error).splitlines()[0]}"
        raise CommandError(message, Exit.FAILED) from None


def _take_part(launch: Launch, address: mail.Address, examine: Callable[[], Exit]) -> Exit:
    store, status = address.connect(launch.serves), Exit.FAILED
    words = ["-m", "tek_validation.ranks.agent", str(address), f"{launch.slot},{launch.local}"]
    with tempfile.TemporaryDirectory(prefix="tek-") as folder:
        with python_child(words, log := Path(folder, "agent.log")) as agent:
            if launch.slot:
                if agent.wait() and not store.check([mail.STOP]):
                    raise CommandError(
                        f"rank {launch.slot} {describe_exit(agent.wait())}: {log_tail(log)}", Exit.FAILED
                    )
                status = Exit(mail.peek(store, mail.STOP))
                store.add("parted", 1)
                return status
            try:
                _await_agents(store, launch.slots)
                os.environ[mail.ADDRESS_VARIABLE] = str(address)
                status = examine()
            except CommandError as error:
                status = error.status
                raise
            finally:
                os.environ.pop(mail.ADDRESS_VARIABLE, None)
                sys.stdout.flush()  # a launcher kills the rest when one process fails
                with contextlib.suppress(mail.StoreError):
                    mail.post(store, mail.STOP, int(status))
                    deadline = time.monotonic() + _PARTING_SECONDS
                    mail.until(lambda: store.add("parted", 0) == launch.slots - 1 or time.monotonic() > deadline)
    return status


def _await_agents(store: mail.Store, slots: int) -> None:
    absent, deadline = list(range(slots)), time.monotonic() + mail.JOIN_LIMIT.total_seconds()

    def arrived() -> bool:
        absent[:] = [slot for slot in absent if not store.check([f"agent/{slot}"])]
        return not absent or time.monotonic() > deadline

    mail.until(arrived)
    if absent:
        raise CommandError(f"ranks {absent} of {slots} did not join within {mail.JOIN_LIMIT}", Exit.FAILED)
