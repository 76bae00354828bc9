"""The steps that run grouped ops: one by itself, and two with an activation between them as one grouped MLP."""

from typing import Any, NamedTuple

from torch import Tensor

from tek.pytorch.experts.functions import grouped_mlp
from tek.pytorch.experts.layer import Scaling
from tek.pytorch.experts.rows import planned_rows
from tek.pytorch.experts.splits import row_factors
from tek.pytorch.module import checks
from tek.pytorch.ops.wiring import Link
from tek.pytorch.watch import watch


class Grouped(NamedTuple):
    link: Link
    position: int

    def arguments(self, slots: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        return [slots[slot] for slot in self.link.inputs], kwargs[self.position] if kwargs else {}

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        extra, keywords = self.arguments(slots, kwargs)
        return self.link.op._run(x, *extra, **keywords)


class GroupedMLP(NamedTuple):
    """GroupedLinear, an activation that may be scaled, GroupedLinear."""

    first: Grouped
    activation: Link
    second: Grouped
    alone: Any  # the activation's own step

    def _apart(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        return self.second.run(self.alone.run(self.first.run(x, slots, kwargs), slots, kwargs), slots, kwargs)

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        first, (activation, scaled, _), second = self.first.link.op, self.activation, self.second.link.op
        x, front, dtype = first._input(x)
        back, width = second._checked_parameters(), activation._width(front[1].n)
        (extra, keywords), (last_extra, last_keywords) = (
            op.arguments(slots, kwargs) for op in (self.first, self.second)
        )
        fits = (back[1].k, back[1].device) == (width, x.device) and (back[1].dtype is dtype or checks.autocast_type(x))
        # A caller's memory for what lies between the layers needs that to be written down.
        between = keywords.get("output") is not None or last_keywords.get("grad_input") is not None
        if not fits or between or len(extra) > 1 or x.is_meta or watch.wrap:
            return self._apart(x, slots, kwargs)
        if not (first._grouped_quantizers(x.device, None) and second._grouped_quantizers(x.device, None)):
            return self._apart(x, slots, kwargs)
        probs = row_factors("scales", slots[scaled[0]], x.shape[:-1], x.device) if scaled else None
        rows = 0 if keywords or last_keywords else planned_rows(x, first._exact_rows)
        call = first._prepared(x, front, (dtype, x.dtype if x.requires_grad else None), extra, keywords, rows)
        needed = call.layer.trains or (probs is not None and probs.requires_grad)
        last = second._prepared(x, back, (dtype, dtype if needed else None), last_extra, last_keywords, rows)
        recompute = bool(scaled) and activation.activation_recompute_in_mlp
        how = Scaling(activation._kind(), activation.glu_interleave_size or 0, recompute)
        return grouped_mlp(x, call, how, probs, last)
