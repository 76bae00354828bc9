"""Notes all that a call does to memory: its allocations, our launches, and torch's operations. See `replay`."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves

#: Takes a stream and addresses.
Launcher = Callable[[int, list[int]], None]
#: A buffer's number, and bytes from its start.
Place = tuple[int, int]
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Buffer(NamedTuple):
    kind: str  # "given" to the call, allocated "empty", "made" by an operation, or "constant" from call to call
    start: int
    nbytes: int
    device: torch.device
    alive: Callable[[], Any]
    tensor: Tensor | None = None  # of a constant


class View(NamedTuple):
    place: Place
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Launch(NamedTuple):
    function: Launcher
    places: list[Place]


class Operation(NamedTuple):
    function: Callable[..., Any]
    leaves: list[Any]  # of its arguments and keywords, with a `View` for each tensor
    tree: TreeSpec
    made: list[tuple[int, int]]  # each new buffer, after its position among the results


class Recording(TorchDispatchMode):
    """It keeps no memory alive but that of constants. Buffer 0 stands for the null address."""

    def __init__(self) -> None:
        super().__init__()
        self.buffers = [Buffer("constant", 0, 0, torch.device("cpu"), lambda: None)]
        self.events: list[Launch | Operation] = []
        self.refused = False

    def add(self, kind: str, x: Tensor) -> int:
        storage, start = x.untyped_storage(), x.data_ptr()
        if kind == "given":  # several may be parts of one allocation
            nbytes = x.numel() and x.itemsize * (
                1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
            )
        else:
            nbytes = storage.data_ptr() + storage.nbytes() - start
        self.buffers.append(
            Buffer(kind, start, nbytes, x.device, weakref.ref(storage), x.detach() if kind == "constant" else None)
        )
        return len(self.buffers) - 1

    def _holding(self, address: int) -> list[int]:
        return [
            number
            for number, buffer in enumerate(self.buffers)
            if 0 <= address - buffer.start < buffer.nbytes and buffer.alive() is not None
        ]

    def place(self, where: Tensor | int) -> Place:
        if not (address := where if isinstance(where, int) else where.data_ptr() if where.numel() else 0):
            self.refused |= isinstance(where, Tensor) and where.numel() > 0
            return 0, 0
        found = self._holding(address)
        if not found and isinstance(where, Tensor):
            return self.add("constant", where), 0
        if exact := [number for number in found if self.buffers[number].start == address]:
            found = exact
        kinds = {self.buffers[number].kind for number in found}
        # Equal inputs stay equal from call to call, but inputs that merely overlap may move apart.
        if not found or (len(found) > 1 and not exact and kinds != {"constant"}):
            self.refused = True
            return 0, 0
        return found[0], address - self.buffers[found[0]].start

    def view(self, x: Tensor) -> View:
        return View(self.place(x), tuple(x.shape), x.stride(), x.dtype, x.device)

    def operate(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, tree = tree_flatten((args, kwargs))
        leaves = [self.view(x) if isinstance(x, Tensor) else x for x in leaves]
        result = function(*args, **kwargs)
        self.refused |= isinstance(result, int | float)
        new = [(at, x) for at, x in enumerate(tree_leaves(result)) if isinstance(x, Tensor) and x.numel()]
        made = [(at, self.add("made", x)) for at, x in new if not self._holding(x.data_ptr())]
        self.events.append(Operation(function, leaves, tree, made))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.refused |= any(kind is not Tensor for kind in types) or not _READS_VALUES.isdisjoint(op.tags)
        kwargs = kwargs or {}
        if self.refused or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if "empty" in op.__name__:
            self.add("empty", result := op(*args, **kwargs))
            return result
        if op.is_view:  # in inference mode so are `reshape` and `to`, which may copy
            result = op(*args, **kwargs)
            if all(x.untyped_storage() is args[0].untyped_storage() for x in tree_leaves(result)):
                return result
        return self.operate(op, args, kwargs)


class _Recorder:
    """Whatever reaches a GPU past torch's dispatcher must say so here, `if recorder.active`."""

    def __init__(self) -> None:
        self.active: dict[int, Recording] = {}  # by thread

    @contextlib.contextmanager
    def into(self, recording: Recording) -> Iterator[None]:
        self.active[threading.get_ident()] = recording
        try:
            with recording:
                yield
        finally:
            del self.active[threading.get_ident()]

    @contextlib.contextmanager
    def paused(self) -> Iterator[Recording | None]:
        """Gives this thread's recording, which sees nothing that happens inside."""
        if (recording := self.active.pop(thread := threading.get_ident(), None)) is None:
            yield None
            return
        try:
            with _disable_current_modes():
                yield recording
        finally:
            self.active[thread] = recording

    def allocated(self, x: Tensor) -> None:
        if recording := self.active.get(threading.get_ident()):
            recording.add("empty", x)

    def reads(self, tensors: Iterable[Tensor]) -> None:
        """Those of these that the call was not given and did not allocate are constants."""
        with self.paused() as recording:
            for x in tensors if recording else ():
                recording.place(x)  # type: ignore[union-attr]

    def launched(self, function: Launcher, addresses: Iterable[int]) -> None:
        """Each address must be null, or lie in a tensor that the recorder knows."""
        if recording := self.active.get(threading.get_ident()):
            recording.events.append(Launch(function, [recording.place(address) for address in addresses]))

    def operate(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function of tensors, and note it as one operation."""
        with self.paused() as recording:
            return recording.operate(function, args, {}) if recording else function(*args)

    def refuse(self) -> None:
        """The call does something on the host that a replay would leave out."""
        if recording := self.active.get(threading.get_ident()):
            recording.refused = True


recorder = _Recorder()
