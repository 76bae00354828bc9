"""What TE has deprecated still works, and warns. Its replacement does not."""

import contextlib
import importlib
import subprocess
import sys
import warnings

import pytest
import torch

import tek.pytorch as te
from tek.pytorch.tests.support import WIDTH, assert_same, make_layer, randn


def parameters():
    return [torch.nn.Parameter(torch.zeros(4))]


def graphed(**options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return te.make_graphed_callables(make_layer(device), (randn(32, WIDTH, device=device),), **options)


USES = {
    "fp8_autocast": (lambda: te.fp8_autocast(), lambda: te.autocast()),
    "fp8_model_init": (lambda: te.fp8_model_init(), lambda: te.quantized_model_init()),
    "hidden_size": (lambda: te.RMSNorm(hidden_size=16), lambda: te.RMSNorm(16)),
    "set_grad_none-adam": (
        lambda: te.optimizers.FusedAdam(parameters(), set_grad_none=True),
        lambda: te.optimizers.FusedAdam(parameters()),
    ),
    "set_grad_none-sgd": (
        lambda: te.optimizers.FusedSGD(parameters(), 0.1, set_grad_none=False),
        lambda: te.optimizers.FusedSGD(parameters(), 0.1),
    ),
    "offload_weights": (
        lambda: te.get_cpu_offload_context(True, 1, 3, offload_weights=True),
        lambda: te.get_cpu_offload_context(True, 1, 3),
    ),
    "fp8_enabled": (lambda: graphed(fp8_enabled=False), lambda: graphed(enabled=False)),
    "fp8_weight_caching": (lambda: graphed(fp8_weight_caching=False), lambda: graphed(cache_quantized_params=False)),
}


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert not [one for one in caught if "deprecated" in str(one.message) and "/torch/" not in one.filename]


@pytest.mark.parametrize("name", USES)
def test_an_old_name_warns_at_the_callers_line_and_the_new_one_does_not(name):
    """Python shows a `DeprecationWarning` only if it points at the user's script."""
    old, new = USES[name]
    with pytest.warns(DeprecationWarning, match=f"{name.partition('-')[0]}.* deprecated") as caught:
        old()
    assert __file__ in [one.filename for one in caught]
    with quietly():
        new()


def test_the_module_fp8_warns_when_it_is_imported_and_no_sooner():
    with pytest.warns(DeprecationWarning, match="tek.pytorch.fp8 is deprecated"):
        assert importlib.reload(te.fp8).fp8_autocast is te.fp8_autocast


@pytest.mark.full
def test_importing_tek_uses_nothing_deprecated():
    command = [sys.executable, "-Walways", "-c", "from tek.pytorch import *; import tek.debug"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tek.pytorch" not in done.stderr


@pytest.mark.claim("te-2.19", 3200)
@pytest.mark.parametrize("dim", [-3, -2])
@pytest.mark.parametrize("count", [2, 3])
def test_views_of_a_packed_buffer_warn_once_and_give_what_the_buffer_does(device, dim, count):
    attention = te.DotProductAttention(2, WIDTH)
    separate = [randn(16, 2, 2, WIDTH, device=device, seed=seed) for seed in range(3)]
    query, packed = separate[: 3 - count], torch.stack(separate[3 - count :], dim)
    with quietly():
        attention(*separate)
        expected = attention(*query, **{"qkv_layer" if count == 3 else "kv_layer": packed}, qkv_interleave_dim=dim)
    with pytest.warns(DeprecationWarning, match="pass the buffer as qkv_layer or kv_layer, and set qkv_interleave_dim"):
        assert_same(attention(*query, *packed.unbind(dim)), expected)
    with quietly():
        attention(*query, *packed.unbind(dim))


def test_the_layers_own_views_do_not_warn(device):
    layer = te.TransformerLayer(WIDTH, WIDTH, 1, layer_type="decoder", device=device, params_dtype=torch.bfloat16)
    with quietly():
        layer(x := randn(16, 2, WIDTH, device=device), encoder_output=x)
