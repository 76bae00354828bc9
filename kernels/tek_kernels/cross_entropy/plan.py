"""Plans for the loss and its gradient."""

from collections.abc import Mapping

from tek_kernels.cross_entropy.options import CrossEntropy
from tek_kernels.cross_entropy.tiles import tile_for
from tek_kernels.formats import FLOAT_MAX, ITEMSIZE
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs

_KERNELS = "tek_kernels.cross_entropy.kernel:"
#: Below `MAX_DIM`, so that a tile's columns cannot overflow.
MAX_VOCAB = 2**30


def _arrays(options: CrossEntropy, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """What the loss takes, and what it gives."""
    logits = inputs["logits"]
    if logits.dtype not in FLOAT_MAX:
        raise TypeError(f"cross entropy: logits has type {logits.dtype}; accepted: {', '.join(FLOAT_MAX)}")
    most = MAX_VOCAB // options.shards
    if len(logits.shape) != 2 or logits.shape[0] > MAX_DIM or not 0 < logits.shape[1] <= most:
        raise ValueError(f"cross entropy: logits has shape {logits.shape}; accepted: [up to {MAX_DIM}, 1 to {most}]")
    rows, index = logits.shape[0], "int64" if inputs["target"].dtype == "int64" else "int32"
    outputs = {"loss": Array((1 if options.mean else rows,), "float32"), "stats": Array((rows, 4), "float32")}
    if options.mean:
        outputs["counted"] = Array((1,), "int32")
    return {"logits": logits, "target": Array((rows,), index)}, outputs


def _sizes(options: CrossEntropy, logits: Array) -> dict[str, int]:
    rows, vocab = logits.shape
    shard = {"first": options.shard * vocab, "whole": options.shards * vocab}
    return {"rows": rows, "vocab": vocab, **shard, "ignore_idx": options.ignore_idx}


def plan_loss(options: CrossEntropy, inputs: Mapping[str, Array], arch: int) -> Plan:
    expected, outputs = _arrays(options, inputs)
    if "stats" in inputs:
        expected["stats"] = outputs.pop("stats")
    check_inputs("cross entropy", inputs, expected)
    rows, sizes = inputs["logits"].shape[0], _sizes(options, inputs["logits"])
    tile = tile_for("stats", arch)
    stats = Launch(
        _KERNELS + "logit_stats_kernel",
        grid=rows or 1,
        warps=tile.warps,
        reads=("logits", "target"),
        updates=(),
        writes=("stats",),
        sizes=sizes,
        constants={"SMOOTHED": bool(options.label_smoothing), "VECTORS": tile.vectors, "ARCH": arch},
        unaligned=("target",),
    )
    tile = tile_for("loss", arch)
    loss = Launch(
        _KERNELS + "cross_entropy_kernel",
        grid=1 if options.mean else cdiv(rows or 1, tile.vectors),
        warps=tile.warps,
        reads=("target", "stats"),
        updates=(),
        writes=tuple(name for name in outputs if name != "stats"),
        sizes={"rows": rows, "ignore_idx": options.ignore_idx},
        scalars={"smoothing": options.label_smoothing},
        constants={"ROWS": tile.vectors},
        unaligned=("target",),
    )
    return Plan(inputs, outputs, (loss,) if "stats" in inputs else (stats, loss))


def plan_gradient(options: CrossEntropy, inputs: Mapping[str, Array], arch: int) -> Plan:
    expected, saved = _arrays(options, inputs)
    saved["upstream"] = saved.pop("loss")
    check_inputs("cross entropy", inputs, expected | saved)
    logits, tile = inputs["logits"], tile_for("gradient", arch)
    rows, vocab = logits.shape
    across = cdiv(vocab * ITEMSIZE[logits.dtype], 16 * tile.vectors)
    outputs, updated = ({}, ("logits",)) if options.overwrite else ({"gradient": logits}, ())
    launch = Launch(
        _KERNELS + "cross_entropy_gradient_kernel",
        grid=rows * across or 1,
        warps=tile.warps,
        reads=tuple(
            name for name in ("target", "stats", "upstream", "counted", "logits") if name in inputs.keys() - updated
        ),
        updates=updated,
        writes=tuple(outputs),
        sizes=_sizes(options, logits) | {"across": across},
        scalars={"smoothing": options.label_smoothing},
        constants={"VECTORS": tile.vectors, "ARCH": arch},
        unaligned=("target", "upstream"),
    )
    return Plan(inputs, outputs, (launch,), updated=updated)
