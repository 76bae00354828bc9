"""MXFP8 and NVFP4 for Hopper's kernel, which has no time to decode them: each operand is first dequantized to BF16."""

from dataclasses import replace

from tek_kernels.grouped_gemm.arguments import Matrix
from tek_kernels.grouped_gemm.options import GroupedGemm
from tek_kernels.grouped_quantize import GROUPED_DEQUANTIZE, GroupedDequantize
from tek_kernels.plan import Launch, Plan
from tek_kernels.spec import QuantSpec


def _renamed(launch: Launch, names: dict[str, str]) -> Launch:
    """The launch on other arrays than its parameters are named after."""
    lists = ("reads", "updates", "writes", "unaligned")
    moved = {field: tuple(names.get(name, name) for name in getattr(launch, field)) for field in lists}
    return replace(launch, bundles={**launch.bundles, **names}, **moved)  # type: ignore[arg-type, dict-item]


def widened(options: GroupedGemm, plan: Plan, arch: int) -> Plan:
    """The plan of one GEMM, with the launches that widen its operands before it. It still applies NVFP4's amaxes."""
    (gemm,), launches, scratch = plan.launches, list[Launch](), dict(plan.scratch)
    for name, (spec, side, shape) in options.operands.items():
        assert isinstance(spec, QuantSpec)
        copy = {key[2:]: array for key, array in plan.inputs.items() if key.startswith(f"{name}_")}
        splits = {"splits": plan.inputs["splits"]} if len(shape) == 2 else {}
        own = GROUPED_DEQUANTIZE.plan(GroupedDequantize(spec, "bfloat16", side, outer=False), copy | splits, arch)
        made = {**own.scratch, **own.outputs}
        launches += [_renamed(launch, {key: f"{name}_{key}" for key in copy | made}) for launch in own.launches]
        scratch |= {f"{name}_{key}": array for key, array in made.items()}
        codes = 2 if spec.fmt == "e2m1" else 1
        gemm = replace(
            gemm,
            reads=tuple(f"{name}_values" if key == f"{name}_data" else key for key in gemm.reads),
            strides={**gemm.strides, **{key: codes * gemm.strides[key] for key in (f"{name}_stride", f"{name}_step")}},
            bundles={**gemm.bundles, name: Matrix(f"{name}_values", *gemm.bundles[name][1:])},
        )
    return replace(plan, launches=(*launches, gemm), scratch=scratch)
