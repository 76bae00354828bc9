"""Plans for the split and the merge."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs
from tek_kernels.quantize.producer import Producer, output_state, plan_output
from tek_kernels.rope.options import TABLES, MergeCast, Rope
from tek_kernels.rope.tiles import tile_for

MAX_WIDTH = 4096


def _refuse(name: str, given: Array | None, accepted: str) -> ValueError:
    got = f"{given.dtype}{list(given.shape)}" if given else "nothing"
    return ValueError(f"rope: {name} is {got}; accepted: {accepted}")


def _sequences(options: Rope, lead: tuple[int, ...], inputs: Mapping[str, Array]) -> tuple[int, int]:
    """How many sequences there are, and their length, which is 0 if only the device knows it."""
    if options.tensor_format != "thd":
        length = lead[options.tensor_format.index("s")]
        if options.cp_size > 1 and length % 2:
            raise ValueError(f"rope: the sequence length is {length}; accepted: an even one, since cp_size is above 1")
        return lead[options.tensor_format.index("b")], length
    bounds = inputs.get("cu_seqlens")
    if not bounds or bounds.dtype != "int32" or len(bounds.shape) != 1 or bounds.shape[0] < 2:
        raise _refuse("cu_seqlens", bounds, "int32[sequences + 1], since tensor_format is thd")
    return bounds.shape[0] - 1, 0


def _expected_tables(options: Rope, lead: tuple[int, ...], inputs: Mapping[str, Array]) -> dict[str, Array]:
    expected = {name: inputs[name] for name in TABLES[: 2 if options.groups else 1] if name in inputs}
    if not expected:
        return {}
    sequences, length = _sequences(options, lead, inputs)
    least = max(length * options.cp_size, 1)
    for name, table in expected.items():
        positions, rotary = table.shape if len(table.shape) == 2 else (0, 0)
        if table.dtype != "float32" or positions < least or rotary % 2 or not 0 < rotary <= options.width:
            raise _refuse(name, table, f"float32[at least {least} positions, an even width up to {options.width}]")
    if options.tensor_format == "thd":
        expected["cu_seqlens"] = inputs["cu_seqlens"]
    if "start_positions" in inputs:
        expected["start_positions"] = Array((sequences,), "int32")
    return expected


def _checked_arrays(options: Rope, inputs: Mapping[str, Array], merging: bool) -> tuple[Array, dict[str, Array]]:
    """The packed array and the dense ones, after checking the inputs of a split or a merge."""
    name = "q" if merging else "qkv"
    x = inputs[name]
    if x.dtype not in FLOAT_MAX:
        raise TypeError(f"rope: {name} has type {x.dtype}; accepted: {', '.join(FLOAT_MAX)}")
    lead = (*x.shape, 1, 1)[: options.token_axes]
    widest = max(part.width for part in options.parts.values())
    if max(math.prod(lead) * options.cp_size, options.packed_width) > MAX_DIM or widest > MAX_WIDTH:
        raise _refuse(name, x, f"at most {MAX_DIM} tokens, and heads at most {MAX_WIDTH} wide")
    packed = Array((*lead, options.packed_width), x.dtype)
    parts = {key: Array((*lead, part.heads, part.width), x.dtype) for key, part in options.parts.items()}
    check_inputs("rope", inputs, (parts if merging else {"qkv": packed}) | _expected_tables(options, lead, inputs))
    return packed, parts


def _numbering(options: Rope, lead: tuple[int, ...], inputs: Mapping[str, Array]) -> dict[str, int]:
    """The run-time arguments that find a token's angles. See `angles.positions`."""
    rotated = any(name in inputs for name in TABLES)
    sequences, length = _sequences(options, lead, inputs) if rotated else (1, 1)
    return {
        "sequences": max(sequences, 1),
        "length": max(length, 1),
        "batch_first": int(options.tensor_format == "bshd"),
        "cp_size": options.cp_size,
        "cp_rank": options.cp_rank,
        **{f"{name}_rows": inputs[f"{name}_freqs"].shape[0] if f"{name}_freqs" in inputs else 0 for name in "qk"},
    }


def _part_constants(options: Rope, inputs: Mapping[str, Array]) -> dict[str, Any]:
    rotary = {name: inputs[f"{name}_freqs"].shape[1] for name in "qk" if f"{name}_freqs" in inputs}
    parts = {name.upper(): replace(part, rotary=rotary.get(name, 0)) for name, part in options.parts.items()}
    return {**parts, "INTERLEAVED": options.interleaved}


def _plan(options: Rope, inputs: Mapping[str, Array], arch: int, merging: bool) -> Plan:
    packed, dense = _checked_arrays(options, inputs, merging)
    lead, parts, tile = packed.shape[:-1], tuple(options.parts.values()), tile_for(arch)
    tokens = math.prod(lead)
    tile_tokens = max(tile.elements >> (max(part.width for part in parts) - 1).bit_length(), 1)
    across = sum(cdiv(part.heads, tile.heads) for part in parts)
    sources, outputs = (tuple(dense), {"qkv": packed}) if merging else (("qkv",), dense)
    tables = tuple(name for name in TABLES if name in inputs)
    launch = Launch(
        "tek_kernels.rope.kernel:" + ("rope_merge_kernel" if merging else "rope_split_kernel"),
        grid=cdiv(tokens or 1, tile_tokens) * across,
        warps=tile.warps,
        reads=sources + tables,
        updates=(),
        writes=tuple(outputs),
        sizes={"tokens": tokens, **_numbering(options, lead, inputs)},
        constants={
            **_part_constants(options, inputs),
            "TOKENS": tile_tokens,
            "HEADS": tile.heads,
            "ACROSS": across,
            "ARCH": arch,
        },
        unaligned=("cu_seqlens", "start_positions"),
    )
    return Plan(inputs, outputs, (launch,))


def plan_split(options: Rope, inputs: Mapping[str, Array], arch: int) -> Plan:
    return _plan(options, inputs, arch, False)


def plan_merge(options: Rope, inputs: Mapping[str, Array], arch: int) -> Plan:
    return _plan(options, inputs, arch, True)


def plan_merge_cast(options: MergeCast, inputs: Mapping[str, Array], arch: int) -> Plan:
    rope = options.rope
    if not rope.groups:
        raise ValueError("rope: groups is 0; accepted with a cast: at least 1")
    reads = {name: inputs[name] for name in (*rope.parts, *TABLES) if name in inputs}
    packed, _ = _checked_arrays(rope, reads, True)
    lead, constants = packed.shape[:-1], _part_constants(rope, inputs)
    matrix = Array((math.prod(lead), rope.packed_width), packed.dtype)
    check_inputs("rope", inputs, reads | output_state(options.output, matrix, inputs))
    lanes = math.gcd(8, *(size for name in "QKV" for size in (constants[name].width, constants[name].rotary // 2)))
    producer = Producer(
        "tek_kernels.rope.producer:rope_merge_cast_kernel",
        "rope",
        matrix,
        tuple(reads),
        sizes={"tokens": matrix.shape[0], **_numbering(rope, lead, inputs)},
        constants={**constants, "LANES": lanes},
        scattered=lanes == 1,
    )
    return plan_output(producer, options.output, inputs, arch)
