"""`scaled_matmul` against the definition of `jax.nn.scaled_matmul`, and on a GPU against that function itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tek.jax import scaled_matmul
from tek.jax.tests.support import error, normal

E4M3, E5M2, E2M1, E8M0 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn, jnp.float8_e8m0fnu
PAIRS = {"mxfp8": (E4M3, E4M3), "hybrid": (E5M2, E4M3), "nvfp4": (E2M1, E2M1)}


def operands(types, batch, rows, cols, depth):
    block = 16 if types[0] == E2M1 else 32
    elements = [
        (2 * normal(batch, count, depth)).astype(dtype) for count, dtype in zip((rows, cols), types, strict=True)
    ]
    scales = [np.exp2(normal(batch, count, depth // block) * 2).clip(max=448) for count in (rows, cols)]
    return *elements, *(x.astype(E4M3 if block == 16 else E8M0) for x in scales)


def definition(lhs, rhs, lhs_scales, rhs_scales):
    block = 16 if lhs.dtype == E2M1 else 32
    a, b = (x.astype(float) * s.astype(float).repeat(block, 2) for x, s in ((lhs, lhs_scales), (rhs, rhs_scales)))
    return a @ b.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("mxfp8", (1, 5, 130, 96), jnp.float32),
        ("hybrid", (2, 32, 7, 32), jnp.bfloat16),
        ("nvfp4", (3, 9, 33, 48), jnp.float32),
        ("mxfp8", (1, 0, 3, 32), jnp.float16),
    ],
)
def test_it_equals_the_definition(name, sizes, dtype):
    given = operands(PAIRS[name], *sizes)
    found = jax.jit(scaled_matmul, static_argnums=4)(*given, dtype)
    assert found.dtype == dtype
    assert error(found, definition(*given)) <= max(jnp.finfo(dtype).eps / 2, 1e-6)


def test_a_nan_scale_spoils_its_own_row():
    lhs, rhs, lhs_scales, rhs_scales = operands(PAIRS["mxfp8"], 1, 5, 130, 96)
    lhs_scales.view(np.uint8)[0, 2, 1] = 255
    found = jax.jit(scaled_matmul, static_argnums=4)(lhs, rhs, lhs_scales, rhs_scales, jnp.float32)
    assert np.isnan(found).mean(2).tolist() == [[0, 0, 1, 0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAIRS)
def test_it_agrees_with_jaxs_own(name):
    if jax.default_backend() != "gpu":
        pytest.skip("jax.nn.scaled_matmul runs only on a GPU")
    given = operands(PAIRS[name], 2, 256, 128, 256)
    with jax.default_matmul_precision("highest"):
        assert error(jax.jit(scaled_matmul)(*given), jax.jit(jax.nn.scaled_matmul)(*given)) < 1e-5


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x.astype(np.float32), "lhs has type float32; accepted"),
        (1, lambda x: x[0], r"rhs has shape \(4, 64\); accepted"),
        (2, lambda x: x.view(E4M3), "lhs_scales has type float8_e4m3fn; accepted with float8_e4m3fn: float8_e8m0fnu"),
        (3, lambda x: x[..., :1], r"rhs_scales has shape \(1, 4, 1\); accepted: \(1, 4, 2\)"),
        (4, lambda _: jnp.int32, "preferred_element_type is int32; accepted"),
    ],
)
def test_a_bad_argument_is_named(index, change, message):
    given = [*operands(PAIRS["mxfp8"], 1, 3, 4, 64), jnp.float32]
    given[index] = change(given[index])
    with pytest.raises((TypeError, ValueError), match=message):
        scaled_matmul(*given)
