"""The namespace `transformer_engine` of nvdlfw-inspect, which lives from `initialize` to `end_debug`."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import nvdlfw_inspect.api as debug_api
from nvdlfw_inspect.base import BaseNamespaceAPI
from nvdlfw_inspect.config_manager import ConfigManager
from nvdlfw_inspect.logging import MetricLogger
from nvdlfw_inspect.registry import Registry

from tek.debug.features.api import GEMMS, Answer, Config, TEDefaultFeatures
from tek.debug.features.disable_fp8_gemm import DisableFP8GEMM
from tek.debug.features.disable_fp8_layer import DisableFP8Layer
from tek.debug.features.disable_quantization_gemm import DisableQuantizationGEMM
from tek.debug.features.disable_quantization_layer import DisableQuantizationLayer
from tek.debug.features.dump_tensors import DumpTensors
from tek.debug.features.fake_quant import FakeQuant
from tek.debug.features.log_fp8_tensor_stats import LogFp8TensorStats
from tek.debug.features.log_nvfp4_tensor_stats import LogNvfp4TensorStats
from tek.debug.features.log_tensor_stats import LogTensorStats
from tek.debug.features.per_tensor_scaling import PerTensorScaling
from tek.debug.pytorch import ledger
from tek.debug.pytorch.debug_state import TEDebugState
from tek.debug.pytorch.routing import Router, answer, next_name
from tek.pytorch.watch import watch

NAME = "transformer_engine"
_LOGGING = LogTensorStats, LogFp8TensorStats, LogNvfp4TensorStats
_OTHERS = DumpTensors, FakeQuant, PerTensorScaling, DisableQuantizationGEMM, DisableQuantizationLayer
#: The arguments of each call that the configuration is matched against.
_MATCHED = {
    "fp8_gemm_enabled": ["gemm"],
    "modify_tensor_enabled": ["gemm", "tensor_name"],
    "modify_tensor": ["gemm", "tensor_name"],
    "inspect_tensor_enabled": ["tensor_name"],
    "inspect_tensor": ["tensor_name"],
    "inspect_tensor_postquantize_enabled": ["tensor_name"],
    "inspect_tensor_postquantize": ["tensor_name"],
}


@functools.lru_cache(maxsize=256)
def _keywords(method: Callable[..., Any]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(method).parameters
    return None if any(one.kind is one.VAR_KEYWORD for one in parameters.values()) else frozenset(parameters)


class TransformerEngineAPI(BaseNamespaceAPI):
    def __init__(self) -> None:
        super().__init__()
        self._default_api_impl, self._cacheable_api_kwargs_map = TEDefaultFeatures(), _MATCHED
        ledger.clear()
        TEDebugState._reset()
        router = Router(debug_api)
        TEDebugState.debug_enabled = True
        watch.install("features", router.wrap)
        watch.wants, watch.next_name = router.wants, next_name

    def input_assertions_hook(self, api_name: str, **kwargs: Any) -> None:
        if missing := [name for name in _MATCHED.get(api_name, ()) if kwargs.get(name) is None]:
            raise TypeError(f"{api_name} was called without {missing[0]}; accepted: a call with that keyword")
        if "gemm" in _MATCHED.get(api_name, ()) and kwargs["gemm"] not in GEMMS:
            raise ValueError(f"gemm is {kwargs['gemm']!r}; accepted: {', '.join(GEMMS)}")

    def routing_condition(
        self, api_name: str, config: Config, layer_name: str, feature_obj: Any, **kwargs: Any
    ) -> tuple[bool, Config | None]:
        if message := getattr(feature_obj, "deprecation", None):
            warnings.warn(message, DeprecationWarning, stacklevel=1)
        if not hasattr(feature_obj, "parse_config_and_api"):
            return True, None
        matched = _MATCHED.get(api_name, ())
        parsing = {"gemm_parsing": "gemm" in matched, "tensor_parsing": "tensor_name" in matched}
        return feature_obj.parse_config_and_api(config, **parsing, **kwargs)

    def call_feature(self, call: Callable[..., Any], feat_config: Config, layer_name: str, **kwargs: Any) -> Any:
        """A feature that was written for an older TE gets only the arguments that it knows."""
        if feat_config and call.__name__ in ("fp8_gemm_enabled", "inspect_tensor", "modify_tensor"):
            subject = ", ".join(kwargs[name] for name in _MATCHED[call.__name__])
            line = f"Feature={type(getattr(call, '__self__', call)).__name__}, API={call.__name__}: {subject}"
            debug_api.log_message(line, layer_name, extra_cachable_args=line)
        if (known := _keywords(call)) is not None:
            kwargs = {name: value for name, value in kwargs.items() if name in known}
        return call(feat_config, layer_name, **kwargs)

    def output_assertions_hook(self, api_name: str, ret: Any, **kwargs: Any) -> None:
        """Layers judge what they get: the package skips this for calls that it has cached."""

    def is_multiple_feature_invocation_allowed(self, api_name: str) -> bool:
        return not api_name.startswith("modify_tensor")

    def handle_multi_feature_output(
        self, api_name: str, multi_feature_outputs: list[Any], features_to_invoke: Any, **kwargs: Any
    ) -> Answer | None:
        """Any feature can ask to see a tensor, and any can switch a GEMM off."""
        if not api_name.endswith("_enabled"):
            return None
        flags, nexts = zip(*(answer(api_name, one, kwargs["iteration"]) for one in multi_feature_outputs), strict=True)
        soonest = min((step for step in nexts if step is not None), default=None)
        return (all if api_name == "fp8_gemm_enabled" else any)(flags), soonest

    def step(self) -> None:
        # The configuration is the same on every rank, so either all of them gather or none does.
        sections = [config.extension_config.get(NAME, {}) for config in ConfigManager.configs]
        logs = any(section.get(kind.__name__, {}).get("enabled") for section in sections for kind in _LOGGING)
        for name, value, iteration in ledger.take(logs, debug_api.get_tensor_reduction_group()):
            MetricLogger.log_scalar(name, value, iteration)

    def end_debug(self) -> None:
        ledger.clear()
        TEDebugState._reset()
        watch.install("features", None)
        watch.wants = watch.next_name = None


def register() -> None:
    Registry.register_namespace_api(NAME)(TransformerEngineAPI)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # they warn when a layer uses them
        for feature in (*_LOGGING, *_OTHERS, DisableFP8GEMM, DisableFP8Layer):
            Registry.register_feature(NAME)(feature)
