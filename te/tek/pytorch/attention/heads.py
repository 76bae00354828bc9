"""The heads of an attention module, and a tensor-parallel rank's share of them."""

from typing import Any

import torch

from tek.pytorch.attention.settings import check_count


def head_sizes(kv_channels: Any) -> tuple[int, int]:
    """Of a key, and of a value."""
    pair = isinstance(kv_channels, tuple | list) and len(kv_channels) == 2
    key, value = kv_channels if pair else (kv_channels, kv_channels)
    return check_count("kv_channels", key), check_count("kv_channels", value)


def tensor_parallel_ranks(tp_group: Any, tp_size: Any, **heads: int) -> int:
    """How many ranks share each of these numbers of heads. A group has the last word."""
    ranks = check_count("tp_size", tp_size) if tp_group is None else torch.distributed.get_world_size(tp_group)
    for name, count in heads.items():
        if count % ranks:
            raise ValueError(f"{name} is {count}; accepted: a multiple of the tensor-parallel size, {ranks}")
    return ranks
