"""Measure a piece of PyTorch work: its time, its kernels and its memory. The CPU serves only to rehearse."""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

#: No GPU's clock is much above this, so a sleep counted in cycles is about as long as asked, or longer.
_CYCLES_PER_SECOND = 2.0e9
_PROFILED_STEPS = 3
_IDLING = "spin_kernel"
# The first match wins. Inductor names its kernels after the ops around them, and flash kernels mention CUTLASS.
_KINDS = (
    ("other", re.compile(r"^triton_(poi|red|per)_")),
    ("attention", re.compile(r"sdpa|flash|fmha|cudnn|attention|attn", re.IGNORECASE)),
    ("gemm", re.compile(r"gemm|nvjet|cublas|cutlass|xmma", re.IGNORECASE)),
)


class Step(NamedTuple):
    """`call(prepare())` queues the work once. `prepare` is not measured: a backward pass has its forward there."""

    call: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None
    #: The bytes that it must move, if memory bounds it.
    moved: int = 0


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS if pattern.search(kernel)), "other")


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _idle(self, seconds: float) -> None:
        """Hold up the device's queue, but not the host."""
        if seconds and self.on_gpu:
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))

    def _mark(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        self.wait()
        return start.elapsed_time(end) / 1e3 if self.on_gpu else end - start

    def seconds(self, step: Step, calls: int, head_start: float = 0.0) -> tuple[float, float]:
        """The device's and the host's seconds per step, over `calls` in a row.

        One more step goes first, so that the queue is as full as in training. The device idles for the host's
        `head_start` before it: if that is long enough to queue everything, no host time shows in the device's.
        """
        first, *rest = (step.prepare() for _ in range(calls + 1))
        self._idle(head_start)
        step.call(first)
        start, began = self._mark(), time.perf_counter()
        for prepared in rest:
            step.call(prepared)
        host = time.perf_counter() - began
        return self._between(start, self._mark()) / calls, host / calls

    def peak_bytes(self, step: Step) -> int:
        """What one step adds at its peak to what is held already, which includes the last step's gradients."""
        if not self.on_gpu:
            return 0
        prepared = step.prepare()
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step.call(prepared)
        return torch.cuda.max_memory_allocated() - held

    def kernels(self, step: Step, head_start: float = 0.0) -> list[dict[str, Any]]:
        """What one step launches, copies and fills included, the longest first. Empty where tracing is denied."""
        prepared = [step.prepare() for _ in range(_PROFILED_STEPS)]
        self.wait()
        with profile(activities=[ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU]) as trace:
            self._idle(head_start)
            for one in prepared:
                step.call(one)
            self.wait()
        microseconds: dict[str, list[float]] = {}
        for event in trace.events() or ():
            incidental = event.is_user_annotation or _IDLING in event.name
            if (event.device_type == DeviceType.CUDA) == self.on_gpu and not incidental:
                microseconds.setdefault(event.name, []).append(event.time_range.elapsed_us())
        return [
            {
                "name": name,
                "kind": kind_of(name),
                "launches": -(-len(times) // _PROFILED_STEPS),
                "total_ns": round(1e3 * sum(times) / _PROFILED_STEPS),
            }
            for name, times in sorted(microseconds.items(), key=lambda item: -sum(item[1]))
        ]
