"""A pass of attention on the kernel library, which takes every case."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from tek.jax.attention import segments
from tek.jax.attention.sequences import SIDES
from tek.jax.attention.settings import Named, Settings, results_of
from tek.jax.runner import run
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_kernels.attention import expression as ex

_TABLES = {f"{kind}_{side}" for kind in ("ids", "starts", "lengths") for side in SIDES}


def _without_tables(inputs: Named) -> Named:
    return {name: x for name, x in inputs.items() if name not in _TABLES}


def _as_one_row(options: Attention, inputs: Named, tables: list[segments.Table]) -> tuple[Attention, Named]:
    """Packed rows end to end, as the "thd" format has them."""
    given, (batch, queries, heads, _) = _without_tables(inputs), inputs["q"].shape
    longest = queries, inputs["k"].shape[1]
    for name in given.keys() & {"q", "k", "v", "out", "dout"}:
        given[name] = jax.lax.collapse(given[name], 0, 2)
    if "lse" in given:
        given["lse"] = given["lse"].mT.reshape(-1, heads)
    for side, table, tokens in zip(SIDES, tables, longest, strict=True):
        starts = table.starts + tokens * jnp.arange(batch, dtype=jnp.int32)[:, None]
        given[f"cu_seqlens_{side}"] = jnp.pad(starts.ravel(), (0, 1), constant_values=batch * tokens)
        given[f"lengths_{side}"] = table.lengths.ravel()
    if "band" in given:
        given["band"] = given["band"].reshape(-1, 2)
    if "origin" in given:
        given["origin"] *= jnp.array([tables[0].starts.shape[1], 1], jnp.int32)
    return replace(options, longest=longest), given


def _within_segments(options: Attention, inputs: Named, labels: list[tuple[jax.Array, ...]]) -> tuple[Attention, Named]:
    """Whole rows, with each score hidden that joins two segments.

    `labels` has, for the queries and the keys, each token's segment, and perhaps its place from the diagonal's end.
    """
    given = _without_tables(inputs)
    for side, arrays, axes in zip(SIDES, labels, ((1, 3), (1, 2)), strict=True):
        given[f"lengths_{side}"] = segments.extent(arrays[0] != 0)
        given |= {f"{name}_{side}": jnp.expand_dims(x, axes) for name, x in zip(("of", "at"), arrays, strict=False)}
    for name in given.keys() & {"q", "k", "v", "dout"}:  # a gap may hold NaN, which no weight of 0 would hide
        given[name] = jnp.where(labels[name in "kv"][0][..., None, None] != 0, given[name], 0)
    seen = [ex.apply("eq", ex.tensor("of_q"), ex.tensor("of_kv")), ex.apply("ne", ex.tensor("of_q"), 0)]
    if len(labels[0]) > 1:
        ahead, (left, right) = ex.tensor("at_kv") - ex.tensor("at_q"), options.window
        seen += [ex.apply("ge", ahead, -left)] * (left >= 0) + [ex.apply("le", ahead, right)] * (right >= 0)
        options = replace(options, window=(-1, -1))
    visible = functools.reduce(functools.partial(ex.apply, "and"), seen)
    return replace(options, score_mod=ex.apply("where", visible, options.score_mod or ex.SCORE, -math.inf)), given


def _arguments(settings: Settings, inputs: Named) -> tuple[Attention, Named, jax.Array | None]:
    """The op's options and inputs, and the packed rows whose segments are not valid."""
    options = settings.options
    if not settings.slots:
        ids = [(inputs[f"ids_{side}"],) for side in SIDES if "ids_q" in inputs]
        return *(_within_segments(options, inputs, [*ids]) if ids else (options, inputs)), None
    q, kv, wrong = segments.tables(inputs, settings.slots, [inputs[name].shape[1] for name in "qk"])
    if options.q_format == "thd":
        return *_as_one_row(options, inputs, [q, kv]), wrong
    labels = [segments.labels(x, inputs[name].shape[1], options.bottom_right) for x, name in ((q, "q"), (kv, "k"))]
    count = 1 if options.window == (-1, -1) else 2
    return *_within_segments(options, inputs, [x[:count] for x in labels]), wrong


def attend(settings: Settings, inputs: Named, backward: bool) -> Named:
    options, given, wrong = _arguments(settings, inputs)
    found = run(ATTENTION_BACKWARD if backward else ATTENTION, options, **given)
    if options.q_format == "thd":
        for name in found.keys() & {"lse", "row_max", "dsink"}:
            found[name] = found[name].reshape(inputs["q"].shape[:3]).mT
    if "row_max" in found:
        found["top"] = found["row_max"].max(2, initial=-math.inf)
    if "dsink" in found:
        found["dsink"] = found["dsink"].sum(2)
    if "dbias" in found:
        bias = inputs["bias"]
        shared = [axis for axis, size in enumerate(bias.shape) if size != found["dbias"].shape[axis]]
        found["dbias"] = found["dbias"].sum(shared).astype(bias.dtype)
    results = {name: found[name].reshape(x.shape) for name, x in results_of(options, inputs, backward).items()}
    if wrong is not None and not backward:
        # Traced values cannot raise an error. Spoiling one token would save a pass, but XLA fails to compile an update
        # of a slice of a custom call's result.
        results["out"] = jnp.where(wrong[:, None, None, None], math.nan, results["out"])
    return results
