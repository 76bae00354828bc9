"""What goes with attention: its enumerations, descriptors, masks and orders of tokens, and the softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tek.jax import attention
from tek.jax.attention import AttnMaskType, AttnSoftmaxType, QKVFormat, QKVLayout, ReorderStrategy, SequenceDescriptor
from tek.jax.softmax import SoftmaxFusionType, softmax
from tek.jax.tests.attention_support import IDS
from tek.jax.tests.support import assert_close, normal


def test_the_enumerations_describe_themselves():
    kind = attention.canonicalize_attn_mask_type("causal_padding_bottom_right")
    assert kind is AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    assert [sum(map(test, AttnMaskType)) for test in (AttnMaskType.is_causal, AttnMaskType.is_padding)] == [4, 3]
    assert kind.is_bottom_right() and not AttnMaskType.CAUSAL_MASK.is_bottom_right()
    assert AttnSoftmaxType.from_str("off_by_one") is AttnSoftmaxType.from_str("off-by-one") is AttnSoftmaxType(1)
    assert QKVLayout.T3HD.to_kvpacked() is QKVLayout.THD_T2HD and QKVLayout.THD_T2HD.get_qkv_format() is QKVFormat.THD
    assert [x.name for x in QKVLayout if x.is_separate()] == ["BSHD_BSHD_BSHD", "THD_THD_THD"]


def test_segment_ids_give_positions_lengths_and_offsets():
    @jax.jit
    def describe(ids):
        told = SequenceDescriptor.from_segment_ids_and_pos(ids)
        tables = (told.get_seqlens_and_offsets(AttnMaskType.PADDING_MASK, x, None, 3) for x in map(QKVLayout, (3, 0)))
        return told.segment_pos[1][1], attention.run_length_fill(ids), *tables

    places, runs, (lengths, offsets), (totals, _) = describe(IDS)
    assert_array_equal(places, [0, 0, 1, 2, 3, 0, 0, 0, 1, 2, 3, 4])
    assert_array_equal(runs[0], [3, 3, 3, 5, 5, 5, 5, 5, 2, 2, 0, 0])
    assert_array_equal(jax.jit(attention.run_length_fill_flattened)(IDS[1]), runs[1])
    assert_array_equal(lengths, [[[3, 5, 2], [4, 5, -1], [12, -1, -1], [-1, -1, -1]]] * 2)
    assert_array_equal(offsets, [[[0, 3, 8, -1], [1, 7, -1, -1], [0, -1, -1, -1], [-1] * 4]] * 2)
    assert_array_equal(totals, [[10, 9, 12, 0]] * 2)


def test_a_window_mask_is_top_left_or_with_ids_bottom_right():
    q, kv = np.arange(3)[None], np.arange(5)[None]
    make = jax.jit(attention.make_swa_mask, static_argnums=(2, 3))
    assert_array_equal(make(q, kv, (1, 2)), [[[[1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [0, 1, 1, 1, 1]]]])
    aligned = make(q, kv, (1, 0), jnp.bool, q * 0 + 1, kv * 0 + 1)
    assert_array_equal(aligned[0, 0], np.bool([[0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]), strict=True)
    assert make(q, kv, None).all()


@pytest.mark.parametrize(
    ("strategy", "stripe", "order"),
    [
        (ReorderStrategy.DualChunkSwap, None, [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]),
        (ReorderStrategy.Striped, None, [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]),
        (ReorderStrategy.Striped, 2, [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]),
    ],
)
def test_tokens_are_dealt_to_three_ranks_and_back(strategy, stripe, order):
    x, options = normal(2, 12, 3), {"strategy": strategy, "cp_size": 3, "seq_dim": -2, "stripe_size": stripe}
    assert_array_equal(jax.jit(functools.partial(attention.reorder_causal_load_balancing, **options))(x), x[:, order])
    back = jax.jit(functools.partial(attention.inverse_reorder_causal_load_balancing, **options))
    assert_array_equal(back(x[:, order]), x)
    with pytest.raises(ValueError, match="tensor has 11 tokens along seq_dim; accepted: a multiple of"):
        back(x[:, 1:])


def test_softmax_composes_and_hidden_rows_give_zeros():
    logits, mask = normal(2, 3, 4, 5) * 50, normal(3, 4, 5) > 0.5
    mask[0, 0] = True

    def slopes(function):
        mapped = jax.vmap(jax.checkpoint(function))
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(mapped(x) * jnp.arange(5.0)).sum()))(logits)

    found = slopes(lambda x: softmax(x, mask.astype("uint8"), 0.1, SoftmaxFusionType.SCALED_MASKED))
    assert_close(found, slopes(lambda x: jax.nn.softmax(x * 0.1, where=~mask)), 1e-5)
    assert not found[1][:, mask].any()
    assert np.isnan(jax.jit(softmax)(np.float32([1, np.nan, 2]))).all()


@pytest.mark.parametrize("shape", [(2, 1, 1, 1, 5), (3, 1, 4, 1), (5,)])
def test_a_mask_broadcasts_to_logits_of_any_rank(shape):
    logits, mask = normal(2, 3, 2, 4, 5), normal(*shape) > 0.5
    found = jax.jit(lambda: softmax(logits, mask, 1.0, SoftmaxFusionType.SCALED_MASKED))()
    assert_close(found, jax.jit(lambda: jax.nn.softmax(logits, where=~mask))(), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 2), "int32"),), "logits has type int32"),
        ((normal(2, 2), None, 1.0, "scaled"), "softmax_fusion_type is 'scaled'"),
        ((normal(2, 2), None, 1.0, SoftmaxFusionType.SCALED_MASKED), "mask is None"),
        ((normal(2, 2), normal(3), 1.0, SoftmaxFusionType.SCALED_MASKED), r"mask has shape \(3,\)"),
        ((normal(2, 2), None, None), "scale_factor is None"),
    ],
)
def test_softmax_names_a_bad_argument(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        softmax(*arguments)
