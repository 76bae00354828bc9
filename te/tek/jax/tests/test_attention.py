"""`fused_attn` and Flax's module: packing, transformations and refusals. The parity suite has each option."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tek
import tek.jax as te
from tek.common.recipe import Float8CurrentScaling
from tek.jax import attention, cuda
from tek.jax.attention import AttnBiasType, AttnMaskType, AttnSoftmaxType, QKVLayout, SequenceDescriptor, cudnn
from tek.jax.flax.attention import DotProductAttention
from tek.jax.tests.attention_support import (
    BATCH,
    HEADS,
    IDS,
    SCALE,
    SIZE,
    THD,
    TOKENS,
    arrays,
    attend,
    model,
    passes,
    run,
    visible,
)
from tek.jax.tests.support import assert_close, assert_equal, equations, error

PACKED = functools.partial(attend, **THD)
SHARED = {"bias": (1, HEADS, TOKENS, TOKENS), "sink": (1, HEADS, 1, 1)}
LENGTHS = np.int32([[3, 5, 2], [4, -1, 5], [12, -1, -1], [-1, -1, -1]])
OFFSETS = np.int32([[0, 3, 8, -1], [1, -1, 7, -1], [0, -1, -1, -1], [-1, -1, -1, -1]])
TABLES = SequenceDescriptor.from_seqlens_and_offsets(LENGTHS, OFFSETS)


def assert_near(found, expected):
    assert_close(found, expected, 1e-5)


@functools.cache
def packed_model():
    return run(model, arrays(), visible())


@pytest.mark.parametrize(
    ("function", "told"),
    [(PACKED, IDS), (PACKED, TABLES), (attend, IDS), (attend, ~visible(causal=False)[:, None])],
    ids=["thd-ids", "thd-tables", "bshd-ids", "five-dimensional-mask"],
)
def test_segments_see_only_themselves_and_padding_gives_zeros(function, told):
    out, grads = found = run(function, arrays(), told)
    assert_near(found, packed_model())
    assert not any(np.asarray(x)[IDS == 0].any() for x in (out, *grads.values()))


def test_a_packed_row_has_its_bias_and_sink():
    x = arrays(**SHARED)
    assert_near(run(PACKED, x, IDS), run(model, x, visible()))


def test_the_segments_of_queries_and_keys_are_paired_by_id():
    keys = np.int32([[2] * 6 + [3] * 6, [9, 9, 7, 7, 7, 4, 4, 0, 0, 0, 0, 0], [6] * 12, [1] * 12])
    told = SequenceDescriptor.from_segment_ids_and_pos((IDS, keys))
    found = run(functools.partial(PACKED, mask="padding"), arrays(), told)
    assert_near(found, run(model, arrays(), visible(IDS, keys, causal=False)))


def test_ids_of_rows_that_are_not_packed_keep_the_diagonal_of_the_row():
    keys = np.int32([[1, 1, 2, 2, 2, 1, 1, 3, 3, 3, 3, 0], [7] * 8 + [4] * 4, [0, 0] + [5] * 10, [1] * 12])
    found = jax.jit(attend)(arrays(), SequenceDescriptor.from_segment_ids_and_pos((IDS, keys)))
    assert_near(found, jax.jit(model)(arrays(), visible(IDS, keys)))


def test_rows_whose_traced_segments_are_too_many_or_overlap_give_nan():
    function = jax.jit(functools.partial(PACKED, max_segments_per_seq=2))
    overlapping = SequenceDescriptor.from_seqlens_and_offsets(LENGTHS + (LENGTHS == 3), OFFSETS)
    for told in (IDS, overlapping):
        assert list(np.isnan(function(arrays(), told)).any((1, 2, 3))) == [True, False, False, False]


def test_the_deprecated_function_takes_the_tables_themselves():
    kinds = AttnBiasType.NO_BIAS, AttnMaskType.PADDING_CAUSAL_MASK, QKVLayout.THD_THD_THD
    qkv, tables = tuple(arrays().values()), (LENGTHS, LENGTHS, OFFSETS, OFFSETS)
    with pytest.warns(DeprecationWarning, match="use fused_attn"):
        out = jax.jit(lambda: attention.fused_attn_thd(qkv, None, *tables, None, *kinds, SCALE, 0.0, True, 3))()
    assert_near(out, packed_model()[0])


def test_as_in_te_only_a_padding_type_reads_the_mask():
    found = jax.jit(functools.partial(attend, mask="causal"))(arrays(), ~visible())
    assert_near(found, jax.jit(model)(arrays(), np.tri(TOKENS, dtype=bool)))


@pytest.mark.parametrize("shapes", [{}, SHARED], ids=["one-batch", "one-by-one"])
def test_vmap_and_scan_give_what_separate_calls_do(shapes):
    first, ids = arrays(**shapes), np.stack([IDS, IDS[::-1]])
    queries, one = np.stack([first["q"], -first["q"]], 1), functools.partial(passes, PACKED)

    def call(q, ids):
        return one(first | {"q": q}, ids)

    scanned = jax.jit(lambda: jax.lax.map(lambda pair: call(*pair), (queries.swapaxes(0, 1), ids)))()
    assert_near(jax.jit(jax.vmap(call, (1, 0)))(queries, ids), scanned)
    assert_near(jax.tree.map(lambda x: x[0], scanned), run(model, first, visible()))


def calls(jaxpr, direction):
    """The equations of one of attention's passes, at any depth."""
    return [eqn for eqn in equations(jaxpr) if str(eqn.params.get("call")).endswith(direction)]


def forward_passes(function, policy):
    program = jax.make_jaxpr(functools.partial(passes, jax.checkpoint(function, policy=policy)))(arrays(), IDS)
    return len(calls(program.jaxpr, "forward"))


@pytest.mark.parametrize("recipe", [None, Float8CurrentScaling(fp8_dpa=True)], ids=["plain", "fp8"])
def test_remat_runs_attention_again_unless_its_name_is_saved(recipe):
    policies, named = jax.checkpoint_policies, functools.partial(PACKED, context_checkpoint_name="mine")
    with te.autocast(recipe is not None, recipe):
        assert forward_passes(PACKED, policies.save_only_these_names("context")) == 1
        assert forward_passes(named, policies.save_only_these_names("mine")) == 1
        assert forward_passes(named, policies.save_only_these_names("context")) == 2


def test_remat_may_offload_the_context_to_the_host():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["context"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    function = jax.checkpoint(PACKED, policy=policy)
    assert "<host>" in str(jax.make_jaxpr(functools.partial(passes, function))(arrays(), IDS))
    assert_near(run(function, arrays(), IDS), packed_model())


def test_a_bias_that_is_not_differentiated_costs_no_gradient():
    x = arrays(bias=SHARED["bias"])
    for leaves, results in ((x, 4), (arrays(), 3)):
        program = jax.make_jaxpr(functools.partial(passes, lambda leaves: attend(x | leaves)))(leaves)
        assert [len(eqn.outvars) for eqn in calls(program.jaxpr, "backward")] == [results]


def test_a_second_derivative_is_refused():
    def slope(q):
        return jax.grad(lambda q: attend(arrays() | {"q": q}).sum())(q).sum()

    with pytest.raises(NotImplementedError, match="differentiated twice"):
        jax.eval_shape(jax.grad(slope), arrays()["q"])


def test_no_sequences_and_no_keys():
    for x in (jax.tree.map(lambda a: a[:0], arrays()), arrays() | {name: arrays()[name][:, :0] for name in "kv"}):
        out, grads = run(attend, x)
        assert out.shape == x["q"].shape and not any(a.any() for a in (out, *grads.values()))


@pytest.mark.parametrize("x64", [False, True])
def test_numpy_rules_may_be_strict_and_integers_wide(x64):
    cases = (arrays(**SHARED), IDS), (arrays(), _OF.from_seqlens(LENGTHS)), (arrays(dtype="float16"), ~visible())
    options = {"return_max_logit": True, "dropout_probability": 0.1, "seed": jax.random.key(0)}
    with jax.enable_x64(x64), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for x, told in cases:
            (out, top), _ = (
                jax.jit(functools.partial(passes, functools.partial(PACKED, **options))).lower(x, told).out_info
            )
            assert (out.dtype, top.dtype, top.shape) == (x["q"].dtype, jnp.float32, (HEADS,))


def test_the_references_memory_is_linear_too():
    """One head's scores would take 16 GiB."""
    shapes = {name: jax.ShapeDtypeStruct((1, 2**16, 1, 128 if name == "v" else 192), jnp.bfloat16) for name in "qkv"}
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(functools.partial(passes, PACKED)).lower(shapes, jax.ShapeDtypeStruct((1, 2**16), jnp.int32))
        assert step.compile().memory_analysis().temp_size_in_bytes < 2**31


def lowered_for_hopper(monkeypatch, function):
    monkeypatch.setattr(cuda, "architecture", lambda index=0: 90)
    monkeypatch.setattr(cuda, "why_no_launch", lambda *_: "this test compiles nothing")
    monkeypatch.setattr(cudnn, "_version", lambda: 91900)
    traced = jax.jit(functools.partial(passes, function)).trace(arrays(dtype="bfloat16"))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.filterwarnings("ignore::tek_kernels.choices.SlowFallbackWarning")
@pytest.mark.usefixtures("fresh_choices")
@pytest.mark.parametrize(
    ("variable", "options", "count", "explained"),
    [
        (None, {}, 2, "fused_attn bshd backward -> cuDNN"),
        (None, {"return_max_logit": True}, 1, "forward -> kernel library (cuDNN: it does not give the largest logit)"),
        ("NVTE_FUSED_ATTN", {}, 0, "forward -> kernel library (cuDNN: NVTE_FUSED_ATTN is 0)"),
        ("NVTE_ALLOW_NONDETERMINISTIC_ALGO", {}, 1, "backward -> kernel library (cuDNN: its backward pass is not"),
    ],
)
def test_each_pass_goes_to_cudnn_if_it_can(monkeypatch, variable, options, count, explained):
    if variable:
        monkeypatch.setenv(variable, "0")
    text = lowered_for_hopper(monkeypatch, functools.partial(attend, mask="causal", **options))
    assert text.count("__cudnn$fmha") == count and explained in tek.explain()


@pytest.mark.gpu
def test_plain_causal_attention_is_two_cudnn_calls_and_nothing_else():
    def both(q, k, v, dout):
        out, backward = jax.vjp(functools.partial(DotProductAttention(128, 8, 2).apply, {}), q, k, v)
        return out, backward(dout)

    shapes = [jax.ShapeDtypeStruct((2, 256, heads, 128), jnp.bfloat16) for heads in (8, 2, 2, 8)]
    entry = jax.jit(both).lower(*shapes).compile().as_text().partition("ENTRY")[2]
    assert entry.count('custom_call_target="__cudnn$fmha') == 2
    assert not any(f" {op}(" in entry for op in ("fusion", "copy", "transpose")), entry


def test_a_kernel_is_available_only_on_a_gpu_and_within_its_limits(monkeypatch):
    def available(dtype=jnp.bfloat16, groups=2, size=128):
        kinds = QKVLayout.T3HD, AttnBiasType.NO_BIAS, AttnMaskType.CAUSAL_MASK, AttnSoftmaxType.VANILLA_SOFTMAX
        return attention.is_fused_attn_kernel_available(True, dtype, dtype, *kinds, 0.0, 8, groups, 64, 64, size, size)

    monkeypatch.setattr(cuda, "architecture", lambda: 0)
    assert available() is False
    monkeypatch.setattr(cuda, "architecture", lambda: 90)
    monkeypatch.setattr(cuda, "why_no_launch", lambda *_: "")
    assert available() is True and available(jnp.float32)
    assert not (available(groups=3) or available(size=1024) or available(jnp.int8))


_X, _ONES = arrays(), np.ones((BATCH, 3), np.int32)
_OF = SequenceDescriptor


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"qkv": _X["q"]}, "qkv is a ndarray; accepted: a tuple of 3"),
        ({"qkv": [_X["q"]], "qkv_layout": QKVLayout.BS3HD}, r"qkv\[0\] has shape .* \[batch, tokens, 3, heads, size\]"),
        ({"qkv": [_X["q"], _X["k"].astype("int32"), _X["v"]]}, r"qkv\[1\] has type int32; accepted: an array of"),
        ({"qkv": [_X["q"], _X["k"].astype("float16"), _X["v"]]}, "qkv has types float32, float16 and float32"),
        ({"qkv": list(arrays(groups=3).values())}, "the key in qkv has shape .* a divisor of 8"),
        ({"qkv": [_X["q"], _X["k"], _X["v"][:, 1:]]}, "the value in qkv has shape"),
        ({"qkv_layout": "bs3hd"}, "qkv_layout is 'bs3hd'; accepted: QKVLayout.BS3HD"),
        ({"bias": _X["q"]}, "bias is given with AttnBiasType.NO_BIAS"),
        ({"attn_bias_type": AttnBiasType.PRE_SCALE_BIAS}, "bias is None; accepted: an array"),
        ({"bias": _X["q"], "attn_bias_type": AttnBiasType.PRE_SCALE_BIAS}, "bias has shape .* broadcasts to"),
        ({"softmax_offset": np.zeros(HEADS, "float32")}, "softmax_offset is given with"),
        ({"softmax_type": AttnSoftmaxType.LEARNABLE_SOFTMAX}, "softmax_offset is None"),
        ({"scaling_factor": float("nan")}, "scaling_factor is nan; accepted: a finite number"),
        ({"dropout_probability": 1.5}, "dropout_probability is 1.5; accepted: a number from 0 to 1"),
        ({"dropout_probability": 0.5}, "seed is None; accepted: a PRNG key"),
        ({"window_size": (3, -2)}, r"window_size is \(3, -2\)"),
        ({"score_mod_tensors": {"a": 1.0}}, "score_mod_tensors is given without score_mod"),
        ({"told": [1, 2]}, "sequence_descriptor is a list"),
        ({"told": _OF()}, "sequence_descriptor is empty"),
        ({"told": np.zeros((1, 1, 5, 5), bool)}, "the mask has shape"),
        ({"told": _OF.from_seqlens(_ONES)}, r"seqlens have shapes \(4, 3\) and \(4, 3\); accepted: \(4,\)"),
        ({"told": _OF.from_seqlens(np.ones(4))}, "seqlens has type float32"),
        ({"told": _OF.from_seqlens_and_offsets(_ONES, _ONES[:, :2]), **THD}, "seq_offsets have shapes"),
        ({"told": _OF(segment_ids=IDS[:2])}, "segment_ids have shapes"),
        ({"told": IDS, **THD, "max_segments_per_seq": 2}, "max_segments_per_seq is 2; accepted: 3 or more"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attend(_X, **arguments)


def test_the_module_takes_stacked_sequence_first_arrays_and_owns_its_sink():
    x = arrays(**SHARED)
    options = {"scale_factor": SCALE, "transpose_batch_sequence": True, "softmax_type": "learnable"}
    module = DotProductAttention(SIZE, HEADS, 4, attn_mask_type="causal_padding", qkv_layout="BSHD_BS2HD", **options)

    def apply(x, method=module.apply):
        q, kv = x["q"].swapaxes(0, 1), jnp.stack([x["k"], x["v"]], 2).swapaxes(0, 1)
        return method({"params": {"softmax_offset": x["sink"]}}, q, kv, None, bias=x["bias"], mask=~visible())

    made = jax.eval_shape(lambda: apply(x, lambda _, *args, **kwargs: module.init(jax.random.key(0), *args, **kwargs)))
    assert nn.unbox(made)["params"]["softmax_offset"].shape == (1, HEADS, 1, 1)
    assert_near(run(lambda x: apply(x).swapaxes(0, 1), x), run(model, x, visible()))


@pytest.mark.claim("te-2.19", 3112)
def test_the_module_gives_each_heads_largest_logit():
    x, module = arrays(), DotProductAttention(SIZE, HEADS, attn_mask_type="padding_causal", return_max_logit=True)
    (_, top), _ = run(lambda x: module.apply({}, *(x[name] for name in "qkv"), ~visible()), x)
    scores = np.einsum("bqhd,bkhd->bhqk", x["q"], x["k"].repeat(2, 2)) / SIZE**0.5
    assert_near(top, np.where(visible(), scores, -np.inf).max((0, 2, 3)))


def test_only_init_takes_a_descriptor_of_more_rows_as_maxtext_gives_it():
    module = DotProductAttention(SIZE, HEADS, scale_factor=SCALE, qkv_layout="THD_THD_THD", max_segments_per_seq=3)
    arguments = *(x[:1] for x in arrays().values()), SequenceDescriptor.from_segment_ids_and_pos(IDS)
    out, _ = jax.jit(module.init_with_output)(jax.random.key(0), *arguments)
    assert_near(out, packed_model()[0][:1])
    with pytest.raises(ValueError, match="segment_ids have shapes"):
        module.apply({}, *arguments)


def test_the_module_drops_by_its_own_stream_unless_deterministic():
    module, qkv = DotProductAttention(SIZE, HEADS, attention_dropout=0.5, dropout_rng_name="mine"), arrays().values()
    dropped = jax.jit(lambda seed: module.apply({}, *qkv, rngs={"mine": jax.random.key(seed)}))
    assert_equal(dropped(1), dropped(1))
    assert error(dropped(1), dropped(2)) > 0.5
    kept = jax.jit(lambda: module.apply({}, *qkv, deterministic=True))()
    assert_near(kept, jax.jit(lambda: attend(arrays(), scaling_factor=SIZE**-0.5))())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head_dim": 16}, r"query has shape .*; accepted: \[batch, tokens, 8, 16\]"),
        ({"num_gqa_groups": 2}, r"key has shape .*; accepted: \[batch, tokens, 2, 8\]"),
        ({"qkv_layout": "bs3hd"}, r"query has shape .*; accepted: \[batch, tokens, 3, 8, 8\]"),
        ({"qkv_layout": "sbhd"}, "qkv_layout is 'sbhd'; accepted: 'bs3hd'"),
        ({"attn_mask_type": "arbitrary"}, "attn_mask_type is 'arbitrary'; accepted: 'no_mask'"),
        ({"attn_bias_type": "alibi"}, "attn_bias_type is 'alibi'; accepted: 'no_bias'"),
        ({"softmax_type": "sink"}, "softmax_type is 'sink'; accepted: 'vanilla'"),
        ({"attention_dropout": -1}, "attention_dropout is -1"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        DotProductAttention(**({"head_dim": SIZE, "num_attention_heads": HEADS} | fields)).apply({}, *_X.values())
