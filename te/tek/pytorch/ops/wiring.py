"""Where each extra input of a run of ops comes from, and where each extra output goes.

One list of slots holds them all during a call: the caller's extra inputs, then every extra output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Link(NamedTuple):
    """A basic op, and the slots of its extra inputs and outputs."""

    op: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Wiring(NamedTuple):
    links: list[Link]
    given: int  # the slots that the caller fills
    size: int
    returned: list[int]  # the slots that the caller gets

    def slots(self, extra_inputs: Sequence[Any]) -> list[Any]:
        if len(extra_inputs) != self.given:
            raise ValueError(f"extra_inputs has {len(extra_inputs)} tensors; accepted by these ops: {self.given}")
        return [*extra_inputs, *[None] * (self.size - self.given)]


def count_given(ops: Sequence[Any]) -> int:
    return sum([op.num_extra_inputs - len(op._input_channels) for op in ops])


def wire(ops: Sequence[Any]) -> Wiring:
    channels: dict[str, int] = {}
    links, returned, taken = [], [], 0
    size = given = count_given(ops)
    for op in ops:
        inputs = []
        for index in range(op.num_extra_inputs):
            if (channel := op._input_channels.get(index)) is None:
                inputs.append(taken)
                taken += 1
            elif channel in channels:
                inputs.append(channels[channel])
            else:
                raise ValueError(
                    f"extra input {index} of {type(op).__name__} has channel {channel!r}; accepted: the channel of an "
                    f"earlier op with no ordinary module in between, of which there are {list(channels)}"
                )
        for index in range(op.num_extra_outputs):
            channel, to_caller = op._output_channels.get(index, (None, True))
            if channel in channels:
                raise ValueError(f"channel {channel!r} has two producers; accepted: one")
            if channel is not None:
                channels[channel] = size + index
            if to_caller:
                returned.append(size + index)
        links.append(Link(op, tuple(inputs), tuple(range(size, size + op.num_extra_outputs))))
        size += op.num_extra_outputs
    return Wiring(links, given, size, returned)
