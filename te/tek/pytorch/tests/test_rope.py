"""RoPE's public functions. The parity suite covers the kernels' options."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from tek.pytorch.attention.rope import (
    QKVSplit,
    RotaryPositionEmbedding,
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)
from tek.pytorch.casting import Caster
from tek.pytorch.tests.support import assert_same, randn
from tek_kernels.rope import Rope
from tek_kernels.spec import QuantSpec

S, B, H, D = 10, 3, 4, 16


@pytest.fixture
def t(device):
    return randn(S, B, H, D, device=device, dtype=torch.float32)


@pytest.fixture
def freqs(device):
    return RotaryPositionEmbedding(D).to(device)(4 * S)


def by_complex_numbers(t, freqs):
    """For sbhd, and a table whose halves are equal."""
    turned = torch.complex(*t.double().chunk(2, -1)) * torch.exp(1j * freqs[: len(t), ..., : D // 2].double())
    return torch.cat((turned.real, turned.imag), -1).to(t.dtype)


def with_gradient(function, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, grad)[0]


def test_rotation_and_its_gradient(t, freqs):
    got = with_gradient(lambda x: apply_rotary_pos_emb(x, freqs), t, t.flip(0))
    torch.testing.assert_close(got, with_gradient(lambda x: by_complex_numbers(x, freqs), t, t.flip(0)))


def test_formats_agree(t, freqs, device):
    starts = torch.tensor([0, 7, 2], device=device)
    want = torch.stack([by_complex_numbers(t, freqs[start:])[:, i] for i, start in enumerate(starts)])
    bshd = t.transpose(0, 1)
    torch.testing.assert_close(apply_rotary_pos_emb(t, freqs, "sbhd", starts).transpose(0, 1), want)
    torch.testing.assert_close(apply_rotary_pos_emb(bshd, freqs, "bshd", starts), want)
    bounds = torch.arange(B + 1, device=device) * S
    packed = apply_rotary_pos_emb(bshd.flatten(0, 1), freqs, "thd", starts, cu_seqlens=bounds)
    torch.testing.assert_close(packed, want.flatten(0, 1))


def test_context_parallel_ranks_hold_chunks_of_the_whole(t, freqs):
    whole = torch.cat((t, -t))
    for rank, chunks in enumerate(([0, 3], [1, 2])):
        shard, want = (
            x.unflatten(0, (4, -1))[chunks].flatten(0, 1) for x in (whole, apply_rotary_pos_emb(whole, freqs))
        )
        assert_same(apply_rotary_pos_emb(shard, freqs, cp_size=2, cp_rank=rank), want)


def test_strided_misaligned_and_expanded_tensors(t, freqs):
    def misaligned(x):
        return torch.cat((x.new_zeros(1), x.flatten()))[1:].view(x.shape)

    grad = t[:1].expand_as(t)
    want = with_gradient(lambda x: apply_rotary_pos_emb(x, freqs), t, grad.contiguous())
    for change in (misaligned, lambda x: torch.cat((x, x), -1)[..., :D]):
        table = change(freqs)
        assert_same(with_gradient(lambda x, table=table: apply_rotary_pos_emb(x, table), change(t), grad), want)


def test_fused_split_equals_its_steps(freqs, device):
    sizes, qkv = [2 * D, D, 8], randn(S, B, 2, 3 * D + 8, device=device, dtype=torch.float32).requires_grad_()
    got = apply_fused_qkv_rotary_pos_emb(qkv, freqs, freqs[5:], sizes)
    q, k, v = qkv.split(sizes, -1)
    want = by_complex_numbers(q.reshape(S, B, H, D), freqs), by_complex_numbers(k, freqs[5:]), v
    torch.testing.assert_close(got, want)
    assert all(x.is_contiguous() for x in got)
    for used in (3, 1):  # with k and v unused, their gradients are zeros
        grads = [x.detach().flip(0) for x in want[:used]]
        torch.testing.assert_close(*(torch.autograd.grad(y[:used], qkv, grads, retain_graph=True) for y in (got, want)))


def test_merge_undoes_an_unrotated_split(device):
    qkv, splitter = randn(S, B, (H + 4) * D, device=device), QKVSplit(Rope(H, D, 2))
    parts = splitter.split(qkv)
    assert_same(parts, list(qkv.view(S, B, -1, D).split([H, 2, 2], 2)))
    assert_same(splitter.merge(*parts), qkv)


def test_a_caster_takes_the_merge_as_its_source(freqs, device):
    splitter, caster = QKVSplit(Rope(H, D, 2), freqs, freqs), Caster(QuantSpec("current", "e5m2"), device)
    grads = [randn(S, B, heads, D, device=device, seed=seed) for seed, heads in enumerate((H, 2, 2))]
    shape = S * B, (H + 4) * D
    (got,) = caster.produce(*splitter.source(*grads), True, False, False, None)
    (want,) = caster.cast(splitter.merge(*grads), *shape, True, False, None)
    assert_same(*(caster.restore(copy, *shape, torch.float32) for copy in (got, want)))


def test_learned_angles_and_second_derivatives(t, freqs):
    def derivatives(function):
        x, half = t.clone().requires_grad_(), freqs[..., : D // 2].clone().requires_grad_()
        learned = torch.autograd.grad(function(x, torch.cat((half, half), -1)), (x, half), t.flip(0))
        (first,) = torch.autograd.grad(function(x, freqs).sin().sum(), x, create_graph=True)
        return learned, torch.autograd.grad(first, x, t.flip(1))

    torch.testing.assert_close(derivatives(apply_rotary_pos_emb), derivatives(by_complex_numbers))


def test_a_table_changed_before_backward_is_noticed(t, freqs):
    y = apply_rotary_pos_emb(t.requires_grad_(), freqs)
    freqs += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_under_torch_compile(t, freqs):
    compiled = torch.compile(lambda x: apply_rotary_pos_emb(x * 2, freqs) + 1, backend="eager")
    assert_same(compiled(t), apply_rotary_pos_emb(t * 2, freqs) + 1)


@pytest.mark.parametrize(
    "options, length, offset, step",
    [
        ({}, 6, 3, 1),
        ({"seq_len_interpolation_factor": 2}, 6, 0, 1),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}, 6, 3, 1 / 2),
        ({"seq_len_interpolation_factor": 2, "pretrained_max_position_embeddings": 4}, 12, 0, 1 / 3),
    ],
)
def test_table(options, length, offset, step):
    angles = torch.outer((torch.arange(length) + offset) * step, torch.tensor([1, 0.1]))
    for interleaved, order in ((False, [0, 1, 0, 1]), (True, [0, 0, 1, 1])):
        module = RotaryPositionEmbedding(8, 0.5, rotary_base=100.0, interleaved=interleaved, **options)
        with torch.autocast(module.inv_freq.device.type, torch.bfloat16):
            torch.testing.assert_close(module(length, offset).cpu(), angles[:, None, None, order])
        assert list(module.state_dict()) == ["inv_freq"]


def test_casting_a_model_leaves_the_angles_exact():
    model = torch.nn.Sequential(RotaryPositionEmbedding(64))
    before = model(8192)
    assert_same(model.bfloat16()(8192), before)
    assert model.to("meta", torch.float16)(8).is_meta


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t, f: {"t": t[0]}, r"t has shape \(3, 4, 16\)"),
        (lambda t, f: {"t": t.double()}, "has type float64"),
        (lambda t, f: {"freqs": f[:, 0, 0]}, r"freqs has shape \(40, 16\)"),
        (lambda t, f: {"freqs": f[:9]}, r"freqs is float32\[9, 16\].*at least 10"),
        (lambda t, f: {"freqs": f[..., :3]}, "freqs is .*an even width"),
        (lambda t, f: {"t": t[..., :8]}, "freqs is .*up to 8"),
        (lambda t, f: {"freqs": None}, "freqs is a NoneType"),
        (lambda t, f: {"freqs": TwoTensor(f, f)}, "freqs is a TwoTensor, which has no memory"),
        (lambda t, f: {"freqs": f.to("meta")}, "freqs is on meta"),
        (lambda t, f: {"tensor_format": "bhsd"}, "tensor_format is 'bhsd'"),
        (lambda t, f: {"t": t[0], "tensor_format": "thd"}, "cu_seqlens is nothing"),
        (lambda t, f: {"start_positions": t.new_zeros(2).int()}, r"start_positions is int32\[2\]"),
        (lambda t, f: {"start_positions": t.new_zeros(3)}, "start_positions is a tensor of torch.float32"),
        (lambda t, f: {"cp_size": 2, "cp_rank": 2}, "cp_rank is 2"),
        (lambda t, f: {"t": t[:9], "cp_size": 2}, "sequence length is 9"),
        (lambda t, f: {"cp_size": 5}, "at least 50 positions"),
    ],
)
def test_bad_arguments(t, freqs, change, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        apply_rotary_pos_emb(**{"t": t, "freqs": freqs} | change(t, freqs))
    assert "accepted" in str(error.value)


@pytest.mark.parametrize("sizes", [[8, 4], [8, 4, 2], [6, 4, 6], [16, 0, 0]])
def test_bad_split(t, freqs, sizes):
    with pytest.raises(ValueError, match="qkv_split_arg_list is .*accepted"):
        apply_fused_qkv_rotary_pos_emb(t, freqs, freqs, sizes)
