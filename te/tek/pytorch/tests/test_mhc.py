"""The mHC functions against autograd through plain FP64 torch."""

import pytest
import torch

from tek.pytorch.tests.support import randn
from tek.pytorch.triton import mhc
from tek_kernels import host

S, B, C = 5, 3, 24


def leaves(device, dtype=torch.float32, s=S):
    shapes = {"x": (s, B, C, 4), "phi": (24, 4 * C), "alpha": (3,), "beta": (1, 24), "weight": (4 * C,), "bias": (C,)}
    made = {key: randn(*shape, device=device, seed=i, dtype=dtype) for i, (key, shape) in enumerate(shapes.items())}
    return {key: (x / 8 if key == "phi" else x).requires_grad_() for key, x in made.items()}


def model(x, phi, alpha, beta, weight, bias):
    h = torch.nn.functional.rms_norm(x.flatten(2), (4 * C,), weight, 2.0**-23) @ phi.T
    pre, post, res = (
        a * z + b for a, z, b in zip(alpha, h.split((4, 4, 16), -1), beta[0].split((4, 4, 16)), strict=True)
    )
    res = res.unflatten(-1, (4, 4))
    for _ in range(20):
        res = res.log_softmax(-1).log_softmax(-2)
    branch = (x @ pre.sigmoid()[..., None]).tanh() + bias[:, None]
    return branch * 2 * post.sigmoid()[..., None, :] + x @ res.exp()


def fused(x, phi, alpha, beta, weight, bias, buffer=None):
    out, post, res = mhc.mhc_generate_mix_and_aggregate(x, phi, alpha, beta, weight, False, buffer)
    return mhc.mhc_fused_expand_combine(out.tanh(), bias, post, x, res, 4, False, buffer)


def stepwise(x, phi, alpha, beta, weight, bias, buffer=None):
    h, ms = mhc.mhc_fused_projection(x.reshape(-1, 4 * C), phi, False, weight, buffer)
    pre, post, res = mhc.mhc_fused_scale(h, alpha, beta, ms, 4)
    res = mhc.mhc_fused_sinkhorn(res.view(len(x), B, 4, 4))
    out = mhc.mhc_fused_aggregate(x, pre.view(len(x), B, 4), 4, False, buffer)
    return mhc.mhc_fused_expand_combine(out.tanh(), bias, post.view(len(x), B, 4), x, res, 4, False, buffer)


def passes(function, given, **options):
    y = function(**given, **options)
    return y, *torch.autograd.grad(y, list(given.values()), randn(*y.shape, device=y.device, seed=9).to(y.dtype))


def expect_model(got, given, allowed):
    want = passes(model, {key: x.detach().double().requires_grad_() for key, x in given.items()})
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape and (a - b).norm() <= allowed * b.norm()


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize("function", [fused, stepwise])
def test_a_block_and_its_gradients(device, function, buffered):
    given = leaves(device)
    buffer = torch.full_like(given["x"], torch.nan) if buffered else None
    expect_model(passes(function, given, buffer=buffer), given, 2e-5)


def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    given = leaves("cpu", s=1)
    with host.interpreter():
        expect_model(passes(fused, given), given, 2e-5)


@pytest.mark.claim("te-2.19", 2978)
def test_the_projection_of_bf16_is_fp32_and_padded(device):
    given = leaves(device, torch.bfloat16)
    h, ms = mhc.mhc_fused_projection(given["x"].view(S * B, -1), given["phi"])
    assert (h.dtype, h.shape, ms.dtype, ms.shape) == (torch.float32, (S * B, 32), torch.float32, (S * B,))
    assert not h[:, 24:].any()
    torch.testing.assert_close(h[:, :24], given["x"].view(S * B, -1).float() @ given["phi"].float().T)


def test_strides_and_no_tokens(device):
    given = leaves(device)
    strided = given | {"x": given["x"].detach().transpose(0, 3).contiguous().transpose(0, 3).requires_grad_()}
    assert all(map(torch.equal, passes(fused, strided), passes(fused, given)))
    y, dx, *others = passes(fused, leaves(device, s=0))
    assert y.shape == dx.shape == (0, B, C, 4) and not any(grad.any() for grad in others)


def test_a_nan_spoils_its_own_token(device):
    given = {key: x.detach() for key, x in leaves(device).items()}
    given["x"][2, 1, 3, 0] = torch.nan
    assert fused(**given).isnan().any((2, 3)).nonzero().tolist() == [[2, 1]]


@pytest.mark.parametrize("function", [fused, pytest.param(stepwise, marks=pytest.mark.full)])
def test_under_torch_compile(device, function):
    given = leaves(device)
    expect_model(passes(torch.compile(function, backend="aot_eager", fullgraph=True), given), given, 2e-5)


@pytest.mark.full
def test_a_buffer_under_torch_compile_and_recompute(device):
    given = leaves(device)
    buffer = torch.empty_like(given["x"])
    expect_model(passes(torch.compile(fused, backend="aot_eager"), given, buffer=buffer), given, 2e-5)

    def recomputed(**inputs):
        return torch.utils.checkpoint.checkpoint(fused, *inputs.values(), use_reentrant=False)

    expect_model(passes(recomputed, given, buffer=buffer), given, 2e-5)


@pytest.mark.gpu
def test_in_a_cuda_graph(device):
    given = leaves(device)
    graphed = torch.cuda.make_graphed_callables(
        fused, tuple(x.detach().clone().requires_grad_() for x in given.values())
    )
    expect_model(passes(lambda **inputs: graphed(*inputs.values()), given), given, 2e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda t: mhc.mhc_fused_sinkhorn(t(2, 3, 3, 3), 3), "n is 3; accepted: 4"),
        (lambda t: mhc.mhc_fused_sinkhorn(t(2, 16)), r"H_res has shape \(2, 16\); accepted: \[..., 4, 4\]"),
        (lambda t: mhc.mhc_fused_sinkhorn(t(2, 4, 4), iters=-1), "iters is -1"),
        (lambda t: mhc.mhc_fused_projection(t(2, 8), t(8, 24)), r"phi has shape \(8, 24\); accepted: \(24, 8\)"),
        (lambda t: mhc.mhc_fused_aggregate(t(2, 3, 8, 4), t(3, 2, 4), 4), r"H_pre has shape .*accepted: \(2, 3, 4\)"),
        (lambda t: mhc.mhc_fused_aggregate(t(2, 8, 4).double(), t(2, 4), 4), "x has type torch.float64"),
        (lambda t: mhc.mhc_fused_aggregate(t(2, 8, 4), t(2, 4), 4, True, t(2, 8)), "fused_grad_x_acc_buffer is"),
    ],
)
def test_bad_arguments_are_named(device, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(lambda *shape: torch.ones(shape, device=device))
