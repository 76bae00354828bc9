"""Whole training runs: however they are executed, interrupted or prolonged. A resumed run executes this file."""

import functools
import gc
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tek.pytorch as te
from tek.pytorch import rng
from tek.pytorch.attention import cudnn_graphs
from tek.pytorch.optimizers import FusedAdam, tables
from tek.pytorch.tests import recorder
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, inside, results, train
from tek_kernels import compiler

full = functools.partial(pytest.param, marks=pytest.mark.full)


def make_block(device, dropout=0.1, **options):
    torch.manual_seed(0)
    options |= {"hidden_dropout": dropout, "attention_dropout": dropout, "activation": "swiglu"}
    return te.TransformerLayer(WIDTH, WIDTH, 2, params_dtype=torch.bfloat16, device=device, **options)


def sequences(device, index):
    return [tensor.view(16, 2, WIDTH) for tensor in batch(device, index)]


def graphed(layer, recipe, x):
    replay = te.make_graphed_callables(layer, (x.clone().requires_grad_(),), 1, enabled=True, recipe=recipe)
    return lambda x: replay(x).clone()


def compiled(layer):
    torch._dynamo.reset()
    return torch.compile(lambda x: layer(x), fullgraph=True, backend="aot_eager")


WAYS = {
    "compiled": lambda layer, *_: compiled(layer),
    "graphed": graphed,
    "reentrant": lambda layer, *_: functools.partial(te.checkpoint, layer),
    "recomputed": lambda layer, *_: functools.partial(te.checkpoint, layer, use_reentrant=False),
}
MIXED = {
    "compiled-reentrant": lambda layer, *_: functools.partial(te.checkpoint, compiled(layer)),
    "compiled-recomputed": lambda layer, *_: functools.partial(te.checkpoint, compiled(layer), use_reentrant=False),
    "recomputed-compiled": lambda layer, *_: compiled(functools.partial(te.checkpoint, layer)),
    "graphed-reentrant": lambda *given: functools.partial(te.checkpoint, graphed(*given)),
    "compiled-graphed": lambda layer, *rest: graphed(compiled(layer), *rest),
}


@functools.cache
def eager_run(device, name):
    layer = make_block(device)
    return train(layer, inside(RECIPES[name](), layer), [sequences(device, index) for index in range(10)])


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) if name == "delayed" else full(name, way) for name in RECIPES for way in WAYS]
    + [full("delayed", way) for way in MIXED if way != "compiled-graphed"]
    + [pytest.param("delayed", "compiled-graphed", marks=pytest.mark.gpu)],  # Dynamo does not run under `recorder`
)
def test_ten_steps_equal_eager_ones(device, monkeypatch, name, way):
    """Outputs, gradients and scaling state, with dropout."""
    recorder.stand_in(monkeypatch)
    layer, recipe, batches = make_block(device), RECIPES[name](), [sequences(device, index) for index in range(10)]
    forward = (WAYS | MIXED)[way](layer, recipe, batches[0][0])
    assert_same(train(layer, inside(recipe, forward), batches), eager_run(device, name))


def run(device, name, quantized, steps, saved=None):
    """The state after these steps, which draw from one stream of random numbers."""
    recipe = RECIPES[name]()
    with te.quantized_model_init(quantized, recipe):
        layer = make_block(device, fuse_qkv_params=True)
    optimizer, generator = FusedAdam(layer.parameters(), 0.01, master_weights=True), rng.default_generator(device)
    if saved:
        layer.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        generator.set_state(saved["generator"])
    for index in steps:
        results(layer, inside(recipe, layer), *sequences(device, index))
        optimizer.step()
    return {"model": layer.state_dict(), "optimizer": optimizer.state_dict(), "generator": generator.get_state()}


def comparable(state):
    model = {name: x.dequantize() if isinstance(x, te.QuantizedTensor) else x for name, x in state["model"].items()}
    return model, state["optimizer"]["state"], state["generator"]


@pytest.mark.parametrize("quantized", [False, full(True)])
def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(device, tmp_path, quantized):
    torch.save({name: run(device, name, quantized, range(5)) for name in RECIPES}, file := tmp_path / "state.pt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, str(device), file, str(int(quantized))], check=True, env=environment)
    for name, resumed in torch.load(file, weights_only=not quantized).items():
        assert_same(comparable(resumed), comparable(run(device, name, quantized, range(8))))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def packed_step(layer, recipe, optimizer, lengths, device):
    totals = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0, dtype=torch.int32).to(device)
    x = torch.randn(sum(lengths), WIDTH, dtype=torch.bfloat16, device=device)
    packing = {"cu_seqlens_q": totals, "cu_seqlens_kv": totals, "max_seqlen_q": max(lengths)}
    inside(recipe, layer)(x, **packing, max_seqlen_kv=max(lengths)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", RECIPES)
def test_2000_steps_of_varying_length_neither_grow_nor_compile(device, name):
    """Nearly every step has a token count that no earlier one had. The warm-up fills the caches of plans."""
    layer, recipe = make_block(device, attn_input_format="thd", self_attn_mask_type="padding_causal"), RECIPES[name]()
    optimizer, draw = FusedAdam(layer.parameters()), random.Random(0)

    def after(steps):
        for _ in range(steps):
            packed_step(layer, recipe, optimizer, [draw.randint(1, 1024) for _ in range(draw.randint(1, 12))], device)
        torch.cuda.synchronize()
        assert tables._queued.cache_info().maxsize == 2048
        tables._queued.cache_clear()  # no warm-up fills it: that goes only as fast as the gradients' addresses change
        gc.collect()
        built = (
            compiler.compile_variant.cache_info().misses,
            sum(type(x) is cudnn_graphs.Graph for x in gc.get_objects()),
        )
        return built, torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident_bytes()

    packed_step(layer, recipe, optimizer, [1024] * 12, device)
    before, end = after(600), after(2000)
    print(before, end)  # shown with -rP
    assert end[:2] == before[:2]
    assert end[2] <= 1.1 * before[2]  # what the allocator holds on to
    assert end[3] - before[3] < 16 << 20


if __name__ == "__main__":
    device, path, quantized = torch.device(sys.argv[1]), sys.argv[2], sys.argv[3] == "1"
    states = torch.load(path, weights_only=not quantized)
    torch.save({name: run(device, name, quantized, range(5, 8), state) for name, state in states.items()}, path)
