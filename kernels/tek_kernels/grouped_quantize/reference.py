"""The definition of the grouped ops. No shape depends on the sizes, so that those can be traced."""

from collections.abc import Callable
from typing import Any

from tek_kernels.activation.options import Activate
from tek_kernels.activation.reference import activate
from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.dequantize import Dequantize
from tek_kernels.dequantize import reference as single_dequantize
from tek_kernels.grouped_quantize.layout import STRIPE, bounds, capacity, rows_held
from tek_kernels.grouped_quantize.options import GroupedDequantize, GroupedSum, ScaledActivate
from tek_kernels.layout import padded
from tek_kernels.plan import round_up
from tek_kernels.quantize import Quantize, nvfp4
from tek_kernels.quantize import reference as single


class _Spread:
    """Moves rows between x and the spread matrix. `group` has the group of each of the latter's rows."""

    def __init__(self, xp: Arrays, splits: Tensor, rows: int, height: int = 0) -> None:
        self.xp, self.bounds = xp, bounds(xp, splits, rows)
        row = xp.arange(height or capacity(rows, splits.shape[0]))
        self.group = xp.searchsorted(self.bounds.slots, row, side="right") - 1
        local = row - self.bounds.slots[self.group]
        self._filled = local < self.bounds.sizes[self.group]
        self._sources = xp.where(self._filled, self.bounds.starts[self.group] + local, 0)
        self.used = local < round_up(self.bounds.sizes[self.group], STRIPE)

    def spread(self, x: Tensor, cols: int) -> Tensor:
        x = self.xp.pad(x, x.shape[0] or 1, cols)[self._sources]
        return self.xp.where(self._filled[:, None], x, self.xp.zeros_like(x))

    def close_up(self, x: Tensor, rows: int) -> Tensor:
        xp, (starts, sizes, slots), row = self.xp, self.bounds, self.xp.arange(rows)
        group = xp.searchsorted(starts, row, side="right") - 1
        inside = row - starts[group] < sizes[group]
        x = x[xp.where(inside, slots[group] + row - starts[group], 0)]
        return xp.where(inside[:, None], x, xp.zeros_like(x))

    def _reduce(self, stripes: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[G, n] from [stripes, n], by doubling. A product with a mask would spread a NaN to other groups."""
        xp, group, reach = self.xp, self.group[::STRIPE], 1
        while reach < stripes.shape[0]:
            further = xp.where((group[reach:] == group[:-reach])[:, None], stripes[reach:], 0)
            stripes = xp.concatenate([combine(stripes[:-reach], further), stripes[-reach:]])
            reach *= 2
        some = self.bounds.sizes > 0
        return xp.where(some[:, None], stripes[xp.where(some, self.bounds.slots // STRIPE, 0)], 0)

    def sums(self, x: Tensor) -> Tensor:
        """Each group's column sums of a spread matrix."""
        return self._reduce(x.reshape(x.shape[0] // STRIPE, STRIPE, x.shape[1]).sum(1), self.xp.add)

    def amax(self, x: Tensor, by_column: bool = False) -> Tensor:
        xp = self.xp
        stripes = xp.amax(x.reshape(-1, STRIPE, x.shape[1]), (1,) if by_column else (1, 2))[:, 0]
        largest = xp.bitcast(self._reduce(xp.bitcast(stripes, "int32"), xp.maximum), "float32")
        return largest if by_column else largest[:, 0]


def _stacked(xp: Arrays, inputs: dict[str, Tensor]) -> Tensor:
    """x, which may have come as x.0, x.1, ..."""
    count = sum(name.startswith("x.") for name in inputs)
    return xp.stack([inputs.pop(f"x.{index}") for index in range(count)]) if count else inputs.pop("x")


def _stack(xp: Arrays, results: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    def join(name: str, parts: list[Tensor]) -> Tensor:
        return xp.concatenate(parts) if parts[0].shape == (1,) and name != "dbias" else xp.stack(parts)

    return {name: join(name, [result[name] for result in results]) for name in results[0]}


def _own(numbers: Tensor, group: int) -> Tensor:
    return numbers[group : group + 1] if numbers.ndim == 1 else numbers[group]


def _measure(xp: Arrays, options: Quantize, places: _Spread, x: Tensor) -> dict[str, Tensor]:
    spec = options.spec
    result = {"amax": xp.amax(x, (1,))[:, 0] if spec.row_scaled else places.amax(x)}
    if spec.row_scaled and options.col:
        result["amax_t"] = places.amax(x, by_column=True)
    elif spec.hadamard and options.col:
        amax = places.amax(nvfp4.hadamard(xp, x.T, spec.signs).T)
        result["amax_t"] = xp.where(xp.isinf(amax), xp.constant(float("nan")), amax)
    return result


def measure(xp: Arrays, options: Quantize, splits: Tensor = None, **inputs: Tensor) -> dict[str, Tensor]:
    x = _stacked(xp, inputs)
    if splits is None:
        return _stack(xp, [single.measure(xp, options, x[group]) for group in range(x.shape[0])])
    places = _Spread(xp, splits, x.shape[0])
    return _measure(xp, options, places, places.spread(xp.astype(x, "float32"), padded(options.spec, x.shape[1])))


def _quantize_stacked(xp: Arrays, options: Quantize, x: Tensor, seed: Tensor, **numbers: Tensor) -> dict[str, Tensor]:
    results, height = [], round_up(x.shape[1] or 1, STRIPE)
    for group in range(x.shape[0]):
        state = {name: _own(values, group) for name, values in numbers.items()}
        origin = None if seed is None else xp.constant([group * height, 0], "int32")
        results.append(single.quantize(xp, options, x[group], seed=seed, origin=origin, **state))
    return _stack(xp, results)


def _quantize_ragged(
    xp: Arrays, options: Quantize, x: Tensor, splits: Tensor, seed: Tensor, **numbers: Tensor
) -> dict[str, Tensor]:
    spec, (rows, cols), result = options.spec, x.shape, {}
    cap, places = single.overflow_cap(spec, xp.dtype_name(x)), _Spread(xp, splits, rows)
    x = places.spread(xp.astype(x, "float32"), padded(spec, cols))
    if options.dbias:
        result["dbias"] = xp.astype(places.sums(x[:, :cols]), options.dbias)
    if spec.scaling == "delayed":
        result["amax"] = xp.amax(xp.stack([numbers["amax"], places.amax(x)]), (0,))[0]
    elif spec.measured and not numbers:
        numbers = _measure(xp, options, places, x)
    scale = single.scale_from_amax(xp, spec, numbers["amax"]) if spec.scaling == "current" else numbers.get("scale")

    amaxes: dict[str, Tensor] = {
        "row": numbers.get("amax"),
        "col": numbers.get("amax_t" if spec.two_amaxes else "amax"),
    }
    of_blocks = dict(amaxes)
    if spec.scaling == "nvfp4" and not spec.row_scaled:
        of_blocks["row"] = amaxes["row"][places.group[:: spec.block_rows]]
    if spec.scaling == "nvfp4" and options.col:
        of_blocks["col"] = amaxes["col"].reshape(splits.shape[0], -1)[places.group[:: spec.block]].T
    of_rows = None if scale is None else scale[places.group][:, None]
    result |= single.copies(xp, options, x, cap, of_rows, of_blocks, seed, None)
    for side in options.sides:
        if not spec.block:
            result[f"{side}_scale"] = xp.div(xp.constant(1.0), scale)
        elif spec.scaling == "nvfp4":
            result[f"{side}_amax"] = amaxes[side]
    if options.row:
        result["row_data"] = places.close_up(result["row_data"], padded(spec, rows))
    return result


def quantize(
    xp: Arrays, options: Quantize, splits: Tensor = None, seed: Tensor = None, **inputs: Tensor
) -> dict[str, Tensor]:
    x = _stacked(xp, inputs)
    if options.spec.scaling == "delayed":
        groups, running = (x if splits is None else splits).shape[0], inputs["amax"]
        slots = xp.arange(groups) * ((running.shape[0] - 1) // max(groups - 1, 1))
        inputs = {name: values[slots] for name, values in inputs.items()}
    if splits is None:
        result = _quantize_stacked(xp, options, x, seed, **inputs)
    else:
        result = _quantize_ragged(xp, options, x, splits, seed, **inputs)
    return result | {"amax": xp.put(running, slots, result["amax"])} if "amax" in result else result


def dequantize(xp: Arrays, options: GroupedDequantize, splits: Tensor = None, **copy: Tensor) -> dict[str, Tensor]:
    spec, data = options.spec, copy["data"]
    if splits is None:
        members = ({name: _own(x, group) for name, x in copy.items()} for group in range(data.shape[0]))
        return _stack(xp, [single_dequantize.dequantize(xp, options.single, **member) for member in members])
    by_row, groups, width = options.side == "row", splits.shape[0], data.shape[1] * (2 if spec.fmt == "e2m1" else 1)
    if by_row:
        places = _Spread(xp, splits, rows_held(spec, groups, data.shape[0], width, tuple(copy["scale"].shape)))
        data = places.spread(data, data.shape[1])
    else:
        places = _Spread(xp, splits, width, width)
    values = single_dequantize.dequantize(xp, Dequantize(spec, outer=False), data, copy["scale"])["values"]
    values = values if by_row else values.T
    outer = single_dequantize.outer_scale(xp, spec, copy["scale"], copy.get("amax")) if options.outer else None
    if outer is not None and spec.row_scaled and by_row:
        values = values * outer[:, None]
    elif outer is not None:
        values = values * outer.reshape(groups, -1)[places.group]
    values = places.close_up(values, copy["data"].shape[0]) if by_row else xp.where(places.used[:, None], values, 0).T
    return {"values": xp.astype(values, options.dtype)}


def column_sums(xp: Arrays, options: GroupedSum, x: Tensor, splits: Tensor, probs: Tensor = None) -> dict[str, Tensor]:
    places, x = _Spread(xp, splits, x.shape[0]), xp.astype(x, "float32")
    x = x if probs is None else x * xp.astype(probs, "float32")[:, None]
    return {"dbias": xp.astype(places.sums(places.spread(x, x.shape[1])), options.dtype)}


def _swap(xp: Arrays, x: Tensor, *shape: int) -> Tensor:
    """x with each row seen in a shape of three dimensions, and the first two of them exchanged."""
    return xp.permute(x.reshape(x.shape[0], *shape), 0, 2, 1, 3).reshape(x.shape)


def _scaled(xp: Arrays, options: ScaledActivate, x: Tensor, probs: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix in FP32, and the gradient of `probs`."""
    plain, run, x = Activate(options.activation), options.interleave, xp.astype(x, "float32")
    x = _swap(xp, x, x.shape[1] // (2 * run), 2, run) if run else x
    weights = 1.0 if probs is None else xp.astype(probs, "float32")[:, None]
    values = activate(xp, plain, x)["out"]
    if grad is None:
        return values * weights, None
    grad = xp.astype(grad, "float32")
    dx = activate(xp, plain, x, grad * weights)["out"]
    return _swap(xp, dx, 2, x.shape[1] // (2 * run), run) if run else dx, (grad * values).sum(1)


def scaled_activation(
    xp: Arrays,
    options: ScaledActivate,
    x: Tensor,
    probs: Tensor = None,
    splits: Tensor = None,
    grad: Tensor = None,
    **state: Any,
) -> dict[str, Tensor]:
    output, rows = options.output, x.shape[0]
    splits = xp.constant([rows], "int32") if splits is None else splits
    inside = xp.arange(rows) < bounds(xp, splits, rows).sizes.sum()
    values, dprobs = _scaled(xp, options, x, probs, grad)
    values = xp.where(inside[:, None], values, 0.0)
    values = xp.astype(values, xp.dtype_name(x)) if output.rounded else values
    result = quantize(xp, output.quantize, splits, x=values, **state) if output.quantize else {}
    if output.plain:
        result["out"] = values
    if output.dbias:
        result |= column_sums(xp, GroupedSum(output.dbias), values, splits)
    if probs is not None and grad is not None:
        result["dprobs"] = xp.astype(xp.where(inside, dprobs, 0.0), xp.dtype_name(probs))
    return result
