"""`LogFp8TensorStats`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from tek.debug.features.api import Config, Scheduled, api_method
from tek.debug.pytorch import ledger, statistics
from tek.debug.pytorch.statistics import OF_ROUNDING, RECIPES, Rounding
from tek.pytorch.tensor import Float8TensorStorage

_COLUMNS = "_columnwise"


def _bare(stat: str) -> str:
    prefix = next((f"{recipe}_" for recipe in RECIPES if stat.startswith(f"{recipe}_")), "")
    return stat.removeprefix(prefix).removesuffix(_COLUMNS)


class LogFp8TensorStats(Scheduled):
    """Logs what quantizing does to the listed `tensors`, under any recipe. Tensors that are not quantized are skipped.

    `stats` are underflows%, overflows%, mse, scale_inv_min, scale_inv_max and scale_inv_std. The suffix _columnwise
    chooses the column copy. A prefix asks what another recipe would do: fp8_current_scaling_, fp8_block_scaling_,
    mxfp8_ or nvfp4_.
    """

    def get_recipe_from_stat(self, stat: str, default_recipe: str = "") -> tuple[str, bool]:
        """The recipe that a statistic is of, and whether it is of the column copy."""
        return next((name for name in RECIPES if stat.startswith(f"{name}_")), default_recipe), stat.endswith(_COLUMNS)

    def check_if_stat_is_supported(self, stat: str, current_recipe: str, high_precision_tensor_provided: bool) -> bool:
        """True, or a `ValueError`."""
        if not isinstance(stat, str) or _bare(stat) not in OF_ROUNDING:
            raise ValueError(
                f"stats has {stat!r}; accepted: {', '.join(OF_ROUNDING)}, with or without {_COLUMNS} after it and a "
                f"recipe before it ({', '.join(f'{name}_' for name in RECIPES)})"
            )
        other = self.get_recipe_from_stat(stat, current_recipe)[0] != current_recipe
        if other and stat.startswith("fp8_delayed_scaling_"):
            raise ValueError(f"stats has {stat!r}, which needs an amax history; accepted: only under delayed scaling")
        if not high_precision_tensor_provided and (other or not _bare(stat).startswith("scale_inv")):
            raise ValueError(f"stats has {stat!r}; accepted for a weight that is stored quantized: its own scale_inv_*")
        return True

    @contextlib.contextmanager
    def update_aux_dict(
        self,
        aux_dict: dict[str, Any],
        recipe_name: str,
        quantized_tensor: Any,
        quantizer: Any,
        original_tensor: Tensor | None,
        recipes_in_stats: Iterable[tuple[str, bool]],
    ) -> Iterator[dict[str, Any]]:
        """Put the layer's row copy in `aux_dict`, and make whichever copies of `recipes_in_stats` it lacks."""
        aux_dict.update(dict.fromkeys(("", recipe_name), quantized_tensor))
        for recipe, columnwise in recipes_in_stats:
            key, side = recipe + _COLUMNS * columnwise, "col" if columnwise else "row"
            if aux_dict.get(key) is not None:
                continue
            if recipe == recipe_name and isinstance(quantized_tensor, Float8TensorStorage):
                aux_dict[key] = quantized_tensor  # under one scale, both copies hold the same values
            elif original_tensor is not None:
                aux_dict[key] = statistics.trial(original_tensor, quantizer, recipe, side)
        yield aux_dict

    @api_method
    def inspect_tensor(
        self,
        config: Config,
        layer_name: str,
        tensor_name: str,
        iteration: int,
        tp_group: Any,
        tensor: Tensor | None,
        rowwise_quantized_tensor: Any = None,
        columnwise_quantized_tensor: Any = None,
        quantizer: Any = None,
        tp_size: int = 1,
    ) -> None:
        stats, current = statistics.listed(config), statistics.recipe_of(quantizer)
        made = [copy for copy in (rowwise_quantized_tensor, columnwise_quantized_tensor) if copy is not None]
        if quantizer is None or (made and all(copy is tensor for copy in made)):
            statistics.skip(self, layer_name, tensor_name, "it is not quantized")
            return
        for stat in stats:
            self.check_if_stat_is_supported(stat, current, tensor is not None)
        wanted = {stat: self.get_recipe_from_stat(stat, current) for stat in stats}
        own = {current + _COLUMNS: columnwise_quantized_tensor}
        summaries, roundings = {}, {}
        with self.update_aux_dict(own, current, rowwise_quantized_tensor, quantizer, tensor, wanted.values()) as copies:
            for stat, (recipe, columnwise) in wanted.items():
                if (key := recipe + _COLUMNS * columnwise) not in roundings:
                    roundings[key] = Rounding(tensor, copies.get(key), "col" if columnwise else "row")
                if reason := roundings[key].why_not(_bare(stat)):
                    statistics.skip(self, layer_name, f"{tensor_name}'s {stat}", reason)
                else:
                    summaries[stat] = OF_ROUNDING[_bare(stat)](roundings[key])
        ledger.add(layer_name, tensor_name, iteration, summaries)
