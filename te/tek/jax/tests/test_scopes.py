import re

import jax
import jax.numpy as jnp

import tek.jax as te
from tek.common.recipe import DelayedScaling


def test_casts_and_gemms_carry_the_scopes_that_xla_names_its_nvtx_ranges_by():
    model, x = te.flax.DenseGeneral(32), jnp.ones((16, 32), jnp.bfloat16)
    with te.autocast(enabled=True, recipe=DelayedScaling()):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        text = jax.jit(model.apply).lower(variables, x).as_text(debug_info=True)
    # JAX 0.11.2 names an inlined `jit` too.
    assert {"quantize", "gemm"} <= set(re.findall(r"DenseGeneral/(?:jit\(bind\)/)?tek\.(\w+)", text))
