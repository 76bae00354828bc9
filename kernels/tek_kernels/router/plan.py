"""The plans of the router and of the balance loss."""

from collections.abc import Collection, Mapping
from typing import Any

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs
from tek_kernels.router.options import MAX_EXPERTS, Balance, Router

INTEGERS = "int32", "int64"
NUMBERS = (*INTEGERS, *FLOAT_MAX)
_KERNELS = "tek_kernels.router.kernel:"
#: Choosing an expert is two reductions along a row, which are quickest within one warp.
_TILE, _PER_WARP, _MOST_WARPS = 256, 512, 16
_BALANCE_TILE, _BALANCE_WIDTH, _PARTS = 2048, 256, 256


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def checked(op: str, inputs: Mapping[str, Array], name: str, dtypes: Collection[str], *shape: int | None) -> Array:
    """The input of that name, which may have any of `dtypes`, and any size where `shape` has None."""
    x = inputs.get(name)
    if x and x.dtype in dtypes and len(x.shape) == len(shape):
        pairs = zip(x.shape, shape, strict=True)
        if all(size <= MAX_DIM if wanted is None else size == wanted for size, wanted in pairs):
            return x
    got, sizes = f"{x.dtype}{list(x.shape)}" if x else "nothing", ("any" if n is None else str(n) for n in shape)
    raise ValueError(f"{op}: {name} is {got}; accepted: [{', '.join(sizes)}] of {', '.join(dtypes)}")


def _logits(options: Router, inputs: Mapping[str, Array]) -> Array:
    logits = checked("router", inputs, "logits", FLOAT_MAX, None, None)
    if not 1 <= logits.shape[1] <= MAX_EXPERTS:
        raise ValueError(f"router: logits has {logits.shape[1]} experts; accepted: 1 to {MAX_EXPERTS}")
    options.check(logits.shape[1])
    return logits


def _over_tokens(
    kernel: str, options: Router, reads: dict[str, Array], outputs: dict[str, Array], width: int, arch: int, **more: Any
) -> Launch:
    (tokens, experts), rows = reads["logits"].shape, max(_TILE // width, 1)
    constants = {"SCORE": options.score, "OVER_ALL": options.over_all, "NORMALIZED": options.normalized}
    return Launch(
        _KERNELS + kernel,
        grid=cdiv(tokens, rows),
        warps=min(max(width // _PER_WARP, 1), _MOST_WARPS),
        reads=tuple(reads),
        updates=(),
        writes=tuple(outputs),
        sizes={"tokens": tokens, "experts": experts} | more.get("sizes", {}),
        scalars={"scale": options.scale},
        constants=constants | {"ROWS": rows, "WIDTH": width, "ARCH": arch} | more.get("constants", {}),
    )


def plan_router(options: Router, inputs: Mapping[str, Array], arch: int) -> Plan:
    reads = {"logits": (logits := _logits(options, inputs))}
    tokens, experts = logits.shape
    if "bias" in inputs:
        reads["bias"] = checked("router", inputs, "bias", FLOAT_MAX, experts)
    check_inputs("router", inputs, reads)
    probs = Array(logits.shape, "float32") if options.dense else logits
    outputs = {"probs": probs, "routing_map": Array(logits.shape, "bool")}
    outputs |= {"indices": Array((tokens, options.topk), "int32")} if options.indices else {}
    groups = options.groups or 1
    sizes = {"topk": options.topk, "group_size": experts // groups, "group_topk": options.group_topk}
    constants = {"GROUPS": power_of_two(groups), "DENSE": options.dense}
    width = power_of_two(groups) * power_of_two(experts // groups)
    launch = _over_tokens("router_kernel", options, reads, outputs, width, arch, sizes=sizes, constants=constants)
    return Plan(inputs, outputs, (launch,) if tokens else ())


def plan_router_gradient(options: Router, inputs: Mapping[str, Array], arch: int) -> Plan:
    logits = _logits(options, inputs)
    reads = {"logits": logits, "grad": Array(logits.shape, "float32") if options.dense else logits}
    reads |= {} if options.dense else {"routing_map": Array(logits.shape, "bool")}
    check_inputs("router_gradient", inputs, reads)
    outputs = {"dlogits": logits}
    launch = _over_tokens("router_gradient_kernel", options, reads, outputs, power_of_two(logits.shape[1]), arch)
    return Plan(inputs, outputs, (launch,) if logits.shape[0] else ())


def _over_probs(
    kernel: str, first: str, writes: str, probs: Array, options: Balance, inputs: Mapping[str, Array], arch: int
) -> Launch:
    """Programs take turns at the tiles of `probs`, so that there are few sums of theirs to add up."""
    tokens, experts = probs.shape
    reads = {first: inputs[first], "counts": checked("balance", inputs, "counts", NUMBERS, experts)}
    reads |= {"total": checked("balance", inputs, "total", NUMBERS, 1)} if "total" in inputs else {}
    check_inputs("balance", inputs, reads)
    width = min(power_of_two(experts), _BALANCE_WIDTH)
    rows = _BALANCE_TILE // width
    return Launch(
        _KERNELS + kernel,
        grid=min(max(cdiv(tokens, rows), 1), _PARTS),
        warps=4,
        reads=tuple(reads),
        updates=(),
        writes=(writes,),
        sizes={"tokens": tokens, "experts": experts},
        scalars={"factor": options.factor},
        constants={"ROWS": rows, "WIDTH": width, "ARCH": arch},
    )


def plan_balance(options: Balance, inputs: Mapping[str, Array], arch: int) -> Plan:
    probs = checked("balance", inputs, "probs", FLOAT_MAX, None, None)
    first = _over_probs("balance_kernel", "probs", "parts", probs, options, inputs, arch)
    sizes, constants = {"count": first.grid}, {"PARTS": _PARTS, "ARCH": arch}
    second = Launch(_KERNELS + "balance_sum_kernel", 1, 1, ("parts",), (), ("loss",), sizes, constants)
    scratch = {"parts": Array((first.grid,), "float32")}
    return Plan(inputs, {"loss": Array((1,), probs.dtype)}, (first, second), scratch)


def plan_balance_gradient(options: Balance, inputs: Mapping[str, Array], arch: int) -> Plan:
    dtype = checked("balance", inputs, "upstream", FLOAT_MAX, 1).dtype
    dprobs = Array((options.tokens, *checked("balance", inputs, "counts", NUMBERS, None).shape), dtype)
    launch = _over_probs("balance_gradient_kernel", "upstream", "dprobs", dprobs, options, inputs, arch)
    return Plan(inputs, {"dprobs": dprobs}, (launch,) if dprobs.nbytes else ())
