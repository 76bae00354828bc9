"""The models give what Transformer Engine gave, and their noise gives the budgets that can be worked out by hand."""

import pytest

torch = pytest.importorskip("torch")

from tek.common.scheme import resolve  # noqa: E402
from tek_validation.parity import budgets  # noqa: E402
from tek_validation.parity.catalogue import DEFAULT_RECIPES  # noqa: E402
from tek_validation.parity.compare import relative_error  # noqa: E402
from tek_validation.parity.models import gemms  # noqa: E402
from tek_validation.parity.module_models import Model, rotate  # noqa: E402
from tek_validation.parity.noise import Exact, Noisy  # noqa: E402
from tek_validation.parity.recordings import CALLS, recorded_call  # noqa: E402

MODELLED = [name for name in CALLS if name.startswith(("layer_", "mlp_", "norm_")) and name != "layer_alibi"]


@pytest.mark.parametrize("name", MODELLED)
def test_a_model_gives_what_was_recorded(name):
    recording = recorded_call(name)
    arrays = {key: torch.tensor(x, dtype=torch.float64, requires_grad=True) for key, x in recording.arrays.items()}
    parameters = {key: arrays[f"state/{key}"] for key in recording.folder("state")}
    model = getattr(Model(recording.init, parameters, Exact()), recording.case["target"].removeprefix("pytorch."))
    result = model(arrays["arg0"], **{key: arrays[key] for key in recording.case["kwargs"]})
    outputs = result if isinstance(result, tuple) else (result,)
    outputs[0].backward(arrays["grad_out0"])
    got = {f"out{i}": y.detach() for i, y in enumerate(outputs)}
    got |= {f"grad/{key}": x.grad for key, x in (arrays | parameters).items()}
    for key, want in recording.folder("want").items():
        assert relative_error(got[key].numpy(), want, floor=1.0) < 1e-5, key


def test_a_partial_rotation_gives_what_was_recorded():
    arrays = {key: torch.tensor(x) for key, x in recorded_call("rope_partial").arrays.items()}
    got = rotate(arrays["arg0"].transpose(0, 1), arrays["arg1"], interleaved=False).transpose(0, 1)
    torch.testing.assert_close(got, arrays["want/out0"])


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_the_noise_of_one_linear_layer_is_its_closed_form(name):
    scheme, generator = resolve(DEFAULT_RECIPES[name]), torch.Generator().manual_seed(1)
    x, weight, grad = torch.randn(3, 128, 128, dtype=torch.float64, generator=generator)

    def results(arithmetic):
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = arithmetic.linear(*leaves)
        return [result.numpy() for result in (y.detach(), *torch.autograd.grad(y, leaves, grad))]

    noisy = results(Noisy("float32", scheme, 0, seed=0))
    for got, want, gemm in zip(noisy, results(Exact()), gemms(scheme).values(), strict=True):
        assert relative_error(got, want) == pytest.approx(budgets.quantized_product(gemm.a, gemm.b), rel=0.03)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_uses_over_half_of_its_bound(dtype):
    x = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    assert 0.5 < relative_error(x.to(getattr(torch, dtype)).float().numpy(), x.numpy()) / budgets.elementwise(dtype) < 1
