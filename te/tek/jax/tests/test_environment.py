"""What the `NVTE_*` variables do to JAX's layers."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tek
import tek.jax
from tek.common import environment
from tek.jax.flax.attention import DotProductAttention


def test_the_import_warns_of_a_variable_that_does_nothing(monkeypatch):
    monkeypatch.setattr(environment, "_warned", set())
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    with pytest.warns(environment.IgnoredVariableWarning, match="NVTE_FLASH_ATTN is '0', .* in tek.jax"):
        importlib.reload(tek.jax)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["NVTE_ALLOW_NONDETERMINISTIC_ALGO", "NVTE_FUSED_ATTN"])
def test_attentions_gradients_repeat_bit_for_bit_when_asked_to(monkeypatch, fresh_choices, name):
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    monkeypatch.setenv(name, "0")
    module = DotProductAttention(128, 2, transpose_batch_sequence=False)
    *qkv, grad = jax.random.normal(jax.random.key(0), (4, 4, 2048, 2, 128), jnp.bfloat16)
    gradients = jax.jit(lambda *qkv: jax.vjp(lambda *x: module.apply({}, *x).reshape(grad.shape), *qkv)[1](grad))
    first = np.asarray(gradients(*qkv), np.float32)
    assert all(np.array_equal(np.asarray(gradients(*qkv), np.float32), first) for _ in range(8))
    assert not [line for line in tek.explain().splitlines() if "backward -> cuDNN" in line]
