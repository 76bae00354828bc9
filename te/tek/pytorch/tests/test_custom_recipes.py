"""`CustomRecipe`: its factories, hybrid and users' quantizers, and mixed formats."""

import copy
import dataclasses
import functools
import itertools

import pytest
import torch

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.common.recipe import CustomRecipe, Format
from tek.common.roles import DelayedScalingRequest, QuantizerRole
from tek.pytorch.custom_recipes import quantizer_factories as factories
from tek.pytorch.tensor import HybridQuantizer, IdentityQuantizer
from tek.pytorch.tensor.utils import is_custom
from tek.pytorch.tests.support import (
    WIDTH,
    assert_same,
    batch,
    inside,
    make_layer,
    make_model,
    randn,
    results,
    scaling_state,
    step,
    train,
)

E4M3 = te.DType.kFloat8E4M3
BUILT_IN = {
    "delayed": (factories.delayed_scaling_factory, recipes.DelayedScaling),
    "current": (factories.current_scaling_factory, recipes.Float8CurrentScaling),
    "block": (factories.float8_block_scaling_factory, recipes.Float8BlockScaling),
    "mxfp8": (factories.mxfp8_factory, recipes.MXFP8BlockScaling),
    "nvfp4": (factories.nvfp4_factory, recipes.NVFP4BlockScaling),
}
MODULES = {
    "Linear": functools.partial(te.Linear, WIDTH, WIDTH),
    "LayerNormLinear": functools.partial(te.LayerNormLinear, WIDTH, WIDTH),
    "LayerNormMLP": functools.partial(te.LayerNormMLP, WIDTH, WIDTH, activation="swiglu"),
    "TransformerLayer": functools.partial(te.TransformerLayer, WIDTH, WIDTH, 2, hidden_dropout=0, attention_dropout=0),
}
QUANTIZERS = {
    "plain": IdentityQuantizer,
    "current": lambda: te.Float8CurrentScalingQuantizer(E4M3, None),
    "block": lambda: te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=1),
    "mxfp8": lambda: te.MXFP8Quantizer(E4M3),
    "nvfp4": lambda: te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
}


def build(module, device, **options):
    torch.manual_seed(0)
    return MODULES[module](params_dtype=torch.bfloat16, device=device, **options)


def batches(device, count=1):
    return [tuple(x.view(16, 2, WIDTH) for x in batch(device, index)) for index in range(count)]


def by_tensor(**makers):
    return CustomRecipe(lambda role: makers[role.tensor_type]())


def hybrid(row, col, source="original"):
    return lambda: HybridQuantizer(rowwise_quantizer=row(), columnwise_quantizer=col(), columnwise_source=source)


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_factory_equals_its_recipe(device, name, module):
    factory, recipe = BUILT_IN[name]
    models, data = [build(module, device) for _ in range(2)], batches(device, 1 + (name == "delayed"))
    custom = train(models[0], inside(CustomRecipe(factory), models[0]), data)
    assert_same(custom, train(models[1], inside(recipe(), models[1]), data))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_factory_reaches_the_kernels_of_its_recipe(device, name):
    def kernels(recipe):
        layer = make_layer(device)
        with te.autocast(recipe=recipe):
            q = layer._quantizers(layer.weight, None)
        return [(type(caster), caster.spec) for caster in q[:3]], q[3:]

    assert kernels(CustomRecipe(BUILT_IN[name][0])) == kernels(BUILT_IN[name][1]())


@pytest.mark.parametrize("module", ["LayerNormLinear", "LayerNormMLP"])
def test_the_high_precision_factory_equals_no_autocast(device, module):
    model, (data,) = build(module, device), batches(device)
    assert_same(step(model, CustomRecipe(factories.high_precision_factory), *data), results(model, model, *data))


def test_the_factory_is_asked_once_for_each_tensor_by_name(device):
    asked = []

    def factory(role):
        asked.append(role)
        return IdentityQuantizer()

    model = build("TransformerLayer", device, name="block")
    train(model, inside(CustomRecipe(factory), model), batches(device, 2))
    names = ("self_attention.layernorm_linear_qkv", "self_attention.proj", "layernorm_mlp.fc1", "layernorm_mlp.fc2")
    kinds = ("input", "weight", "grad_output")
    assert asked == [QuantizerRole("linear", kind, f"block.{name}") for name in names for kind in kinds]


def test_layers_follow_their_own_answers(device):
    def factory(role):
        return IdentityQuantizer() if role.name == "exact" else factories.mxfp8_factory(role)

    first, second, (x, _) = make_layer(device, name="rough"), make_layer(device, name="exact"), batch(device)
    with te.autocast(recipe=CustomRecipe(factory)):
        rough, exact = first(x), second(x)
    assert_same(rough, inside(recipes.MXFP8BlockScaling(), first)(x))
    torch.testing.assert_close(exact, second(x))


def _seen_by_gemms(quantizer, x):
    """The FP64 values of the row copy and of the column copy."""
    tensor = quantizer(x.detach())
    return [tensor._dequantized(torch.float32, side).double() for side in ("row", "col")]


def _assert_products(found, layer, x, grad, makers):
    """A dequantized BF16 operand and a BF16 result are each within 2^-9, and FP8 tensor cores sum within 2^-9."""
    (x_row, x_col), (w_row, w_col), (g_row, g_col) = (
        _seen_by_gemms(make(), tensor) for make, tensor in zip(makers, (x, layer.weight, grad), strict=True)
    )
    expected = {"y": x_row @ w_row.T + layer.bias.double(), "x": g_row @ w_col, "weight": g_col.T @ x_col}
    for name, want in (expected | {"bias": grad.double().sum(0)}).items():
        assert found[name].shape == want.shape
        assert (found[name].double() - want).norm() <= 3 * 2**-9 * want.norm(), name


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(QUANTIZERS, 2)))
def test_any_two_formats_meet_in_a_gemm(device, first, second):
    makers = QUANTIZERS[first], QUANTIZERS[second], hybrid(QUANTIZERS[first], QUANTIZERS[second])
    layer, x, grad = make_layer(device, 48, 80), randn(37, 48, device=device), randn(37, 80, device=device, seed=1)
    found = step(layer, by_tensor(input=makers[0], weight=makers[1], grad_output=makers[2]), x, grad)
    _assert_products(found, layer, x, grad, makers)


@pytest.mark.claim("te-2.19", 2817)
@pytest.mark.parametrize("source", ["original", "rowwise_dequantized"])
def test_each_direction_has_its_own_format(device, source):
    mx, fp4, plain = QUANTIZERS["mxfp8"], te.NVFP4Quantizer, IdentityQuantizer
    makers = hybrid(mx, plain, source), hybrid(mx, fp4, source), hybrid(fp4, plain, source)
    layer, data = make_layer(device), batch(device)
    found = step(layer, by_tensor(input=makers[0], weight=makers[1], grad_output=makers[2]), *data)
    _assert_products(found, layer, *data, makers)
    assert_same(found["y"], step(layer, recipes.MXFP8BlockScaling(), *data)["y"])


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize(
    ("override", "source"), [("high_precision", "original"), ("dequantized", "rowwise_dequantized")]
)
def test_backward_override_equals_unquantized_column_copies(device, module, override, source):
    forward = hybrid(QUANTIZERS["mxfp8"], IdentityQuantizer, source)
    model, (data,) = build(module, device), batches(device)
    expected = step(model, by_tensor(input=forward, weight=forward, grad_output=IdentityQuantizer), *data)
    assert_same(step(model, recipes.MXFP8BlockScaling(backward_override=override), *data), expected)
    assert_same(step(model, CustomRecipe(factories.mxfp8_factory, backward_override=override), *data), expected)


@pytest.mark.parametrize("rows", [0, 1])
def test_mixed_formats_take_few_rows(device, rows):
    makers = QUANTIZERS["nvfp4"], QUANTIZERS["block"], hybrid(IdentityQuantizer, QUANTIZERS["current"])
    layer, data = make_layer(device), batch(device, rows=rows)
    found = step(layer, by_tensor(input=makers[0], weight=makers[1], grad_output=makers[2]), *data)
    _assert_products(found, layer, *data, makers)


def test_mixed_formats_accumulate_into_main_grad(device):
    recipe = by_tensor(input=QUANTIZERS["mxfp8"], weight=IdentityQuantizer, grad_output=QUANTIZERS["current"])
    fused = make_layer(device, fuse_wgrad_accumulation=True)
    fused.weight.main_grad = torch.ones_like(fused.weight, dtype=torch.float32)
    step(fused, recipe, *batch(device))
    assert_same((fused.weight.main_grad - 1).bfloat16(), step(make_layer(device), recipe, *batch(device))["weight"])


def test_mixed_formats_follow_torch_autocast(device):
    forward = hybrid(QUANTIZERS["current"], IdentityQuantizer)
    recipe = by_tensor(input=forward, weight=IdentityQuantizer, grad_output=IdentityQuantizer)
    (x, grad), wide = batch(device), make_layer(device).float()
    found = results(wide, torch.autocast(device.type, torch.bfloat16)(inside(recipe, wide)), x.float(), grad)
    expected = step(make_layer(device), recipe, x, grad)
    assert found["y"].dtype is torch.bfloat16
    torch.testing.assert_close({name: value.bfloat16() for name, value in found.items()}, expected)


def quarters(x):
    return (x * 4).round() / 4


class _Quarters(te.QuantizedTensorStorage):
    def __init__(self, x):
        self.codes = (x * 4).round().to(torch.int16)

    def dequantize(self, *, dtype=None):
        return (self.codes / 4).to(dtype or torch.float32)


class _Own(te.Quantizer):
    def __init__(self, make=_Quarters):
        super().__init__(rowwise=True, columnwise=True)
        self.make, self.calls = make, 0

    def quantize_impl(self, tensor):
        self.calls += 1
        return self.make(tensor)


@pytest.mark.parametrize("make", [_Quarters, quarters])
def test_a_users_quantizer_decides_the_values(device, make):
    quantizer, layer, (x, grad) = _Own(make), make_layer(device, bias=False), batch(device)
    found = step(layer, CustomRecipe(lambda role: quantizer), x, grad)
    x, weight, grad = (quarters(tensor.detach()).float() for tensor in (x, layer.weight, grad))
    expected = {"y": x @ weight.T, "x": grad @ weight, "weight": grad.T @ x}
    assert_same(found, {name: value.bfloat16() for name, value in expected.items()})
    assert quantizer.calls == 3
    assert [is_custom(x) for x in (quantizer, _Quarters(x), IdentityQuantizer(), x)] == [True, True, False, False]


def test_a_users_quantizer_serves_fused_layers_and_hybrids(device):
    model, (data,) = build("TransformerLayer", device), batches(device)
    expected = step(model, CustomRecipe(lambda role: _Own(quarters)), *data)
    assert_same(step(model, CustomRecipe(lambda role: hybrid(_Own, _Own)()), *data), expected)
    assert_same(hybrid(_Own, IdentityQuantizer)()(data[0]).dequantize(), quarters(data[0]))


@pytest.mark.parametrize("name", ["current", "block", "mxfp8", "nvfp4"])
def test_a_subclass_of_a_built_in_quantizer_is_called_and_keeps_its_gemm(device, name):
    calls, (factory, recipe) = [], BUILT_IN[name]

    def counting(role):
        quantizer = factory(role)

        class Counting(type(quantizer)):
            def quantize_impl(self, tensor):
                calls.append(role.tensor_type)
                return super().quantize_impl(tensor)

        quantizer.__class__ = Counting
        return quantizer

    layer, data = make_layer(device, 48, 80), (randn(37, 48, device=device), randn(37, 80, device=device, seed=1))
    assert_same(step(layer, CustomRecipe(counting), *data), step(layer, recipe(), *data))
    assert calls == ["input", "weight", "grad_output"]


def test_a_given_scale_is_read_at_each_call(device):
    scale, amax = torch.ones(1, device=device), torch.zeros(1, device=device)
    plain = IdentityQuantizer
    recipe = by_tensor(input=lambda: te.Float8Quantizer(scale, amax, E4M3), weight=plain, grad_output=plain)
    layer, (x, _) = make_layer(device), batch(device)
    before = inside(recipe, layer)(x)
    scale.fill_(1000)
    assert amax == x.abs().max()
    assert not torch.equal(inside(recipe, layer)(x), before)


def test_a_cached_weight_is_not_quantized_again(device):
    weight, layer, data = _Own(), make_layer(device), batch(device)
    recipe = by_tensor(input=IdentityQuantizer, weight=lambda: weight, grad_output=IdentityQuantizer)
    assert_same(*(step(layer, recipe, *data, is_first_microbatch=first) for first in (True, False)))
    assert weight.calls == 1


def _partly_delayed(role):
    request = DelayedScalingRequest(fp8_format=Format.E4M3, margin=1, amax_history_len=3)
    return factories.nvfp4_factory(role) if role.tensor_type == "grad_output" else request


def test_requested_state_is_saved_and_resumed(device):
    recipe, data = CustomRecipe(_partly_delayed), [batch(device, index) for index in range(4)]
    model, resumed = make_model(device), make_model(device)
    train(model, inside(recipe, model), data[:2])
    assert scaling_state(model)["0.scaling_fwd.scale"][0] == 224 / data[1][0].abs().max().float()
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_same(train(resumed, inside(recipe, resumed), data[2:]), train(model, inside(recipe, model), data[2:]))


def test_the_boundary_asks_for_its_own_quantizers(device):
    asked = []

    def factory(role):
        asked.append(role)
        return factories.current_scaling_factory(role)

    layer, (x, grad) = make_layer(device, name="a"), batch(device)
    layer.output_quantizer_role = QuantizerRole("linear", "input", "b")
    found = step(layer, CustomRecipe(factory), x, grad, fp8_output=True, fp8_grad=True)
    assert {layer.output_quantizer_role, QuantizerRole("linear", "grad_input", "a")} < set(asked)
    assert isinstance(found["y"], te.Float8Tensor)
    expected = step(layer, recipes.Float8CurrentScaling(), x, grad, fp8_output=True, fp8_grad=True)
    assert_same(*({name: x.float() for name, x in each.items()} for each in (found, expected)))


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        (lambda role: 3, TypeError, "qfactory gave 3"),
        (lambda role: None, ValueError, "qfactory gave None for .*tensor_type=input.*accepted"),
        (lambda role: DelayedScalingRequest(margin=len(role.tensor_type)), ValueError, "share one history"),
        (lambda role: _Own(lambda x: x[:1]), ValueError, r"_Own gave values of shape \(1, 64\).*accepted"),
        (lambda role: _Own(lambda x: "x"), TypeError, "_Own gave a str; accepted"),
    ],
)
def test_a_wrong_answer_is_named_and_leaves_no_scales(device, factory, error, message):
    layer = make_layer(device)
    with pytest.raises(error, match=message):
        step(layer, CustomRecipe(factory), *batch(device))
    assert not scaling_state(layer)


def test_roles_and_requests_are_checked_values():
    with pytest.raises(ValueError, match="amax_history_len is 0"):
        DelayedScalingRequest(amax_history_len=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        QuantizerRole().name = "x"
    with pytest.raises(TypeError, match=r"columnwise_quantizer is DelayedScalingRequest.*accepted"):
        hybrid(IdentityQuantizer, DelayedScalingRequest)()
    with pytest.raises(ValueError, match="accepted: distinct instances"):
        HybridQuantizer(rowwise_quantizer=(one := IdentityQuantizer()), columnwise_quantizer=one)
    with pytest.raises(ValueError, match="columnwise_source is 'x'; accepted"):
        hybrid(IdentityQuantizer, IdentityQuantizer, "x")()


def test_a_hybrid_tensor_holds_one_copy_of_each_format(device):
    x, (row, col) = randn(2, 16, WIDTH, device=device).requires_grad_(), (QUANTIZERS["mxfp8"], te.NVFP4Quantizer)
    tensor = hybrid(row, col)()(x)
    assert isinstance(tensor.rowwise_sub_storage, te.MXFP8Tensor)
    assert tensor.rowwise_sub_storage.get_usages() == {"rowwise": True, "columnwise": False}
    assert tensor.columnwise_sub_storage.get_usages() == {"rowwise": False, "columnwise": True}
    assert_same(tensor.columnwise_sub_storage._columnwise_data, col()(x)._columnwise_data)
    assert_same(torch.autograd.grad(tensor.dequantize().sum(), x)[0], torch.ones_like(x))
    tensor = tensor.detach()
    for same in (tensor.clone(), copy.deepcopy(tensor), tensor.view(32, WIDTH)):
        assert type(same) is type(tensor)
        assert_same(same.dequantize().view(x.shape), row()(x).dequantize())
    tensor.mul_(2)
    assert_same(tensor.dequantize(), 2 * row()(x).dequantize())
    tensor.update_usage(rowwise_usage=False)
    assert_same(tensor.dequantize(), _seen_by_gemms(col(), 2 * row()(x).dequantize())[1].bfloat16())


_PARTLY_PLAIN = hybrid(QUANTIZERS["current"], IdentityQuantizer)


@pytest.mark.parametrize("make", [IdentityQuantizer, _PARTLY_PLAIN, hybrid(_PARTLY_PLAIN, QUANTIZERS["mxfp8"])])
def test_new_storages_are_saved_for_backward_and_overwritten(device, make):
    quantizer, x = make(), randn(32, WIDTH, device=device)
    empty = quantizer.make_empty(x.shape, dtype=x.dtype, device=device)
    quantizer.internal = True
    storage = quantizer(x)
    expected = storage.dequantize()
    assert_same(storage.view(2, 16, -1).dequantize(), expected.view(2, 16, -1))
    saved, shells = te.prepare_for_saving(storage, x)
    assert not isinstance(storage, torch.Tensor)
    assert all(data is None for data in storage.get_data_tensors())
    assert_same(te.restore_from_saved(shells, saved)[0].dequantize(), expected)
    assert_same(empty.quantize_(x).dequantize(), expected)


def test_identity_keeps_values_or_rounds_them_to_its_type(device):
    x = randn(32, WIDTH, device=device, dtype=torch.float32)
    assert_same(IdentityQuantizer()(x).dequantize(), x)
    assert_same(IdentityQuantizer(dtype=torch.bfloat16)(x).dequantize(), x.bfloat16())
    layer, rounding = make_layer(device).float(), CustomRecipe(lambda role: IdentityQuantizer(dtype=torch.bfloat16))
    torch.testing.assert_close(inside(rounding, layer)(x), layer(x.bfloat16().float()))


def test_calibration_quantizes_nothing_and_reaches_each_kind_of_state(device):
    given = te.Float8Quantizer(torch.ones(1, device=device), torch.zeros(1, device=device), E4M3)
    custom = by_tensor(input=DelayedScalingRequest, weight=lambda: given, grad_output=IdentityQuantizer)
    layer, (x, _) = make_layer(device), batch(device)
    for recipe in (recipes.MXFP8BlockScaling(), custom):
        with te.autocast(enabled=False, calibrating=True, recipe=recipe):
            y = layer(x)
        torch.testing.assert_close(y, layer(x))
    assert given.amax == layer.weight.abs().max()
    assert layer.fp8_meta["scaling_fwd"].amax_history[:, 0].max() == x.abs().max()
