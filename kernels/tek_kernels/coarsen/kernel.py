"""The kernel of the coarsen op."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import bits, from_bits, narrow, widen


@triton.jit
def coarsen_kernel(x: tl.tensor, y: tl.tensor, count: tl.int64, BLOCK: tl.constexpr, ARCH: tl.constexpr) -> None:
    """y = x with 3 bits of mantissa, to nearest even. Reads and writes each element once."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wide = widen(tl.load(x + offsets, offsets < count), ARCH)
    rounded = from_bits(((bits(wide) + 0x7FFFF + ((bits(wide) >> 20) & 1)) >> 20) << 20)
    tl.store(y + offsets, narrow(tl.where(wide != wide, wide, rounded), y.dtype.element_ty, ARCH), offsets < count)
