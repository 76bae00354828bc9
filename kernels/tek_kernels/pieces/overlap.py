"""Let a kernel start while the one ahead of it still runs, on sm_90 and later. That hides the gap between short ones.

PyTorch's runner launches a kernel early if it calls `wait_for_earlier`. Elsewhere both calls do nothing.
"""

import triton
import triton.language as tl


@triton.jit
def admit_next(ARCH: tl.constexpr) -> None:
    """The next kernel may start once every program of this one has come here."""
    if ARCH >= 90:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_earlier(ARCH: tl.constexpr) -> None:
    """Until the kernel ahead has ended. Every program must call this before it writes, or reads what may be in flux."""
    if ARCH >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
