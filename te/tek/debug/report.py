"""What `compare` returns: a table, a plot, and the numbers."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tek.debug.files import replacing

_TITLES = {
    "layer": "Relative error that each layer adds to its own results",
    "output": "Relative error of the model's output, with one layer quantized at a time",
}


def _severity(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _worst(errors: Iterable[float]) -> float:
    return max(errors, key=_severity)


@dataclass(frozen=True)
class LayerError:
    name: str
    errors: dict[str, float]  # for each recipe, the relative error that ranks the layer
    gemms: dict[str, dict[str, float]]  # for each recipe, that of fprop and, with a loss, of dgrad and wgrad

    @classmethod
    def of(cls, name: str, gemms: dict[str, dict[str, float]], effects: dict[str, float] | None) -> "LayerError":
        return cls(name, effects or {recipe: _worst(errors.values()) for recipe, errors in gemms.items()}, gemms)


@dataclass(frozen=True, repr=False)
class Comparison:
    layers: list[LayerError]  # worst first
    output: dict[str, float]  # for each recipe, the relative error of the output with every layer quantized
    by: str

    @classmethod
    def of(cls, layers: list[LayerError], output: dict[str, float], by: str) -> "Comparison":
        """Ranks by the geometric mean over the recipes, in which NVFP4's larger errors count no more than FP8's."""

        def rank(layer: LayerError) -> float:
            return -sum(math.log(max(_severity(error), 1e-30)) for error in layer.errors.values())

        return cls(sorted(layers, key=rank), output, by)

    def ranked(self, recipe: str | None = None) -> list[LayerError]:
        """The layers, worst first under one recipe or over all."""
        if recipe is None:
            return list(self.layers)
        if recipe not in self.output:
            raise ValueError(f"recipe is {recipe!r}; accepted: None, {', '.join(map(repr, self.output))}")
        return sorted(self.layers, key=lambda layer: -_severity(layer.errors[recipe]))

    def _top(self, top: int | None, recipe: str | None) -> list[LayerError]:
        if top is not None and (not isinstance(top, int) or top < 1):
            raise ValueError(f"top is {top!r}; accepted: None or a positive whole number")
        return self.ranked(recipe)[:top]

    def table(self, top: int | None = None, recipe: str | None = None) -> str:
        """With a loss, the last column names the GEMM that has the layer's largest error."""
        backward = any(len(errors) > 1 for layer in self.layers for errors in layer.gemms.values())
        rows = [["", "layer", *self.output, "worst GEMM" * backward]]
        for place, layer in enumerate(self._top(top, recipe), 1):
            measured = [
                one for label, errors in layer.gemms.items() if recipe in (None, label) for one in errors.items()
            ]
            gemm = max(measured, key=lambda one: _severity(one[1]))[0]
            rows.append([str(place), layer.name, *(f"{error:.2%}" for error in layer.errors.values()), gemm * backward])
        rows.append(["", "(the output, with all quantized)", *(f"{error:.2%}" for error in self.output.values()), ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = [">", "<", *">" * len(self.output), "<"]
        lines = ("  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, sides, widths, strict=True)) for row in rows)
        return "\n".join([_TITLES[self.by], *map(str.rstrip, lines)])

    def __repr__(self) -> str:
        return self.table()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def plot(self, path: str | os.PathLike[str] | None = None, top: int | None = 30, recipe: str | None = None) -> Any:
        """A Matplotlib figure of the worst layers, which is also saved if `path` ends in .png, .svg or .pdf."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import PercentFormatter
        except ImportError as error:
            raise ImportError("plot needs Matplotlib, which is in the extra [debug]: pip install matplotlib") from error
        if path is not None and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"path is {os.fspath(path)!r}; accepted: one that ends in .png, .svg or .pdf")
        layers, thickness = self._top(top, recipe), 0.8 / len(self.output)
        figure = Figure((9, 1.6 + len(layers) * max(0.3, 0.1 * len(self.output))), layout="constrained")
        axes = figure.subplots()
        for index, (label, whole) in enumerate(self.output.items()):
            places = [place - 0.4 + (index + 0.5) * thickness for place in range(len(layers))]
            errors = [layer.errors[label] if math.isfinite(layer.errors[label]) else math.nan for layer in layers]
            axes.barh(places, errors, thickness, label=f"{label} (output: {whole:.2%})".replace("$", r"\$"))
        names = [x.name + " (not finite)" * (not math.isfinite(sum(x.errors.values()))) for x in layers]
        axes.set_yticks(range(len(layers)), names, parse_math=False)
        axes.set(ylim=(len(layers) - 0.5, -0.5), xlabel=_TITLES[self.by], axisbelow=True)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(axis="x", color="0.9")
        figure.legend(loc="outside upper center", ncols=min(3, len(self.output)), frameon=False)
        if path is not None:
            with replacing(Path(path)) as unfinished:
                figure.savefig(unfinished, format=Path(path).suffix[1:].lower(), dpi=120)
        return figure
