"""The kernels' calls in JAX's rings, on one device that plays every rank, against FP32."""

import math
from unittest import mock

import numpy as np
import pytest

from tek.common.scheme import resolve
from tek.common.token_order import Order
from tek_kernels import host
from tek_kernels.arrays import NUMPY
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_validation.parity import budgets
from tek_validation.parity.catalogue import DEFAULT_RECIPES, NO_SLOW_FALLBACK, deterministic
from tek_validation.parity.compare import relative_error

pytestmark = [pytest.mark.full, NO_SLOW_FALLBACK]
JAX = pytest.mark.parametrize("frontend", ["jax"], indirect=True)

TOKENS, SIZE = 768, 128
#: The operands of a gradient's products are rounded four times on the way, and each block's result once more.
BUDGET = math.sqrt(6) * budgets.elementwise("bfloat16")
IDS = np.repeat(np.int32([1, 2, 0, 3, 0]), (301, 2, 9, 440, 16))[None]
#: The order, whether it is a ring, whether rows are packed, and the window.
CASES = {
    "ring-swapped": (Order(2, swapped=True), True, False, None),
    "all-gather-swapped-window": (Order(2, swapped=True), False, False, (250, 0)),
    "ring-packed-striped": (Order(3, stripe=1), True, True, (200, 0)),
    "all-gather-packed-wide-stripes": (Order(2, stripe=64), False, True, None),
}


def normal(*shape, seed=0):
    return NUMPY.astype(np.random.default_rng(seed).standard_normal(shape, np.float32), "bfloat16")


@pytest.mark.parametrize("target", ["interpreter", "pytorch"], indirect=True)
def test_a_band_for_each_sequence(target, evidence):
    """Above the diagonal, below it, around it, and empty."""
    band, tokens, size = (
        np.int32([[3, 40], [-(2**30), -9], [-1, 2**30], [1, 0]]),
        *((45, 16) if target.slow else (300, SIZE)),
    )
    given = {name: normal(4, tokens, 1, size, seed=seed) for seed, name in enumerate("qkv")} | {"band": band}
    ahead = np.arange(tokens) - np.arange(tokens)[:, None]
    hidden = (ahead < band[:, :1, None, None]) | (ahead > band[:, 1:, None, None])
    saved = {}
    for op in (ATTENTION, ATTENTION_BACKWARD):
        got = target.run(op, Attention(), **given, **saved)
        want = host.run_reference(op, Attention(), **{name: given[name] for name in "qkv"}, mask=hidden, **saved)
        saved = want | {"dout": normal(4, tokens, 1, size, seed=4)}
        for name in want.keys() - {"lse"}:
            evidence.error(name, relative_error(got[name], want[name]), BUDGET)
        assert "lse" not in want or (np.isneginf(got["lse"]) == np.isneginf(want["lse"])).all()


@JAX
@pytest.mark.parametrize("name", CASES)
def test_attention(frontend, name, evidence):
    import jax
    import jax.numpy as jnp

    from tek.jax.attention import SequenceDescriptor, fused
    from tek.jax.attention.reorder import in_rank_order, in_sequence_order
    from tek.jax.attention.settings import Context
    from tek.jax.flax import DotProductAttention

    order, ring, packed, window = CASES[name]
    layout = {"qkv_layout": "thd_thd_thd", "max_segments_per_seq": 3} if packed else {}
    module = DotProductAttention(SIZE, 2, 1, window_size=window, softmax_type="off_by_one", **layout)
    ids, behind = IDS if packed else np.ones_like(IDS), np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    seen = (ids.T == ids) & (ids != 0) & (behind >= 0) & (behind <= (window or (TOKENS,))[0])

    def ours(*qkv):
        told = SequenceDescriptor.from_segment_ids_and_pos(in_rank_order(ids, order))
        return in_sequence_order(module.apply({}, *(in_rank_order(x, order) for x in qkv), told), order)

    def model(q, k, v):
        weights = jnp.exp(jnp.einsum("bqhd,bkgd->bhqk", q, k, precision="highest") * SIZE**-0.5) * seen
        return jnp.einsum("bhqk,bkgd->bqhd", weights / (1 + weights.sum(-1, keepdims=True)), v, precision="highest")

    def passes(function, dtype):
        def both(*arrays):
            out, backward = jax.vjp(function, *arrays[:3])
            return out, *backward(arrays[3])

        arrays = [normal(1, TOKENS, heads, SIZE, seed=seed).astype(dtype) for seed, heads in enumerate((2, 1, 1, 2))]
        return map(frontend.get, jax.jit(both)(*map(frontend.put, arrays)))

    with mock.patch.object(fused, "context_of", lambda *_: Context(("ranks",), order, ring, False)):
        got = passes(ours, jnp.bfloat16)
    for key, x, y in zip(("out", "dq", "dk", "dv"), got, passes(model, jnp.float32), strict=True):
        evidence.error(key, relative_error(x, y), BUDGET)


@JAX
@pytest.mark.parametrize("recipe", ["current", "block", "mx", "nvfp4"])
def test_the_chunks_of_a_collective_gemm(frontend, recipe, evidence):
    """Each rank's part of a copy, multiplied alone, against the whole product."""
    import jax
    import jax.numpy as jnp

    from tek.jax.gemm import Gemm, copy_of, matmul
    from tek.jax.overlap import Operand
    from tek.jax.runner import run_on_tokens
    from tek_kernels.quantize import QUANTIZE, Quantize

    scheme = resolve(deterministic(DEFAULT_RECIPES[recipe]))
    gemm = Gemm(scheme.x, scheme.grad, jnp.float32)

    @jax.jit
    def both(*arrays):
        pairs = list(zip(gemm[:2], arrays, strict=True))
        copies = [copy_of(run_on_tokens(QUANTIZE, Quantize(spec, row=False), 2, {"x": x}), "col") for spec, x in pairs]
        described = [(Operand(spec, copy, 2), copy) for spec, copy in zip(gemm[:2], copies, strict=True)]
        chunks = [[own.matrix(own.chunk(copy, 2, rank, 4)) for own, copy in described] for rank in range(4)]
        return sum(matmul(gemm, *pair, (128, 256)) for pair in chunks), matmul(gemm, *copies, (128, 256))

    got, want = map(frontend.get, both(*(frontend.put(normal(2, 512, width, seed=width)) for width in (128, 256))))
    narrow = budgets.is_narrow(scheme.x, frontend.arch)
    evidence.error("product", relative_error(got, want), 2 * budgets.gemm(1024, "float32", narrow=narrow))
