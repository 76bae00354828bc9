"""The fused query projection of latent attention, against tek's separate layers and against FP64."""

import pytest
import torch

import tek.pytorch as te
from tek.common.recipe import MXFP8BlockScaling
from tek.pytorch.attention import FusedMLAQUpProjFunction, FusedMLAQUpProjRopeQuant
from tek.pytorch.attention.dot_product_attention.utils import mxfp8_quantize_only, mxfp8_transpose_swizzle
from tek.pytorch.tests.support import randn

S, B, HEADS, RANK, PLAIN, ROTARY = 32, 2, 2, 64, 128, 64
WIDTH = PLAIN + ROTARY
#: The RMS error of one cast to E4M3.
CAST = 2**-3 / 12**0.5
mxfp8 = te.MXFP8Quantizer(te.DType.kFloat8E4M3)


def make(device, quantized, normalization="RMSNorm", **options):
    with te.quantized_model_init(quantized, recipe=MXFP8BlockScaling()):
        options |= {"normalization": normalization, "params_dtype": torch.bfloat16, "device": device}
        layer = te.LayerNormLinear(RANK, HEADS * WIDTH, bias=False, zero_centered_gamma=True, **options)
    layer.layer_norm_weight.data = randn(RANK, device=device, seed=1) / 4
    angles = randn(S + 3, 1, 1, ROTARY, device=device, seed=2)
    return layer, randn(S, B, RANK, device=device).requires_grad_(), 1.2 * angles.cos(), 1.2 * angles.sin()


def query(layer, x, cos, sin, **changed):
    rest = {"store": layer.wgrad_store, "fused": layer.fuse_wgrad_accumulation, "nh": HEADS, "width": WIDTH}
    rest |= {"plain": PLAIN, "rotary": ROTARY, "s": len(x), "b": B, "group": None, "parallel": False, "eps": layer.eps}
    rest |= {"normalization": layer.normalization, "zero_centered": True} | changed
    return FusedMLAQUpProjFunction.apply(x, layer.layer_norm_weight, layer.weight, cos, sin, *rest.values())


def rotate(y, cos, sin):
    """As DeepSeek-V3 does: pairs are first sorted into halves."""
    plain, tail = y.double().view(S, B, HEADS, WIDTH).split((PLAIN, ROTARY), -1)
    a, b = tail[..., ::2], tail[..., 1::2]
    return torch.cat((plain, torch.cat((a, b), -1) * cos[:S] + torch.cat((-b, a), -1) * sin[:S]), -1)


def distance(got, want):
    return ((got.double() - want).norm() / want.double().norm()).item()


def gradients(q, layer, x):
    upstream = randn(*q.shape, device=x.device, seed=3).to(q.dtype)
    return torch.autograd.grad(q, (x, layer.layer_norm_weight, layer.weight), upstream)


@pytest.mark.claim(
    "te-2.19", 3303, differs="the GEMM is a launch of its own, and one kernel then rotates and quantizes"
)
@pytest.mark.claim(
    "te-2.19", 3330, differs="backward, one kernel rotates and casts the gradient for two ordinary GEMMs"
)
@pytest.mark.parametrize("quantized, normalization", [(False, "RMSNorm"), (True, "RMSNorm"), (False, "LayerNorm")])
def test_it_equals_the_separate_steps_and_is_near_fp64(device, quantized, normalization):
    layer, x, cos, sin = make(device, quantized, normalization)
    q = query(layer, x, cos, sin)
    got = gradients(q, layer, x)
    with te.autocast(quantized, recipe=MXFP8BlockScaling()):
        separate = rotate(layer(x), cos, sin).bfloat16()
    assert isinstance(q, te.MXFP8Tensor)
    for name in ("_rowwise_data", "_rowwise_scale_inv", "_columnwise_data", "_columnwise_scale_inv"):
        assert torch.equal(getattr(q, name), getattr(mxfp8(separate), name)), name
    assert all(distance(a, b) < 2**-8 for a, b in zip(got, gradients(separate, layer, x), strict=True))

    centred = x.double() - x.double().mean(-1, keepdim=True) * (normalization == "LayerNorm")
    normed = torch.nn.functional.rms_norm(centred, (RANK,), 1 + layer.layer_norm_weight.double(), layer.eps)
    exact = rotate(normed @ layer.weight.float().double().T, cos, sin)
    assert distance(q.dequantize(), exact) < CAST * (1 + quantized) ** 0.5
    allowed = CAST * 2**0.5 if quantized else 2**-7
    assert all(distance(a, b) < allowed for a, b in zip(got, gradients(exact, layer, x), strict=True))


@pytest.mark.claim("te-2.19", 3330)
@pytest.mark.parametrize("quantized", [False, True])
def test_the_entry_points(device, quantized):
    layer, x, cos, sin = make(device, quantized)
    grad = randn(S * B, HEADS * WIDTH, device=device)
    if not quantized:  # `Linear` may then add in another order, so the values lie on a grid where FP32 sums are exact
        for tensor, step in ((layer.weight, 2**-9), (x, 2**-5), (grad, 2**-5)):
            tensor.data.div_(step).round_().mul_(step)
    linear = te.Linear(RANK, HEADS * WIDTH, bias=False, params_dtype=torch.bfloat16, device=device)
    linear.weight = layer.weight
    with te.autocast(quantized, recipe=MXFP8BlockScaling()):
        y = linear(x)
    per_token = (table[:S].expand(S, B, 1, ROTARY).reshape(S * B, ROTARY) for table in (cos, sin))
    q, saved = FusedMLAQUpProjRopeQuant.run(x.view(S * B, RANK), layer.weight, *per_token, S, B)
    assert FusedMLAQUpProjRopeQuant.is_supported()
    assert torch.equal(q.dequantize(), mxfp8(rotate(y, cos, sin).bfloat16()).dequantize())
    got = FusedMLAQUpProjRopeQuant.backward_linear(grad, saved, layer.weight, x.dtype, None, False, None, False)
    dx, dw = torch.autograd.grad(y, (x, layer.weight), grad.view(y.shape))
    assert torch.equal(got[0], dx.view(S * B, RANK)) and torch.equal(got[1], dw)


def test_wrapping_keeps_the_values_of_both_copies(device):
    q = randn(S, B, HEADS, WIDTH, device=device)
    flat = mxfp8(q.view(S, -1))
    rows, cols = flat._rowwise_scale_inv[:S], flat._columnwise_scale_inv[: S // 32]
    made = FusedMLAQUpProjRopeQuant.wrap_mxfp8(flat._rowwise_data, rows, flat._columnwise_data, cols, *q.shape)
    assert torch.equal(made.dequantize(), mxfp8(q).dequantize())
    made.update_usage(rowwise_usage=False)
    assert distance(made.dequantize(), q) < CAST


def test_the_weight_gradient_may_be_delayed_into_main_grad(device):
    layer, x, cos, sin = make(device, False)
    want = gradients(query(layer, x, cos, sin), layer, x)[2]
    late = make(device, False, fuse_wgrad_accumulation=True, delay_wgrad_compute=True)[0]
    late.weight.data, late.weight.main_grad = layer.weight.data, torch.ones_like(want, dtype=torch.float32)
    query(late, x, cos, sin).backward(randn(S, B, HEADS, WIDTH, device=device, seed=3))
    assert (late.weight.main_grad == 1).all() and late.weight.grad is None
    late.backward_dw()
    assert distance(late.weight.main_grad - 1, want) < 2**-8


def test_attention_takes_the_queries_as_megatron_hands_them_over(device):
    layer, x, cos, sin = make(device, True)
    q = query(layer, x, cos, sin)
    k, v = mxfp8_quantize_only([(randn(*q.shape, device=device, seed=seed), mxfp8) for seed in (4, 5)], "sbhd")
    mxfp8_transpose_swizzle([q, k, v], "sbhd")
    attention = te.DotProductAttention(HEADS, WIDTH)
    out = attention(q, k, v, bf16_backward=True)
    assert torch.equal(out, attention(q.dequantize(), k.dequantize(), v.dequantize()))
    assert torch.autograd.grad(out.sum(), x)[0].any()


@pytest.mark.full
def test_under_torch_compile_and_with_no_tokens(device):
    layer, x, cos, sin = make(device, False)
    got = torch.compile(lambda x: query(layer, x * 1, cos, sin).dequantize() * 1, backend="aot_eager")(x)
    want = query(layer, x, cos, sin)
    assert torch.equal(got, want.dequantize())
    assert all(map(torch.equal, gradients(got, layer, x), gradients(want, layer, x)))
    assert not gradients(query(layer, x[:0], cos, sin), layer, x)[2].any()


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"nh": 3}, "nh is 3; accepted: 2"),
        ({"rotary": 32}, "qk_pos_emb_head_dim is 32; accepted: 64"),
        ({"width": 128}, "q_head_dim is 128; accepted: 192"),
        ({"b": 1}, "x has shape"),
        ({"s": 64}, r"cos is .*; accepted: floats \[at least 64"),
        ({"normalization": "L2"}, "normalization is 'L2'"),
    ],
)
def test_bad_arguments_are_named(device, changed, message):
    with pytest.raises(ValueError, match=message):
        query(*make(device, False), **changed)
