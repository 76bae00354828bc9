"""`make_graphed_callables`. With no GPU, `recorder` stands in for CUDA graphs."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import tek.pytorch as te
from tek.pytorch import graph
from tek.pytorch.distributed import CudaRNGStatesTracker, checkpoint
from tek.pytorch.graph import make, make_graphed_callables
from tek.pytorch.quantization import FP8GlobalStateManager
from tek.pytorch.rng import Snapshot
from tek.pytorch.tests import recorder
from tek.pytorch.tests.support import (
    RECIPES,
    WIDTH,
    assert_same,
    batch,
    delayed,
    inside,
    make_layer,
    make_model,
    results,
    scaling_state,
    train,
)

real_graphing = make._graphing


@pytest.fixture(autouse=True)
def _graphs(monkeypatch):
    recorder.stand_in(monkeypatch)


def sample(device):
    """Far larger than any batch, so that an amax left by the warm-up shows."""
    return (torch.full((32, WIDTH), 300.0, dtype=torch.bfloat16, device=device, requires_grad=True),)


def graphed(module, device, recipe, **options):
    return make_graphed_callables(module, sample(device), 1, enabled=recipe is not None, recipe=recipe, **options)


def cloning(forward):
    return lambda *args, **kwargs: forward(*args, **kwargs).clone()


def batches(device, count=4):
    return [batch(device, index) for index in range(count)]


def test_replays_equal_eager_steps(device, recipe):
    model, twin = graphed(make_model(device), device, recipe), make_model(device)
    assert_same(*(train(x, cloning(inside(recipe, x)), batches(device)) for x in (model, twin)))


def test_a_replay_runs_no_python_and_needs_no_autocast(device):
    model, twin, calls = make_model(device), make_model(device), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    graphed(model, device, delayed())
    calls.clear()
    assert_same(train(model, cloning(model), batches(device)), train(twin, inside(delayed(), twin), batches(device)))
    assert not calls


def test_without_graphs_the_callable_runs_in_the_captured_recipe(monkeypatch):
    monkeypatch.setattr(make, "_graphing", real_graphing)
    model, twin = graphed(make_model("cpu"), "cpu", delayed()), make_model("cpu")
    assert_same(train(model, model, batches("cpu")), train(twin, inside(delayed(), twin), batches("cpu")))
    with pytest.raises(ValueError, match="like the sample"):
        model(batch("cpu", rows=16)[0])


def test_warm_up_leaves_no_trace(device):
    layer, tracker = make_layer(device, fuse_wgrad_accumulation=True), CudaRNGStatesTracker()
    tracker.add("stream", 3)
    layer.weight.main_grad = torch.ones_like(layer.weight, dtype=torch.float32)
    norm = torch.nn.BatchNorm1d(WIDTH, device=device, dtype=torch.bfloat16)
    model = torch.nn.Sequential(layer, torch.nn.Dropout(), norm)
    results(model, inside(delayed(), model), *batch(device))

    def state():
        gradients = [layer.weight.main_grad, layer.bias.grad, norm.weight.grad]
        return copy.deepcopy([scaling_state(model), gradients, list(model.buffers())])

    before, generators = state(), Snapshot.of_all()
    graphed(model, device, delayed())
    assert_same(state(), before)
    assert generators.unchanged()


def test_each_replay_draws_fresh_bits(device):
    tracker, recipe, (x, grad) = CudaRNGStatesTracker(), RECIPES["nvfp4"](), batch(device)
    tracker.add("stream", 3)
    layer = make_layer(device)

    def drop(x):
        if device.type == "cpu":  # `recorder` cannot follow a fork
            return torch.nn.functional.dropout(x)
        with tracker.fork("stream"):
            return torch.nn.functional.dropout(x)

    rounding, dropping = graphed(layer, device, recipe), graphed(drop, device, None)
    first, second = (results(layer, cloning(rounding), x, grad) for _ in range(2))
    assert torch.equal(first["y"], second["y"]) and not torch.equal(first["weight"], second["weight"])
    generators = Snapshot.of_all()
    masks = [dropping(x).clone() for _ in range(2)]
    generators.restore()
    assert not torch.equal(*masks)
    assert_same(masks, [drop(x) for _ in range(2)])


@pytest.mark.claim("te-2.19", 2937)
@pytest.mark.parametrize("clone", [True, False])
def test_returned_gradients_survive_later_replays(device, clone):
    layer = graphed(make_layer(device), device, None, clone_param_grads_on_return=clone)

    def gradients(index):
        x, grad = batch(device, index)
        return torch.autograd.grad(layer(x.requires_grad_()), [x, layer.weight, layer.bias], grad)

    kept = gradients(0)
    expected = copy.deepcopy(kept)
    gradients(1)
    assert [torch.equal(*pair) for pair in zip(kept, expected, strict=True)] == [clone] * 3


def microbatches(model, forward, device, after=lambda: None):
    """Three steps of three microbatches, with gradients accumulated, and the weights changed between steps."""
    history = []
    for index in range(9):
        x, grad = batch(device, index)
        torch.manual_seed(index)
        y = forward(x.requires_grad_(), is_first_microbatch=index % 3 == 0)
        history.append(y.detach().clone())
        y.backward(grad)
        after()
        gradients = [getattr(p, "main_grad", p.grad) for p in model.parameters()]
        history.append(copy.deepcopy([x.grad, gradients, scaling_state(model)]))
        with torch.no_grad():  # after the first too, which only a cached weight does not show
            for parameter in model.parameters():
                parameter *= 1.25 if index % 3 != 1 else 1
    return history


@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_cached_weights_follow_is_first_microbatch(device, name):
    recipe, (layer, twin) = RECIPES[name](), (make_layer(device, parameters_split=("a", "b")) for _ in range(2))
    graphed(layer, device, recipe, cache_quantized_params=True)
    assert_same(*(microbatches(x, inside(recipe, x), device) for x in (layer, twin)))
    with pytest.raises(ValueError, match="is_first_microbatch is None"):
        layer(*sample(device))


def test_a_cache_that_the_graph_has_not_filled_is_not_used(device):
    layer, twin = graphed(make_layer(device), device, delayed(), cache_quantized_params=True), make_layer(device)
    for module in (layer, twin):
        module.weight.data *= 2
    assert_same(*(inside(delayed(), x)(batch(device)[0], is_first_microbatch=False) for x in (layer, twin)))


@pytest.mark.claim("te-2.13", 2614)
@pytest.mark.parametrize(("fused", "late"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", ["delayed", "current", None])
def test_weight_gradients_go_where_they_do_eagerly(device, name, fused, late):
    def run(graphs):
        torch.manual_seed(0)
        options = {"fuse_wgrad_accumulation": fused, "delay_wgrad_compute": late}
        mlp = te.LayerNormMLP(WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device, **options)
        recipe, hooks = name and RECIPES[name](), []
        mlp.register_wgrad_accumulation_and_reduce_hooks(lambda: hooks.append(1))
        for weight in (mlp.fc1_weight, mlp.fc2_weight) * fused:
            weight.main_grad, weight.grad_added_to_main_grad = torch.ones_like(weight, dtype=torch.float32), False
        if graphs:
            graphed(mlp, device, recipe, cache_quantized_params=True)
            assert not getattr(mlp.fc1_weight, "grad_added_to_main_grad", False)
        history = microbatches(mlp, inside(recipe, mlp) if recipe else mlp, device, mlp.backward_dw)
        return history, len(hooks), getattr(mlp.fc1_weight, "grad_added_to_main_grad", False)

    assert_same(run(True), run(False))


ORDER = [1, 2, 1, 2, -2, -1, 1, 2, -2, -1, -2, -1]


def pipeline(call, order, chunks, device, wgrad):
    """Run `call(chunk, microbatch, layer, x)` in an order. Each chunk's backward pass is a pass of its own."""
    history, counts, tapes = [], dict.fromkeys(order, 0), {}
    for entry in order:
        chunk, index = int(abs(entry)) - 1, counts[entry]
        counts[entry] += 1
        if entry > 0:
            x = y = (tapes[chunk - 1, index][1] if chunk else batch(device, index)[0]).detach().clone().requires_grad_()
            with te.autocast(recipe=delayed()):
                for layer in range(chunks[chunk]):
                    y = call(chunk, index, layer, y, is_first_microbatch=index == 0)
            tapes[chunk, index] = x, y
            history.append(y.detach().clone())
        elif entry % 1:
            for layer in range(chunks[chunk]):
                wgrad(chunk, index, layer)
        else:
            x, y = tapes[chunk, index]
            y.backward(tapes[chunk + 1, index][0].grad if chunk + 1 < len(chunks) else batch(device, index)[1])
            history.append(x.grad)
    return history


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_pipeline_order_equals_eager_passes(device, reuse, late):
    order = [1, 2, 1, 2, -2, -1, -2.5, 1, 2, -2, -1.5, -1, -2.5, -1.5, -2, -1, -2.5, -1.5] if late else ORDER
    models = [torch.nn.ModuleList(make_layer(device, seed=i, delay_wgrad_compute=late) for i in range(3)) for _ in "ab"]
    options = {"_order": order, "_num_layers_per_chunk": [2, 1], "_reuse_graph_input_output_buffers": reuse}
    options |= {"enabled": True, "recipe": delayed(), "cache_quantized_params": True}
    graphs = make_graphed_callables(tuple(models[0]), (sample(device),) * 9, 1, **options)
    found = []
    for model, pick in zip(
        models, (lambda c, m, n: graphs[6 + m if c else 2 * m + n], lambda c, m, n: models[1][2 * c + n]), strict=True
    ):

        def call(chunk, microbatch, layer, x, pick=pick, **flag):
            return pick(chunk, microbatch, layer)(x, **flag)

        def wgrad(*place, pick=pick):
            pick(*place).backward_dw()

        steps = [pipeline(call, order, [2, 1], device, wgrad) for _ in range(2)]
        found.append([steps, [p.grad for p in model.parameters()], scaling_state(model)])
    assert_same(*found)
    assert (len({x._recording._inputs[0].data_ptr() for x in graphs}) < 9) == (reuse and not late)


def test_an_ordered_graph_holds_a_modules_own_call_and_takes_megatrons_hints(device):
    class Half(torch.nn.Sequential):
        def __call__(self, x):
            return self[0](x)

    model, (x, grad) = Half(*make_model(device)), batch(device)
    (graphed,) = make_graphed_callables((model,), (sample(device),), 1, allow_unused_input=True, _order=[1, -1])
    found = results(model[0], lambda x: graphed(x, cuda_graph_stream=None, cuda_graph_event=None), x, grad)
    assert_same(found, results(model[0], model[0], x, grad))


def test_a_module_whose_call_picks_its_graph_also_runs_without_it(device):
    class Picks(torch.nn.Sequential):
        graphs = ()

        def __call__(self, x):
            return 2 * self.graphs[0](x + 1) if self.graphs else super().__call__(x)

    model, x = Picks(*make_model(device)), sample(device)[0]
    expected = 2 * model(x + 1).detach()
    model.graphs = make_graphed_callables((model,), (sample(device),), 1, _order=[1, -1])
    assert_same(model(x), expected)
    assert_same(model.eval()(x), expected)


def test_modules_in_a_tuple_are_enabled_one_by_one(device):
    model, twin = make_model(device), make_model(device)
    both = make_graphed_callables(tuple(model), (sample(device),) * 2, enabled=(True, False), recipe=delayed())
    assert both == tuple(model)
    expected = train(twin, lambda x: twin[1](inside(delayed(), twin[0])(x)), batches(device))
    assert_same(train(model, cloning(inside(delayed(), model)), batches(device)), expected)


def test_a_function_takes_nested_arguments_and_gives_nested_results(device):
    layer, (x, grad), mask = make_layer(device), batch(device), batch(device, 1)[0] > 0

    def function(x, power, *, more):
        y = inside(delayed(), layer)(x * more["factors"][0]) ** power
        return {"y": y.masked_fill(more["mask"], 0), "sign": y > 0, "label": "text"}

    def call(function):
        layer.reset_fp8_meta_tensors()
        found = {}

        def forward(x):
            found.update(function(x, 2, more={"mask": mask, "factors": [grad]}))
            return found["y"].clone()

        return results(layer, forward, x, grad), found["sign"].clone(), found["label"] == "text"

    more = {"mask": ~mask, "factors": [x]}
    captured = make_graphed_callables(function, (*sample(device), 2), sample_kwargs={"more": more})
    assert_same(call(captured), call(function))


@pytest.mark.claim("te-2.19", 2831)
def test_capture_time_hooks_run_outside_the_graphs_and_in_no_replay(device):
    events, count = [], torch.zeros((), device=device)

    def hook(name):
        def run(module):
            assert module is model[0]
            events.append(name)
            count.add_(1).item()  # which no capture allows

        return run

    hooks = {
        "forward_pre_hooks": {0: hook("before"), 1: hook("also before")},
        "forward_hooks": {2: hook("after")},
        "backward_pre_hooks": {3: hook("before backward")},
        "backward_hooks": {4: hook("after backward")},
    }
    model, ends = make_model(device), {f"{x}_warmup_hook": lambda x=x: events.append(x) for x in ("pre", "post")}
    make_graphed_callables(tuple(model), (sample(device),) * 2, 2, capture_time_hooks=[hooks, None], **ends)
    results(model, model, *batch(device))
    one = ["before", "also before", "after", "before backward", "after backward"]
    assert events == ["pre", *one, *one, "post", *one] and count == 15


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("outside", [True, False])
def test_checkpoints_and_graphs_nest_either_way(device, outside, reentrant):
    model, twin = make_model(device), make_model(device)
    if outside:
        graphed(model, device, delayed())
        forward = lambda x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=reentrant)  # noqa: E731
    else:
        forward = graphed(lambda x: checkpoint(model, x, use_reentrant=reentrant).sin(), device, delayed())
    expected = train(twin, inside(delayed(), lambda x: twin(x).sin()), batches(device))
    assert_same(train(model, cloning(inside(delayed(), forward)), batches(device)), expected)


def test_a_checkpoint_that_draws_random_numbers_is_refused_in_a_graph(device):
    with pytest.raises(NotImplementedError, match="draws random numbers"):
        graphed(lambda x: checkpoint(torch.nn.functional.dropout, x), device, None)


def test_a_second_backward_pass_needs_retain_graph_in_backward(device):
    (x, grad), models = batch(device), [make_model(device) for _ in range(2)]
    once, twice = (graphed(model, device, None, retain_graph_in_backward=model is models[1]) for model in models)
    x.requires_grad_()
    y = twice(x)
    assert_same(*(torch.autograd.grad(y, [x, *twice.parameters()], grad, retain_graph=True) for _ in range(2)))
    (y := once(x)).backward(grad, retain_graph=True)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward(grad)


def test_what_would_silently_corrupt_a_gradient_raises(device):
    layer, (x, grad) = make_layer(device, fuse_wgrad_accumulation=True), batch(device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    graphed(layer, device, None)
    stale, _ = layer(x), layer(x)
    with pytest.raises(RuntimeError, match="overwritten"):
        stale.backward(grad)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    with pytest.raises(RuntimeError, match="main_grad has been replaced"):
        layer(x).backward(grad)
    late = graphed(torch.nn.Sequential(make_layer(device, delay_wgrad_compute=True)), device, None)
    late(x).backward(grad)
    with pytest.raises(RuntimeError, match="after backward_dw"):
        late(x)
    late.backward_dw()
    assert late[0].weight.grad is not None and late(x).shape == x.shape


def test_a_call_unlike_the_sample_is_refused(device):
    x = batch(device)[0]
    function = make_graphed_callables(lambda x, power, scale: x**power * scale, (x, 2), sample_kwargs={"scale": x})
    for args, kwargs, error, message in [
        ((x[:8], 2), {"scale": x}, ValueError, r"args\[0\] is torch.bfloat16\[8, 64\]"),
        ((x, 3), {"scale": x}, ValueError, r"args\[1\] is 3; accepted: 2"),
        ((x, 2), {"scale": x.float()}, ValueError, "scale is torch.float32"),
        ((*sample(device), 2), {"scale": x}, ValueError, "requires a gradient"),
        ((x,), {"scale": x}, TypeError, "1 positional"),
        ((x, 2), {}, TypeError, "scale is missing"),
        ((x, 2), {"scale": x, "mask": x}, TypeError, "mask is not in sample_kwargs"),
    ]:
        with pytest.raises(error, match=message):
            function(*args, **kwargs)
    assert_same(function(x, 2, scale=x, mask=None), x**2 * x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_warmup_iters": -1}, ValueError, "num_warmup_iters is -1"),
        ({"enabled": (True, False)}, ValueError, "enabled is 2 long"),
        ({"enabled": True, "fp8_enabled": True}, ValueError, "both given"),
        ({"_order": [1, 1, -1]}, ValueError, "equally many"),
        ({"_order": [-1, 1]}, ValueError, "too early"),
        ({"_order": [0]}, ValueError, "_order holds 0"),
        ({"_order": [1, -1, 1, -1]}, ValueError, "sample_args is 1 long"),
        ({"_order": [1, -1], "_num_layers_per_chunk": [2]}, ValueError, "_num_layers_per_chunk"),
        ({"_reuse_graph_input_output_buffers": True}, ValueError, "without _order"),
        ({"capture_time_hooks": [{"hooks": {}}]}, ValueError, "has the key 'hooks'"),
        ({"capture_time_hooks": [{"forward_hooks": {0: lambda *_: 1}}]}, RuntimeError, "returned a value"),
        ({"pre_warmup_hook": 3}, TypeError, "pre_warmup_hook"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(device, options, error, message):
    layer = make_layer(device)
    with pytest.raises(error, match=message):
        make_graphed_callables((layer,), (sample(device),), **options)
    assert "forward" not in vars(layer) and not graph.is_graph_capturing()


def test_a_module_that_writes_its_own_gradients_is_refused(device):
    layer = make_layer(device)
    layer.bias.register_hook(lambda grad: setattr(layer.weight, "grad", torch.ones_like(layer.weight)))
    with pytest.raises(NotImplementedError, match="writes a parameter's grad"):
        graphed(layer, device, None)
    assert layer.weight.grad is None


def test_an_unused_input_must_be_allowed(device):
    with pytest.raises(RuntimeError, match="allow_unused_input"):
        make_graphed_callables(lambda x, y: 2 * x, sample(device) * 2)
    x, y = *sample(device), *sample(device)
    make_graphed_callables(lambda x, y: 2 * x, (x, y), allow_unused_input=True)(x, y).sum().backward()
    assert y.grad is None and (x.grad == 2).all()


def test_a_capture_under_no_grad_serves_inference_and_hides_no_gradient(device):
    model, twin, (x, grad) = make_model(device), make_model(device), batch(device)
    with torch.no_grad():
        graphed(model, device, delayed())
        assert_same(model(x), inside(delayed(), twin)(x))
        assert model(x).data_ptr() == model(grad).data_ptr()
        inside(delayed(), twin)(grad)
    assert_same(results(model, model, x, grad), results(twin, inside(delayed(), twin), x, grad))


def test_evaluation_copies_and_reset_run_eagerly(device):
    model, twin, x = graphed(make_model(device), device, None), make_model(device), batch(device)[0]
    recording = weakref.ref(model.forward._recording)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other[1].weight.data.zero_()
        assert_same(other(x), other[1].bias.expand_as(x))
    assert_same(model.eval()(x[:8]), twin(x[:8]))
    model.train().reset()
    assert recording() is None
    assert_same(model(x), twin(x))


@pytest.mark.claim("te-2.13", 2657)
def test_a_framework_can_capture_by_itself(device):
    """As Megatron does."""
    model, twin, (x, grad), recipe = make_model(device), make_model(device), batch(device), delayed()
    saved, leaves = graph.save_fp8_tensors([model], recipe), [x.requires_grad_(), *model.parameters()]
    graph.set_capture_start()
    try:
        with make._graphing(device, None) as new_graph:
            torch.autograd.grad(inside(recipe, model)(x), leaves, grad)
            with (forward := new_graph()).capturing():
                y = inside(recipe, model)(x)
            with (backward := new_graph()).capturing():
                gradients = torch.autograd.grad(y, leaves, grad)
    finally:
        graph.set_capture_end()
    graph.restore_fp8_tensors([model], saved)
    for given in batches(device):
        torch._foreach_copy_([x.data, grad], given)
        with te.autocast(recipe=recipe):
            for layer in model:
                FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)
            forward.replay()
        backward.replay()
        FP8GlobalStateManager.reduce_and_update_fp8_tensors(forward=False)
        expected = results(twin, inside(recipe, twin), *given)
        assert_same([y, *gradients, *scaling_state(model).values()], list(expected.values()))


@pytest.mark.gpu
def test_reused_buffers_keep_memory_flat_in_the_number_of_microbatches(device):
    def memory(count):
        gc.collect()
        torch.cuda.empty_cache()
        before, x = torch.cuda.memory_reserved(), torch.ones(8192, 1024, dtype=torch.bfloat16, device=device)
        options = {"_order": [1, -1] * count, "_reuse_graph_input_output_buffers": True}
        layer = make_layer(device, 1024, 1024)
        graphs = make_graphed_callables((layer,), ((x.requires_grad_(),),) * count, 1, **options)
        assert len(graphs) == count
        return torch.cuda.memory_reserved() - before

    memory(1)  # workspaces
    assert memory(16) < 1.3 * memory(4)


@pytest.mark.gpu
def test_a_live_autograd_graph_is_refused_only_on_the_default_stream(device):
    layer, (x, grad) = make_layer(device), batch(device)
    y = layer(x)
    with pytest.raises(RuntimeError, match="still part of an autograd graph"):
        graphed(layer, device, None)
    del y
    with torch.cuda.stream(torch.cuda.Stream()):  # as Megatron builds its data-parallel wrapper
        held = layer.weight.view_as(layer.weight)
    graphed(layer, device, None)
    del held
    assert_same(results(layer, layer, x, grad), results(twin := make_layer(device), twin, x, grad))
