"""An MLP with its fused GEMMs, against the separate steps."""

import pytest
import torch

import tek.pytorch as te
from tek.pytorch import runner
from tek.pytorch.device import arch_of
from tek.pytorch.tests.support import RECIPES, inside, randn, train
from tek_kernels import choices
from tek_kernels.gated_gemm import plan
from tek_kernels.hardware import has_gluon


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delayed", "current", "block"])
def test_an_mlp_trains_alike_either_way(device, name, monkeypatch, request):
    """Both sum the same products in the tensor cores, though the library may order them otherwise."""
    if arch_of(device) != 90 or not has_gluon():
        pytest.skip("the fused kernel needs Hopper, and a Triton whose Gluon it is known to build with")
    request.addfinalizer(runner.clear_cache)
    batches = [[randn(3, 700, 200, device=device, seed=2 * i + j) for j in range(2)] for i in range(2)]

    def history(least):
        monkeypatch.setattr(plan, "_LEAST", dict.fromkeys(plan._LEAST, (least, least)))
        runner.clear_cache()
        torch.manual_seed(0)
        mlp = te.LayerNormMLP(200, 4224, bias=False, activation="swiglu", params_dtype=torch.bfloat16, device=device)
        return train(mlp, inside(RECIPES[name](), mlp), batches)

    fused = history(0)
    ran = {choice.op for choice in choices.made() if choice.op.startswith(f"gated gemm swiglu {name}")}
    assert {op.endswith("backward") for op in ran} == {False, name != "block"}
    for got, want in zip(fused, history(10**9), strict=True):
        for key in want:
            assert (got[key].float() - want[key].float()).norm() <= 2**-8 * want[key].float().norm(), key
