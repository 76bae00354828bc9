"""What the `NVTE_*` variables do to PyTorch's layers."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import tek
import tek.pytorch as te
from tek.common import environment
from tek.common import recipe as recipes
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, inside, randn, results

SCRIPT = """
import tek.pytorch as te
from tek.common.recipe import DelayedScaling
layer = te.Linear(16, 16)
with te.autocast(recipe=DelayedScaling(amax_history_len=4)):
    layer(layer.weight.new_ones(16, 16))
layer.fp8_meta["scaling_fwd"].amax_history[-1, 2] = 5  # the output's, which no call uses
with te.autocast(recipe=layer.fp8_meta["recipe"]):
    te.Linear(16, 16)(layer(layer.weight.new_ones(16, 16)))
print(layer.fp8_meta["scaling_fwd"].amax_history[:, 2].tolist())
"""


def test_variables_that_are_read_at_import():
    given = {"UNFUSED_FP8_UPDATE": "1", "DEBUG": "1", "DEBUG_LEVEL": "1", "FWD_LAYERNORM_SM_MARGIN": "8"}
    variables = os.environ | {f"NVTE_{name}": value for name, value in given.items()}
    done = subprocess.run([sys.executable, "-Walways", "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert done.stdout == "[0.0, 0.0, 5.0, 0.0]\n", done.stderr
    assert done.stderr.count("NVTE_FWD_LAYERNORM_SM_MARGIN is '8', which has no effect") == 1
    assert done.stderr.count("[INFO | tek] pytorch: gemm delayed-e4m3 x delayed-e4m3 ->") == 1


def test_a_variable_that_is_set_after_the_import_is_noticed_when_a_module_is_built(monkeypatch, device):
    monkeypatch.setattr(environment, "_warned", set())
    monkeypatch.setenv("NVTE_APPLY_QK_LAYER_SCALING", "1")
    with pytest.warns(environment.IgnoredVariableWarning, match="NVTE_APPLY_QK_LAYER_SCALING") as caught:
        te.TransformerLayer(WIDTH, WIDTH, 1, device=device)
    assert len(caught) == 1


def test_a_step_reads_no_variable(monkeypatch, device):
    layer = te.TransformerLayer(WIDTH, WIDTH, 1, device=device, params_dtype=torch.bfloat16)
    forward, x, read = inside(RECIPES["delayed"](), layer), randn(16, 2, WIDTH, device=device), []
    results(layer, forward, x, x)
    with monkeypatch.context() as patch:
        for method in ("__getitem__", "__iter__"):
            usual = getattr(type(os.environ), method)
            patch.setattr(type(os.environ), method, lambda self, *name, f=usual: read.append(name) or f(self, *name))
        results(layer, forward, x, x)
    assert read == []


def test_fp8_attentions_backward_pass_can_be_kept_in_high_precision(monkeypatch, device):
    def gradients(**options):
        attention = inside(recipes.Float8CurrentScaling(fp8_dpa=True), te.DotProductAttention(1, WIDTH))
        qkv = [randn(32, 1, 1, WIDTH, device=device, seed=seed).requires_grad_() for seed in range(3)]
        return torch.autograd.grad(attention(*qkv, **options), qkv, randn(32, 1, WIDTH, device=device, seed=3))

    fp8, wide = gradients(), gradients(bf16_backward=True)
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    assert_same(gradients(), wide)
    assert not torch.equal(fp8[0], wide[0])


REPEATED = {"bf16": lambda: None, **RECIPES, "fp8-attention": lambda: recipes.Float8CurrentScaling(fp8_dpa=True)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REPEATED)
def test_training_repeats_bit_for_bit_when_asked_to(monkeypatch, device, name):
    """The sequences are long enough for cuDNN's backward pass to differ from run to run."""
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    dropout = 0.1 if name == "delayed" else 0.0
    start = te.TransformerLayer(256, 512, 2, attention_dropout=dropout, device=device, params_dtype=torch.bfloat16)
    x, targets = randn(2048, 4, 256, device=device), torch.arange(8192, device=device).view(2048, 4) % 256

    def train():
        torch.manual_seed(0)
        model, recipe = copy.deepcopy(start), REPEATED[name]()
        optimizer = te.optimizers.FusedAdam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with te.autocast(recipe is not None, recipe=recipe):
                y = model(x)
            te.parallel_cross_entropy(y, targets, reduce_loss=True).backward()
            optimizer.step()
        return [y, *model.parameters(), *(parameter.grad for parameter in model.parameters())]

    first = train()
    for _ in range(4):
        assert_same(train(), first)
    assert "backward pass is not deterministic" in tek.explain()
