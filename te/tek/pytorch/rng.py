"""Named random streams, and snapshots of all the generators that a layer may draw from."""

import contextlib
import numbers
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Generator, Tensor

_DEFAULT_NAME = "model-parallel-rng"
_trackers: weakref.WeakKeyDictionary["CudaRNGStatesTracker", None] = weakref.WeakKeyDictionary()


def default_generator(device: torch.device | None = None) -> Generator:
    """That of `device`; by default of the current GPU, or of the CPU if there is none."""
    if not (torch.cuda.is_available() if device is None else device.type == "cuda"):
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device is None else device.index]


def _copy(state: Any, name: str) -> Generator:
    if not isinstance(state, (Generator, Tensor)):
        raise TypeError(f"states[{name!r}] is a {type(state).__name__}; accepted: a torch.Generator or its state")
    copy = Generator(default_generator().device)
    try:
        return copy.set_state(state.get_state() if isinstance(state, Generator) else state.cpu())
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"states[{name!r}] is refused ({error}); accepted: a state for {copy.device}") from None


class CudaRNGStatesTracker:
    """Named random streams. Inside `fork(name)`, the GPU's default generator draws from that one.

    With no GPU, the CPU's generator does. CUDA graphs and `checkpoint` know of every tracker.
    """

    def __init__(self) -> None:
        self.states_: dict[str, Generator] = {}
        self.seeds_: set[int] = set()
        _trackers[self] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _trackers[self] = None

    def reset(self) -> None:
        """Forget every stream."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Generator]:
        """A snapshot of every stream, which later draws leave alone."""
        return {name: _copy(state, name) for name, state in self.states_.items()}

    def set_states(self, states: Mapping[str, Generator | Tensor]) -> None:
        """Have just these streams. Those that exist are set in place, since a CUDA graph may hold them."""
        if not isinstance(states, Mapping):
            raise TypeError(f"states is a {type(states).__name__}; accepted: a dict, as get_states gives")
        copies, own = {name: _copy(state, name) for name, state in states.items()}, self.states_
        self.states_ = {name: own[name].set_state(x.get_state()) if name in own else x for name, x in copies.items()}

    def add(self, name: str, seed: int) -> None:
        if not isinstance(seed, numbers.Integral) or not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed is {seed!r}; accepted: an integer of 64 bits")
        if seed in self.seeds_:
            raise RuntimeError(f"seed is {seed}, which already exists; accepted: one that no other stream has")
        if name in self.states_:
            raise RuntimeError(f"name is {name!r}, which already exists; accepted: one that no other stream has")
        self.states_[name] = Generator(default_generator().device).manual_seed(int(seed))
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = _DEFAULT_NAME) -> Iterator[None]:
        if name not in self.states_:
            raise KeyError(f"name is {name!r}, which was not added; accepted: {sorted(self.states_)}")
        stream = self.states_[name]
        default = default_generator(stream.device)
        # On the GPU the two generators share one state, which involves no read or write and so can be captured.
        shared = stream.device.type == "cuda"
        get, put = ("graphsafe_get_state", "graphsafe_set_state") if shared else ("get_state", "set_state")
        before = getattr(default, get)()
        getattr(default, put)(stream if shared else stream.get_state())
        try:
            yield
        finally:
            if not shared:
                stream.set_state(default.get_state())
            getattr(default, put)(before)


def get_all_rng_states() -> dict[str, Generator]:
    """The live generators of all trackers, by name, for `CUDAGraph.register_generator_state`."""
    return {name: state for tracker in list(_trackers) for name, state in tracker.states_.items()}


def tracked_generators() -> list[Generator]:
    return [state for tracker in list(_trackers) for state in tracker.states_.values()]


class Snapshot:
    """The states of some generators."""

    def __init__(self, generators: list[Generator]) -> None:
        self._states = [(generator, generator.get_state()) for generator in generators]

    @classmethod
    def of_all(cls, device: torch.device | None = None) -> "Snapshot":
        return cls([torch.default_generator, default_generator(device), *tracked_generators()])

    def unchanged(self) -> bool:
        return all(torch.equal(generator.get_state(), state) for generator, state in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Draw again what was drawn after the snapshot, and then go on from where the generators are now."""
        now = Snapshot([generator for generator, _ in self._states])
        self.restore()
        try:
            yield
        finally:
            now.restore()
