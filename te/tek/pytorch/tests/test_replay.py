"""Compiled calls that come up again run a recorded script of launches, unless something needs their Python."""

import ctypes
import functools
import weakref

import pytest
import torch

import tek.pytorch as te
from tek.pytorch.attention import backends
from tek.pytorch.compiled.recorder import Recording, recorder
from tek.pytorch.compiled.script import Part, Script
from tek.pytorch.fused_functions import _MLP
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, delayed, inside, randn, results, train
from tek.pytorch.tests.test_compile_layers import BF16, batches, llama, transformer, twins

pytestmark = pytest.mark.usefixtures("_fresh_compiler")
compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def python_calls(monkeypatch):
    """Has an entry for each time that an MLP's own code ran."""
    calls, original = [], _MLP.forward
    monkeypatch.setattr(_MLP, "forward", staticmethod(lambda *arguments: calls.append(1) or original(*arguments)))
    return calls


@pytest.mark.parametrize("make", [llama, transformer])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.full] * (x != "delayed")) for x in [None, *RECIPES]]
)
def test_from_the_fourth_step_no_layer_code_runs(device, python_calls, make, name):
    (eager, model), data = twins(lambda: make(device)), batches(device, [16] * 6)
    scope = functools.partial(inside, RECIPES[name]()) if name else lambda function: function
    actual = train(model, scope(compiled(model)), data)
    assert len(python_calls) == 3
    assert_same(actual, train(eager, scope(eager), data))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "sdpa"])
def test_cudnn_is_replayed(device, python_calls, backend):
    (eager, model), data = twins(lambda: llama(device)), batches(device, [16] * 5)
    with backends.only(backend, "triton"):
        actual = train(model, compiled(model), data)
        assert len(python_calls) == 3
        assert_same(actual, train(eager, eager, data))


def test_inference_is_replayed_and_its_results_are_its_own(device, python_calls):
    layer, data = llama(device).eval(), batches(device, [16] * 6)
    call = inside(RECIPES["current"](), compiled(layer))
    with torch.inference_mode():
        actual = [call(x) for x, _ in data]
        assert len(python_calls) == 3
        assert_same(actual, [inside(RECIPES["current"](), layer)(x) for x, _ in data])


def test_forward_passes_may_run_ahead_of_their_backward_passes(device):
    found, data = [], batches(device, [16] * 4)
    for index, model in enumerate(twins(lambda: llama(device))):
        call = inside(delayed(), compiled(model) if index else model)
        for _ in range(2):
            for y, (_, grad) in zip([call(x) for x, _ in data], data, strict=True):
                y.backward(grad)
        found.append([parameter.grad for parameter in model.parameters()])
    assert_same(*found)


def test_a_cached_weight_is_never_replayed(device, python_calls):
    eager, model = twins(lambda: te.LayerNormMLP(WIDTH, WIDTH, **BF16, device=device))
    call = compiled(model)
    for data, first in zip(batches(device, [16] * 10), (True, False) * 5, strict=True):
        actual, expected = (
            train(module, functools.partial(inside(delayed(), function), is_first_microbatch=first), [data])
            for module, function in ((model, call), (eager, eager))
        )
        assert_same(actual, expected)


def test_a_hook_that_is_added_later_runs_in_every_call(device):
    layer, data, seen = llama(device), batches(device, [16] * 5), []
    call = compiled(layer)
    train(layer, call, data)
    layer.layernorm_mlp.register_forward_hook(lambda *_: seen.append(1))
    train(layer, call, data)
    assert len(seen) == 5


def test_inputs_that_were_one_tensor_may_become_two(device):
    module = te.DotProductAttention(2, 32)
    call = compiled(module)
    q, k, v = (randn(16, 2, 2, 32, device=device, seed=seed) for seed in range(3))
    for keys, values in [(k, k.detach())] * 5 + [(k, v)]:
        actual, expected = (
            results(module, lambda x, f=f, rest=(keys, values): f(x, *rest), q, q.flatten(-2)) for f in (call, module)
        )
        assert_same(actual, expected)


def _move(nbytes, _, addresses):
    ctypes.memmove(addresses[1], addresses[0], nbytes)


def _launch(source, target, nbytes, offset=0):
    """A kernel for the CPU, which like ours sees only addresses."""
    addresses, move = [source.data_ptr() + offset, target.data_ptr()], functools.partial(_move, nbytes)
    move(0, addresses)
    recorder.reads((source, target))
    recorder.launched(move, addresses)
    return target


def _script(work, *given):
    recording = Recording()
    numbers = [recording.add("given", x) for x in given]
    with recorder.into(recording):
        views = [recording.view(x) for x in work(*given)]
    return None if recording.refused else Script(recording, [Part(numbers, recording.events, views)], given[0].device)


def test_a_script_follows_addresses_through_reused_memory():
    constant = torch.zeros(2)

    def work(x):
        for _ in range(3):  # each allocation may land where the one before last was
            x = _launch(x + 1, torch.empty(len(x) - 1), 4 * (len(x) - 1), offset=4)
        return x, _launch(constant, torch.empty(2), 8)

    script, x = _script(work, torch.zeros(8)), torch.arange(8.0)
    constant += 5
    memory, given = script.memory(), weakref.ref(x)
    assert_same(script.run(0, [x], memory), [torch.arange(6.0, 11), constant])
    del x
    assert given() is None
    assert all(held is None for held in memory.tensors)


def test_a_call_that_reads_a_value_or_unknown_memory_has_no_script():
    x, unknown = torch.ones(4), torch.ones(4)
    assert _script(lambda x: [x * float(x.sum())], x) is None
    assert _script(lambda x: [recorder.launched(print, [unknown.data_ptr()]) or x], x) is None
