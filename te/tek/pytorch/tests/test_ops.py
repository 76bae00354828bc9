"""Each basic op against plain torch, `Sequential` as a container, and `ops.Linear`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import tek.pytorch as te
from tek.pytorch import ops
from tek.pytorch.tests.ops_support import filled, make_mlp
from tek.pytorch.tests.support import WIDTH, assert_same, batch, delayed, randn, step


def gated(function):
    return lambda op, x: function(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def interleaved(function, size):
    return lambda op, x: function(op, te.deinterleave_glu_tensor(x.movedim(-1, 0), size).movedim(0, -1))


def quick(x):
    return x * torch.sigmoid(1.702 * x)


def clamped(op, x):
    a, b = x.chunk(2, -1)
    return a.clamp(max=0.5) * torch.sigmoid(2 * a.clamp(max=0.5)) * (b.clamp(-0.5, 0.5) + 0.25)


def gelu(x):
    return F.gelu(x, approximate="tanh")


CLAMPS = {"limit": 0.5, "alpha": 2.0, "glu_linear_offset": 0.25}
#: The class, its arguments, and the same in torch.
CASES = {
    "identity": (ops.Identity, {}, lambda op, x: x),
    "scale": (ops.ConstantScale, {"scale": -2.5}, lambda op, x: -2.5 * x),
    "reshape": (ops.Reshape, {"shape": (-1, 8, 2)}, lambda op, x: x.reshape(-1, 8, 2)),
    "bias": (ops.Bias, {"size": 32}, lambda op, x: x + op.bias),
    "linear": (ops.BasicLinear, {"in_features": 32, "out_features": 7}, lambda op, x: x @ op.weight.T),
    "layer norm": (
        ops.LayerNorm,
        {"normalized_shape": (5, 32), "eps": 0.1},
        lambda op, x: F.layer_norm(x, (5, 32), op.weight, op.bias, 0.1),
    ),
    "rms norm": (
        ops.RMSNorm,
        {"normalized_shape": 32, "zero_centered_gamma": True},
        lambda op, x: F.rms_norm(x, (32,), 1 + op.weight, 1e-5),
    ),
    "l2": (ops.L2Normalization, {"eps": 3.0}, lambda op, x: x / (x.square().sum(-1, True) + 3).sqrt()),
    "no dropout": (ops.Dropout, {"p": 0}, lambda op, x: x),
    "quantize outside autocast": (ops.Quantize, {"backward": True}, lambda op, x: x),
    "all-reduce of one": (ops.AllReduce, {}, lambda op, x: x),
    "gelu": (ops.GELU, {}, lambda op, x: gelu(x)),
    "geglu": (ops.GEGLU, {}, gated(gelu)),
    "glu": (ops.GLU, {}, gated(torch.sigmoid)),
    "qgelu": (ops.QGELU, {}, lambda op, x: quick(x)),
    "qgeglu": (ops.QGEGLU, {}, gated(quick)),
    "relu": (ops.ReLU, {}, lambda op, x: x.relu()),
    "reglu": (ops.ReGLU, {}, gated(F.relu)),
    "srelu": (ops.SReLU, {}, lambda op, x: x.relu().square()),
    "sreglu": (ops.SReGLU, {}, gated(lambda a: a.relu().square())),
    "silu": (ops.SiLU, {}, lambda op, x: F.silu(x)),
    "swiglu": (ops.SwiGLU, {}, gated(F.silu)),
    "swiglu in blocks": (ops.SwiGLU, {"glu_interleave_size": 4}, interleaved(gated(F.silu), 4)),
    "clamped": (ops.ClampedSwiGLU, CLAMPS, clamped),
    "clamped in blocks": (ops.ClampedSwiGLU, CLAMPS | {"glu_interleave_size": 1}, interleaved(clamped, 1)),
}


def outputs_and_gradients(function, x, parameters):
    y = function(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, [x, *parameters], randn(*y.shape, device=x.device, seed=9).to(y.dtype))


@pytest.mark.parametrize("subclassed", [False, True], ids=["built in", "subclassed"])
@pytest.mark.parametrize("name", CASES)
def test_an_op_computes_what_torch_does(device, name, subclassed):
    """A subclass that overrides `op_forward` runs through that and `op_backward`."""
    kind, arguments, expected = CASES[name]
    calls = []

    class Subclass(kind):
        def op_forward(self, *args, **kwargs):
            calls.append(self)
            return super().op_forward(*args, **kwargs)

    op = filled((Subclass if subclassed else kind)(**arguments).to(device))
    x, wide = randn(5, 3, 32, device=device, dtype=torch.float32).transpose(0, 1), copy.deepcopy(op).double()
    want = outputs_and_gradients(lambda x: expected(wide, x), x.double(), wide.parameters())
    got = outputs_and_gradients(op, x, op.parameters())
    torch.testing.assert_close(got, tuple(part.float() for part in want), rtol=2e-5, atol=2e-5)
    assert len(calls) == subclassed


@pytest.mark.parametrize("rows", [0, 1])
def test_any_number_of_rows(device, rows):
    model = ops.Sequential(*make_mlp(device), ops.GELU(cache_quantized_input=True), ops.L2Normalization())
    found = step(model, delayed(), *batch(device, rows=rows))
    assert found["y"].shape == found["x"].shape == (rows, WIDTH)
    assert bool(found["1.weight"].any()) == bool(rows)


def test_a_cached_input_takes_a_byte_an_element_and_gives_its_own_gradient(device):
    x, saved = randn(32, 256, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y, dx = outputs_and_gradients(ops.SwiGLU(cache_quantized_input=True), x, [])
    rounded = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)(x).dequantize()
    assert_same([y, dx], [ops.SwiGLU()(x), outputs_and_gradients(ops.SwiGLU(), rounded, [])[1]])
    assert sum(saved) <= x.numel() + 256


@pytest.mark.parametrize("how", ["alone", "subclassed", "with a residual"])
def test_dropout_drops_the_same_elements_in_both_passes(device, how):
    class Subclass(ops.Dropout):
        def op_backward(self, ctx, grad_output):
            return super().op_backward(ctx, grad_output)

    model = ops.Sequential((Subclass if how == "subclassed" else ops.Dropout)(0.25))
    x = torch.ones(64, 64, device=device, requires_grad=True)
    extra = [torch.zeros_like(x)] * (how == "with a residual")
    model.extend(ops.AddExtraInput() for _ in extra)
    (y := model(x, *extra)).backward(torch.ones_like(x))
    assert y.unique().tolist() == pytest.approx([0, 4 / 3], abs=1e-4)
    assert abs((y == 0).float().mean() - 0.25) < 5 * (0.25 * 0.75 / y.numel()) ** 0.5
    assert_same(x.grad, y)
    assert_same(model.eval()(x, *extra), x)


def test_an_addition_in_place_overwrites_the_extra_input(device):
    x, extra = (randn(4, 8, device=device, seed=seed).requires_grad_() for seed in (0, 1))
    total = (x + extra).detach()
    (y := ops.AddExtraInput(in_place=True)(x, extra)).backward(total)
    assert_same([y, extra, x.grad, extra.grad], [total] * 4)
    assert y.data_ptr() == extra.data_ptr()


@pytest.mark.parametrize("forward, backward", [(True, False), (False, True)])
def test_quantize_gives_quantized_tensors(device, recipe, forward, backward):
    x, grad = batch(device)
    with te.autocast(recipe=recipe):
        y = ops.Quantize(forward, backward)(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, grad)
    for got, given, quantized in ((y, x, forward), (dx, grad, backward)):
        assert isinstance(got, te.QuantizedTensor) == quantized
        error = (got.float() - given.float()).norm() / given.float().norm()
        assert 0 < error < (2**-2 if recipe.nvfp4() else 2**-3) if quantized else error == 0


def test_calibration_sets_scales_and_quantizes_nothing(device):
    model, x = ops.Sequential(ops.Quantize(), make_mlp(device)[3]), batch(device)[0]
    with torch.no_grad(), te.autocast(enabled=False, calibrating=True, recipe=delayed()):
        y = model(x)
    scales = [op.get_input_quantizer().scale.item() for op in model]
    assert scales == pytest.approx([448 / x.abs().max().item()] * 2)
    assert_same(y, model(x))


def test_types_follow_the_weight_or_torch_autocast(device):
    model, x = make_mlp(device, dtype=torch.float32), batch(device)[0]
    assert model(x).dtype == model[0](x).dtype == model[1](x).dtype == torch.float32
    assert model[2](x).dtype == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16):
        assert {op(x.float()).dtype for op in (model, *model)} == {torch.bfloat16}


def test_weights_start_as_in_torch(device):
    torch.manual_seed(3)
    expected = torch.nn.Linear(24, 8, bias=False, device=device).weight
    torch.manual_seed(3)
    op = ops.Linear(24, 8, device=device)
    assert_same([op.weight, op.bias], [expected, torch.zeros_like(op.bias)])


@pytest.mark.parametrize("how", ["first call", "reset", "to_empty", "assign", "given"])
def test_ops_leave_the_meta_device(device, how):
    source, x = make_mlp(device), batch(device)[0]
    model = ops.Sequential(*(copy.deepcopy(op).to("meta") for op in source))
    assert model(x.to("meta")).shape == x.shape and all(p.is_meta for p in model.parameters())
    if how == "first call":
        assert model(x).any()
    elif how == "reset":
        for index in (0, 1, 3):
            model[index].reset_parameters()
    elif how == "to_empty":
        model.to_empty(device=device)
    elif how == "given":
        for index, name in (key.split(".") for key, _ in source.named_parameters()):
            setattr(model[int(index)], name, getattr(source[int(index)], name))
    if how != "given":
        model.load_state_dict(source.state_dict(), assign=how == "assign")
    assert model[1].weight is model[1].basic_ops[0].weight and model[3].bias is model[3].basic_ops[1].bias
    assert_same(step(model, delayed(), *batch(device)), step(source, delayed(), *batch(device)))


def test_linear_saves_its_parameters_under_its_basic_ops(device):
    op, plain = ops.Linear(8, 4, device=device), torch.nn.Linear(8, 4, device=device)
    keys = ["basic_ops.0.weight", "basic_ops.0._extra_state", "basic_ops.1.bias", "basic_ops.1._extra_state"]
    assert list(op.state_dict()) == keys and list(ops.Sequential(op).state_dict()) == ["0." + key for key in keys]
    assert list(dict(op.named_parameters())) == ["weight", "bias"] and ops.Linear(8, 4, bias=False).bias is None
    op.load_state_dict(plain.state_dict())
    assert_same(op(x := torch.ones(2, 8, device=device)), plain(x))
    assert op.load_state_dict({}, strict=False).missing_keys == keys[::2]


def test_a_sequential_is_a_list_with_names():
    two, three, five = (ops.ConstantScale(scale) for scale in (2, 3, 5))
    model, one = ops.Sequential({"a": two, "7": torch.nn.Hardtanh(0, 4)}), torch.ones(())

    def holds(names, value):
        return list(model._modules) == names and len(model) == len(names) and model(one) == value

    assert model.append(three) is model and holds(["a", "7", "8"], 6)
    assert model.insert(1, five) is model and holds(["a", "7", "8", "9"], 12) and model[1] is model[-3] is five
    assert isinstance(model.pop(2), torch.nn.Hardtanh) and holds(["a", "7", "9"], 30)
    assert list(model[1:]._modules) == ["0", "1"] and (model + [two])(one) == 60 and len(model) == 3
    model[0] = five
    del model[1:2]
    assert holds(["a", "9"], 15)
    model.a = three
    model += [two]
    assert holds(["a", "9", "10"], 18) and list(model) == [three, three, two] and ops.Sequential()(one) is one


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_ops(device, duplicate):
    step(model := make_mlp(device), delayed(), *batch(device))
    twin = duplicate(model)
    expected = step(model, delayed(), *batch(device, 1))
    model[1].weight.data.zero_()
    assert_same(step(twin, delayed(), *batch(device, 1)), expected)


def test_the_norm_modules_are_ops():
    assert isinstance(te.LayerNorm(8), ops.LayerNorm) and isinstance(norm := te.RMSNorm(8, sm_margin=2), ops.RMSNorm)
    norm.fwd_rmsnorm_sm_margin = 4
    assert (norm.fwd_rmsnorm_sm_margin, norm.bwd_rmsnorm_sm_margin) == (4, 2)


def test_a_norm_module_leaves_the_meta_device_in_its_first_call(device):
    x = batch(device)[0]
    assert_same(te.LayerNorm(WIDTH, device="meta")(x), te.LayerNorm(WIDTH, device=device)(x))


def test_gated_weights_interleave_and_back():
    rows = torch.arange(8)[:, None].expand(8, 3)
    mixed = te.interleave_glu_tensor(rows, 2)
    assert mixed[:, 0].tolist() == [0, 1, 4, 5, 2, 3, 6, 7] and torch.equal(te.deinterleave_glu_tensor(mixed, 2), rows)


X = torch.ones(2, 6)
CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    "action, error, message",
    [
        (lambda: ops.Sequential(ops.GELU), TypeError, "module is a"),
        (lambda: ops.Sequential(ops.GELU())[1], IndexError, "idx is 1"),
        (lambda: ops.Sequential(ops.GELU())([1.0]), TypeError, "input is a list"),
        (lambda: ops.Sequential(ops.GELU())(X, X), ValueError, "extra_inputs has 1"),
        (lambda: ops.Sequential(ops.AddExtraInput(), torch.nn.ReLU())(X), ValueError, "extra_inputs has 0"),
        (lambda: ops.AddExtraInput()(X, None), TypeError, "the extra input is a NoneType"),
        (lambda: ops.Identity()(X, shift=1), TypeError, "Identity was given"),
        (lambda: ops.Sequential(ops.GELU())(X, op_kwargs={ops.GELU(): {}}), ValueError, "op_kwargs names"),
        (lambda: ops.Linear(6, 6, **CPU)(X, basic_op_kwargs=[{}]), ValueError, "basic_op_kwargs has 1"),
        (lambda: ops.Linear(0, 4), ValueError, "in_features is 0"),
        (lambda: ops.Linear(4, 4, dtype=torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: ops.Linear(4, 4, tensor_parallel_mode="rows"), ValueError, "tensor_parallel_mode is 'rows'"),
        (lambda: ops.Linear(4, 4, **CPU)(X), ValueError, r"shape \(2, 6\)"),
        (lambda: ops.Sequential(ops.Linear(6, 6, **CPU), ops.GLU(), ops.Linear(6, 6, **CPU))(X), ValueError, "second"),
        (lambda: ops.Sequential(ops.RMSNorm(4, **CPU), ops.Linear(6, 6, **CPU))(X), ValueError, r"\(..., 4\)"),
        (lambda: ops.Bias(3, **CPU)(X), ValueError, r"input is \(2, 6\)"),
        (lambda: ops.GLU()(X[:, :5]), ValueError, "5 wide"),
        (lambda: ops.SwiGLU(glu_interleave_size=2)(X), ValueError, "multiple of 4"),
        (lambda: ops.ReLU()(X.long()), TypeError, "torch.int64"),
        (lambda: ops.ClampedSwiGLU(limit=-1), ValueError, "limit is -1"),
        (lambda: ops.Dropout(1.5), ValueError, "p is 1.5"),
        (lambda: ops.Reshape((-1, -1)), ValueError, "shape is"),
        (lambda: ops.ConstantScale("2"), TypeError, "scale is '2'"),
        (lambda: ops.AllReduce("world"), TypeError, "process_group is 'world'"),
        (lambda: ops.FusedOperation([]), ValueError, "basic_ops is"),
        (lambda: ops.Bias(3).get_quantizer("forward", 0), IndexError, "index is 0"),
        (lambda: te.interleave_glu_tensor(X, 2), ValueError, "multiple of 4"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()
