"""The calls that layers make, what they do by default, and how a feature's configuration is matched to a call."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
Config = Mapping[str, Any]
#: Whether a call applies, and the next iteration at which to ask again; None is never.
Answer = tuple[bool, int | None]

#: Each GEMM's two operands, and its result.
GEMMS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}
TENSORS = ("activation", "weight", "gradient", "output", "dgrad", "wgrad")


def api_method(method: _F) -> _F:
    """The mark of `nvdlfw_inspect.registry.api_method`. Features can be imported without that package."""
    method.is_api = True  # type: ignore[attr-defined]
    return method


def _narrowed(config: Config, kind: str, name: str, known: tuple[str, ...]) -> dict[str, Any] | None:
    """The settings for one GEMM or tensor, if the list `KINDs` or `KINDs_struct` has it."""
    listed, structured = config.get(f"{kind}s"), config.get(f"{kind}s_struct")
    names = [listed] if isinstance(listed, str) else listed
    entries = [{kind: one} for one in names] if structured is None and isinstance(names, list) else structured
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) and kind in entry for entry in entries):
        raise ValueError(
            f"{kind}s is {listed!r} and {kind}s_struct is {structured!r}; accepted: a list of names for the first, "
            f"or for the second a list of sections that each have the key {kind}"
        )
    for entry in entries:
        if entry[kind] not in known:
            message = f"{kind} is {entry[kind]!r}, which no layer has; accepted: {', '.join(known)}"
            warnings.warn(message, stacklevel=1)
    shared = {key: value for key, value in config.items() if key not in (f"{kind}s", f"{kind}s_struct", "enabled")}
    return next((shared | dict(entry) for entry in entries if entry[kind] == name), None)


class TEConfigAPIMapper:
    """The parent of features that apply to `gemms` or `gemms_struct`, and to `tensors` or `tensors_struct`."""

    def parse_config_and_api(self, config: Config, **kwargs: Any) -> tuple[bool, Config | None]:
        """Whether the feature applies to a call and, if so, its settings for that GEMM and tensor."""
        settings: Config | None = config
        if kwargs.get("gemm_parsing"):
            settings = _narrowed(config, "gemm", kwargs["gemm"], tuple(GEMMS))
        if settings is not None and kwargs.get("tensor_parsing"):
            settings = _narrowed(settings, "tensor", kwargs["tensor_name"], TENSORS)
        return settings is not None, settings


class TEDefaultFeatures:
    """What each call does where no feature applies. docs/debug.md describes them for writers of features."""

    def fp8_gemm_enabled(self, config: Config, layer_name: str, **kwargs: Any) -> Answer:
        return True, None

    def modify_tensor_enabled(self, config: Config, layer_name: str, **kwargs: Any) -> Answer:
        return False, None

    def modify_tensor(self, config: Config, layer_name: str, **kwargs: Any) -> Any:
        raise RuntimeError(f"modify_tensor_enabled is true for {layer_name}, but no feature has a modify_tensor for it")

    def inspect_tensor(self, config: Config, layer_name: str, **kwargs: Any) -> None:
        """Nothing."""

    inspect_tensor_enabled = inspect_tensor_postquantize_enabled = modify_tensor_enabled
    inspect_tensor_postquantize = inspect_tensor


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}; accepted: a whole number of at least {least}")
    return value


def _intervals(config: Config) -> list[tuple[int, int]]:
    """The first and last steps of each stretch of logging; -1 is no end."""
    pairs = config.get("start_end_list")
    if not pairs:
        start, end = config.get("start_step"), config.get("end_step")
        return [(_whole("start_step", start or 0, 0), _whole("end_step", -1 if end is None else end, -1))]
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"start_end_list is {pairs!r}; accepted: a list of [start, end] pairs")
    return [(_whole("a start in start_end_list", a, 0), _whole("an end in start_end_list", b, -1)) for a, b in pairs]


class Scheduled(TEConfigAPIMapper):
    """The parent of features that look at tensors every `freq` steps, from `start_step` to `end_step`."""

    @api_method
    def inspect_tensor_enabled(self, config: Config, layer_name: str, tensor_name: str, iteration: int) -> Answer:
        freq, intervals = _whole("freq", 1 if config.get("freq") is None else config["freq"], 1), _intervals(config)

        def first_from(step: int) -> int | None:
            firsts = ((-(-max(start, step) // freq) * freq, end) for start, end in intervals)
            return min((first for first, end in firsts if end == -1 or first <= end), default=None)

        now = first_from(iteration) == iteration
        return now, iteration + 1 if now else first_from(iteration + 1)


if __name__ == "api":  # only when nvdlfw-inspect executes this file
    from tek.debug.pytorch.namespace import register

    register()
