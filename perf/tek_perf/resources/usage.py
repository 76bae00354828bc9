"""What a compiled kernel uses, and which changes to that are for the worse."""

import re
from collections import Counter
from typing import NamedTuple

from tek_kernels import tuning
from tek_kernels.compiler import compile_variant, resources, variant_of
from tek_kernels.plan import cdiv
from tek_perf.resources.builds import builds

#: A thread is given registers in blocks of this many, so growth within a block costs nothing.
_REGISTER_BLOCK = 8
# Ampere's and Ada's, Hopper's, and Blackwell's. The suffixes give the shape and the operands' types.
_TENSOR_CORE = re.compile(r"(?<![\w.])(?:mma\.(?:sp|sync)|wgmma\.mma_async|tcgen05\.mma)[\w.:]*")


class Usage(NamedTuple):
    warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    #: How often each such instruction stands in the PTX.
    tensor_cores: dict[str, int]


def compile_build(name: str, arch: int) -> dict[str, Usage]:
    """By "build/kernel"."""
    build = builds()[name]
    with tuning.using({}):  # the baselines are of the shipped tiles
        plan, found = build.op.plan(build.options, build.inputs, arch), {}
    for launch in plan.launches:
        if launch.kernel.endswith(build.only):
            binary = compile_variant(variant_of(plan, launch, arch))
            instructions = dict(sorted(Counter(_TENSOR_CORE.findall(binary.ptx)).items()))
            found[f"{name}/{binary.name}"] = Usage(binary.warps, *resources(binary), instructions)
    return found


def changes(old: Usage, new: Usage) -> tuple[list[str], list[str]]:
    """Those that are for the worse, and the rest."""
    blocks = [cdiv(usage.registers, _REGISTER_BLOCK) for usage in (old, new)]
    figures = [
        ("warps", old.warps, new.warps, True),  # the other figures then mean something else
        ("registers", old.registers, new.registers, blocks[1] > blocks[0]),
        ("spilled bytes", old.spill_bytes, new.spill_bytes, new.spill_bytes > old.spill_bytes),
        ("shared bytes", old.shared_bytes, new.shared_bytes, new.shared_bytes > old.shared_bytes),
    ]
    lost = any(new.tensor_cores.get(name, 0) < count for name, count in old.tensor_cores.items())
    for name in old.tensor_cores | new.tensor_cores:
        figures.append((f"tensor-core {name}", old.tensor_cores.get(name, 0), new.tensor_cores.get(name, 0), lost))
    changed = [(f"{name} {before} -> {after}", worse) for name, before, after, worse in figures if before != after]
    return [text for text, worse in changed if worse], [text for text, worse in changed if not worse]
