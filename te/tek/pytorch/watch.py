"""Where `tek.debug` and the drop-in step into the layers, without their importing either."""

from collections.abc import Callable
from typing import Any

Wrap = Callable[[Any, int, Any, Any], Any]


class Watch:
    """While `wrap` is None, layers pay for one attribute read.

    Otherwise each call of a linear layer runs eagerly, on `wrap(module, gemm, inp, quantizers)` instead of the
    quantizers that it would have used. `gemm` counts the module's linear layers, and `inp` is its input.
    """

    wrap: Wrap | None = None
    next_name: Callable[[], str] | None = None
    wants: Callable[[Any], bool] | None = None  # whether any feature acts on a module in this step

    def __init__(self) -> None:
        self._parts: dict[str, Wrap | None] = {"features": None, "diversion": None}

    def install(self, part: str, wrap: Wrap | None) -> None:
        """Set or remove the debug "features" or the drop-in's "diversion", which is given what the features chose."""
        self._parts[part] = wrap
        first, second = self._parts.values()
        if first and second:
            self.wrap = lambda module, gemm, inp, q: second(module, gemm, inp, first(module, gemm, inp, q))
        else:
            self.wrap = first or second

    def named(self, name: str | None) -> str | None:
        """A new module's name. While features run, one without is numbered, so that a configuration can find it."""
        return self.next_name() if name is None and self.next_name else name


watch = Watch()
