"""Debugging beside the rest of the runtime."""

import copy
import functools

import pytest
import torch

import tek.pytorch as te
from tek.common.recipe import CustomRecipe
from tek.debug import compare
from tek.pytorch.constants import DType
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, inside, make_layer, step, train

OPERANDS = ["activation", "weight", "gradient"]
LOGS = {
    "LogTensorStats": {"tensors": [*OPERANDS, "output", "dgrad", "wgrad"], "stats": ["l1_norm"]},
    "LogFp8TensorStats": {"tensors": OPERANDS, "stats": ["mse", "mse_columnwise", "scale_inv_max"]},
}
pytestmark = pytest.mark.filterwarnings("ignore::tek.debug.pytorch.statistics.SkippedWarning")


def mlp(device):
    linear = functools.partial(te.ops.Linear, WIDTH, WIDTH, device=device, dtype=torch.bfloat16)
    return te.ops.Sequential(
        te.ops.RMSNorm(WIDTH, device=device, dtype=torch.bfloat16), linear(), te.ops.GELU(), linear()
    )


def logged_training(session, model, forward, device):
    session.start(**LOGS)
    return train(model, forward, [batch(device, index) for index in range(2)]), session.step()


@pytest.mark.parametrize("how", ["compiled", "reentrant", "recomputed"])
def test_a_compiled_or_recomputed_run_logs_what_an_eager_one_does(session, device, how):
    model, recipe = (
        torch.nn.Sequential(make_layer(device), te.LayerNormMLP(WIDTH, WIDTH, device=device)),
        RECIPES["delayed"](),
    )
    twin = copy.deepcopy(model.bfloat16())
    expected = logged_training(session, twin, inside(recipe, twin), device)
    if how == "compiled":
        torch.compiler.reset()
        forward = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        forward = functools.partial(te.checkpoint, model, use_reentrant=how == "reentrant")
    results, logged = logged_training(session, model, inside(recipe, forward), device)
    assert_same(results, expected[0])
    assert logged == pytest.approx(expected[1]) and len(logged) == 3 * 15


def test_fused_ops_are_logged_and_compared(session, device):
    model, recipe = mlp(device), RECIPES["current"]()
    expected = step(model, recipe, *batch(device))
    session.start(**LOGS)
    assert_same(step(model, recipe, *batch(device)), expected)
    assert len(session.step()) == 2 * 15
    model[3].weight.data[0, 0] = 1e6
    first, _ = compare(model, batch(device)[0], "current").layers
    assert first.name.startswith("3") and first.errors["current"] > 0.5


class Coarse(te.Quantizer):
    def __init__(self):
        super().__init__(rowwise=True, columnwise=True)

    def quantize_impl(self, tensor):
        return tensor.round()


def factory(role):
    if role.tensor_type == "weight":
        return te.HybridQuantizer(
            rowwise_quantizer=te.MXFP8Quantizer(DType.kFloat8E4M3), columnwise_quantizer=te.IdentityQuantizer()
        )
    return Coarse() if role.tensor_type == "input" else te.IdentityQuantizer()


def test_a_custom_recipe_is_logged_for_the_copies_that_it_quantizes(session, device):
    layer, recipe, (x, grad) = make_layer(device, name="l"), CustomRecipe(factory), batch(device)
    expected = step(layer, recipe, x, grad)
    session.start(LogFp8TensorStats=LOGS["LogFp8TensorStats"])
    assert_same(step(layer, recipe, x, grad), expected)
    logged = session.step()
    assert list(logged) == ["l_activation_mse", "l_activation_mse_columnwise", "l_weight_mse", "l_weight_scale_inv_max"]
    assert logged["l_activation_mse"] == pytest.approx((x.round() - x).float().square().mean().item())
    assert 0.2 < compare(layer, x, recipe).output["CustomRecipe"] < 0.4  # rounding to integers: √(1/12)


def test_calibration_goes_on_while_a_layer_is_watched(session, device):
    session.start(**LOGS)
    layer, (x, _) = make_layer(device, name="l"), batch(device)
    with te.autocast(False, calibrating=True, recipe=RECIPES["delayed"]()):
        layer(x)
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 0].max() == x.abs().max()
    assert list(session.step()) == [f"l_{name}_l1_norm" for name in ("activation", "weight", "output")]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_compared_as_its_eager_self(device, in_place):
    model, x = torch.nn.Sequential(make_layer(device), torch.nn.Linear(WIDTH, WIDTH, device=device)), batch(device)[0]
    expected = compare(model, x, "current")
    compiled = model.compile(backend="aot_eager") or model if in_place else torch.compile(model, backend="aot_eager")
    found = compare(compiled, x, "current")
    assert found.output == expected.output and [one.errors for one in found.layers] == [
        one.errors for one in expected.layers
    ]
