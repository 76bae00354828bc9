"""Fusible ops in a training job: checkpoints, recompute, graphs, `torch.compile` and ONNX."""

import copy
import functools
import io
import pickle
from importlib import resources

import pytest
import safetensors.torch
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tek.pytorch as te
from tek.pytorch import extra_state, ops
from tek.pytorch.graph import make
from tek.pytorch.tests import recorder
from tek.pytorch.tests.ops_support import Gate, LearnedScale, fusions, make_mlp, replacing  # noqa: F401
from tek.pytorch.tests.support import (
    RECIPES,
    WIDTH,
    assert_same,
    batch,
    delayed,
    inside,
    make_layer,
    scaling_state,
    step,
    train,
)
from tek.pytorch.tests.test_graph import cloning, graphed
from tek.pytorch.tests.test_ops_custom import Delegating
from tek.pytorch.tests.test_ops_fusion import gradients, named


def batches(device, count=4):
    return [batch(device, index) for index in range(count)]


def make_block(device):
    """Built-in fusions, a channel, a user's op, an ordinary module, and an op with state but no parameter."""
    branch, add = named("residual")
    scale, last = LearnedScale(device, torch.bfloat16), make_mlp(device)[3]
    return ops.Sequential(branch, *make_mlp(device), add, scale, torch.nn.Tanh(), ops.Quantize(True, True), last)


def test_a_resumed_run_continues_bit_for_bit(device, recipe):
    model, resumed, given = make_block(device), make_block(device), batches(device, 4)
    train(model, inside(recipe, model), given[:2])
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_same(*(train(side, inside(recipe, side), given[2:]) for side in (resumed, model)))
    stateful = [key for key, value in model.state_dict().items() if key.endswith("_extra_state") and value.numel()]
    assert len(stateful) == 4 * recipe.delayed()


def unpickled(payload):
    return extra_state._Reader(payload.numpy().tobytes()).load()


def pickled(saved):
    extra_state._Writer(file := io.BytesIO(), protocol=4).dump(saved)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def test_extra_state_is_nested_and_has_a_column_for_each_quantizer(device):
    step(op := make_mlp(device)[3], delayed(), *batch(device))
    saved, live = unpickled(op.state_dict()["basic_ops.0._extra_state"]), op.basic_ops[0].fp8_meta
    for mode, side, count in (("forward", "fwd", 2), ("backward", "bwd", 1)):
        assert set(saved[mode]) == {"recipe", f"scale_{side}", f"amax_history_{side}", "extra_fp8_variables"}
        assert_same(saved[mode][f"amax_history_{side}"], live[f"scaling_{side}"].amax_history[:, :count].cpu())
        assert_same(saved[mode][f"scale_{side}"][-1:], op.basic_ops[0].get_quantizer(mode, count - 1).scale.cpu())


@pytest.mark.parametrize("sample, backward", [("ops_v1", True), ("ops_te_2.19", False)])
def test_stored_state_loads_with_its_scales(device, sample, backward):
    """Each file has the `_extra_state` of this pipeline after three steps, and what `get_quantizer` then gave."""
    saved = safetensors.torch.load((resources.files(__package__) / f"data/{sample}.safetensors").read_bytes())
    model, expected = make_mlp(device).append(ops.Quantize(True, backward)), saved.pop("scales")
    assert not model.load_state_dict(saved, strict=False).unexpected_keys
    basic = [op for op in model.modules() if isinstance(op, ops.BasicOperation)]
    slots = [(op, mode, i) for op in basic for mode in ("forward", "backward") for i in range(op.num_quantizers(mode))]
    assert_same(torch.cat([op.get_quantizer(mode, i).scale.cpu() for op, mode, i in slots]), expected)
    assert (expected != 1).all()


def test_an_op_takes_over_a_modules_state(device):
    step(layer := make_layer(device, bias=False), delayed(), *batch(device))
    op = ops.BasicLinear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16)
    op.load_state_dict(layer.state_dict())
    assert_same(*(step(side, delayed(), *batch(device, 1)) for side in (op, layer)))


def half(**changes):
    return {"recipe": delayed(), "scale_fwd": torch.ones(2), "amax_history_fwd": torch.zeros(4, 2)} | changes


@pytest.mark.parametrize(
    "saved, message",
    [
        ({"forward": half(scale_fwd=torch.ones(3))}, "scale_fwd is not a tensor of shape"),
        ({"forward": half(), "backward": {"recipe": delayed()}}, "lacks the entry 'scale_bwd'"),
        ({"forward": {"recipe": delayed()}}, "lacks the entry"),
        ({"forward": half(recipe=print)}, "names builtins.print"),
        ({"forward": half(recipe="delayed")}, "not a recipe"),
        ({"forward": half(amax_history_fwd=torch.zeros(2**40, 0))}, "history has 1099511627776 entries"),
        ({"forward": 3}, "cannot be read"),
        ({"sideways": half()}, "sideways"),
        ({"forward": half(), "tek_version": 2}, "tek_version 2"),
    ],
)
def test_a_bad_payload_is_refused_and_changes_nothing(device, saved, message):
    step(model := make_mlp(device)[3:], delayed(), *batch(device))
    before = copy.deepcopy([model[0].weight, scaling_state(model)])
    state = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    with pytest.raises(pickle.UnpicklingError, match=f"0.basic_ops.0._extra_state.*{message}"):
        model.load_state_dict(state | {"0.basic_ops.0._extra_state": pickled(saved)})
    assert_same([model[0].weight, scaling_state(model)], before)


@pytest.mark.parametrize("saved", [{}, {"forward": {"recipe": RECIPES["current"](), "extra_fp8_variables": {}}}])
def test_a_payload_without_scales_changes_none(device, saved):
    step(op := make_mlp(device)[3].basic_ops[0], delayed(), *batch(device))
    before = scaling_state(op)
    op.set_extra_state(pickled(saved))
    assert_same(scaling_state(op), before)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("checkpoint", [te.checkpoint, torch.utils.checkpoint.checkpoint], ids=["te", "torch"])
def test_recompute_changes_nothing(device, checkpoint, reentrant):
    model, twin = make_block(device), make_block(device)
    forward = inside(delayed(), functools.partial(checkpoint, model, use_reentrant=reentrant))
    assert_same(train(model, forward, batches(device, 3)), train(twin, inside(delayed(), twin), batches(device, 3)))


@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_graphs_replay_eager_steps(device, monkeypatch, name):
    if device.type == "cpu":
        monkeypatch.setattr(make, "_graphing", recorder.recording)
    recipe = RECIPES[name]()
    model, twin = graphed(make_block(device), device, recipe), make_block(device)
    assert_same(*(train(side, cloning(inside(recipe, side)), batches(device, 3)) for side in (model, twin)))


@pytest.fixture
def counter():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def test_one_graph_serves_every_step_and_every_block(device, counter):
    for _ in range(2):
        model, twin = make_block(device), make_block(device)
        forward = inside(delayed(), torch.compile(model, fullgraph=True, backend=counter))
        assert_same(train(model, forward, batches(device)), train(twin, inside(delayed(), twin), batches(device)))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fusions")
def test_extra_tensors_keywords_and_users_fusions_compile(device, counter):
    ops.register_forward_fusion(replacing(Delegating, ops.GELU, ops.Reshape))
    scale, x = LearnedScale(device), batch(device)[0].float()
    model = make_mlp(device, dtype=torch.float32)[:2] + [ops.MakeExtraOutput(), ops.SwiGLU(), Gate(), scale]
    model += [ops.GELU(), ops.Reshape((-1, 8)), ops.L2Normalization(), ops.MakeExtraOutput()]

    def forward(x, gate):
        return model(x, gate, op_kwargs={scale: {"shift": 0.5}})

    compiled = torch.compile(forward, fullgraph=True, backend=counter, dynamic=True)
    for rows in (32, 20):
        assert_same(*(gradients(model, side, x[:rows], x[:rows].roll(1)) for side in (compiled, forward)))
    assert counter.frame_count == 1


def test_a_compiled_pipeline_runs_users_code_in_every_call(device, counter, fusions):  # noqa: F811
    model, (x, _), calls = make_mlp(device, bias=False), batch(device), []
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    expected = [compiled(x) for _ in range(3)]

    class Counting(Delegating):
        def fuser_forward(self, *args, **kwargs):
            calls.append(1)
            return super().fuser_forward(*args, **kwargs)

    ops.register_forward_fusion(replacing(Counting, ops.RMSNorm, ops.BasicLinear))
    assert_same([compiled(x) for _ in range(3)], expected)
    assert len(calls) == 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_outputs_that_are_inputs_or_quantized_compile(device, counter, backend):
    front = ops.Sequential(ops.MakeExtraOutput(), ops.Quantize(False, True), make_mlp(device)[0], ops.Quantize())
    back, x = ops.Sequential(ops.Identity(), ops.MakeExtraOutput()), batch(device)[0]

    def forward(x):
        y, residual = front(x * 2)
        return y * 1, *back(residual), residual * 4

    compiled = torch.compile(forward, fullgraph=True, backend=backend)
    got, want = (gradients(front, inside(RECIPES["current"](), side), x) for side in (compiled, forward))
    assert_same(got[:4], want[:4])
    assert (got[4] - want[4]).norm() < 2**-3 * want[4].norm()  # eager mode sums into the quantized gradient


@pytest.mark.parametrize("mixed", [True, False], ids=["torch.autocast", "a wider bias"])
@pytest.mark.parametrize("start", [0, 3], ids=["mlp", "linear"])
def test_fusing_changes_no_type(device, counter, mixed, start):
    model, x = make_mlp(device, dtype=torch.float32 if mixed else torch.bfloat16)[start:], batch(device)[0]
    model[-1].basic_ops[1].float()
    basic = [op for op in model.modules() if isinstance(op, ops.BasicOperation)]
    with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
        sides = model, torch.nn.Sequential(*basic), torch.compile(model, fullgraph=True, backend=counter)
        assert {side(x).dtype for side in sides} == {torch.bfloat16 if mixed else torch.float32}


def test_an_addition_in_place_breaks_the_graph(device, counter):
    op, x = ops.AddExtraInput(in_place=True), batch(device)[0]
    assert_same(torch.compile(lambda x: (op(x, extra := x * 2), extra * 1)[1], backend=counter)(x), x * 2 + x)


@pytest.mark.parametrize("index", range(4))
def test_an_op_compiles_by_itself(device, counter, index):
    op, x = make_mlp(device)[index], batch(device)[0]
    compiled = torch.compile(op, fullgraph=True, backend=counter)
    assert_same(*(gradients(op, inside(RECIPES["current"](), side), x) for side in (compiled, op)))


@pytest.mark.full
def test_a_pipeline_exports_to_onnx():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    branch, add = named("residual")
    model = ops.Sequential(branch, *make_mlp("cpu", dtype=torch.float32), add, LearnedScale("cpu")).eval()
    model += [ops.ClampedSwiGLU(glu_interleave_size=8), ops.L2Normalization(), ops.Dropout(0.5).eval()]
    expected = model(x := batch("cpu")[0].float())
    te.export.assert_warmed_up(model)
    with te.onnx_export(True), torch.no_grad():
        program = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-5)
