"""Flash attention on torch's views. Without a GPU the kernels run in the interpreter, which follows the strides too."""

import pytest
import torch

from tek.pytorch.attention import flash
from tek_kernels import host
from tek_kernels.attention import Attention
from tek_kernels.attention.expression import GRAD, SCORE
from tek_kernels.attention.problem import reads_in_place
from tek_kernels.hardware import why_no_triton
from tek_kernels.plan import Array

CAUSAL = Attention(window=(-1, 0))


@pytest.fixture
def kernels():
    with host.interpreter(not why_no_triton()):
        yield


def both(options, q, k, v, dout, into=None, **inputs):
    forward = flash.forward(options, q, k, v, **inputs)
    return *forward, *flash.backward(options, q, k, v, forward.out, forward.lse, dout, **inputs, **(into or {}))


def test_views_give_what_their_copies_give(device, kernels):
    qkv = torch.randn(2, 20, 2, 3, 32, device=device).bfloat16()
    dout = torch.randn(2, 2, 20, 32, device=device).bfloat16().transpose(1, 2)
    bias = torch.randn(2, 20, 21, device=device)[..., 1:].transpose(1, 2)[None, :1].expand(2, 2, 20, 20)
    views, packed = (*qkv.unbind(3), dout), torch.full_like(qkv, torch.nan)
    assert all(reads_in_place("q", Array(tuple(x.shape), "bfloat16"), x.stride(), 0) for x in views)
    got = both(CAUSAL, *views, dict(zip(("dq", "dk", "dv"), packed.unbind(3), strict=True)), bias=bias)
    want = both(CAUSAL, *(x.contiguous() for x in views), bias=bias.contiguous())
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert torch.equal(packed, torch.stack(want[3:6], 3))


def test_views_that_the_kernels_cannot_read_are_copied(device, kernels):
    def randn(*shape):
        return torch.randn(shape, device=device).bfloat16()

    views = randn(1, 9, 1, 33)[..., 1:], randn(1, 32, 1, 9).transpose(1, 3), randn(1, 1, 1, 32).expand(1, 9, 1, 32)
    dout, into = randn(1).expand(1, 9, 1, 32), {name: randn(1, 9, 1, 64)[..., ::2] for name in ("dq", "dk", "dv")}
    lengths = torch.tensor([7, 0], dtype=torch.int32, device=device)[::2]
    got = both(CAUSAL, *views, dout, into, lengths_kv=lengths)
    torch.testing.assert_close(got, both(CAUSAL, *(x.clone() for x in views), dout.clone(), lengths_kv=lengths.clone()))
    assert got[3] is into["dq"]


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
@pytest.mark.parametrize("interpreted", [False, not why_no_triton()])
def test_nothing_to_attend_to(device, shape, interpreted):
    batch, rows, columns = shape
    q, k = (torch.randn(batch, length, 2, 32, device=device).bfloat16() for length in (rows, columns))
    with host.interpreter(interpreted):
        out, lse, top, dq, dk, dv, *_ = both(Attention(window=(-1, 0), max_logit=True), q, k, k, q)
    assert (out.shape, dq.shape, dk.shape, top.shape) == (q.shape, q.shape, k.shape, (2,))
    assert not any(x.any() for x in (out, dq, dk, dv)) and all((x == -torch.inf).all() for x in (lse, top))


@pytest.mark.parametrize("tokens, offsets", [(0, [0, 0]), (3, [0])])
@pytest.mark.parametrize("interpreted", [False, not why_no_triton()])
def test_no_packed_tokens(device, tokens, offsets, interpreted):
    q, cu = torch.randn(tokens, 1, 32, device=device).bfloat16(), torch.tensor(offsets, device=device).int()
    with host.interpreter(interpreted):
        out, _, _, *gradients = both(Attention("thd", "thd"), q, q, q, q, cu_seqlens_q=cu, cu_seqlens_kv=cu)
    assert all(x.shape == q.shape and not x.any() for x in (out, *gradients[:3]))


def test_the_sums_that_the_op_leaves_match_autograd(device):
    q, k, v, dout = torch.randn(4, 2, 6, 3, 8, device=device)
    bias, sink = (torch.randn(size, device=device, requires_grad=True) for size in ((1, 1, 1, 6), 3))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.5 + bias
    p = torch.cat([scores, sink[:, None, None].expand(2, 3, 6, 1)], 3).softmax(3)[..., :6]
    want = torch.autograd.grad(torch.einsum("bhqk,bkhd->bqhd", p, v), (bias, sink), dout)
    got = both(Attention(scale=0.5, bias_grad=True, max_logit=True), q, k, v, dout, bias=bias, sink=sink)
    torch.testing.assert_close((got[2], *got[6:]), (scores.amax((0, 2, 3)), *want), rtol=1e-4, atol=1e-4)


def test_a_given_gradient_replaces_the_derivative(device):
    q, k, v, dout = torch.randn(4, 1, 6, 1, 8, device=device)
    derived, given = (both(Attention(score_mod=2 * SCORE, score_grad=x), q, k, v, dout) for x in (None, 6 * GRAD))
    torch.testing.assert_close(given[3:6], (3 * derived[3], 3 * derived[4], derived[5]))


def test_a_tensor_on_another_device_is_named(device):
    q = torch.randn(1, 4, 1, 8, device=device)
    with pytest.raises(ValueError, match="sink is on meta; accepted: "):
        flash.forward(CAUSAL, q, q, q, sink=torch.zeros(1, device="meta"))


def test_a_16_bit_backward_pass_recomputes_fp8_probabilities_from_the_rounded_inputs(device):
    """Each row of probabilities sums to 1, so dv's columns sum to dout's. Large scores magnify any disagreement."""
    q, k, v = (torch.randn(3, 1, 64, 1, 32, device=device) * 4).bfloat16()
    (out, lse, _), rounded = flash.forward_rounded(Attention(fp8=True, rounded=True), q, k, v)
    dv = flash.backward(Attention(), *rounded, out, lse, torch.ones_like(out)).dv
    torch.testing.assert_close(dv.float().sum(1), torch.full_like(dv[:, 0], 64).float(), rtol=2**-7, atol=0)


def test_autocast_does_not_reach_the_reference(device):
    q = torch.randn(1, 9, 1, 8, device=device)
    with torch.autocast(device.type):
        got = flash.forward(CAUSAL, q, q, q)
    torch.testing.assert_close(got, flash.forward(CAUSAL, q, q, q), rtol=0, atol=0)
