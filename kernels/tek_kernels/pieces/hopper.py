"""What the Gluon GEMMs for Hopper have in common."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    memory = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(memory.index(i), count=ARRIVALS)
    return memory


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """The left and right columns of a product. No data moves."""
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def product(a: gl.tensor, b: gl.tensor, total: gl.tensor, add: gl.tensor) -> gl.tensor:
    """A·Bᵀ. While one warpgroup waits here, the other keeps the tensor cores busy."""
    return warpgroup_mma_wait(0, deps=(warpgroup_mma(a, b.permute((1, 0)), total, use_acc=add, is_async=True),))
