"""Debugging grouped layers."""

import pytest
import torch

from tek.debug import compare
from tek.pytorch.tests import test_grouped_ops as ops
from tek.pytorch.tests.support import batch
from tek.pytorch.tests.test_grouped_linear import FORMS, SIZES, current, make, near, step

pytestmark = pytest.mark.filterwarnings("ignore::tek.debug.pytorch.statistics.SkippedWarning")


@FORMS
def test_each_expert_is_logged_and_the_results_stay(session, device, form):
    want, layer = step(make(device), current(), device), make(device, name="experts", **form)
    session.start(LogTensorStats={"tensors": ["activation", "weight", "wgrad"], "stats": ["max"]})
    near(step(layer, current(), device), want)
    logged = session.step()
    assert logged["experts.gemm_2_activation_max"] == batch(device)[0][20:].max().item()
    assert logged["experts.gemm_0_wgrad_max"] == pytest.approx(want["weight0"].max().item(), rel=2**-7)


def test_quantization_is_switched_off_for_one_expert(session, device):
    plain, quantized = (step(make(device), recipe, device)["y"] for recipe in (None, current()))
    session.start(r"experts\.gemm_2", DisableQuantizationLayer={})
    y = step(make(device, name="experts"), current(), device)["y"]
    near({"first": y[:20], "last": y[20:]}, {"first": quantized[:20], "last": plain[20:]})


def test_a_grouped_mlp_runs_while_another_layer_is_watched(session, device):
    want = ops.step(ops.mlp(device), current(), device)
    session.start("another", DisableQuantizationLayer={})
    near(ops.step(ops.mlp(device), current(), device), want)


def test_compare_reports_each_expert(device):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = make(device)

        def forward(self, x):
            return self.experts(x, SIZES)

    report = compare(Model(), batch(device)[0], [current()])
    assert "experts.gemm_2" in str(report)
