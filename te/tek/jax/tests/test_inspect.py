"""`inspect_array` on one device. `layer_on_mesh` has it on several."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tek.jax.debug.experimental.inspect import inspect_array, load_array_dump
from tek.jax.tests.support import assert_equal


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written():
    jax.effects_barrier()
    return sorted(path.name for path in Path().iterdir())


def test_version_1_of_the_files_holds_the_forward_value_and_the_gradient_passes_through():
    x = jnp.array([[1, -3], [np.nan, np.inf]], jnp.bfloat16)
    grad = jax.jit(jax.grad(lambda x: (3 * inspect_array(x, "../mlp out")).sum()))(x)
    assert_equal(grad, np.full((2, 2), 3))
    assert written() == ["___mlp_out_device0.bin", "___mlp_out_device0_meta.json"]
    assert Path("___mlp_out_device0.bin").read_bytes()[:4] == bytes.fromhex("803f40c0")
    assert json.loads(Path("___mlp_out_device0_meta.json").read_text()) == {
        "version": 1,
        "name": "../mlp out",
        "device": 0,
        "shape": [2, 2],
        "dtype": "bfloat16",
        "nans": 1,
        "infinities": 1,
        "min": -3,
        "max": 1,
        "mean": -1,
        "std": 2,
    }
    assert_equal(load_array_dump("___mlp_out_device0.bin", (2, 2), jnp.bfloat16), x)


@pytest.mark.parametrize(
    "x", [np.zeros((0, 3), np.float32), np.int32(7), np.array([True]), np.ones(3, jnp.float8_e4m3fn)]
)
def test_any_shape_and_type_comes_back(x):
    assert_equal(inspect_array(x, "x"), x)
    assert_equal(load_array_dump(written()[0], x.shape, x.dtype), x)


def test_vmap_writes_the_whole_batch_and_scan_its_last_iteration():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert_equal(jax.vmap(lambda row: inspect_array(row, "batch"))(x), x)
    assert_equal(jax.lax.map(lambda row: inspect_array(row, "loop"), x), x)
    assert_equal(load_array_dump(written()[0], (3, 2), x.dtype), x)
    assert_equal(load_array_dump("loop_device0.bin", (2,), x.dtype), x[-1])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="name is ''; accepted"):
        inspect_array(np.ones(2), "")
    with pytest.raises(TypeError, match="x has type complex64; accepted"):
        inspect_array(np.ones(2, np.complex64), "x")
    assert not written()
    Path("cut.bin").write_bytes(bytes(7))
    with pytest.raises(ValueError, match=r"cut.bin has 7 bytes; accepted for float32\[2\]: 8"):
        load_array_dump("cut.bin", (2,), jnp.float32)
    with pytest.raises(ValueError, match=r"shape is \(-1,\); accepted"):
        load_array_dump("cut.bin", (-1,), jnp.uint8)
