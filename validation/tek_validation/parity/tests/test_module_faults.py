"""Rung 3's budgets for modules catch real mistakes: small ones in the wide types, and large ones under any recipe."""

import contextlib
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch as te  # noqa: E402
from tek_kernels.activation import ACTIVATION, Activation  # noqa: E402
from tek_kernels.arrays import NUMPY  # noqa: E402
from tek_kernels.norm import NORM, NORM_GRADIENT  # noqa: E402
from tek_kernels.quantize import QUANTIZE  # noqa: E402
from tek_kernels.rope import ROPE_SPLIT  # noqa: E402
from tek_validation.parity.targets import open_frontend  # noqa: E402
from tek_validation.parity.tests.test_faults import Truncating, expect_caught, planted  # noqa: E402
from tek_validation.suites import test_frontends, test_modules, test_recorded  # noqa: E402


def given(op, change):
    """Runs the op on the options and inputs that `change` makes of its own."""
    sound = op.reference

    def reference(xp, options, **inputs):
        options, changed = change(options, inputs)
        return sound(xp, options, **inputs | changed)

    return planted(op, reference=reference)


@contextlib.contextmanager
def called_with(name, **changes):
    """Changes the arguments of something in tek.pytorch, which the model does not see."""
    sound = getattr(te, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(te, name, lambda *args, **kwargs: sound(*args, **kwargs | changes))
        yield


def doubled_eps():
    return given(NORM, lambda o, _: (replace(o, norm=replace(o.norm, eps=2 * o.norm.eps)), {}))


def unbiased_variance():
    sound = NORM.reference

    def reference(xp, options, x, gamma, **inputs):
        return sound(xp, options, x=x, gamma=gamma.float() * (1 - 1 / len(gamma)) ** 0.5, **inputs)

    return planted(NORM, reference=reference)


def gain_missing_from_the_gradient():
    return given(NORM_GRADIENT, lambda o, inputs: (o, {"gamma": inputs["gamma"] * 0 + 1}))


def quick_gelu():
    return given(ACTIVATION, lambda o, _: (replace(o, activation=Activation("qgelu")), {}))


def gradient_of_relu():
    return given(ACTIVATION, lambda o, i: (replace(o, activation=Activation("reglu")) if "grad" in i else o, {}))


def swapped_halves():
    return given(ACTIVATION, lambda o, inputs: (o, {"x": inputs["x"].roll(inputs["x"].shape[1] // 2, 1)}))


def reversed_rotation():
    return given(ROPE_SPLIT, lambda o, inputs: (o, {name: -x for name, x in inputs.items() if name.endswith("freqs")}))


def truncation():
    sound = QUANTIZE.reference
    return planted(QUANTIZE, reference=lambda xp, options, **inputs: sound(Truncating(xp), options, **inputs))


def window_one_too_wide():
    return called_with("MultiheadAttention", window_size=(8, 0))


def other_qkv_layout():
    return called_with("TransformerLayer", qkv_weight_interleaved=False)


def norm_after_rope():
    return called_with("TransformerLayer", qk_norm_before_rope=False)


def nothing_quantized():
    return called_with("autocast", enabled=False)


CATCHES = [
    (doubled_eps, "LayerNorm", "float32", None),
    (unbiased_variance, "RMSNorm", "float16", None),
    (quick_gelu, "mlp-gelu", "float16", None),
    (window_one_too_wide, "attention-concatenated", "bfloat16", None),
    (norm_after_rope, "layer-qk_norm_before_rope", "bfloat16", None),
    (gain_missing_from_the_gradient, "layer-decoder", "bfloat16", None),
    (gain_missing_from_the_gradient, "linear", "bfloat16", "delayed"),
    (gradient_of_relu, "mlp-swiglu", "bfloat16", "block"),
    (truncation, "mlp-gelu", "bfloat16", "current"),
    (reversed_rotation, "layer-thd", "bfloat16", "mx"),
    (other_qkv_layout, "layer-llama", "bfloat16", "nvfp4"),
    (swapped_halves, "mlp-swiglu", "bfloat16", "nvfp4"),
    (nothing_quantized, "layer-parallel", "bfloat16", "delayed"),
]


@pytest.mark.parametrize("fault, name, dtype, recipe", CATCHES, ids=[f"{c[0].__name__}-{c[1]}" for c in CATCHES])
def test_a_fault_exceeds_a_budget(fault, name, dtype, recipe):
    expect_caught(fault(), test_modules.test_module, open_frontend("pytorch", use_gpu=False), name, dtype, recipe)


@pytest.mark.parametrize("fault, name", [(quick_gelu, "mlp_gelu"), (reversed_rotation, "layer_llama")])
def test_a_fault_differs_from_a_recording(fault, name):
    expect_caught(fault(), test_recorded.test_call, open_frontend("pytorch", use_gpu=False), name)


@pytest.mark.full
@pytest.mark.parametrize(
    "fault, name, dtype, recipe",
    [
        (doubled_eps, "LayerNorm", "float32", None),
        (gain_missing_from_the_gradient, "linear", "bfloat16", "delayed"),
        (reversed_rotation, "attention-concatenated", "bfloat16", None),
    ],
)
def test_a_fault_exceeds_a_budget_in_flax(fault, name, dtype, recipe):
    expect_caught(fault(), test_modules.test_flax_module, open_frontend("jax", use_gpu=False), name, dtype, recipe)


@pytest.mark.full
def test_a_fault_in_one_frontend_parts_the_layers():
    frontends, sound = [open_frontend(name, use_gpu=False) for name in ("pytorch", "jax")], QUANTIZE.reference

    def reference(xp, options, **inputs):
        return sound(xp if xp.lib in (torch, NUMPY.lib) else Truncating(xp), options, **inputs)

    check = test_frontends.test_same_layer
    expect_caught(planted(QUANTIZE, reference=reference), check, frontends, "layer-llama", "current", "float32")
