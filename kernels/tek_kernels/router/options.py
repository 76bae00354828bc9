"""The options of the router and of the balance loss."""

from dataclasses import dataclass
from numbers import Integral

SCORES = "softmax", "sigmoid", "sqrtsoftplus"
#: A program holds all of a token's experts at once.
MAX_EXPERTS = 4096
#: Added to a sum of sigmoids or roots before dividing by it.
EPSILON = 1e-20


@dataclass(frozen=True)
class Router:
    topk: int
    score: str = "softmax"
    pre_softmax: bool = False  # the softmax is over all experts, not over the chosen
    groups: int = 0  # of consecutive experts, each ranked by the sum of its best topk // group_topk scores
    group_topk: int = 0  # how many groups stay eligible
    scale: float = 1.0
    dense: bool = False
    indices: bool = False

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise ValueError(f"score_function is {self.score!r}; accepted: {', '.join(SCORES)}")
        for name, value in ("topk", self.topk), ("num_groups", self.groups), ("group_topk", self.group_topk):
            if not isinstance(value, Integral):  # 2.0 equals 2, so its plan would be cached for both
                raise TypeError(f"{name} is {value!r}; accepted: an integer")

    @property
    def label(self) -> str:
        flags = ("pre_softmax", "groups", "dense", "indices")
        return "-".join([self.score, *(name for name in flags if getattr(self, name))])

    @property
    def over_all(self) -> bool:
        """Whether a score is divided by the sum over all experts, not over the chosen."""
        return self.dense or (self.pre_softmax and self.score == "softmax")

    @property
    def normalized(self) -> bool:
        return self.score == "softmax" or self.dense or self.topk > 1

    def check(self, experts: int) -> None:
        if not 1 <= self.topk <= experts:
            raise ValueError(f"topk is {self.topk}; accepted: 1 to {experts}, the number of experts")
        if not self.groups and not self.group_topk:
            return
        if self.groups < 1 or experts % self.groups:
            raise ValueError(f"num_groups is {self.groups or None}; accepted: a divisor of the {experts} experts")
        least, most = -(-self.topk * self.groups // experts), min(self.groups, self.topk)
        if not least <= self.group_topk <= most:
            raise ValueError(f"group_topk is {self.group_topk or None}; accepted: {least} to {most}")


@dataclass(frozen=True)
class Balance:
    factor: float
    tokens: int = 0  # the rows of the gradient

    label = "loss"
