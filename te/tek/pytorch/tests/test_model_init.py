"""`quantized_model_init`: weights that are stored quantized."""

import copy
import functools
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch.custom_recipes.quantizer_factories import delayed_scaling_factory, high_precision_factory
from tek.pytorch.model_init import fp8_model_init, quantized_model_init
from tek.pytorch.tensor import HybridQuantizer, utils
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, results, step
from tek.pytorch.tests.test_custom_recipes import E4M3, MODULES, _Own, batches


def _hybrid_factory(role):
    return HybridQuantizer(rowwise_quantizer=te.MXFP8Quantizer(E4M3), columnwise_quantizer=te.NVFP4Quantizer())


KINDS = RECIPES | {
    "mxfp8-2d": functools.partial(recipes.MXFP8BlockScaling, enable_2d_quantization=True),
    "nvfp4-1d": functools.partial(recipes.NVFP4BlockScaling, disable_2d_quantization=True),
    "hybrid": functools.partial(recipes.CustomRecipe, _hybrid_factory),
    "requested": functools.partial(recipes.CustomRecipe, delayed_scaling_factory),
    "identity": functools.partial(recipes.CustomRecipe, high_precision_factory),
}
every_kind = pytest.mark.parametrize("recipe", [make() for make in KINDS.values()], ids=KINDS)


def build(recipe, device, make=MODULES["Linear"], seed=0, enabled=True, preserve=False, **options):
    torch.manual_seed(seed)
    with quantized_model_init(enabled, recipe, preserve):
        return make(params_dtype=torch.bfloat16, device=device, **options)


def gradients(found):
    return {name: value for name, value in found.items() if "scaling" not in name}


def held_bytes(weight):
    buffers = utils._buffers("", weight).values()
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in buffers}.values())


@every_kind
@pytest.mark.parametrize("shape", [(64, 256), (200, 72)])
def test_a_stored_weight_gives_what_quantizing_it_in_the_call_gives(device, recipe, shape):
    make = functools.partial(te.Linear, *shape)
    stored, ordinary = build(recipe, device, make), build(recipe, device, make, enabled=False)
    data = randn(37, shape[0], device=device), randn(37, shape[1], device=device, seed=1)
    assert isinstance(stored.weight, te.QuantizedTensor)
    assert isinstance(stored.weight, torch.nn.Parameter)
    assert type(stored.bias) is type(ordinary.weight) is torch.nn.Parameter
    assert_same(gradients(step(stored, recipe, *data)), gradients(step(ordinary, recipe, *data)))


@pytest.mark.parametrize("module", ["LayerNormLinear", "LayerNormMLP", "TransformerLayer"])
def test_every_module_stores_its_weights(device, recipe, module):
    options = {"fuse_qkv_params": True} if module == "TransformerLayer" else {}
    stored, ordinary = (build(recipe, device, MODULES[module], enabled=flag, **options) for flag in (True, False))
    assert all(isinstance(p, te.QuantizedTensor) == (p.dim() == 2) for p in stored.parameters())
    assert_same(*(gradients(step(model, recipe, *batches(device)[0])) for model in (stored, ordinary)))


@pytest.mark.parametrize("module", ["Linear", "LayerNormMLP", "TransformerLayer"])
@pytest.mark.parametrize("other", [None, "current", "high_precision"])
def test_another_recipe_or_none_sees_the_values(device, module, other):
    recipe, (data,) = recipes.MXFP8BlockScaling(), batches(device)
    stored, ordinary = (build(recipe, device, MODULES[module], enabled=flag) for flag in (True, False))
    ordinary.load_state_dict(stored.state_dict())
    used = RECIPES[other]() if other in RECIPES else recipes.MXFP8BlockScaling(backward_override=other)
    assert_same(*(step(m, used, *data) if other else results(m, m, *data) for m in (stored, ordinary)))


@pytest.mark.parametrize("frozen", [False, True])
def test_inference_and_frozen_weights_take_one_byte(device, recipe, frozen):
    with torch.set_grad_enabled(frozen):
        layer = build(recipe, device, functools.partial(te.Linear, 128, 128)).requires_grad_(not frozen)
        x, saved = randn(32, 128, device=device).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            y = inside(recipe, layer)(x, is_first_microbatch=True)
    assert layer.weight.get_usages() == {"rowwise": True, "columnwise": False}
    assert held_bytes(layer.weight) <= (0.6 if recipe.nvfp4() else 1.04) * 128**2
    if frozen:
        assert [x.nbytes for x in saved] == [held_bytes(layer.weight)]
        if not te.is_mxfp8_available():  # there, scales are swizzled into a copy
            assert saved[0].data_ptr() == layer.weight.get_data_tensors()[0].data_ptr()
        grad = randn(32, 128, device=device, seed=1)
        y.backward(grad)
        expected = grad.float() @ layer.weight.float()
        assert (x.grad - expected).norm() < (2**-2 if recipe.nvfp4() else 2**-3) * expected.norm()


def test_the_initial_values_are_kept_on_request(device, recipe):
    weight, ordinary = build(recipe, device, preserve=True).weight, build(recipe, device, enabled=False).weight
    assert_same(weight.get_high_precision_init_val(), ordinary.detach().cpu())
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None
    assert not hasattr(build(recipe, device).weight, "get_high_precision_init_val")


def run(model, recipe, device, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.003)
    history = []
    for index in steps:
        history.append(step(model, recipe, *batch(device, index)))
        optimizer.step()
    return history


@every_kind
def test_torchs_optimizers_train_a_stored_weight(device, recipe):
    layer, (x, _) = build(recipe, device), batch(device)
    target, losses = x @ randn(WIDTH, WIDTH, device=device, seed=5) / 8, []
    optimizer = torch.optim.AdamW(layer.parameters(), 0.03)
    for _ in range(6):
        optimizer.zero_grad()
        losses.append((inside(recipe, layer)(x) - target).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    assert isinstance(layer.weight, te.QuantizedTensor)
    assert losses[-1] < losses[0] / 2


def test_a_delayed_weight_follows_its_modules_scale(device):
    layer = build(delayed(), device, preserve=True)
    initial = layer.weight.get_high_precision_init_val().to(device)
    for model in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        step(model, delayed(), *batch(device))
        model.weight.quantize_(initial * 2)
        record = model.fp8_meta["scaling_fwd"]
        assert record.amax_history[0, 1] == 2 * initial.abs().max()
        torch.testing.assert_close(model.weight._scale_inv[0], initial.abs().max().float() / 448)
    assert len(pickle.dumps(layer.state_dict())) < 3 * WIDTH**2


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(utils.plain_state_dict(state)))


@every_kind
def test_a_resumed_or_copied_model_continues_bit_for_bit(device, recipe):
    model = build(recipe, device)
    run(model, recipe, device, range(2))
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for carry, where in ((through_torch, device), (through_safetensors, device), (through_torch, "meta")):
        twins.append(build(recipe, where, seed=1))
        twins[-1].load_state_dict(carry(model.state_dict()), assign=where == "meta")
    expected = run(model, recipe, device, range(2, 4))
    for twin in twins:
        assert isinstance(twin.weight, torch.nn.Parameter)
        assert_same(run(twin, recipe, device, range(2, 4)), expected)


def test_the_saved_form_of_version_1_loads(device):
    saved = safetensors.torch.load_file(Path(__file__).parent / "data" / "quantized_linear_v1.safetensors")
    layer = build(recipes.MXFP8BlockScaling(), device, functools.partial(te.Linear, 32, 32), seed=1)
    layer.load_state_dict(saved)
    assert_same(utils.plain_state_dict(layer.to("cpu").state_dict()), saved)


@pytest.mark.parametrize("assign", [False, True])
def test_an_ordinary_checkpoint_is_quantized_as_it_loads(device, recipe, assign):
    ordinary, stored = build(recipe, device, enabled=False), build(recipe, device, seed=1)
    step(ordinary, recipe, *batch(device))
    stored.load_state_dict(copy.deepcopy(ordinary.state_dict()), assign=assign)
    assert isinstance(stored.weight, te.QuantizedTensor)
    assert_same(*(gradients(step(model, recipe, *batch(device, 1))) for model in (stored, ordinary)))


@every_kind
def test_meta_and_moves_keep_weights_quantized(device, recipe):
    expected = step(build(recipe, device), recipe, *batch(device))
    deferred = build(recipe, "meta").to_empty(device=device)
    torch.manual_seed(0)
    deferred.reset_parameters()
    moved = build(recipe, device).cpu().float()
    assert (moved.weight.dtype, moved.weight.device.type) == (torch.float32, "cpu")
    moved.to(device, torch.bfloat16)
    for layer in (deferred, moved):
        assert isinstance(layer.weight, te.QuantizedTensor)
        assert_same(step(layer, recipe, *batch(device)), expected)


def test_a_tied_weight_stays_tied(device):
    layer, table = build(delayed(), device), torch.nn.Embedding(WIDTH, WIDTH, device=device)
    layer.weight = table.weight
    layer.to(torch.bfloat16).load_state_dict(layer.state_dict())
    layer.reset_parameters()
    assert layer.weight is table.weight


def test_the_context_nests_and_checks_its_arguments(device):
    with pytest.warns(DeprecationWarning, match="quantized_model_init"), fp8_model_init():
        assert not build(None, device, enabled=False).primary_weights_in_fp8
        assert te.Linear(16, 16, device=device).primary_weights_in_fp8
    assert not te.Linear(16, 16, device=device).primary_weights_in_fp8
    with pytest.raises(TypeError, match=r"enabled is Delayed.*accepted"), quantized_model_init(delayed()):
        pytest.fail("it was entered")
    with pytest.raises(TypeError, match="qfactory gave a _Own for a weight; accepted"):
        build(recipes.CustomRecipe(lambda role: _Own()), device)


def test_masters_are_written_into_a_callers_buffer(device, recipe):
    stored, ordinary = build(recipe, device), build(recipe, device, enabled=False)
    buffer = torch.zeros_like(stored.weight.get_data_tensors()[0]).flatten()
    utils.replace_raw_data(stored.weight, buffer)
    before, master = buffer.clone(), randn(WIDTH**2, device=device, dtype=torch.float32)
    with pytest.raises(ValueError, match="from offset 1; accepted"):
        utils.quantize_master_weights([stored.weight], [master], [1], None)
    utils.cast_master_weights_to_fp8([stored.weight], [master], [0], None)
    utils.post_all_gather_processing([stored.weight])
    ordinary.weight.data.copy_(master.view(WIDTH, WIDTH))
    assert not torch.equal(buffer, before)
    assert_same(*(gradients(step(model, recipe, *batch(device))) for model in (stored, ordinary)))


def test_scales_are_read_and_put_back(device):
    layer = build(delayed(), device, MODULES["LayerNormMLP"], enabled=False)
    assert layer.get_fp8_meta_tensors() is None
    step(layer, delayed(), *batch(device))
    saved, quantizers = layer.get_fp8_meta_tensors(), layer.quantizers
    expected = step(layer, delayed(), *batch(device, 1))
    layer.reset_fp8_meta_tensors(saved)
    assert_same(torch.cat([quantizer.scale for quantizer in quantizers["scaling_bwd"]]), saved["scaling_bwd"][0])
    layer.adjust_amax_history_length(9)
    assert layer.fp8_meta["scaling_fwd"].amax_history.shape == (9, 6)
    assert_same(step(layer, delayed(), *batch(device, 1)), expected)


@pytest.mark.parametrize(("saved", "loaded"), [("mxfp8", "mxfp8-2d"), ("nvfp4-1d", "nvfp4"), ("current", "block")])
def test_a_checkpoint_in_another_format_is_quantized_again(device, saved, loaded):
    recipe, source = KINDS[loaded](), build(KINDS[saved](), device, seed=1)
    stored, ordinary = (build(recipe, device, enabled=flag) for flag in (True, False))
    expected = None
    for model, carry in ((ordinary, through_safetensors), (stored, through_safetensors), (stored, through_torch)):
        model.load_state_dict(carry(source.state_dict()))
        found = step(model, recipe, *batch(device))
        assert_same(found, expected := expected or found)


def test_fused_adam_gathers_small_steps_in_its_master(device, recipe):
    layer = build(recipe, device)
    start, optimizer = layer.weight.float(), te.optimizers.FusedAdam(layer.parameters(), 1e-4, master_weights=True)
    for _ in range(3):
        step(layer, recipe, *batch(device))
        optimizer.step()
    master = optimizer.state[layer.weight]["master_param"]
    assert isinstance(layer.weight, te.QuantizedTensor)
    assert (master - start).abs().median().item() == pytest.approx(3e-4, rel=0.05)  # the gradient barely changes
    assert (layer.weight.float() - master).norm() < 2**-3 * master.norm()


@pytest.mark.parametrize("kind", ["delayed", "mxfp8", "hybrid"])
@pytest.mark.parametrize("way", ["compile", "checkpoint"])
def test_compiled_and_recomputed_steps_equal_eager_ones(device, kind, way):
    recipe = KINDS[kind]()
    model, twin = (build(recipe, device, MODULES["LayerNormMLP"]) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    forward = compiled if way == "compile" else functools.partial(te.checkpoint, model, use_reentrant=False)
    for index in range(3):
        data = batch(device, index)
        assert_same(results(model, inside(recipe, forward), *data), results(twin, inside(recipe, twin), *data))
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), 0.003).step()


def test_a_weight_that_changes_before_its_backward_pass_is_noticed(device):
    layer = build(delayed(), device)
    y = inside(delayed(), layer)(batch(device)[0].requires_grad_())
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", ["nvfp4-1d", "hybrid"])
@pytest.mark.parametrize("form", [dict, utils.plain_state_dict])
@pytest.mark.parametrize("saved_at", [1, 2])
def test_a_weight_that_was_frozen_for_a_while_resumes_bit_for_bit(device, kind, form, saved_at):
    recipe = KINDS[kind]()
    first, second = (build(recipe, device, seed=seed) for seed in (0, 1))
    first.weight.requires_grad_(False)
    run(first, recipe, device, [0])
    first.weight.requires_grad_()
    run(first, recipe, device, range(1, saved_at))
    second.load_state_dict(form(first.state_dict()))
    found = []
    for layer in (first, second):
        torch.manual_seed(2)
        found.append(run(layer, recipe, device, range(saved_at, 4)))
    assert_same(*found)


@pytest.mark.parametrize("owner", [0, 1])
def test_a_shared_delayed_weight_resumes_bit_for_bit(device, owner):
    first, second = (torch.nn.Sequential(*(build(delayed(), device, seed=seed) for _ in "ab")) for seed in (0, 1))
    for model in (first, second):
        model[1 - owner].weight = model[owner].weight
    run(first, delayed(), device, range(2))
    second.load_state_dict(first.state_dict())
    for model in (first, second):
        run(model, delayed(), device, range(2, 5))
    assert_same(*(model[0].weight.dequantize() for model in (first, second)))
    assert_same(*([layer.get_fp8_meta_tensors() for layer in model] for model in (first, second)))


def test_a_weight_handed_to_another_module_follows_that_ones_scale(device):
    layer = build(delayed(), device)
    layer.weight = build(delayed(), device, seed=1).weight
    run(layer, delayed(), device, range(3))
    assert layer.weight._scale_inv < 0.1


@pytest.mark.parametrize("kind", ["current", "mxfp8", "hybrid"])
def test_a_weight_can_be_viewed_and_saved_in_inference_mode(device, kind):
    layer = build(KINDS[kind](), device)
    values = layer.weight.dequantize().detach()
    with torch.inference_mode():
        assert_same(layer.state_dict()["weight"].dequantize(), values)
        assert_same(layer.weight.T, values.T)
        assert_same(layer.weight[1], values[1])
        assert_same(layer.weight.split(8)[1], values[8:16])


@pytest.mark.parametrize("kind", ["ops", "shared"])
def test_a_weight_that_several_modules_hold_compiles(device, kind):
    def make(params_dtype, device):
        if kind == "ops":
            return te.ops.Sequential(te.ops.Linear(WIDTH, WIDTH, dtype=params_dtype, device=device), te.ops.GELU())
        layer = te.Linear(WIDTH, WIDTH, params_dtype=params_dtype, device=device)
        return torch.nn.Sequential(torch.nn.Sequential(layer), torch.nn.Sequential(layer))

    recipe, data = KINDS["current"](), batch(device)
    model, twin = (build(recipe, device, make) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(results(model, inside(recipe, compiled), *data), results(twin, inside(recipe, twin), *data))


def test_a_compiled_frozen_layer_records_nothing_until_it_is_thawed(device):
    recipe, (x, _) = KINDS["mxfp8"](), batch(device)
    layer = build(recipe, device).requires_grad_(False)
    torch.compiler.reset()
    forward = inside(recipe, torch.compile(layer, backend="aot_eager", fullgraph=True))
    assert not forward(x).requires_grad
    layer.weight.requires_grad_()
    forward(x).sum().backward()
    assert layer.weight.grad.any()
