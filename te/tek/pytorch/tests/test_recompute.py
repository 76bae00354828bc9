"""Recomputed runs equal those that keep their activations, and named random streams."""

import contextlib
import copy
import functools
import weakref

import pytest
import torch
import torch.utils.checkpoint

import tek.pytorch as te
from tek.pytorch import distributed
from tek.pytorch.distributed import CudaRNGStatesTracker, activation_recompute_forward, checkpoint
from tek.pytorch.tests.support import assert_same, batch, delayed, inside, make_layer, make_model, scaling_state, train

CHECKPOINTS = {
    f"{owner}-{'reentrant' if flag else 'hooks'}": functools.partial(function, use_reentrant=flag)
    for owner, function in (("ours", checkpoint), ("torch", torch.utils.checkpoint.checkpoint))
    for flag in (True, False)
}


@pytest.fixture(params=CHECKPOINTS)
def again(request):
    return CHECKPOINTS[request.param]


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_as_without(again, device, program, depth=2):
    """`program(model, run, x)` trains alike whether `run` checkpoints or calls."""
    batches, found = [batch(device, index) for index in range(4)], []
    for run in (again, directly):
        model = make_model(device, depth)
        found.append(train(model, functools.partial(program, model, run), batches))
    assert_same(*found)


def test_autocast_outside(device, again, recipe):
    assert_as_without(again, device, inside(recipe, lambda model, run, x: run(model, x)))


@pytest.mark.claim("te-2.19", 3284)
def test_autocast_inside(device, again):
    assert_as_without(again, device, lambda model, run, x: run(inside(delayed(), model), x))


def test_scales_that_advance_inside_the_function(device, again):
    def body(model, x):
        return inside(delayed(), model[0])(model[1](inside(delayed(), model[0])(x)))

    assert_as_without(again, device, lambda model, run, x: run(body, model, x))


def test_autocast_switched_off_for_the_first_layer(device, again):
    def body(model, x):
        with te.autocast(enabled=False):
            x = model[0](x)
        return model[1](x)

    assert_as_without(again, device, inside(delayed(), lambda model, run, x: run(body, model, x)))


def test_a_module_in_two_checkpoints_advances_once(device, again):
    assert_as_without(again, device, inside(delayed(), lambda model, run, x: run(model, run(model, x))))


@pytest.mark.parametrize("inner", CHECKPOINTS)
def test_nested_checkpoints(device, again, inner):
    def program(model, run, x):
        nested = directly if run is directly else CHECKPOINTS[inner]
        return run(lambda x: nested(model[1], nested(model[0], x)).sin(), x)

    assert_as_without(again, device, inside(delayed(), program))


@pytest.mark.parametrize("cached", [False, True])
def test_microbatches_whose_backward_passes_come_in_reverse(device, again, cached):
    def program(model, run, x):
        flags = (True, False, False) if cached else (None,) * 3
        calls = [functools.partial(model[0], is_first_microbatch=flag) for flag in flags]
        return torch.cat([inside(delayed(), run)(call, x * 4**n) for n, call in enumerate(calls)])[::3]

    assert_as_without(again, device, program, 1)


def test_the_second_backward_pass_recomputes_alike(device, again):
    model, (x, grad) = make_model(device), batch(device)
    y = inside(delayed(), again)(model, x.requires_grad_())
    before, gradients = scaling_state(model), []
    for _ in range(2):
        model.zero_grad()
        y.backward(grad, retain_graph=True)
        gradients.append(model[1].weight.grad)
        for layer in model:
            layer.fp8_meta["scaling_bwd"].scale.fill_(1)
    assert_same(*gradients)
    assert_same(*({k: v for k, v in state.items() if "fwd" in k} for state in (before, scaling_state(model))))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_scales_stay_under_no_grad(device, again):
    model = make_model(device)
    with torch.no_grad():
        again(inside(delayed(), model), batch(device)[0].requires_grad_())
    assert (model[0].fp8_meta["scaling_fwd"].scale == 1).all()


def test_a_failed_recompute_leaves_the_live_state(device, again):
    model, (x, grad) = make_model(device), batch(device)

    def body(x):
        y = model[0](x)
        if distributed.in_fp8_activation_recompute_phase():
            raise KeyError("second pass")
        return model[1](y)

    y, before = inside(delayed(), again)(body, x.requires_grad_()), scaling_state(model)
    with pytest.raises(KeyError, match="second pass"):
        y.backward(grad)
    assert_same(scaling_state(model), before)
    assert_same(model(x), make_model(device)(x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activations_are_not_kept_and_keywords_get_gradients(device, reentrant):
    model, (x, grad), hidden, phases = make_model(device), batch(device), [], []

    def body(x, *, more):
        phases.append(
            (distributed.is_fp8_activation_recompute_enabled(), distributed.in_fp8_activation_recompute_phase())
        )
        y = model(x * more["factor"])
        hidden.append(weakref.ref(y.untyped_storage()))
        return {"y": y.sin(), "count": 3}

    factor, entered = grad.clone().requires_grad_(), []

    @contextlib.contextmanager
    def context(name):
        entered.append(name)
        yield

    options = {"use_reentrant": reentrant, "context_fn": lambda: (context("first"), context("second"))}
    found = inside(delayed(), checkpoint)(body, x, more={"factor": factor}, **options)
    assert hidden[0]() is None and found["count"] == 3
    found["y"].backward(grad)
    assert factor.grad.any() and entered == ["first", "second"] and phases == [(True, False), (True, True)]


def test_parameters_get_gradients_although_no_argument_needs_one(device):
    layer, (x, grad) = make_layer(device), batch(device)
    checkpoint(layer, x).backward(grad)
    assert_same(layer.weight.grad, torch.autograd.grad(layer(x), layer.weight, grad)[0])


class Foreign:
    """A tracker that is not tek's."""

    def __init__(self):
        self.count = 0

    def get_states(self):
        return self.count

    def set_states(self, states):
        self.count = states


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_second_pass_draws_the_same_numbers_from_every_stream(device, reentrant):
    def run(call):
        tracker, foreign, x = CudaRNGStatesTracker(), Foreign(), batch(device)[0].requires_grad_()
        tracker.add("model-parallel-rng", 7)
        torch.manual_seed(0)

        def body(x):
            foreign.count += 1
            with tracker.fork():
                x = torch.nn.functional.dropout(x)
            return (torch.nn.functional.dropout(x) * foreign.count).sin()

        call(body, x, foreign).sum().backward()
        return x.grad, body(x)

    def recomputed(body, x, foreign):
        return checkpoint(body, x, use_reentrant=reentrant, get_rng_state_tracker=lambda: foreign)

    assert_same(run(recomputed), run(lambda body, x, _: body(x)))


def test_a_frameworks_own_checkpoint_can_mark_its_passes(device):
    model, twin, batches = make_model(device), make_model(device), [batch(device, index) for index in range(3)]
    for x, _ in batches:
        with te.autocast(recipe=delayed()), torch.no_grad(), activation_recompute_forward(True, False):
            model(x)
    outputs = [inside(delayed(), twin)(x) for x, _ in batches]
    for (x, grad), y in zip(batches, outputs, strict=True):
        with te.autocast(recipe=delayed()), activation_recompute_forward(True, True):
            recomputed = model(x)
        assert_same(recomputed, y)
        torch.autograd.backward([recomputed, y], [grad, grad])
    assert_same(scaling_state(model), scaling_state(twin))


@pytest.mark.parametrize(
    "options", [{"use_reentrant": "yes"}, {"determinism_check": "all"}, {"context_fn": 1}, {"get_rng_state_tracker": 1}]
)
def test_a_bad_keyword_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} is"):
        checkpoint(torch.sin, torch.ones(1), **options)


def test_a_fork_draws_from_its_own_stream(device):
    tracker = CudaRNGStatesTracker()
    tracker.add("a", 5)
    draw = functools.partial(torch.rand, 4, device=device)

    def forked(tracker):
        with tracker.fork("a"):
            return draw()

    found = [draw(), forked(tracker), draw()]
    saved, twin = tracker.get_states(), copy.deepcopy(tracker)
    found.append(forked(tracker))
    tracker.set_states(saved)
    assert_same([forked(tracker), forked(twin)], [found[3]] * 2)
    for seed, own in ((0, found[::2]), (5, found[1::2])):
        torch.manual_seed(seed)
        assert_same(own, [draw(), draw()])
    assert distributed.get_all_rng_states()["a"] is twin.states_["a"]


def test_a_tracker_refuses_what_would_mix_streams():
    tracker = CudaRNGStatesTracker()
    tracker.add("a", 5)
    for call, error, message in [
        (lambda: tracker.add("b", 5), RuntimeError, "seed is 5"),
        (lambda: tracker.add("a", 6), RuntimeError, "name is 'a'"),
        (lambda: tracker.fork("b").__enter__(), KeyError, "name is 'b'"),
        (lambda: tracker.set_states({"b": torch.ones(3)}), ValueError, r"states\['b'\]"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert list(tracker.get_states()) == ["a"] and tracker.seeds_ == {5}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_returned_bias_stays_a_leaf_and_gets_its_gradient(device, reentrant):
    layer = te.Linear(8, 8, return_bias=True, device=device)
    y, bias = checkpoint(layer, torch.ones(4, 8, device=device, requires_grad=True), use_reentrant=reentrant)
    assert layer.bias.is_leaf
    (y + bias).sum().backward()
    assert_same(layer.bias.grad, torch.full_like(layer.bias, 4))
