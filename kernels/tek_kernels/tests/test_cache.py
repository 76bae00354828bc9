"""The kernel cache works with no writable home, from many ranks at once, and is never another user's."""

import os
import subprocess
import sys
import tempfile

import pytest

from tek_kernels import cache
from tek_kernels.hardware import why_no_triton

COMPILE = """
import hashlib
from tek_kernels.compiler import compile_plan
from tek_kernels.plan import Array
from tek_kernels.quantize import AMAX, Quantize
from tek_kernels.spec import QuantSpec
plan = AMAX.plan(Quantize(QuantSpec("current")), {"x": Array((64, 64), "bfloat16")}, 90)
print(hashlib.sha256(compile_plan(plan, 90)[0].cubin).hexdigest())
"""
needs_triton = pytest.mark.skipif(bool(why_no_triton()), reason=why_no_triton())


@pytest.fixture
def choose(monkeypatch, tmp_path):
    monkeypatch.delenv("TEK_CACHE_DIR", raising=False)
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return cache.cache_dir.__wrapped__


@pytest.fixture
def unwritable(tmp_path):
    """Root ignores permissions, but cannot make a folder inside a file either."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "folder"


def test_the_default_is_private_and_on_the_node(choose, tmp_path):
    folder = choose()
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    assert choose() == folder


def test_our_variable_comes_before_tritons(choose, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    assert choose() == tmp_path / "triton"
    monkeypatch.setenv("TEK_CACHE_DIR", str(tmp_path / "tek"))
    assert choose() == tmp_path / "tek"


def test_an_unwritable_choice_warns_and_is_replaced(choose, monkeypatch, tmp_path, unwritable):
    monkeypatch.setenv("TEK_CACHE_DIR", str(unwritable))
    with pytest.warns(UserWarning, match="TEK_CACHE_DIR=.* cannot be written"):
        assert choose().parent == tmp_path


@pytest.mark.parametrize("planted", ["link", "open"])
def test_a_default_that_others_could_fill_is_not_used(choose, tmp_path, planted):
    default = tmp_path / f"tek-kernels-{os.getuid()}"
    if planted == "link":
        (tmp_path / "elsewhere").mkdir()
        default.symlink_to(tmp_path / "elsewhere")
    else:
        default.mkdir()
        default.chmod(0o777)
    assert choose().resolve() != default.resolve()


@needs_triton
def test_eight_ranks_compile_at_once_with_no_writable_home(tmp_path, unwritable):
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_DIR")}
    environment = inherited | {"HOME": str(unwritable), "TMPDIR": str(tmp_path), "CC": "no-such-compiler"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", COMPILE], env=environment, stdout=subprocess.PIPE) for _ in range(8)
    ]
    digests = {rank.communicate()[0] for rank in ranks}
    assert [rank.returncode for rank in ranks] == [0] * 8 and len(digests) == 1
    assert len(list(tmp_path.glob("tek-kernels-*/*/amax_kernel.cubin"))) == 1


KEYS = """
import pkgutil, sys
from tek_kernels.compiler import _settle_key
for name in sys.argv[1:]:
    _settle_key(kernel := pkgutil.resolve_name("tek_kernels." + name))
    print(name, kernel.cache_key)
"""


@needs_triton
def test_a_kernels_key_does_not_depend_on_those_used_before_it():
    names = "activation.kernel:activation_kernel", "quantize.kernel:quantize_kernel", "norm.kernel:norm_tiles_kernel"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", KEYS, *order], env=environment, text=True).splitlines()
        for order in (names, names[::-1])
    )
    assert first == second[::-1] and len(first) == len(names)
