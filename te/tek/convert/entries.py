"""Named arrays of either framework, as NumPy arrays that are each taken once."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

#: The children of a Flax layer that are attention blocks, by whether it is a decoder, with PyTorch's names.
ATTENTION = {
    False: {"attention/": "self_attention."},
    True: {"self_attention/": "self_attention.", "encoder_decoder_attention/": "inter_attention."},
}


def as_numpy(x: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach()
        x = (x.dequantize() if hasattr(x, "_quantizer") else x).cpu()
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
    return np.asarray(x.value if hasattr(x, "unbox") else x)  # Flax boxes a parameter with its logical axes


def as_tensor(x: np.ndarray) -> Any:
    import torch

    if x.dtype == ml_dtypes.bfloat16:  # torch does not know NumPy's
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def flattened(tree: Mapping[str, Any], at: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from flattened(value, f"{at}{name}/") if isinstance(value, Mapping) else [(at + name, value)]


def nested(entries: Mapping[str, np.ndarray]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in entries.items():
        node, (*parents, name) = tree, path.split("/")
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = np.array(value, order="C")
    return tree


class Entries(dict[str, Any]):
    def __init__(self, label: str, entries: Any) -> None:
        super().__init__(entries)
        self.label = label

    def under(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self)

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such entry."""
        return tuple(np.shape(self[name])) if name in self else ()

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """An entry of that shape, in which None is any size."""
        if name not in self:
            raise ValueError(f"{self.label} has no {name!r}; accepted: all the entries of one of tek's modules")
        x = as_numpy(self.pop(name))
        if x.ndim != len(shape) or any(size not in (None, found) for size, found in zip(shape, x.shape, strict=True)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{self.label} has {name!r} of shape {x.shape}; accepted: ({wanted})")
        return x

    def expect_empty(self, other: str) -> None:
        if self:
            raise ValueError(f"{self.label} has {', '.join(self)}; accepted: only what {other}'s module also has")


def kv_groups(heads: Any, query_size: int, kv_size: int) -> int:
    """How many KV heads there are, from the widths of the projections."""
    divides = isinstance(heads, int | np.integer) and heads > 0 and query_size and not query_size % heads
    if not (divides and kv_size and not query_size % kv_size and not kv_size % (query_size // heads)):
        raise ValueError(
            f"num_attention_heads is {heads!r}; accepted, to place interleaved rows: the number of heads in queries "
            f"{query_size} wide, with keys {kv_size} wide"
        )
    return kv_size // (query_size // heads)


def interleave(parts: Sequence[np.ndarray], groups: int) -> np.ndarray:
    """Join along the first axis, so that what shares a KV head lies together. One group is plain concatenation."""
    rest = parts[0].shape[1:]
    return np.concatenate([part.reshape(groups, -1, *rest) for part in parts], 1).reshape(-1, *rest)


def separate(joined: np.ndarray, sizes: Sequence[int], groups: int) -> list[np.ndarray]:
    """The inverse of `interleave`."""
    rest = joined.shape[1:]
    parts = np.split(joined.reshape(groups, -1, *rest), np.cumsum(sizes[:-1]) // groups, 1)
    return [part.reshape(-1, *rest) for part in parts]
