"""The enumerations that describe an attention call."""

from enum import Enum
from typing import Any, TypeVar

_E = TypeVar("_E", bound=Enum)


class AttnBiasType(Enum):
    """Whether the bias is added before or after the scores are scaled."""

    NO_BIAS = 0
    PRE_SCALE_BIAS = 1
    POST_SCALE_BIAS = 2


class AttnMaskType(Enum):
    """The padding types read the sequence descriptor. A bottom-right diagonal ends in the last query and key."""

    NO_MASK = 0
    PADDING_MASK = 1
    CAUSAL_MASK = 2
    PADDING_CAUSAL_MASK = 3
    CAUSAL_BOTTOM_RIGHT_MASK = 4
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = 5

    def is_causal(self) -> bool:
        return "CAUSAL" in self.name

    def is_padding(self) -> bool:
        return "PADDING" in self.name

    def is_bottom_right(self) -> bool:
        return "BOTTOM_RIGHT" in self.name


class AttnSoftmaxType(Enum):
    """What the softmax's denominator gains: nothing, 1, or exp(`softmax_offset`) for each head."""

    VANILLA_SOFTMAX = 0
    OFF_BY_ONE_SOFTMAX = 1
    LEARNABLE_SOFTMAX = 2

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        return named(cls, "softmax_type", softmax_type, "_SOFTMAX")


class QKVFormat(Enum):
    """The order of the axes. THD arrays are shaped like BSHD ones, with several sequences in each row."""

    SBHD = 0
    BSHD = 1
    THD = 2


class QKVLayout(Enum):
    """The format, and whether q, k and v are one, two or three arrays. A stack's axis comes before the heads."""

    BS3HD = 0
    BSHD_BS2HD = 1
    BSHD_BSHD_BSHD = 2
    T3HD = 3
    THD_T2HD = 4
    THD_THD_THD = 5

    def get_qkv_format(self) -> QKVFormat:
        return QKVFormat.THD if self.is_thd() else QKVFormat.BSHD

    def is_qkvpacked(self) -> bool:
        return self is self.to_qkvpacked()

    def is_kvpacked(self) -> bool:
        return self is self.to_kvpacked()

    def is_separate(self) -> bool:
        return self is self.to_separate()

    def is_thd(self) -> bool:
        return self.name.startswith("T")

    def to_qkvpacked(self) -> "QKVLayout":
        return QKVLayout.T3HD if self.is_thd() else QKVLayout.BS3HD

    def to_kvpacked(self) -> "QKVLayout":
        return QKVLayout.THD_T2HD if self.is_thd() else QKVLayout.BSHD_BS2HD

    def to_separate(self) -> "QKVLayout":
        return QKVLayout.THD_THD_THD if self.is_thd() else QKVLayout.BSHD_BSHD_BSHD


class CPStrategy(Enum):
    """How context parallelism exchanges keys and values."""

    DEFAULT = 0
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(Enum):
    """How tokens are dealt to context-parallel ranks, so that a causal mask leaves each the same work."""

    DualChunkSwap = 0
    Striped = 1


def member(kind: type[_E], argument: str, value: Any) -> _E:
    if not isinstance(value, kind):
        raise TypeError(f"{argument} is {value!r}; accepted: {', '.join(map(str, kind))}")
    return value


def named(kind: type[_E], argument: str, value: Any, suffix: str = "") -> _E:
    """A member, or its name in either case, which need not have `suffix`."""
    if isinstance(value, kind):
        return value
    name = value.upper().replace("-", "_") if isinstance(value, str) else ""
    found = kind.__members__.get(name) or kind.__members__.get(name + suffix)
    if found is None:
        accepted = (repr(name.removesuffix(suffix).lower()) for name in kind.__members__)
        raise ValueError(f"{argument} is {value!r}; accepted: {', '.join(accepted)}")
    return found


_MASK_NAMES = {kind.name.lower().removesuffix("_mask"): kind for kind in AttnMaskType if kind.value}
_MASK_NAMES = {"no_mask": AttnMaskType.NO_MASK, **_MASK_NAMES}


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    """The type that a string names. "causal" and "padding" may come in either order."""
    if isinstance(attn_mask_type, AttnMaskType):
        return attn_mask_type
    name = str(attn_mask_type).replace(",", "_").replace("causal_padding", "padding_causal")
    if name not in _MASK_NAMES:
        raise ValueError(f"attn_mask_type is {attn_mask_type!r}; accepted: {', '.join(map(repr, _MASK_NAMES))}")
    return _MASK_NAMES[name]
