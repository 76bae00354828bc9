"""The plans of the multi-tensor ops."""

from collections.abc import Mapping

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.multi_tensor.lists import NUMBER, Lists
from tek_kernels.multi_tensor.options import LARGEST, SCALED, Adam, Scale, Sgd
from tek_kernels.plan import Array, Launch, Plan

_FLOATS = tuple(FLOAT_MAX)
_FP8_PARAM = ("param_scale", "param_amax", "param_scale_inv")
_SCALES = tuple(f"{name}_scale" for name in SCALED)


def _adam_lists(options: Adam, inputs: Mapping[str, Array]) -> Lists:
    """Which types a list may have depends on the lists beside it."""
    if options.fmt not in ("e4m3", "e5m2"):
        raise ValueError(f"multi_tensor_adam: fmt is {options.fmt!r}; accepted: 'e4m3', 'e5m2'")
    types = dict.fromkeys(("grad", "param", "copy"), _FLOATS) | dict.fromkeys(_FP8_PARAM + _SCALES, (NUMBER,))
    types |= {name: tuple(LARGEST) if f"{name}_scale.0" in inputs else _FLOATS for name in SCALED}
    required = ["grad", "exp_avg", "exp_avg_sq", "param" if "param.0" in inputs else "master"]
    if any(f"{name}.0" in inputs for name in _FP8_PARAM):
        types["param"] = ("uint8",)
        required += ["param", "master", *_FP8_PARAM]
    elif "master_scale.0" in inputs:
        required += ["master"]
    elif "param.0" in inputs and inputs["param.0"].dtype == "bfloat16":
        types["master"] += ("int16",)
    return Lists("multi_tensor_adam", inputs, types, required, ("flag", "lr_tensor", "step_tensor", "inv_scale"))


def plan_adam(options: Adam, inputs: Mapping[str, Array], arch: int) -> Plan:
    lists = _adam_lists(options, inputs)
    updated = lists.members("param", "copy", *SCALED, *_SCALES, *_FP8_PARAM[1:], *["grad"] * ("inv_scale" in inputs))
    if not lists.members(*_SCALES):
        launch = lists.launch("adam:adam_kernel", options, arch, FMT=options.fmt, MEASURE=False)
        return Plan(inputs, {}, (launch,), updated=updated, tables=lists.tables)
    # A scale needs the amax of the new state. Computing it twice moves fewer bytes than writing it down in FP32.
    scratch = dict.fromkeys(("amaxes", "old_scales"), Array((lists.count, len(SCALED)), "float32"))
    launches = tuple(
        lists.launch("adam:adam_kernel", options, arch, tuple(scratch), FMT=options.fmt, MEASURE=measure)
        for measure in (True, False)
    )
    return Plan(inputs, {}, launches, scratch, ("amaxes",), updated, tables=lists.tables)


def plan_sgd(options: Sgd, inputs: Mapping[str, Array], arch: int) -> Plan:
    names = ("grad", "param", "momentum_buffer", "copy")
    lists = Lists("multi_tensor_sgd", inputs, dict.fromkeys(names, _FLOATS), names[:2], ("flag",))
    launch = lists.launch("kernel:sgd_kernel", options, arch)
    return Plan(inputs, {}, (launch,), updated=lists.members(*names[1:]), tables=lists.tables)


def _flag(inputs: Mapping[str, Array]) -> tuple[str, ...]:
    return ("flag",) if "flag" in inputs else ()


def plan_scale(options: Scale, inputs: Mapping[str, Array], arch: int) -> Plan:
    names = ("source", "target")
    lists = Lists("multi_tensor_scale", inputs, dict.fromkeys(names, _FLOATS), names, ("flag", "scale_tensor"))
    launch = lists.launch("kernel:scale_kernel", options, arch, _flag(inputs))
    return Plan(inputs, {}, (launch,), updated=lists.members("target") + _flag(inputs), tables=lists.tables)


def plan_l2norm(options: Scale, inputs: Mapping[str, Array], arch: int) -> Plan:
    lists = Lists("multi_tensor_l2norm", inputs, {"source": _FLOATS}, ("source",), ("flag", "scale_tensor"))
    squares = lists.launch("kernel:squares_kernel", options, arch, writes=("parts",))
    outputs = {"total": Array((1,), "float32"), "norms": Array((lists.count,), "float32")}
    # A second launch, since atomic additions would make the sum differ from run to run.
    roots = Launch(
        f"{__package__}.kernel:roots_kernel",
        grid=lists.count + 1,
        warps=8,
        reads=("table", "parts"),
        updates=_flag(inputs),
        writes=tuple(outputs),
        sizes={"count": lists.count, "chunks": lists.chunks},
        constants={"BLOCK": 4096},
        unaligned=_flag(inputs),
    )
    scratch = {"parts": Array((lists.chunks,), "float32")}
    return Plan(inputs, outputs, (squares, roots), scratch, updated=_flag(inputs), tables=lists.tables)
