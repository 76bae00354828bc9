"""The gated GEMM on Hopper, in Gluon. A program stays on its multiprocessor, and its warps have three jobs:

- One fetches A and B into a ring of buffers.
- Two warpgroups multiply half of the tile's rows each, and leave the product in shared memory.
- The rest finish that tile while the next is being multiplied: they activate it, and measure and cast the result.

With the activation in the multiplying warps instead, the tensor cores wait for it, which loses nearly all the gain.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tek_kernels.gated_gemm.finish import finish, finish_blocks, finish_gradient
from tek_kernels.gated_gemm.multiply import STAGES, fetch, multiply, multiply_promoting
from tek_kernels.pieces.hopper import barriers


@gluon.jit
def _describe(data: gl.tensor, rows: gl.tensor, cols: gl.tensor, ROWS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """A matrix, of FP8 codes if there is a `SPEC`, to be moved `ROWS` by 128 bytes at a time."""
    if SPEC is not None:
        data = data.to(gl.pointer_type(gl.float8e4nv if SPEC.fmt == "e4m3" else gl.float8e5))
    BITS: gl.constexpr = data.dtype.element_ty.primitive_bitwidth
    return tma.make_tensor_descriptor(
        data, [rows, cols], [cols, 1], [ROWS, 1024 // BITS], gl.NVMMASharedLayout(128, BITS, 2)
    )


@gluon.jit
def gated_gemm_kernel(
    a_data: gl.tensor,
    b_data: gl.tensor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    x: gl.tensor,
    scale: gl.tensor,
    amax: gl.tensor,
    grad: gl.tensor,
    row_data: gl.tensor,
    row_scale: gl.tensor,
    col_data: gl.tensor,
    col_scale: gl.tensor,
    rows: gl.int32,
    cols: gl.int32,
    depth: gl.int32,
    stored_rows: gl.int32,
    A: gl.constexpr,
    B: gl.constexpr,
    BACKWARD: gl.constexpr,
    KIND: gl.constexpr,
    SPEC: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """x is [rows, 2·cols]. The product is never read back, and backward under delayed scaling is never written."""
    ROWS: gl.constexpr = 256 if BACKWARD else 128
    a, b = _describe(a_data, rows, depth, ROWS, A), _describe(b_data, cols * (256 // ROWS), depth, 128, B)
    if BACKWARD:
        out = (x, grad) if grad is None else (x, _describe(grad, rows, cols, 32, None))
    else:
        out = _describe(x, rows, 2 * cols, 64, None)
    a_stages = gl.allocate_shared_memory(a.dtype, [STAGES, ROWS, 128], a.layout)
    b_stages = gl.allocate_shared_memory(b.dtype, [STAGES, 384 - ROWS, 128], b.layout)
    squares = gl.allocate_shared_memory(x.dtype.element_ty, [8, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    ring = a_stages, b_stages, barriers(STAGES, 2 if A.block else 1), barriers(STAGES, 2)
    handover = squares, barriers(2, 1), barriers(2, 1)
    fence_async_shared()

    sizes, scales = (rows, cols, depth, stored_rows), (a_scale, b_scale)
    cast = scale, amax, row_data, row_scale, col_data, col_scale
    if A.block:
        factors = gl.allocate_shared_memory(gl.float32, [2 * STAGES, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    else:
        factors: gl.constexpr = None  # type: ignore[no-redef]
    if BACKWARD or A.block:
        # Three accumulators take 192 registers, which leaves 72 for a finisher.
        gl.warp_specialize(
            [
                (finish_gradient if BACKWARD else finish_blocks, (out, handover, cast, sizes, KIND, SPEC, GROUP)),
                (multiply_promoting, (ring, factors, handover, scales, sizes, 0)),
                (multiply_promoting, (ring, factors, handover, scales, sizes, 1)),
                (fetch, ((a, b, a_scale, b_scale), ring, factors, sizes, GROUP)),
            ],
            [4, 4, 1],
            [208, 208, 24],
        )
    else:
        # A product 256 wide needs 154 registers in every warp at the start, which allows twelve warps.
        gl.warp_specialize(
            [
                (multiply, (ring, handover, scales, sizes, 0)),
                (multiply, (ring, handover, scales, sizes, 1)),
                (finish, (out, handover, cast, sizes, KIND, SPEC, GROUP)),
                (fetch, ((a, b), ring, None, sizes, GROUP)),
            ],
            [4, 2, 1],
            [168, 168, 168],
        )
