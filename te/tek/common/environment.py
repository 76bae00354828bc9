"""TE's `NVTE_*` variables. Each one that is set is either honoured or warned about, once.

Variables are read when tek is imported or a module is built, never in a step.
"""

import logging
import os
import warnings
from typing import NamedTuple

FRONTENDS = ("pytorch", "jax")
_FLAG = ("0", "1")
_PYTORCH = ("pytorch",)


class IgnoredVariableWarning(UserWarning):
    """An `NVTE_*` variable is set to something that tek does not act on."""


class Variable(NamedTuple):
    default: str
    #: The frontends that act on it. Elsewhere, any value but the default is warned about.
    honoured: tuple[str, ...]
    #: What it does or, if no frontend honours it, why it does nothing.
    note: str
    #: Empty if any value is, or if its reader judges it.
    accepted: tuple[str, ...] = ()
    category: type[Warning] = IgnoredVariableWarning


def _recipe(default: str, field: str) -> Variable:
    return Variable(default, FRONTENDS, f"the default of {field}", _FLAG if default == "0" else ())


_MARGIN = Variable("0", (), "the norms set no multiprocessors aside for communication")

VARIABLES = {
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": Variable("1", FRONTENDS, "0 leaves only kernels that repeat exactly", _FLAG),
    "NVTE_FUSED_ATTN": Variable("1", FRONTENDS, "0 keeps attention off cuDNN", _FLAG),
    "NVTE_FP8_DPA_BWD": Variable("1", _PYTORCH, "0 runs FP8 attention's backward pass in high precision", _FLAG),
    "NVTE_UNFUSED_FP8_UPDATE": Variable("0", FRONTENDS, "1 rolls the amax histories of idle tensors too", _FLAG),
    "NVTE_CPU_OFFLOAD_V1": Variable("0", _PYTORCH, "needs no action: both of TE's interfaces to offloading work"),
    "NVTE_NVTX_ENABLED": Variable("0", FRONTENDS, "1 marks layers in profiles", _FLAG),
    "NVTE_DEBUG": Variable("0", FRONTENDS, "1 logs each op's backend, at NVTE_DEBUG_LEVEL 1 or 2", _FLAG),
    "NVTE_DEBUG_LEVEL": Variable("0", FRONTENDS, "2 also logs why no faster backend ran", ("0", "1", "2")),
    "NVTE_FRAMEWORK": Variable("", FRONTENDS, "needs no action: a frontend loads only when it is used"),
    "NVTE_BACKWARD_OVERRIDE": _recipe("", "every recipe's backward_override"),
    "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES": _recipe("0", "Float8CurrentScaling's use_power_2_scales"),
    "NVTE_FP8_BLOCK_SCALING_FP32_SCALES": _recipe("0", "Float8BlockScaling's use_f32_scales"),
    "NVTE_NVFP4_DISABLE_RHT": _recipe("0", "NVFP4BlockScaling's disable_rht"),
    "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING": _recipe("0", "NVFP4BlockScaling's disable_stochastic_rounding"),
    "NVTE_NVFP4_DISABLE_2D_QUANTIZATION": _recipe("0", "NVFP4BlockScaling's disable_2d_quantization"),
    "NVTE_NVFP4_ROW_SCALED_ACTIVATION": _recipe("0", "NVFP4BlockScaling's row_scaled_activation"),
    "NVTE_NVFP4_4OVER6": _recipe("none", "NVFP4BlockScaling's nvfp4_4over6"),
    "NVTE_NVFP4_4OVER6_E4M3_USE_256": _recipe("all", "NVFP4BlockScaling's nvfp4_4over6_e4m3_use_256"),
    "NVTE_NVFP4_4OVER6_ERR_MODE": _recipe("MAE", "NVFP4BlockScaling's nvfp4_4over6_err_mode"),
    "NVTE_FLASH_ATTN": Variable("1", (), "tek's own flash kernels run whatever cuDNN does not"),
    "NVTE_UNFUSED_ATTN": Variable("1", (), "tek has no unfused attention on a GPU"),
    "NVTE_DPA_FP8_RECIPE": Variable("", (), "attention is FP8 if the recipe of autocast has fp8_dpa or fp8_mha"),
    "NVTE_APPLY_QK_LAYER_SCALING": Variable("0", (), "scores are FP32, so FP16 inputs cannot overflow them"),
    "NVTE_FWD_LAYERNORM_SM_MARGIN": _MARGIN,
    "NVTE_BWD_LAYERNORM_SM_MARGIN": _MARGIN,
    "NVTE_INF_LAYERNORM_SM_MARGIN": _MARGIN,
    "NVTE_TORCH_COMPILE": Variable("1", (), "tek never calls torch.compile itself"),
    "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": Variable(
        "0", (), "TE's checkpoints load without it, and a pickle that would run code is always refused"
    ),
    "NVTE_GROUPED_LINEAR_SINGLE_PARAM": Variable("0", _PYTORCH, "needs no action: the arguments suffice"),
    "NVTE_GROUPED_LINEAR_USE_FUSED_GROUPED_GEMM": Variable(
        "", _PYTORCH, "pass use_grouped_tensor=True or False to GroupedLinear", _FLAG, FutureWarning
    ),
}
_UNKNOWN = Variable("", (), "tek does not know it")
#: These steered the compilation of TE itself, and containers leave them set.
_BUILD = ("NVTE_BUILD_", "NVTE_CMAKE_", "NVTE_CUDA_", "NVTE_CCACHE_", "NVTE_USE_CCACHE", "NVTE_WITH_", "NVTE_PYTORCH_")
_warned: set[str] = set()
_log = logging.getLogger("tek.choices")


def _warn_once(name: str, problem: str, category: type[Warning] = IgnoredVariableWarning) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"{name} is {os.environ[name]!r}{problem}", category, stacklevel=4)


def value(name: str) -> str:
    """A variable of the table, or its default if it is unset, empty or not an accepted value."""
    variable, given = VARIABLES[name], os.environ.get(name, "").strip()
    if given and variable.accepted and given not in variable.accepted:
        _warn_once(name, f", and is ignored; accepted: {', '.join(variable.accepted)}")
        return variable.default
    return given or variable.default


def flag(name: str) -> bool:
    return value(name) == "1"


def check(frontend: str) -> None:
    """Start any logging that is asked for, and warn of each variable that is set and does nothing in this frontend."""
    if flag("NVTE_DEBUG") and (level := value("NVTE_DEBUG_LEVEL")) != "0" and not _log.handlers:
        _log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("[%(levelname)s | tek] %(message)s"))
        _log.setLevel(logging.INFO if level == "1" else logging.DEBUG)
        _log.propagate = False
    for name in sorted(name for name in os.environ if name.startswith("NVTE_") and not name.startswith(_BUILD)):
        variable = VARIABLES.get(name, _UNKNOWN)
        given = value(name) if name in VARIABLES else os.environ[name]
        if given != variable.default and variable.category is FutureWarning:
            _warn_once(name, f", and is deprecated; {variable.note}", FutureWarning)
        elif given != variable.default and frontend not in variable.honoured:
            reason = f"it is for tek.{variable.honoured[0]}" if variable.honoured else variable.note
            _warn_once(name, f", which has no effect in tek.{frontend}: {reason}", variable.category)
