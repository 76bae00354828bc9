"""A recording, made ready to run on other tensors.

A run keeps its memory in numbered slots. Each is allocated before its first use and dropped after its last.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_unflatten

from tek.pytorch.compiled.recorder import Launch, Operation, Place, Recording, View
from tek.pytorch.device import allocator, raw_stream
from tek_kernels.plan import round_up

#: Buffers up to this size share allocations, each of which costs about as much host time as a launch.
_SMALL, _ALIGNMENT = 8 << 20, 512


class Part(NamedTuple):
    """A pass of a recording: the buffers that it was given, its events, and its results."""

    given: list[int]
    events: list[Launch | Operation]
    results: list[View | None]


class Memory(NamedTuple):
    tensors: list[Any]
    addresses: list[int]


class _Step(NamedTuple):
    new: list[tuple[int, Callable[[], Tensor]]]
    function: Any
    places: list[Place] | None  # of a launch. Any other function takes the memory.
    dead: list[int]


def _tensor(view: View, memory: Memory) -> Tensor:
    (slot, offset), result = view.place, torch.empty(0, dtype=view.dtype, device=view.device)
    if 0 in view.shape:
        return result.new_empty(view.shape)
    storage = memory.tensors[slot].untyped_storage()
    start = memory.addresses[slot] + offset - storage.data_ptr()
    return result.set_(storage, start // view.dtype.itemsize, view.shape, view.strides)


def _operate(operation: Operation, memory: Memory) -> None:
    leaves = [_tensor(x, memory) if type(x) is View else x for x in operation.leaves]
    args, kwargs = tree_unflatten(leaves, operation.tree)
    with torch._C._DisableAutocast():  # it was recorded below that
        result = operation.function(*args, **kwargs)
    results = (result,) if isinstance(result, Tensor) else tree_leaves(result)
    for at, slot in operation.made:
        memory.tensors[slot], memory.addresses[slot] = results[at], results[at].data_ptr()


def _places(event: Launch | Operation) -> list[Place]:
    if isinstance(event, Launch):
        return event.places
    return [x.place for x in event.leaves if type(x) is View] + [(number, 0) for _, number in event.made]


class Script:
    """`run` takes the passes in order, on one `memory`."""

    def __init__(self, recording: Recording, parts: Sequence[Part], device: torch.device) -> None:
        self._device, self._buffers = device, recording.buffers
        self._moved: dict[int, Place] = {}
        self._allocators: dict[int, Callable[[], Tensor]] = {}
        self._whole: set[int] = set()  # the `id` of each result that is its slot's own tensor
        slots = self._allot(parts)
        constants = [buffer.tensor for buffer in self._buffers] + [None] * (slots - len(self._buffers))
        self._start = Memory(constants, [0 if x is None else x.data_ptr() for x in constants])
        self._passes = self._schedule(parts)
        del self._buffers

    def _allot(self, parts: Sequence[Part]) -> int:
        """Give each empty buffer its memory. The small ones that the same passes use share a slot."""
        users: dict[int, set[int]] = {}
        for index, part in enumerate(parts):
            for number, _ in (place for event in part.events for place in _places(event)):
                users.setdefault(number, set()).add(index)
        results = [(index, view) for index, part in enumerate(parts) for view in part.results if view]
        arenas: dict[frozenset[int], list[int]] = {}
        for number, buffer in enumerate(self._buffers):
            own = [(index, view) for index, view in results if view.place[0] == number]
            if buffer.kind != "empty" or not (own or number in users):
                continue
            shape, dtype = (buffer.nbytes,), torch.uint8
            if len(own) == 1 and users.get(number) == {own[0][0]} and self._fills(view := own[0][1], buffer.nbytes):
                shape, dtype = view.shape, view.dtype  # type: ignore[assignment]
                self._whole.add(id(view))
            if own or buffer.nbytes > _SMALL or buffer.device != self._device:
                self._allocators[number] = allocator(shape, dtype, buffer.device)
            else:
                arenas.setdefault(frozenset(users[number]), []).append(number)
        for slot, numbers in enumerate(arenas.values(), len(self._buffers)):
            size = 0
            for number in numbers:
                self._moved[number] = slot, size
                size += round_up(self._buffers[number].nbytes, _ALIGNMENT)
            self._allocators[slot] = allocator((size,), torch.uint8, self._device)
        return len(self._buffers) + len(arenas)

    @staticmethod
    def _fills(view: View, nbytes: int) -> bool:
        dense = torch.empty_strided(view.shape, view.strides, device="meta").is_contiguous()
        return dense and math.prod(view.shape) * view.dtype.itemsize == nbytes

    def _move(self, place: Place) -> Place:
        slot, start = self._moved.get(place[0], (place[0], 0))
        return slot, start + place[1]

    def _schedule(self, parts: Sequence[Part]) -> list[tuple[list[int], list[_Step], list[View | None], _Step]]:
        """Each pass's given slots, steps and results, and a last step that only allocates and frees around those."""
        passes, last = [], dict[int, _Step]()

        def step(function: Any, places: list[Place] | None, slots: Sequence[int]) -> _Step:
            new = [slot for slot in dict.fromkeys(slots) if slot not in last and slot in self._allocators]
            made = _Step([(slot, self._allocators[slot]) for slot in new], function, places, [])
            last.update(dict.fromkeys(slots, made))
            return made

        for part in parts:
            steps = [step(None, None, part.given)]
            for event in part.events:
                places = [self._move(place) for place in _places(event)]
                slots = [slot for slot, _ in places]
                if isinstance(event, Launch):
                    steps.append(step(event.function, places, slots))
                else:
                    leaves = [x._replace(place=self._move(x.place)) if type(x) is View else x for x in event.leaves]
                    steps.append(step(functools.partial(_operate, event._replace(leaves=leaves)), None, slots))
            steps.append(end := step(None, None, [view.place[0] for view in part.results if view]))
            steps[-1] = end._replace(dead=[])  # the results' slots go only once the results are taken
            passes.append((part.given, steps, part.results, end))
        for slot, final in last.items():
            final.dead.append(slot)
        return passes

    def memory(self, like: Memory | None = None) -> Memory:
        tensors, addresses = like or self._start
        return Memory(tensors.copy(), addresses.copy())

    def run(self, index: int, given: Sequence[Tensor], memory: Memory) -> list[Any]:
        (slots, steps, views, end), (tensors, addresses) = self._passes[index], memory
        for slot, x in zip(slots, given, strict=True):
            tensors[slot], addresses[slot] = x, x.data_ptr()
        stream = raw_stream(self._device.index) if self._device.type == "cuda" else 0
        for new, function, places, dead in steps:
            for slot, allocate in new:
                tensors[slot] = x = allocate()
                addresses[slot] = x.data_ptr()
            if places is not None:
                function(stream, [addresses[slot] + offset for slot, offset in places])
            elif function:
                function(memory)
            for slot in dead:
                tensors[slot] = None
        whole = self._whole
        results = [view and (tensors[view.place[0]] if id(view) in whole else _tensor(view, memory)) for view in views]
        for slot in end.dead:
            tensors[slot] = None
        return results
