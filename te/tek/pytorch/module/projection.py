"""What `Linear` and `LayerNormLinear` share: one weight and bias, each stored whole or in named parts."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.module import checks
from tek.pytorch.module.weighted import WeightedModule, initializer
from tek.pytorch.onnx import functional
from tek.pytorch.parallel.data import MANAGED
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.parallel.tensor import mark, mark_divided, share_of
from tek.pytorch.tensor.base import as_weight, plain
from tek.pytorch.traced import Result

Split = Sequence[str] | Mapping[str, int] | None


def _split_sizes(split: Split, out_features: int, ranks: int) -> dict[str, int]:
    """Each part's name, as a prefix of "weight" and "bias", and its rows on one of `ranks` ranks."""
    if split is None:
        return {"": out_features // ranks}
    names = split if isinstance(split, Collection) and not isinstance(split, str) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"parameters_split is {split!r}; accepted: None, a tuple of names, or a dict of names to sizes"
        )
    sizes = split if isinstance(split, Mapping) else dict.fromkeys(split, out_features // len(split))
    parts = {name.rstrip("_") + "_": size for name, size in sizes.items()}
    positive = all(isinstance(size, numbers.Integral) and size > 0 for size in parts.values())
    if not positive or len(parts) != len(split) or sum(parts.values()) != out_features:
        raise ValueError(
            f"parameters_split is {split!r}; accepted: distinct names with whole sizes that add up to {out_features}"
        )
    return {name: share_of("a size in parameters_split", size, ranks) for name, size in parts.items()}


class Projection(WeightedModule):
    def _describe(
        self,
        in_features: int,
        out_features: int,
        init_method: Callable[[Tensor], Any] | None,
        parallel_mode: str | None,
        tp_group: Any,
        tp_size: int,
        sequence_parallel: bool,
        overlap: Overlap,
    ) -> None:
        """As in TE, the attributes `in_features` and `out_features` are those of this rank's weight."""
        in_features, out_features = checks.size("in_features", in_features), checks.size("out_features", out_features)
        self.init_method = initializer("init_method", init_method)
        self.parallel_mode = checks.choice("parallel_mode", parallel_mode, (None, "column", "row"))
        gemms = [(parallel_mode, overlap)] if parallel_mode else []
        ranks = self._divide_among(tp_group, tp_size, sequence_parallel, gemms)
        self.in_features = share_of("in_features", in_features, ranks if parallel_mode == "row" else 1)
        self.out_features = share_of("out_features", out_features, ranks if parallel_mode == "column" else 1)
        self.ub_name = overlap.name

    def _create_parameters(self, split: Split, dtype: torch.dtype, device: torch.device) -> None:
        ranks = self.tp_size if self.parallel_mode == "column" else 1
        parts = _split_sizes(split, self.out_features * ranks, ranks)
        self.weight_names = [part + "weight" for part in parts]
        self.bias_names = [part + "bias" for part in parts]
        for name, rows in zip(self.weight_names, parts.values(), strict=True):
            setattr(self, name, Parameter(torch.empty(rows, self.in_features, dtype=dtype, device=device)))
        for name, rows in zip(self.bias_names, parts.values(), strict=True):
            bias = torch.empty(rows if self.use_bias else 0, dtype=dtype, device=device)
            setattr(self, name, Parameter(bias) if self.use_bias else bias)
        self._mark_delayed()

    def _initialize(self) -> None:
        for weight, bias in zip(self.weight_names, self.bias_names, strict=True):
            self._draw(self.init_method, getattr(self, weight))
            getattr(self, bias).zero_()

    def _mark_parallel(self) -> None:
        for weight, bias in zip(self.weight_names, self.bias_names, strict=True):
            mark_divided(self._parameters.get(weight), int(self.parallel_mode == "row"))
            if self.parallel_mode == "row":
                mark(self._parameters.get(bias), sequence_parallel=self.sequence_parallel)
            elif self.parallel_mode == "column":
                mark_divided(self._parameters.get(bias), 0)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"

    def _joined(self, names: list[str]) -> Tensor:
        if len(names) == 1:
            return getattr(self, names[0])
        whole = torch.cat(parts := [getattr(self, name) for name in names])
        if not torch.compiler.is_dynamo_compiling() and (not whole.requires_grad or MANAGED in self.__dict__):
            whole._joined_from = parts  # type: ignore[attr-defined]  # see `casting.parts_of`
        return whole

    def _bias(self) -> Tensor | None:
        return self._joined(self.bias_names) if self.use_bias else None

    def _operand_names(self) -> list[str]:
        return self.weight_names + self.bias_names if self.use_bias else self.weight_names

    def _product(self, inp: Tensor, frees_input: bool = False) -> Result:
        """The output, for `compilable`. A weight may have been replaced by one of another size."""
        weight = self._parameters.get(self.weight_names[0]) if len(self.weight_names) == 1 else None
        rows = weight.shape[0] if type(weight) is Parameter else self.out_features
        shape = *self._lead(inp, self.parallel_mode), rows
        return Result(shape, checks.autocast_type(inp) or inp.dtype, frees_input=frees_input)

    def _exported(self, inp: Tensor, fp8_output: bool) -> Any:
        """The output and perhaps the bias, in plain torch operations."""
        if fp8_output:
            raise NotImplementedError("fp8_output is True; accepted in onnx_export: False")
        self._assert_exportable()
        bias = self._bias()
        out = functional.linear(self, inp, self._joined(self.weight_names), bias if self.apply_bias else None)
        return (out, self._returned_bias(bias, out.dtype, out.device)) if self.return_bias else out

    def _operands(self, inp: Tensor, is_first_microbatch: bool | None) -> tuple[Tensor, Tensor, Any, torch.dtype]:
        """The input, weight and bias, checked, and the output's type."""
        checks.microbatch_flag(is_first_microbatch)
        self.__dict__["forwarded_at_least_once"] = True
        inp, weight, bias = plain(inp, "inp"), self._joined(self.weight_names), self._bias()
        return inp, as_weight(weight, "weight"), bias, checks.activation_type(inp, weight, bias)
