"""The norms, `LayerNormLinear` and `LayerNormMLP`. The parity suite compares them with an independent model."""

import copy
import functools
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch.utils.checkpoint import checkpoint

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, results, step

KINDS = {
    "LayerNorm": functools.partial(te.LayerNorm, WIDTH),
    "RMSNorm": functools.partial(te.RMSNorm, WIDTH),
    "LayerNormLinear": functools.partial(te.LayerNormLinear, WIDTH, WIDTH),
    "LayerNormMLP": functools.partial(te.LayerNormMLP, WIDTH, 128, activation="swiglu"),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
fused_kinds = pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP"])


def make(kind, device, dtype=torch.bfloat16, **options):
    module = KINDS[kind](params_dtype=dtype, device=device, **options)
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(randn(*parameter.shape, device=device, seed=index) / (8 if parameter.dim() == 2 else 1))
    return module


def apart(fused, device):
    """A `LayerNormLinear` as two modules on the same parameters."""
    norm, linear = make("LayerNorm", device), te.Linear(WIDTH, WIDTH, device=device)
    norm.weight, norm.bias = fused.layer_norm_weight, fused.layer_norm_bias
    linear.weight, linear.bias = fused.weight, fused.bias
    return torch.nn.Sequential(norm, linear)


EXACT = {name: RECIPES[name] for name in ("current", "block", "mxfp8", "nvfp4")} | {
    override: functools.partial(recipes.Float8CurrentScaling, backward_override=override)
    for override in ("high_precision", "dequantized")
}


@pytest.mark.parametrize("name", EXACT)
def test_fusing_the_norm_changes_no_bit(name, device):
    fused = make("LayerNormLinear", device)
    got, want = step(fused, EXACT[name](), *batch(device)), step(apart(fused, device), EXACT[name](), *batch(device))
    assert_same(list(got.values()), list(want.values()))


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override_reaches_both_gemms(override, device):
    mlp = make("LayerNormMLP", device)
    exact, quantized = results(mlp, mlp, *batch(device)), step(mlp, recipes.Float8CurrentScaling(), *batch(device))
    overridden = step(mlp, EXACT[override](), *batch(device))
    assert_same(overridden["y"], quantized["y"])
    for name in ("x", "fc1_weight", "fc2_weight"):
        assert (overridden[name] - exact[name]).norm() < (quantized[name] - exact[name]).norm(), name


@fused_kinds
def test_the_normalized_output_takes_a_gradient(kind, device):
    module, (x, grad) = make(kind, device, torch.float32, return_layernorm_output=True, return_bias=True), batch(device)
    x, grad = x.float(), grad.float()
    norm = functools.partial(
        torch.nn.functional.layer_norm,
        normalized_shape=[WIDTH],
        weight=module.layer_norm_weight,
        bias=module.layer_norm_bias,
    )
    for use in (lambda y, bias, normalized: y + bias + 2 * normalized, lambda y, bias, normalized: normalized):
        got = results(module, lambda x, use=use: use(*module(x)), x, grad)
        want = results(module, lambda x, use=use: use(*module(x)[:2], norm(x)), x, grad)
        for name in ("y", "x", "layer_norm_weight", "layer_norm_bias"):
            torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=1e-4)


@every_kind
@pytest.mark.parametrize("shape", [(0, WIDTH), (WIDTH,), (3, 0, WIDTH), (2, 3, 5, WIDTH)], ids=str)
def test_any_leading_shape(kind, shape, device):
    module, x = make(kind, device), randn(*shape, device=device)
    got, want = (step(module, recipes.Float8CurrentScaling(), t, t) for t in (x, x.reshape(-1, WIDTH)))
    assert got["y"].shape == got["x"].shape == shape
    assert_same([t.flatten() for t in got.values()], [t.flatten() for t in want.values()])
    assert x.numel() or not any(t.any() for t in got.values())


VIEWS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, :WIDTH],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@every_kind
@pytest.mark.parametrize("view", VIEWS)
def test_strides_change_nothing(kind, view, device):
    module, views = make(kind, device), [VIEWS[view](t) for t in batch(device)]
    copies = [t.clone(memory_format=torch.contiguous_format) for t in views]
    for forward in (module, inside(recipes.Float8CurrentScaling(), module)):
        assert_same(results(module, forward, *views), results(module, forward, *copies))


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_odd_sizes(activation, recipe, device):
    torch.manual_seed(0)
    mlp = te.LayerNormMLP(45, 77, activation=activation, params_dtype=torch.bfloat16, device=device)
    x, grad = randn(101, 45, device=device), randn(101, 45, device=device, seed=1)
    want = results(mlp, mlp, x, grad)
    for _ in range(1 + recipe.delayed()):  # delayed scaling starts unscaled
        got = step(mlp, recipe, x, grad)
    for name in want:
        assert (got[name] - want[name]).float().norm() <= (0.4 if recipe.nvfp4() else 0.15) * want[
            name
        ].float().norm(), name


@fused_kinds
def test_frozen_parts_get_no_gradient_and_change_no_other(kind, device):
    module, recipe = make(kind, device), recipes.Float8CurrentScaling()
    want = step(module, recipe, *batch(device))
    x, grad = batch(device)
    for name, parameter in module.named_parameters():
        module.requires_grad_(False).zero_grad()
        parameter.requires_grad_()
        inside(recipe, module)(x).backward(grad)
        torch.testing.assert_close(parameter.grad, want[name], msg=name)
        assert sum(p.grad is not None for p in module.parameters()) == 1
    assert_same(step(module.requires_grad_(False), recipe, x, grad)["x"], want["x"])
    with torch.inference_mode():
        assert_same(inside(recipe, module)(x), want["y"])


@every_kind
def test_backward_twice_and_changes_in_place(kind, device):
    module, (x, grad) = make(kind, device), batch(device)
    y = inside(recipes.Float8CurrentScaling(), module)(x.requires_grad_()).mul_(2)
    assert_same(*(torch.autograd.grad(y, [x, *module.parameters()], grad, retain_graph=keep) for keep in (True, False)))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(grad)


def test_recomputing_changes_nothing(recipe, device):
    plain, lean = make("LayerNormMLP", device), make("LayerNormMLP", device, checkpoint=True)
    for index in range(2):
        assert_same(step(lean, recipe, *batch(device, index)), step(plain, recipe, *batch(device, index)))
    wrapped = functools.partial(checkpoint, plain, use_reentrant=False)
    assert_same(results(plain, wrapped, *batch(device)), results(plain, plain, *batch(device)))


def test_a_nan_reaches_the_output(recipe, device):
    mlp, (x, grad) = make("LayerNormMLP", device), batch(device)
    x[3, 5] = torch.nan
    assert step(mlp, recipe, x, grad)["y"][3].isnan().all()
    assert all(t.isfinite().all() for name, t in step(mlp, recipe, *batch(device)).items() if "history" not in name)


def test_an_mlp_resumes_with_both_gemms_scales(device):
    mlp = make("LayerNormMLP", device)
    step(mlp, delayed(), *batch(device))
    assert mlp.fp8_meta["scaling_fwd"].scale.ne(1).tolist() == [True, True, False] * 2
    assert mlp.fp8_meta["scaling_bwd"].scale.ne(1).tolist() == [True, False] * 2
    loaded = make("LayerNormMLP", device)
    loaded.load_state_dict(load(save(mlp.state_dict())))
    others = [loaded, copy.deepcopy(mlp), pickle.loads(pickle.dumps(mlp))]
    want = step(mlp, delayed(), *batch(device, 1))
    for other in others:
        assert_same(step(other, delayed(), *batch(device, 1)), want)
    with pytest.raises(RuntimeError, match="as a module with one GEMM has"):
        make("LayerNormLinear", device).set_extra_state(mlp.get_extra_state())
    mlp.reset_fp8_meta_tensors()
    assert_same(step(mlp, delayed(), *batch(device)), step(make("LayerNormMLP", device), delayed(), *batch(device)))


def test_each_weight_has_its_own_cache(device):
    mlp, recipe = make("LayerNormMLP", device), recipes.Float8CurrentScaling()
    want = step(mlp, recipe, *batch(device), is_first_microbatch=True)
    with torch.no_grad():
        mlp.fc1_weight.zero_(), mlp.fc2_weight.zero_()
    assert_same(step(mlp, recipe, *batch(device), is_first_microbatch=False), want)


@every_kind
def test_torch_autocast(kind, device):
    master, half = make(kind, device, torch.float32), make(kind, device)
    x, grad = batch(device)
    got = results(master, torch.autocast(device.type, torch.bfloat16)(master), x.float(), grad)
    assert got["y"].dtype is torch.bfloat16 and all(t.dtype is torch.float32 for name, t in got.items() if name != "y")
    for name, want in results(half, half, x, grad).items():
        torch.testing.assert_close(got[name].bfloat16(), want, msg=name)


@every_kind
def test_the_meta_device(kind, device):
    module = make(kind, "meta")
    assert inside(delayed(), module)(torch.empty(4, WIDTH, dtype=torch.bfloat16, device="meta")).shape == (4, WIDTH)
    module.to_empty(device=device).reset_parameters()
    assert next(module.parameters()).eq(1).all() and module(batch(device)[0]).isfinite().all()


def test_a_norm_over_two_dimensions(device):
    ours, theirs = te.LayerNorm((4, 16), device=device), torch.nn.LayerNorm((4, 16), device=device)
    x, grad = (t.float().view(-1, 4, 16) for t in batch(device))
    torch.testing.assert_close(results(ours, ours, x, grad), results(theirs, theirs, x, grad), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "build, name",
    [
        (lambda: te.LayerNorm(), "normalized_shape"),
        (lambda: te.RMSNorm(2**21), "normalized_shape"),
        (lambda: te.RMSNorm(8, eps=-1), "eps"),
        (lambda: te.LayerNorm(8, affine=False), "affine"),
        (lambda: te.LayerNorm(8)(torch.zeros(2, 4)), "input"),
        (lambda: te.LayerNormLinear(8, 8, normalization="rms"), "normalization"),
        (lambda: te.LayerNormLinear(2**21, 8), "in_features"),
        (lambda: te.LayerNormMLP(8, 0), "ffn_hidden_size"),
        (lambda: te.LayerNormMLP(8, 8, activation="tanh"), "activation"),
        (lambda: te.LayerNormMLP(8, 8, activation_params={"cap": 1}), "activation_params"),
        (lambda: te.LayerNormMLP(8, 8, activation="clamped_swiglu", activation_params={"limit": "7"}), "limit"),
        (lambda: te.LayerNormMLP(8, 8, tp_size=3, set_parallel_mode=True), "ffn_hidden_size"),
        (lambda: te.LayerNormMLP(8, 8, device="cpu")(torch.zeros(2, 4)), "inp"),
        (lambda: te.LayerNormMLP(8, 8, device="cpu")(torch.zeros(2, 8).half()), "inp"),
    ],
)
def test_bad_input_is_named(build, name):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=f"{name} .*; accepted"):
        build()


@every_kind
def test_a_gradient_without_memory(kind, device):
    x = batch(device)[0].requires_grad_()
    make(kind, device)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_a_weight_converted_before_backward_is_refused(device):
    norm = make("LayerNorm", device, torch.float32)
    y = norm(batch(device)[0])
    norm.bfloat16()
    with pytest.raises(RuntimeError, match="weight is now torch.bfloat16"):
        y.sum().backward()
