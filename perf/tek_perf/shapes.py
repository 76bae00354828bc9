"""The sizes and recipes that contests use. Naming the cases needs no framework."""

from typing import NamedTuple


class Layer(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    sequence: int
    batch: int

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


class Model(NamedTuple):
    """What decides which kernels a stack of layers launches."""

    layer: Layer
    dtype: str = "bfloat16"
    normalization: str = "RMSNorm"
    activation: str = "swiglu"
    layout: str = "bshd"
    bias: bool = False
    rope: bool = True
    dropout: float = 0.0
    vocabulary: int = 0


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    sequence: int
    batch: int
    #: How many earlier tokens a sliding window shows.
    window: int
    #: The sequences of a packed batch, which has as many tokens as a plain one.
    lengths: tuple[int, ...]


LAYERS = {
    "8b": Layer(4096, 14336, 32, 8, 4096, 2),
    "1b": Layer(2048, 8192, 32, 8, 2048, 4),
    "small": Layer(768, 2048, 12, 12, 1024, 4),
}
ATTENTION = Attention(32, 8, 128, 8192, 2, 1023, (8192, 4096, 2048, 1024, 600, 424))
#: (batch, sequence, heads, head size): the 16384 x 8192 matrix of the other memory-bound kernels.
ROPE = 4, 4096, 64, 128
#: (batch, sequence, vocabulary)
LOGITS = 2, 4096, 128256

_GPT2_LAYER = [(2304, 768), (2304,), (768, 768), (3072, 768), (3072,), (768, 3072), *[(768,)] * 6]
_QWEN3_LAYER = [(2048, 1024), (1024, 2048), *[(1024, 1024), (3072, 1024), (1024,), (128,)] * 2, (1024, 3072)]
#: Every parameter of GPT-2 (148 tensors) and of Qwen3-0.6B (310).
MODELS: dict[str, list[tuple[int, ...]]] = {
    "124m": [(50257, 768), (1024, 768), *_GPT2_LAYER * 12, (768,), (768,)],
    "600m": [(151936, 1024), *_QWEN3_LAYER * 28, (1024,)],
}

#: Each recipe's class, which has the same name in tek and in Transformer Engine.
RECIPES = {
    "bf16": "",
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mx": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
