"""The names that callers of `dense` use to ask for a collective around its GEMM.

Without them, XLA derives the same collectives from the shardings, but runs each whole. See `tek.jax.overlap`.
"""

from dataclasses import dataclass
from enum import Enum


class CollectiveOp(Enum):
    NONE = 0
    ALL_GATHER = 1
    REDUCE_SCATTER = 2

    @property
    def is_all_gather(self) -> bool:
        return self is CollectiveOp.ALL_GATHER

    @property
    def is_reduce_scatter(self) -> bool:
        return self is CollectiveOp.REDUCE_SCATTER

    @property
    def is_none(self) -> bool:
        return self is CollectiveOp.NONE


@dataclass(frozen=True)
class CollectiveOpSet:
    forward: CollectiveOp
    backward: CollectiveOp

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> "CollectiveOpSet":
        """A forward collective with its transpose."""
        if not isinstance(forward_collective_op, CollectiveOp):
            raise TypeError(f"forward_collective_op is {forward_collective_op!r}; accepted: a CollectiveOp")
        transposes = CollectiveOp.NONE, CollectiveOp.REDUCE_SCATTER, CollectiveOp.ALL_GATHER
        return CollectiveOpSet(forward_collective_op, transposes[forward_collective_op.value])


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    num_max_streams: int = 3,
    compute_stream_priority: int = 0,
    communication_stream_priority: int = 0,
    num_sm_for_communication: int = 2,
    use_ce: bool = True,
    aggregate_all_gather: bool = False,
    use_cublasmp: bool = False,
) -> None:
    """Check the job's layout. There is nothing to set up, since XLA owns the communicators and the streams."""
    for name, size in (
        ("num_devices_per_process", num_devices_per_process),
        ("tensor_parallel_size", tensor_parallel_size),
    ):
        if size < 1 or num_total_devices % size:
            raise ValueError(f"{name} is {size}; accepted: a divisor of the {num_total_devices} devices")
    if process_id not in range(processes := num_total_devices // num_devices_per_process):
        raise ValueError(f"process_id is {process_id}; accepted: 0 to {processes - 1}")
