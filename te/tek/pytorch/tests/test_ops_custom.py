"""Users' ops and fusions."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import tek.pytorch as te
from tek.common.recipe import CustomRecipe
from tek.pytorch import ops
from tek.pytorch.tests.ops_support import Gate, LearnedScale, apart, filled, fusions, make_mlp, replacing  # noqa: F401
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, step
from tek.pytorch.tests.test_ops_fusion import assert_alike, gradients, named

pytestmark = pytest.mark.usefixtures("fusions")


@pytest.fixture
def x(device):
    return randn(2, 7, WIDTH, device=device, dtype=torch.float32)


def test_an_op_with_a_parameter_runs_between_built_in_ones(device, x):
    inner, scale = make_mlp(device, dtype=torch.float32), LearnedScale(device)
    model = inner[:2] + [scale] + inner[2:]
    assert_alike(model, lambda x: inner[2:](scale.scale * inner[:2](x)), x)


def test_keywords_reach_an_op(device, x):
    scale = LearnedScale(device)
    model = ops.Sequential(torch.nn.Identity(), ops.Identity(), scale)
    found = [scale(x, shift=2), *(model(x, op_kwargs={target: {"shift": 2}}) for target in (2, -1, scale))]
    found.append(ops.FusedOperation(model[1:])(x, basic_op_kwargs=[{}, {"shift": 2}]))
    assert_same(found, [1.5 * x + 2] * 5)


def test_backward_twice_and_then_nothing_is_kept(device, x):
    hidden = x.requires_grad_() * 1
    y, kept = LearnedScale(device)(hidden), weakref.ref(hidden)
    del hidden
    first = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert kept() is not None
    assert_same(torch.autograd.grad(y.sum(), x), first)
    assert kept() is None


def test_a_deleted_pipeline_is_freed_at_once(device):
    model = make_mlp(device).append(LearnedScale(device))
    step(model, delayed(), *batch(device))
    model[4](batch(device)[0])
    kept = [weakref.ref(op) for op in model.modules()]
    gc.disable()
    try:
        del model
        assert [op() for op in kept] == [None] * len(kept)
    finally:
        gc.enable()


class Rounding(ops.BasicOperation):
    """Rounds its input with its fourth quantizer, and the gradient with its first."""

    def __init__(self):
        super().__init__()
        self.log = []

    def num_quantizers(self, mode):
        return 4 if mode == "forward" else 1

    def get_quantizer_roles(self, mode):
        return [te.QuantizerRole("rounding", f"{mode} {index}") for index in range(self.num_quantizers(mode))]

    def pre_first_fuser_forward(self):
        self.log.append("first")

    def reset_recipe_state(self, *, recipe):
        super().reset_recipe_state(recipe=recipe)
        self.log.append(type(recipe).__name__)

    def pre_fuser_forward(self, *, requires_grad):
        self.log.append(requires_grad)

    def op_forward(self, ctx, input_, *, prev_op_grad_output_quantizer, next_op_input_quantizer):
        self.neighbours = prev_op_grad_output_quantizer, next_op_input_quantizer
        if (quantizer := self.get_quantizer("forward", 3)) is None:
            return input_.clone()
        quantizer.internal = True
        ctx.save_for_backward(stored := quantizer(input_))
        return stored

    def op_backward(self, ctx, grad_output):
        self.restored = ctx.saved_tensors[0].dequantize()
        return self.get_quantizer("backward", 0)(grad_output), ()


def test_an_ops_own_quantizers_follow_delayed_scaling_and_are_saved(device):
    op, (x, grad) = Rounding(), batch(device)
    found = step(op, delayed(), x, grad)
    assert_same(op.restored, found["y"])
    fresh = Rounding()
    fresh.load_state_dict(op.state_dict())
    for side in (op, fresh):
        scales = [side.get_quantizer(*slot).scale.item() for slot in [("forward", 3), ("backward", 0), ("forward", 0)]]
        assert scales == pytest.approx([448 / x.abs().max().item(), 57344 / grad.abs().max().item(), 1])


def test_an_op_is_told_of_each_call_and_each_new_recipe(device):
    op, x = Rounding(), batch(device)[0]
    model = filled(ops.Sequential(ops.Linear(WIDTH, WIDTH, bias=False, device=device), op, make_mlp(device)[3]))
    for _ in range(2):
        inside(delayed(), model)(x)
    assert op.neighbours == (model[0].get_grad_output_quantizer(), model[2].get_input_quantizer())
    assert [quantizer.dtype for quantizer in op.neighbours] == [te.DType.kFloat8E5M2, te.DType.kFloat8E4M3]
    with torch.no_grad():
        model(x)
    assert op.log == ["first", "DelayedScaling", True, True, "NoneType", False] and op.neighbours == (None, None)


def test_a_custom_recipe_is_told_the_roles(device):
    roles = []
    recipe = CustomRecipe(lambda role: roles.append(role) or te.IdentityQuantizer())
    model = ops.Sequential(make_mlp(device)[3], Rounding())
    step(model, recipe, *batch(device))
    assert [role.tensor_type for role in roles] == ["input", "weight", "grad_output"] + [
        *(f"forward {index}" for index in range(4)),
        "backward 0",
    ]


class Axpy(ops.FusedOperation):
    calls = 0

    def fuser_forward(self, basic_op_ctxs, input_, basic_op_extra_inputs, **unused):
        Axpy.calls += 1
        return torch.add(basic_op_extra_inputs[1][0], input_, alpha=self.basic_ops[0].scale), [(), ()]


class LinearSiLU(ops.FusedOperation):
    """Leaves the backward pass to the basic ops."""

    def fuser_forward(self, basic_op_ctxs, input_, **unused):
        hidden = input_ @ self.basic_ops[0].weight.T
        basic_op_ctxs[0].save_for_backward(input_, self.basic_ops[0].weight)
        basic_op_ctxs[1].save_for_backward(hidden)
        basic_op_ctxs[0].dtype = hidden.dtype
        return F.silu(hidden), [(), ()]


class ScaledLinearBackward(ops.FusedOperation):
    calls = 0

    def fuser_backward(self, basic_op_ctxs, grad_output, **unused):
        ScaledLinearBackward.calls += 1
        x, weight = basic_op_ctxs[1].saved_tensors
        assert basic_op_ctxs[1].dtype == weight.dtype
        dw = grad_output.flatten(0, -2).T @ x.flatten(0, -2)
        return grad_output @ weight * self.basic_ops[0].scale, [(), (dw,)], [(), ()]


@pytest.mark.claim("te-2.13", 2597)
def test_a_forward_fusion_applies_from_the_next_call_on(x, monkeypatch):
    monkeypatch.setattr(Axpy, "calls", 0)
    model = ops.Sequential(named("x")[0], ops.GELU(), ops.ConstantScale(3), named("x")[1])
    expected = gradients(model, model, x)
    ops.register_forward_fusion(replacing(Axpy, ops.ConstantScale, ops.AddExtraInput))
    torch.testing.assert_close(gradients(model, model, x), expected)
    assert Axpy.calls == 1


@pytest.mark.claim("te-2.13", 2597)
def test_fusions_of_the_two_passes_may_overlap(device, x, monkeypatch):
    monkeypatch.setattr(ScaledLinearBackward, "calls", 0)
    inner = make_mlp(device, bias=False, activation="SiLU", dtype=torch.float32)
    model = inner[:1] + [ops.ConstantScale(3)] + inner[1:]
    expected = gradients(model, apart(model), x)
    ops.register_forward_fusion(replacing(LinearSiLU, ops.BasicLinear, ops.SiLU))
    torch.testing.assert_close(gradients(model, model, x), expected, rtol=1e-4, atol=1e-4)
    ops.register_backward_fusion(replacing(ScaledLinearBackward, ops.ConstantScale, ops.BasicLinear))
    torch.testing.assert_close(gradients(model, model, x), expected, rtol=1e-4, atol=1e-4)
    fuser = model._module_groups[0]
    assert [positions for _, positions in fuser._forward_ops] == [[0], [1], [2, 3], [4]]
    assert [positions for _, positions in fuser._backward_ops] == [[0], [1, 2], [3], [4]]
    assert ScaledLinearBackward.calls == 1


class Delegating(ops.FusedOperation):
    """Runs its basic ops' own passes, where none has an extra input or output."""

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, basic_op_kwargs, **quantizers):
        for op, ctx in zip(self.basic_ops, basic_op_ctxs, strict=True):
            input_ = op.op_forward(ctx, input_, **quantizers)
        return input_, [()] * len(basic_op_ctxs)


def test_basic_ops_inside_a_users_fusion_still_quantize(device, recipe):
    model, reference = (make_mlp(device, bias=False, norm="LayerNorm") for _ in range(2))
    expected = [step(apart(reference), recipe, *batch(device, index)) for index in range(2)]
    ops.register_forward_fusion(replacing(Delegating, ops.LayerNorm, ops.BasicLinear, ops.SwiGLU, ops.BasicLinear))
    assert_same([step(model, recipe, *batch(device, index)) for index in range(2)], expected)


class SelfGate(ops.FusedOperation):
    """MakeExtraOutput and Gate, joined by a channel that never leaves it."""

    def fuser_forward(self, basic_op_ctxs, input_, *, basic_op_extra_inputs, **unused):
        assert basic_op_extra_inputs == [(), (None,)]
        basic_op_ctxs[0].save_for_backward(input_)
        return input_.square(), [(None,), (2 * input_, input_.argmax(-1))]

    def fuser_backward(self, basic_op_ctxs, grad_output, *, basic_op_grad_extra_outputs):
        further = basic_op_grad_extra_outputs[1][0]
        return 2 * (grad_output * basic_op_ctxs[0].saved_tensors[0] + further), [(), ()], [(), (None,)]


def test_a_fusion_of_both_passes_comes_first_and_may_keep_a_channel_to_itself(x):
    model, seen = ops.Sequential(named("a")[0], Gate().set_extra_input_channel(0, "a")), []
    expected = gradients(model, model, x)
    ops.register_forward_fusion(lambda pipeline, **unused: seen.extend(map(type, pipeline)) or pipeline)
    ops.register_forward_backward_fusion(replacing(SelfGate, ops.MakeExtraOutput, Gate))
    torch.testing.assert_close(gradients(model, model, x), expected)
    assert seen == [SelfGate]


def test_fusions_run_in_order_once_for_each_recipe(device):
    log, model, x = [], make_mlp(device), batch(device)[0]
    for name, prepend in (("b", False), ("c", False), ("a", True)):
        ops.register_backward_fusion(lambda ops, recipe, name=name: log.append((name, type(recipe))) or ops, prepend)
    for forward in (model, model, *[inside(RECIPES["current"](), model)] * 2):
        forward(x)
    assert log == [(name, kind) for kind in (type(None), RECIPES["current"]) for name in "abc"]


def test_a_fusion_may_not_change_the_ops(device):
    ops.register_forward_fusion(lambda pipeline, **unused: pipeline[::-1])
    with pytest.raises(RuntimeError, match=r"returned \['ReLU', 'GELU'\]"):
        ops.Sequential(ops.GELU(), ops.ReLU())(randn(2, 8, device=device))
    with pytest.raises(TypeError, match="op_fusion_func is None"):
        ops.register_backward_fusion(None)


@pytest.mark.parametrize("returned, message", [(lambda g: g, "returned a Tensor"), (lambda g: (g, ()), r"\[0\] param")])
def test_wrong_gradients_are_named(device, returned, message):
    class Wrong(LearnedScale):
        def op_backward(self, ctx, grad_output):
            return returned(grad_output)

    with pytest.raises(ValueError, match=f"Wrong.*{message}"):
        Wrong(device)(randn(2, 8, device=device)).sum().backward()
