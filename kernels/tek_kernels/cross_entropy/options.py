"""What a call of the cross entropy asks for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0  # the share of the target's probability that is spread over the whole vocabulary
    mean: bool = False
    ignore_idx: int = -100
    overwrite: bool = False
    shard: int = 0  # which of the vocabulary's equal `shards` the logits are of
    shards: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.label_smoothing, int | float) or not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing is {self.label_smoothing!r}; accepted: a number from 0 to 1")
        if not isinstance(self.ignore_idx, int) or not -(2**31) <= self.ignore_idx < 2**31:
            raise ValueError(f"ignore_idx is {self.ignore_idx!r}; accepted: an integer that fits in 32 bits")
        if not 0 <= self.shard < self.shards:
            raise ValueError(f"shard is {self.shard}; accepted: 0 to {self.shards - 1}")

    @property
    def label(self) -> str:
        return ("mean" if self.mean else "per-token") + "-smoothed" * bool(self.label_smoothing)
