"""`GroupedLinear`. The parity suite has its numbers under every recipe."""

import copy
import io
import itertools
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch import runner
from tek.pytorch.cpp_extensions import general_grouped_gemm
from tek.pytorch.packing import copy_pack, stacked_pack
from tek.pytorch.tensor import GroupedTensor, group_quantize, packed
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, results, scaling_state

SIZES, ROWS = [20, 0, 12], 32
SINGLE = {"single_grouped_weight": True, "single_grouped_bias": True}
FORMS = pytest.mark.parametrize("form", [{}, SINGLE], ids=["separate", "single"])
current = RECIPES["current"]


def make(device, groups=3, dtype=torch.bfloat16, **options):
    layer = te.GroupedLinear(groups, WIDTH, WIDTH, params_dtype=dtype, device=device, **options)
    state = {f"weight{i}": randn(WIDTH, WIDTH, device=device, seed=50 + i) / 8 for i in range(groups)}
    state |= {f"bias{i}": randn(WIDTH, device=device, seed=90 + i) for i in range(groups) if layer.use_bias}
    layer.load_state_dict(state)
    return layer


def step(layer, recipe, device, index=0, sizes=SIZES, call=None, **options):
    """The results under the names of separate parameters, whatever the layer's form."""
    torch.manual_seed(0)
    call = layer if call is None else call
    forward = inside(recipe, call) if recipe else call
    found = results(layer, lambda x: forward(x, sizes, **options), *batch(device, index))
    for stem in [stem for stem in ("weight", "bias") if found.get(stem) is not None]:
        found |= {f"{stem}{i}": own for i, own in enumerate(found.pop(stem))}
    return found


def near(actual, expected, tolerance=2**-7):
    """By default, within two roundings to BF16."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        assert (actual[name].double() - want.double()).norm() <= tolerance * want.double().norm(), name


@pytest.mark.claim("te-2.13", 2654)
@pytest.mark.parametrize("name", [None, "delayed", "block"])
def test_both_forms_start_alike_and_give_the_same(device, name):
    layers = []
    for form in ({}, SINGLE):
        torch.manual_seed(1)
        layers.append(te.GroupedLinear(3, WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device, **form))
    separate, single = layers
    assert list(separate.state_dict())[:3] == ["weight0", "bias0", "weight1"]  # as in TE, for optimizers' saved states
    assert list(single.state_dict()) == ["weight", "bias", "_extra_state"]
    assert_same(single.weight.split_into_quantized_tensors(), [getattr(separate, f"weight{i}") for i in range(3)])
    assert_same(*(step(layer, name and RECIPES[name](), device) for layer in layers))


@pytest.mark.parametrize("assign", [False, True])
def test_either_form_loads_the_other(device, assign):
    source = make(device)
    step(source, delayed(), device)
    single, separate = (
        te.GroupedLinear(3, WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device, **f) for f in (SINGLE, {})
    )
    saved = source.state_dict()
    single.load_state_dict(saved, assign=assign)
    torch.nn.Sequential(separate).load_state_dict(torch.nn.Sequential(single).state_dict(), assign=assign)
    assert "weight0" in saved
    assert_same(separate.state_dict(), saved)
    with pytest.raises(ValueError, match=r"weight has shape \(3, 64, 64\); accepted: 2 experts"):
        make(device, 2).load_state_dict(single.state_dict())


def test_make_grouped_weights(device):
    layer = make(device)
    want = step(layer, None, device)
    layer.make_grouped_weights()
    assert layer.single_grouped_weight and layer.weight.shape == (3, WIDTH, WIDTH) and layer.weight0 is None
    assert_same(step(layer, None, device), want)


@pytest.mark.parametrize("name", [None, "current"])
@pytest.mark.parametrize("sizes", [[0, ROWS, 0], [0, 0, 0], [5, 0, 7]], ids=str)
def test_lopsided_sizes_on_the_device(device, name, sizes):
    """Rows of no group hold NaN, as a buffer that was never written may."""
    layer, (x, grad), used = make(device), batch(device), sum(sizes)
    forward = inside(RECIPES[name](), layer) if name else layer
    want = results(layer, lambda x: forward(x, sizes), x[:used], grad[:used])
    x[used:] = grad[used:] = torch.nan
    got = results(layer, lambda x: forward(x, torch.tensor(sizes, dtype=torch.int32, device=device)), x, grad)
    padded = {key: torch.nn.functional.pad(want[key], (0, 0, 0, ROWS - used)) for key in ("y", "x")}
    assert_same(got, want | padded)
    assert all(bool(got[f"weight{i}"].any()) == bool(size) for i, size in enumerate(sizes))


def test_any_strides_and_leading_dimensions(device):
    layer, (x, grad) = make(device), batch(device)
    forward = inside(current(), lambda x: layer(x, SIZES))
    want = results(layer, forward, x, grad)
    layer.weight1.data = layer.weight1.data.T.contiguous().T
    got = results(layer, forward, x.T.contiguous().T.unflatten(0, (4, 8)), grad.T.contiguous().T.unflatten(0, (4, 8)))
    assert_same({key: got[key].reshape(x.shape) for key, x in want.items()}, want)


@pytest.mark.parametrize("name", [None, "current"])
def test_torch_autocast(device, name):
    recipe = name and RECIPES[name]()
    want = step(make(device), recipe, device)
    layer = make(device, dtype=torch.float32)
    got = step(layer, recipe, device, call=torch.autocast(device.type, torch.bfloat16)(layer.forward))
    assert (got["y"].dtype, got["weight0"].dtype) == (torch.bfloat16, torch.float32)
    near(got, want)


@FORMS
def test_return_bias(device, form):
    x = batch(device)[0]
    y, biases = make(device, return_bias=True, **form)(x, SIZES)
    assert_same(y, make(device, bias=False)(x, SIZES))
    assert isinstance(biases, torch.Tensor if form else list) and biases[2].requires_grad
    assert_same(biases[2], make(device).bias2)


def test_the_callers_buffers(device):
    layer, (out, dgrad) = make(device), torch.empty(2, ROWS, WIDTH, dtype=torch.bfloat16, device=device)
    got = step(layer, current(), device, out=out, dgrad_out=dgrad)
    assert_same(got, step(layer, current(), device))
    assert got["y"].data_ptr() == out.data_ptr() and not out.requires_grad
    assert_same(dgrad, got["x"])
    assert got["x"].data_ptr() != dgrad.data_ptr()  # or a second pass would overwrite what it adds to


@pytest.mark.parametrize("buffer, over", [("out", 0), ("dgrad_out", 0), ("dgrad_out", 1)])
def test_a_buffer_may_be_the_input_or_the_gradient(device, buffer, over):
    layer, given = make(device), batch(device)
    got = results(layer, lambda x: layer(x, SIZES, **{buffer: given[over]}), *given)
    assert_same(got, step(layer, None, device))


@FORMS
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("name", [None, "current"])
def test_main_grad(device, form, delay, name):
    recipe, layer = (
        name and RECIPES[name](),
        make(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=delay, **form),
    )
    weights, calls = [getattr(layer, key) for key in layer.weight_names], []
    for weight in weights:
        weight.main_grad, weight.grad_added_to_main_grad = torch.full_like(weight, 9, dtype=torch.float32), False
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(1))
    for index in range(2):
        step(layer, recipe, device, index, is_first_microbatch=not index)
    if delay:
        assert all((weight.main_grad == 9).all() for weight in weights)
        layer.backward_dw(), layer.backward_dw()
    assert len(calls) == 2 * delay and all(x.grad_added_to_main_grad and x.grad.shape == x.shape for x in weights)
    each = [step(make(device), recipe, device, index) for index in range(2)]
    mains = torch.stack([weight.main_grad for weight in weights]).view(3, WIDTH, WIDTH)
    near(dict(enumerate(mains)), {i: sum(one[f"weight{i}"].float() for one in each) for i in range(3)})


def test_main_grad_of_experts_that_are_tied_or_frozen(device):
    layer, want = make(device, fuse_wgrad_accumulation=True), step(make(device), None, device)
    layer.weight2, layer.weight0.main_grad = layer.weight0, torch.zeros(WIDTH, WIDTH, device=device)
    layer.weight1.requires_grad_(False)
    step(layer, None, device)
    near({"sum": layer.weight0.main_grad}, {"sum": want["weight0"].float() + want["weight2"].float()})


@FORMS
def test_delayed_weight_gradients(device, form):
    layer, want = make(device, delay_wgrad_compute=True, **form), step(make(device), current(), device)
    step(layer, current(), device, sizes=(splits := torch.tensor(SIZES, device=device)))
    splits.zero_()
    assert getattr(layer, layer.weight_names[0]).grad is None and layer.need_backward_dw()
    for _ in range(2):  # the second finds nothing to do
        layer.backward_dw()
        assert_same(layer.weight.grad[2] if form else layer.weight2.grad, want["weight2"])


def test_a_store_of_megatrons_gets_the_gemm(device):
    class Store(list):
        def delay_wgrad_compute(self):
            return True

        def put(self, tensors, function):
            self.append(lambda: function(*tensors))

    layer, want = make(device), step(make(device), None, device)
    layer.wgrad_store = Store()
    assert step(layer, None, device)["weight0"] is None
    layer.wgrad_store.pop()()
    assert_same(layer.weight0.grad, want["weight0"])


def test_cached_weights_keep_their_values_and_scales(device):
    layer, recipe = make(device, bias=False), delayed()
    first = step(layer, recipe, device, is_first_microbatch=True)
    with torch.no_grad():
        layer.weight0.zero_()
    near({"y": step(layer, recipe, device, is_first_microbatch=False)["y"]}, {"y": first["y"]}, 2**-4)
    assert not step(layer, recipe, device, is_first_microbatch=True)["y"][: SIZES[0]].any()


def saved_bytes(forward):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes * (x.dtype is torch.uint8)) or x, lambda x: x
    ):
        forward()
    return sum(sizes)


@pytest.mark.parametrize("name", ["delayed", "block"])
def test_frozen_weights_keep_no_copy(device, name):
    trained, frozen = make(device), make(device).requires_grad_(False)
    for index in range(2):
        want, got = (step(layer, RECIPES[name](), device, index) for layer in (trained, frozen))
        assert_same(got, {key: want[key] for key in got})
    assert saved_bytes(lambda: inside(RECIPES[name](), frozen)(batch(device)[0].requires_grad_(), SIZES)) == 0


@FORMS
@pytest.mark.parametrize("name", ["current", "block", pytest.param("delayed", marks=pytest.mark.full), "mxfp8"])
def test_quantized_weights(device, form, name):
    recipe = RECIPES[name]()
    with te.quantized_model_init(recipe=recipe):
        layer = make(device, **form)
    weight = getattr(layer, layer.weight_names[0])
    assert isinstance(weight, GroupedTensor if form else te.QuantizedTensor)
    got, want = (step(one, recipe, device) for one in (layer, make(device)))
    keys = [key for key in want if "scaling" not in key]
    near({key: got[key] for key in keys}, {key: want[key] for key in keys}, 2**-4 if name == "delayed" else 0)
    with te.quantized_model_init(recipe=recipe):
        fresh = te.GroupedLinear(3, WIDTH, WIDTH, params_dtype=torch.bfloat16, device="meta", **form)
    fresh.to_empty(device=device).load_state_dict(layer.state_dict())
    assert type(getattr(fresh, layer.weight_names[0])) is type(weight)
    assert_same(step(fresh, recipe, device)["y"], step(layer, recipe, device)["y"])
    near({"y": step(layer, None, device)["y"]}, {"y": step(make(device), None, device)["y"]}, 2**-4)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("side", ["row", "col"])
def test_stored_weights_are_laid_out_together_as_each_would_be(device, side, swizzled):
    quantizer = te.NVFP4Quantizer(with_2d_quantization=True)
    weights = [quantizer(randn(160, 96, device=device, seed=seed)) for seed in range(3)]
    spec = replace(packed.packed_spec(quantizer._spec(), device), swizzled=swizzled)
    together = packed.stacked(weights, "row", spec)
    together = together if side == "row" else packed.transposed(spec, together, 160, 96, 3)
    own = copy_pack(spec, *((160, 96) if side == "row" else (96, 160))).views(packed.packed(weights[2], side, spec))
    for name, stack in stacked_pack(spec, 3, 160, 96, side).views(together).items():
        assert_same(stack[2].flatten(), own[name].flatten())


@pytest.mark.claim("te-2.19", 3244)
def test_an_input_and_a_gradient_that_are_already_quantized(device):
    layer, (x, grad), splits = make(device, bias=False), batch(device), torch.tensor(SIZES, device=device)
    quantizer = te.MXFP8Quantizer(te.DType.kFloat8E4M3, columnwise=False)
    forward, quantized = inside(RECIPES["mxfp8"](), layer), lambda x: group_quantize(x, quantizer, 3, splits)
    got = results(layer, lambda x: forward(quantized(x), splits), x, quantized(grad))
    assert_same(got, results(layer, lambda x: forward(x, splits), *(quantized(one).dequantize() for one in (x, grad))))


def test_megatron_divides_and_joins_the_extra_state(device):
    """It pickles a view of the state for each expert, and joins those when it loads."""
    from tek.pytorch import extra_state

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return super().find_class(module.replace("transformer_engine", "tek"), name)

    layer, fresh = make(device), make(device)
    step(layer, delayed(), device)
    whole = Reader(io.BytesIO(layer.state_dict()["_extra_state"].numpy().tobytes())).load()
    joined = {"extra_fp8_variables": whole["extra_fp8_variables"], "recipe": whole["recipe"]}
    for side, width in extra_state.WIDTHS.items():
        for key in (f"scale_{side}", f"amax_history_{side}"):
            each = [pickle.loads(pickle.dumps(x)) for x in whole[key].unflatten(-1, (width, 3)).unbind(-1)]
            joined[key] = torch.stack(each, -1).flatten(-2)
    fresh.init_fp8_metadata(num_gemms=3)
    fresh.set_extra_state(torch.frombuffer(bytearray(pickle.dumps(joined)), dtype=torch.uint8))
    assert_same(step(fresh, delayed(), device, 1), step(layer, delayed(), device, 1))


class OwnQuantizer(te.Float8CurrentScalingQuantizer):
    """tek cannot know that it changes nothing."""


@FORMS
@pytest.mark.parametrize("kind", [te.Float8CurrentScalingQuantizer, OwnQuantizer])
def test_custom_recipes(device, form, kind):
    roles = []

    def factory(role):
        roles.append(role)
        return kind(te.DType.kFloat8E5M2 if "grad" in role.tensor_type else te.DType.kFloat8E4M3, device)

    layer, splits = make(device, name="experts", **form), torch.tensor([20, 0, 9], device=device)
    near(
        step(layer, recipes.CustomRecipe(factory), device, sizes=splits),
        step(make(device), current(), device, sizes=splits),
    )
    kinds = "input", "weight", "grad_output"
    assert roles == [te.QuantizerRole("grouped_linear", one, "experts") for one in kinds] * 3


@FORMS
def test_main_grad_of_experts_that_run_apart(device, form):
    recipe = recipes.CustomRecipe(lambda role: OwnQuantizer(te.DType.kFloat8E4M3, device))
    layer, want = (
        make(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=True, **form),
        step(make(device), recipe, device),
    )
    for name in layer.weight_names:
        getattr(layer, name).main_grad = torch.ones_like(getattr(layer, name), dtype=torch.float32)
    step(layer, recipe, device)
    layer.backward_dw()
    near({0: (layer.weight.main_grad[2] if form else layer.weight2.main_grad) - 1}, {0: want["weight2"]})


def test_calibration(device):
    layer, x = make(device), batch(device)[0]
    with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=delayed()):
        y = layer(x, SIZES)
    near({"y": y}, {"y": layer(x, SIZES)})
    amaxes = torch.stack([x[:20].abs().max(), layer.weight0.abs().max(), x[20:].abs().max()]).float()
    torch.testing.assert_close(layer.fp8_meta["scaling_fwd"].scale[[0, 1, 6]], 448 / amaxes)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute(device, reentrant, trains):
    plain, layer = (make(device).requires_grad_(trains) for _ in range(2))
    for index in range(2):
        got = step(layer, delayed(), device, index, call=lambda *a: te.checkpoint(layer, *a, use_reentrant=reentrant))
        assert_same(got, step(plain, delayed(), device, index))


@FORMS
@pytest.mark.parametrize("as_tensor", [False, pytest.param(True, marks=pytest.mark.full)])
def test_compiled(device, form, as_tensor):
    torch._dynamo.reset()
    plain, layer = make(device, **form), make(device, **form)
    compiled, recipe = torch.compile(layer, fullgraph=True, backend="aot_eager"), delayed()
    for index, sizes in enumerate((SIZES, [2, 27, 3], [9, 9, 14])):
        sizes = torch.tensor(sizes, device=device) if as_tensor else sizes
        assert_same(step(layer, recipe, device, index, sizes, compiled), step(plain, recipe, device, index, sizes))


@FORMS
@pytest.mark.parametrize("fused", [False, True])
def test_graphed_callables(device, form, fused):
    layers = [make(device, fuse_wgrad_accumulation=fused, **form) for _ in range(2)]
    weights = [[getattr(layer, name) for name in layer.weight_names] for layer in layers]
    for weight in weights[0] + weights[1]:
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    sample = batch(device)[0].requires_grad_(), torch.tensor(SIZES, device=device)
    te.make_graphed_callables(layers[0], sample, 1, enabled=True, recipe=delayed(), cache_quantized_params=True)
    for index, sizes in enumerate(([0, 0, ROWS], [3, 17, 5])):
        splits = torch.tensor(sizes, device=device)
        assert_same(*(step(layer, delayed(), device, index, splits, is_first_microbatch=not index) for layer in layers))
    assert_same(*([weight.main_grad for weight in own] for own in weights))


@FORMS
def test_copies_pickles_and_the_meta_device(device, form):
    layer = make(device, **form)
    step(layer, delayed(), device)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    assert_same(scaling_state(copies[0])[".scaling_fwd.scale"].cpu(), layer.fp8_meta["scaling_fwd"].scale.cpu())
    want = step(layer, delayed(), device, 1)
    for other in copies:
        assert_same(step(other, delayed(), device, 1), want)
    empty = te.GroupedLinear(3, WIDTH, 48, device="meta", **form)
    assert empty(torch.empty(ROWS, WIDTH, device="meta"), SIZES).shape == (ROWS, 48)
    empty.to_empty(device=device).reset_parameters()
    assert not form or empty.weight.num_tensors == 3
    assert 0.02 < getattr(empty, empty.weight_names[-1]).std() < 0.026


class Operations(TorchDispatchMode):
    """Those of torch's that launch a kernel."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default
        self.count += not (op.is_view or "empty" in op.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name, stored", [(None, False), *itertools.product(RECIPES, (False, True))])
def test_launches_do_not_depend_on_the_number_of_experts(device, name, stored, monkeypatch):
    launches, counts = [], []
    original = runner.Program.__init__

    def counted(program, *arguments, **keywords):
        original(program, *arguments, **keywords)
        call = program.call

        def quietly(*inputs):
            launches.extend(program.plan.launches)
            with torch.utils._python_dispatch._disable_current_modes():
                return call(*inputs)

        program.call = quietly

    monkeypatch.setattr(runner.Program, "__init__", counted)
    monkeypatch.setattr("tek.pytorch.delayed._pools", weakref.WeakSet())  # older pools keep uncounted programs
    runner.clear_cache()
    for groups in (2, 8):
        with te.quantized_model_init(stored, recipe := name and RECIPES[name]()):
            layer = make(device, groups)
        splits, (x, grad) = torch.full((groups,), ROWS // groups, device=device), batch(device)
        for _ in range(2):
            launches.clear()
            with Operations() as operations:
                results(layer, lambda x: (inside(recipe, layer) if name else layer)(x, splits), x, grad)  # noqa: B023
        counts.append((len(launches), operations.count))
    runner.clear_cache()
    assert counts[0] == counts[1] and counts[0][0] >= 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "delayed", "block"])
def test_nothing_is_read_back_and_bad_sizes_stay_in_bounds(device, name):
    layer, recipe, (x, grad) = make(device), name and RECIPES[name](), batch(device)
    forward, wrong = inside(recipe, layer) if name else layer, torch.tensor([20, -5, 2**40], device=device)
    for _ in range(2):
        want = results(layer, lambda x: forward(x, SIZES), x, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = results(layer, lambda x: forward(x, wrong), x, grad)
        forward(x, [1, 2, 29])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(*({key: found[key] for key in ("y", "x", "weight2")} for found in (got, want)))


@pytest.mark.claim("te-2.19", 3224)
@pytest.mark.filterwarnings("ignore:NVTE_GROUPED_LINEAR_USE_FUSED")
def test_use_grouped_tensor_takes_precedence_over_its_variable(device, monkeypatch):
    want = step(make(device), None, device)
    assert make(device).use_grouped_tensor is False
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM", "1")
    assert [make(device, use_grouped_tensor=flag).use_grouped_tensor for flag in (None, False)] == [True, False]
    assert_same(step(make(device, use_grouped_tensor=True), None, device, sizes=torch.tensor(SIZES)), want)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"m_splits": [16, 16]}, ValueError, "m_splits has 2 sizes; accepted: 3"),
        ({"m_splits": [16, 8, 4]}, ValueError, "m_splits adds up to 28; accepted: the input's 32 rows"),
        ({"m_splits": torch.tensor([16, 16, 4])}, ValueError, "m_splits adds up to 36; accepted: at most"),
        ({"m_splits": [36, -4, 0]}, ValueError, "m_splits holds -4"),
        ({"m_splits": [16.0, 8, 8]}, TypeError, "m_splits is .*; accepted: a list or a tensor of 3 integers"),
        ({"m_splits": torch.ones(3)}, TypeError, "m_splits has type torch.float32"),
        ({"m_splits": torch.ones(1, 3).long()}, ValueError, r"m_splits has shape \(1, 3\)"),
        ({"inp": torch.ones(ROWS, 48)}, ValueError, r"inp has shape \(32, 48\)"),
        ({"inp": torch.ones(ROWS, WIDTH)}, TypeError, "inp has type torch.float32"),
        ({"out": torch.ones(ROWS, WIDTH)}, ValueError, "out is torch.float32.*; accepted: torch.bfloat16"),
        ({"dgrad_out": torch.ones(WIDTH, ROWS).bfloat16().T}, ValueError, "dgrad_out has strides"),
        ({"is_first_microbatch": "yes"}, TypeError, "is_first_microbatch is 'yes'"),
    ],
)
def test_bad_arguments_change_nothing(device, arguments, error, message):
    layer = make(device)
    given = {key: x.to(device) if torch.is_tensor(x) and key != "m_splits" else x for key, x in arguments.items()}
    with pytest.raises(error, match=message):
        inside(delayed(), layer)(**{"inp": batch(device)[0], "m_splits": SIZES} | given)
    assert not scaling_state(layer)


def test_a_weight_that_changes_after_a_call_is_checked_again(device):
    layer, x = make(device), batch(device)[0]
    layer(x, SIZES)
    layer.weight1.data = layer.weight1.data[:8]
    with pytest.raises(ValueError, match=r"weight1 is \(8, 64\)"):
        layer(x, SIZES)


@pytest.mark.parametrize("name", [None, "current"])
@pytest.mark.parametrize("offset", [0, 1])
def test_parameters_and_main_grads_may_move_between_calls(device, name, offset):
    layer, fresh = (make(device, fuse_wgrad_accumulation=True) for _ in range(2))
    recipe, old, found = name and RECIPES[name](), [], []
    for one, factor in ((layer, 1), (layer, 2), (fresh, 2)):
        for x in one.parameters():
            old.append(x.data)  # so that the next has another address
            x.data = x.new_empty(offset + x.numel())[offset:].view_as(x).copy_(x.data * factor)
            x.main_grad = torch.zeros_like(x, dtype=torch.float32)
            old.append(x.main_grad)
        found.append(step(one, recipe, device) | {"main": one.weight2.main_grad})
    assert_same(found[1], found[2])


def test_tensor_parallel_sizes_only_divide_the_weights(device):
    column = te.GroupedLinear(2, 64, 32, tp_size=4, parallel_mode="column", device=device)
    row = te.GroupedLinear(2, 64, 32, tp_size=4, parallel_mode="row", return_bias=True, device=device, **SINGLE)
    assert (column.weight1.shape, column.bias1.shape, row.weight.shape) == ((8, 64), (8,), (2, 32, 16))
    assert (column.weight1.partition_dim, column.bias1.tensor_model_parallel, row.weight.partition_dim) == (0, True, 2)
    with pytest.raises(ValueError, match="bias is True, and each of 4 ranks would add it"):
        te.GroupedLinear(2, 64, 32, tp_size=4, parallel_mode="row", device=device)
    with pytest.raises(ValueError, match="out_features is 30; accepted: a multiple of tp_size, 4"):
        te.GroupedLinear(2, 64, 30, tp_size=4, parallel_mode="column", device=device)


def test_general_grouped_gemm(device):
    layer, (x, grad), nothing = make(device), batch(device), [None] * 3
    want, inputs, grads = step(layer, None, device), x.split(SIZES), grad.split(SIZES)
    weights, biases = ([getattr(layer, f"{stem}{i}") for i in range(3)] for stem in ("weight", "bias"))
    y, dx, dw = torch.empty_like(x), torch.empty_like(x), [torch.ones(WIDTH, WIDTH, device=device) for _ in SIZES]
    general_grouped_gemm(
        weights, inputs, [y], nothing, x.dtype, m_splits=SIZES, bias=biases, use_bias=True, single_output=True
    )
    general_grouped_gemm(weights, grads, dx.split(SIZES), nothing, x.dtype, "NN", grad=True)
    options = {"grad": True, "accumulate": True, "use_bias": True, "bias": biases}
    given, db, _ = general_grouped_gemm(inputs, grads, dw, nothing, torch.float32, "NT", **options)
    got = {"y": y, "x": dx} | {f"weight{i}": one - 1 for i, one in enumerate(given)}
    near(got | {f"bias{i}": one for i, one in enumerate(db)}, want)
    with pytest.raises(ValueError, match="B has 2 entries; accepted: a list of 3"):
        general_grouped_gemm(weights, inputs[:2], dw, nothing, torch.float32)


@pytest.mark.parametrize("kind", [torch.optim.Adam, te.optimizers.FusedAdam])
def test_optimizers_treat_both_forms_alike(device, kind):
    layers = make(device), make(device, **SINGLE)
    for layer in layers:
        optimizer = kind(layer.parameters(), 0.01)
        for index in range(2):
            step(layer, current(), device, index)
            optimizer.step()
    assert not torch.equal(layers[0].weight2, make(device).weight2)
    assert_same(layers[1].weight[2], layers[0].weight2)


def test_inference_mode_two_calls_and_two_backward_passes(device):
    layer, (x, grad) = make(device), batch(device)
    forward = inside(current(), lambda x: layer(x, [7, 13, 12], is_first_microbatch=False))
    with torch.inference_mode():
        y = forward(x)
    once = results(layer, forward, x, grad)
    assert_same(once["y"], y.clone())
    layer.zero_grad()
    both = forward(x) + forward(x)
    for _ in range(2):
        both.backward(grad, retain_graph=True)
    assert_same(layer.weight1.grad, 4 * once["weight1"])


def test_a_single_quantized_weight_compiles_and_converts(device):
    torch._dynamo.reset()
    with te.quantized_model_init(recipe=current()):
        layer = make(device, **SINGLE)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(step(layer, current(), device, call=compiled), step(layer, current(), device))
    values = layer.weight.float()
    assert isinstance(layer.float().weight, GroupedTensor) and layer.weight.dtype is torch.float32
    assert_same(layer.weight.float(), values)


def test_megatron_finds_the_attribute_that_it_sets_on_shared_and_routed_experts(device):
    layers = te.Linear(16, 16, device=device), make(device, save_original_input=True)
    assert [layer.save_original_input for layer in layers] == [False, True]
