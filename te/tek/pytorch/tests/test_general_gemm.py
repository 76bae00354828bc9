"""`cpp_extensions.general_gemm`."""

import pytest
import torch
from torch.nn import functional

from tek.pytorch.cpp_extensions import general_gemm
from tek.pytorch.tests.support import assert_same, randn
from tek.pytorch.tests.test_custom_recipes import QUANTIZERS, _seen_by_gemms


@pytest.mark.parametrize("name", [None, *QUANTIZERS])
def test_the_layouts_are_a_linear_layers_gemms(device, name):
    tensors = [randn(*shape, device=device, seed=sum(shape)) for shape in ((2, 20, 48), (80, 48), (2, 20, 80))]
    x, weight, grad = (QUANTIZERS[name]()(tensor) if name else tensor for tensor in tensors)
    (x_row, x_col), (w_row, w_col), (g_row, g_col) = (_seen_by_gemms(QUANTIZERS[name or "plain"](), t) for t in tensors)
    for a, b, layout, want in (
        (weight, x, "TN", x_row @ w_row.T),
        (weight, grad, "NN", g_row @ w_col),
        (x, grad, "NT", g_col.flatten(0, 1).T @ x_col.flatten(0, 1)),
    ):
        out, *rest = general_gemm(a, b, torch.float32, layout=layout, use_split_accumulator=True)
        assert (out.shape, out.dtype, rest) == (want.shape, torch.float32, [None] * 3)
        assert (out - want).norm() <= 2**-10 * want.norm()


def test_epilogues(device):
    x, weight, bias, old = (
        randn(*shape, device=device, seed=len(shape) + shape[0], dtype=torch.float32)
        for shape in ((8, 16), (24, 16), (24,), (8, 24))
    )
    product, close = functional.linear(x, weight, bias).requires_grad_(), torch.testing.assert_close
    activated = functional.gelu(product, approximate="tanh")
    close(general_gemm(weight, x, bias=bias, gelu=True), (activated, None, product, None))
    slope = torch.autograd.grad(activated, product, x @ weight.T)[0]
    close(general_gemm(weight, x, gelu=True, gelu_in=product, grad=True)[0], slope)
    close(general_gemm(x, old, layout="NT", bias=bias, grad=True)[:2], (old.T @ x, old.sum(0)))
    out = old.clone()
    assert general_gemm(weight, x, alpha=2, beta=3, accumulate=True, out=out)[0] is out
    close(out, 2 * x @ weight.T + 3 * old)
    quantizer = QUANTIZERS["mxfp8"]()
    found = general_gemm(weight, x, quantization_params=quantizer)[0]
    assert_same(found._rowwise_data, quantizer(general_gemm(weight, x)[0])._rowwise_data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "TT"}, "layout is 'TT'"),
        ({"layout": "NN"}, r"A is \(24, 16\)"),
        ({"accumulate": True}, "out is None"),
        ({"beta": 1}, "beta is 1"),
        ({"bias": torch.ones(3)}, r"bias is \(3,\)"),
    ],
)
def test_a_wrong_argument_is_named(device, options, message):
    with pytest.raises(ValueError, match=f"{message}.*accepted"):
        general_gemm(randn(24, 16, device=device), randn(8, 16, device=device), **options)
