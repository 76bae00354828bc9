"""The table of `NVTE_*` variables."""

import os
import re
import warnings
from pathlib import Path

import pytest

from tek.common import environment
from tek.common.environment import FRONTENDS, VARIABLES, IgnoredVariableWarning

PACKAGE = Path(environment.__file__).parents[1]
IGNORED = [name for name, variable in VARIABLES.items() if not variable.honoured]


@pytest.fixture(autouse=True)
def _clean(monkeypatch):
    monkeypatch.setattr(environment, "_warned", set())
    for name in [name for name in os.environ if name.startswith("NVTE_")]:
        monkeypatch.delenv(name)


def warned(*frontends):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for frontend in frontends:
            environment.check(frontend)
    return caught


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("name", [*IGNORED, "NVTE_SOMETHING_NEW"])
def test_a_variable_that_does_nothing_is_warned_about_once(monkeypatch, frontend, name):
    monkeypatch.setenv(name, "7")
    (warning,) = warned(frontend, frontend, *FRONTENDS)
    assert str(warning.message).startswith(f"{name} is '7', which has no effect in tek.{frontend}: ")


def test_defaults_honoured_values_and_those_of_tes_build_are_quiet(monkeypatch):
    for name, variable in VARIABLES.items():
        monkeypatch.setenv(name, variable.default)
    for name in ("NVTE_FUSED_ATTN", "NVTE_FP8_DPA_BWD", "NVTE_BUILD_DEBUG", "NVTE_CUDA_ARCHS"):
        monkeypatch.setenv(name, "0")
    assert not warned("pytorch")
    (warning,) = warned("jax")
    assert "NVTE_FP8_DPA_BWD is '0', which has no effect in tek.jax: it is for tek.pytorch" in str(warning.message)


def test_a_value_that_is_not_accepted_is_named_and_the_default_holds(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "off")
    with pytest.warns(IgnoredVariableWarning, match="NVTE_FUSED_ATTN is 'off', and is ignored; accepted: 0, 1"):
        assert environment.flag("NVTE_FUSED_ATTN")
    assert not warned(*FRONTENDS)


@pytest.mark.claim("te-2.19", 3224)
@pytest.mark.parametrize("given", ["0", "1"])
def test_choosing_the_grouped_gemm_by_a_variable_is_deprecated(monkeypatch, given):
    monkeypatch.setenv("NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM", given)
    with pytest.warns(FutureWarning, match="deprecated; pass use_grouped_tensor=True or False"):
        environment.check("pytorch")


def test_whatever_is_called_honoured_is_read_and_nothing_else_is():
    sources = [path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py") if "tests" not in path.parts]
    read = {name for text in sources for name in re.findall(r'(?:flag|value|get|getenv)\("(NVTE_\w+)"', text)}
    honoured = {name for name, one in VARIABLES.items() if one.honoured and not one.note.startswith("needs no action")}
    assert read == honoured


def test_the_docs_list_every_variable():
    page = PACKAGE.parents[1] / "docs" / "environment.md"
    if not page.exists():
        pytest.skip("tek was installed from a wheel")
    assert set(re.findall(r"`(NVTE_\w+)`", page.read_text(encoding="utf-8"))) == set(VARIABLES)
