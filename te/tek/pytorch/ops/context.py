"""What an op keeps from its forward pass for its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any


class OperationContext:
    """Tensors go through `save_for_backward`, so that recompute and offloading see them. Any attribute may be set."""

    def __init__(self, requires_grad: bool = True) -> None:
        #: Whether the op's backward pass will run.
        self.requires_grad = requires_grad
        self.to_save: tuple[Any, ...] | None = None
        self.saved_tensors: Any = None
        self._reports: Sequence[Callable[[], None]] = ()  # for delayed scaling, that the backward pass has run

    def save_for_backward(self, *tensors: Any) -> None:
        """Tensors, quantized storages or None. The backward pass finds them in `saved_tensors`."""
        self.to_save = tensors
