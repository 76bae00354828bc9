"""`tek warm`."""

import json
import os
import subprocess
import sys

import pytest

from tek_ci import compiling, warm
from tek_ci.cli import main
from tek_kernels import cache, choices, compiler
from tek_kernels.cross_entropy import CROSS_ENTROPY_GRADIENT
from tek_kernels.dropout import DROPOUT, Dropout
from tek_kernels.hardware import why_no_triton
from tek_kernels.multi_tensor import ADAM
from tek_kernels.norm import NORM_GRADIENT
from tek_kernels.plan import Array
from tek_perf import first_step
from tek_perf.first_step import Reply, Request
from tek_perf.shapes import Layer, Model
from tek_validation.gpus import Driver
from tek_validation.tests.made_up import H100

pytestmark = pytest.mark.skipif(bool(why_no_triton()), reason="needs Triton")

MODEL = Model(Layer(32, 48, 2, 1, 8, 1), "float32", "LayerNorm", "gelu", "sbhd", True, False, 0.1, 50)
#: A user's own step, with another number of tokens than was warmed.
JOBS = {
    "pytorch": """
import torch, tek.pytorch as te
from tek.common.recipe import Float8CurrentScaling
options = dict(normalization="RMSNorm", activation="swiglu", attn_input_format="bshd", params_dtype=torch.bfloat16)
layer = te.TransformerLayer(256, 512, 4, hidden_dropout=0, attention_dropout=0, bias=False, **options)
optimizer = te.optimizers.FusedAdam(layer.parameters(), master_weights=True)
with te.autocast(recipe=Float8CurrentScaling()):
    x = torch.randn(3, 100, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    loss = layer(x, rotary_pos_emb=te.RotaryPositionEmbedding(64)(100).cuda()).sum()
loss.backward()
optimizer.step()
assert loss.isfinite()
""",
    "jax": """
import jax, jax.numpy as jnp, tek.jax as te
from tek.common.recipe import Float8CurrentScaling
options = dict(layernorm_type="rmsnorm", mlp_activations=("silu", "linear"), enable_relative_embedding=False)
options |= dict(hidden_dropout=0, attention_dropout=0, enable_rotary_pos_emb=True, dtype=jnp.bfloat16)
layer, x = te.flax.TransformerLayer(256, 512, 4, **options), jnp.ones((3, 128, 256), jnp.bfloat16)
def step(x):
    return jax.value_and_grad(lambda *given: layer.apply(*given).sum(), (0, 1))(layer.init(jax.random.key(0), x), x)
with te.autocast(enabled=True, recipe=Float8CurrentScaling()):
    assert jnp.isfinite(jax.jit(step)(x)[0])
""",
}


@pytest.fixture
def tek(capsys):
    return lambda *words: (main(["warm", "--json", *words]), json.loads(capsys.readouterr().out))


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """An empty kernel cache."""
    monkeypatch.setenv("TEK_CACHE_DIR", str(tmp_path))
    for cached in (cache.cache_dir, compiler.compile_variant):
        cached.cache_clear()
    yield tmp_path
    cache.cache_dir.cache_clear()


def small_plan():
    return DROPOUT.plan(Dropout(0.5), {"x": Array((4, 16), "float32"), "seed": Array((2,), "int32")}, 90)


def test_what_a_step_lists_is_compiled_before_it_runs(tek, folder, monkeypatch):
    def step(requests, _):
        with first_step._listing(found := []):
            compiler.compile_plan(small_plan(), 90)
        seen.append((requests[0].purpose, len(list(folder.glob("*/dropout_kernel.cubin")))))
        return {"pytorch": Reply(tuple(found)), "jax": Reply(absent="jax sees no GPU")}

    seen = []
    monkeypatch.setattr(compiling, "find_driver", lambda: H100)
    monkeypatch.setattr(warm, "FRONTENDS", {"pytorch": (), "jax": ()})
    monkeypatch.setattr(warm, "_ask", step)
    status, document = tek("--recipe", "delayed,mx", "--recipe", "mx")
    assert (status, seen, document["recipes"]) == (0, [("list", 0), ("check", 1)], ["delayed", "mx"])
    assert [(one["status"], one.get("kernels")) for one in document["frameworks"]] == [("passed", 1), ("not run", None)]


def test_the_pytorch_step_reaches_the_ops_that_the_model_has(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(choices, "_made", {})
    pytest.importorskip("tek.pytorch.runner").clear_cache()
    first_step.PyTorch(Request("pytorch", MODEL, (), "check")).step(None)
    for op in (NORM_GRADIENT, DROPOUT, CROSS_ENTROPY_GRADIENT, ADAM):
        assert any(choice.op.startswith(op.name) for choice in choices.made()), op.name


def test_a_failed_step_gives_its_log(tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("raise OSError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with pytest.raises(warm.CommandError, match="(?s)the step in jax exited with status 1.*a broken install"):
        warm._ask([Request("jax", MODEL, (), "list")], tmp_path)


@pytest.mark.parametrize(
    "words, status, message",
    [
        (["--recipe", "fp8"], 2, "--recipe is 'fp8'; accepted: bf16"),
        (["--heads", "7"], 2, "--heads is 7"),
        (["--ffn", "0"], 2, "--ffn is 0"),
        (["--vocabulary", "-1"], 2, "--vocabulary is -1"),
        (["--dropout", "nan"], 2, "--dropout is nan"),
        (["--activation", "tanh"], 2, "--activation is 'tanh'"),
        (["--model", "8b"], 3, "there is none"),
    ],
)
def test_bad_usage_comes_before_the_missing_gpu(tek, monkeypatch, words, status, message):
    monkeypatch.setattr(compiling, "find_driver", lambda: Driver(why_no_gpu="there is none"))
    found, document = tek(*words)
    assert found == status and message in document["error"]


@pytest.mark.filterwarnings("ignore:TEK_CACHE_DIR")
def test_a_cache_that_cannot_be_written_is_refused(tek, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TEK_CACHE_DIR", str(folder / "file" / "cache"))
    monkeypatch.setattr(compiling, "find_driver", lambda: H100)
    monkeypatch.setattr(warm, "FRONTENDS", {"pytorch": ()})
    status, document = tek()
    assert status == 2 and "cannot be written" in document["error"]


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("framework", JOBS)
def test_a_real_step_then_compiles_nothing(tek, folder, framework):
    sizes = "--hidden 256 --ffn 512 --heads 4 --sequence 128 --batch 1".split()
    status, document = tek("--framework", framework, "--recipe", "current", *sizes)
    if status == 3 and document["error"].endswith(("sees no GPU", "not installed")):
        pytest.skip(document["error"])
    assert status == 0, document["error"]
    before = set(folder.glob("*/*.cubin"))
    assert before and document["frameworks"][0]["late"] == 0
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", JOBS[framework]], check=True, env=environment)
    assert set(folder.glob("*/*.cubin")) == before
