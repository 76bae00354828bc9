"""The inverse of `Fp8Padding`."""

from collections.abc import Sequence

from torch import Tensor

from tek.pytorch.module.fp8_padding import Aligning


class Fp8Unpadding(Aligning):
    """Drops the rows that `Fp8Padding` appended."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """`m_splits` are the sizes before padding."""
        sizes, padded = self._sizes(m_splits)
        return self._resize(inp, padded, sizes)
