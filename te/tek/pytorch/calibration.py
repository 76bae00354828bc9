"""`autocast(enabled=False, calibrating=True)`: compute unquantized, and note the amaxes that delayed scaling needs."""

import torch
from torch import Tensor

from tek.pytorch import delayed
from tek.pytorch.mixed import Unfused
from tek.pytorch.mode import Mode


class Observer(Unfused):
    """Either copy is the matrix itself."""

    def __init__(self, mode: Mode, record: delayed.Record, column: int) -> None:
        self._mode, self._record, self._amax = mode, record, record.slot(column)[1]

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        delayed.used_in_forward(self._record, self._mode)
        if x.numel():
            # The running amax is never cleared here, so one batch with an inf or a NaN would spoil all the others.
            amax = torch.linalg.vector_norm(x.detach(), torch.inf).float().nan_to_num(0.0, 0.0)
            self._amax.clamp_(min=amax)
        return [x] * (row + col)
