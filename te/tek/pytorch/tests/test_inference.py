"""`InferenceParams`: generating step by step equals attending to each whole sequence at once."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import tek.pytorch as te

HEADS, GROUPS, SIZES, LONGEST = 4, 2, (32, 16), 24
#: Sequences join, leave, wait and change places, and the last ones reuse the first ones' memory.
STEPS = [{0: 5, 1: 9, 2: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 2: 3, 7: 6}, {7: 1, 0: 0, 2: 1}, {7: 16, 8: 2}, {7: 1}]
PAGING = {"contiguous": {}, "paged": {"is_paged": True, "total_num_pages": 8, "page_size": 4}}


def make_cache(paging="contiguous", dtype=torch.float32, **more):
    return te.InferenceParams(3, LONGEST, GROUPS, SIZES[0], dtype, SIZES[1], **PAGING[paging], **more)


def sequence(device, dtype=torch.float32):
    shapes = (HEADS, SIZES[0]), (GROUPS, SIZES[0]), (GROUPS, SIZES[1])
    return [torch.randn(LONGEST, *shape, device=device, dtype=dtype) for shape in shapes]


def batched(parts, layout, padding):
    if layout == "thd":
        return torch.cat([*parts, torch.full_like(parts[0][:1], padding)])
    return pad_sequence(parts, batch_first=layout == "bshd", padding_value=padding)


@pytest.mark.parametrize("extra", ["plain", "window-alibi-sink"])
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("paging", PAGING)
@torch.inference_mode()
def test_steps_equal_the_whole(device, paging, layout, extra):
    options = {"window_size": (5, 0), "softmax_type": "off-by-one"} if extra != "plain" else {}
    bias = {"core_attention_bias_type": "alibi"} if extra != "plain" else {}
    cache, whole = make_cache(paging, qkv_format=layout), te.DotProductAttention(HEADS, SIZES, GROUPS, **options)
    options |= {"qkv_format": layout, "attn_mask_type": "padding_causal"}
    layers = [te.DotProductAttention(HEADS, SIZES, GROUPS, layer_number=n, **options) for n in (1, 2)]
    data = {(layer, key): sequence(device) for layer in layers for step in STEPS for key in step}
    wants = {place: whole(*(x[:, None] for x in xs), **bias)[:, 0] for place, xs in data.items()}
    done = dict.fromkeys(range(9), 0)
    for step in STEPS:
        cache.pre_step(step)
        assert cache.get_seqlens_pre_step().tolist() == [done[key] for key in step] + [0] * (3 - len(step))
        spans = {key: slice(done[key], done[key] + count) for key, count in step.items()}
        for layer in layers:
            new = [
                batched([data[layer, key][i][span] for key, span in spans.items()], layout, torch.nan) for i in range(3)
            ]
            want = batched([wants[layer, key][span] for key, span in spans.items()], layout, 0)
            assert_close(layer(*new, inference_params=cache, **bias), want)
        done |= {key: span.stop for key, span in spans.items()}


@pytest.mark.parametrize("paging", PAGING)
def test_step_and_convert_give_what_was_stored(device, paging):
    cache, (_, k, v) = make_cache(paging), sequence(device)
    cache.allocate_memory(1)
    cache.pre_step({4: 7, 5: 3})
    cache.step(1, k[:10], v[:10], "thd")
    cache.pre_step({5: 2})
    keys, _, cu_q, cu_kv, longest, formats = cache.step(1, k[10:12, None], v[10:12, None], "sbhd")
    assert (cu_q.tolist(), cu_kv.tolist(), longest, formats) == ([0, 2, 2, 2], [0, 5, 5, 5], LONGEST, "sbhd_2bshd")
    assert keys.shape[:2] == ((8, 4) if cache.is_paged else (1, LONGEST))
    for got, stored in zip(cache.convert_paged_to_nonpaged(1), (k, v), strict=True):
        assert torch.equal(got[0, :5], stored[7:12]) and got.count_nonzero() == stored[7:12].numel()
    cache.reset()
    cache.pre_step({5: 1})
    assert cache.sequences == {5: 1}


@pytest.mark.parametrize("step", [{0: 22}, dict.fromkeys(range(4), 1), {0: -1}, {0: 1.5}, [1], {0: 20, 1: 12}])
def test_a_refused_step_changes_nothing(step):
    cache = make_cache("paged")
    cache.pre_step({0: 3, 9: 2})
    with pytest.raises(ValueError, match="step_dict .*accepted"):
        cache.pre_step(step)
    cache.pre_step({0: 1, 9: 1})
    assert cache.sequences == {0: 4, 9: 3}


def test_tensors_must_fit_the_cache_and_the_step(device):
    module, x = te.DotProductAttention(HEADS, SIZES, GROUPS), [y[:4, None].requires_grad_() for y in sequence(device)]
    cache = make_cache()
    with pytest.raises(ValueError, match="pre_step"):
        module(*x, inference_params=cache)
    for step in {0: 5}, {0: 1, 1: 1}:
        cache.pre_step(step)
        with pytest.raises(ValueError, match="room for pre_step's new tokens"):
            module(*x, inference_params=cache)
    cache.pre_step({3: 4})
    with pytest.raises(ValueError, match="float16.*accepted: torch.float32"):
        module(*(y.half() for y in x), inference_params=cache)
    assert not cache.cache
    with pytest.raises(NotImplementedError, match="inference_params has no gradient"):
        module(*x, inference_params=cache).sum().backward()


@pytest.mark.parametrize("name", ["dtype", "num_heads_kv", "head_dim_k", "page_size", "total_num_pages"])
def test_a_missing_size_is_named(name):
    given = {"num_heads_kv": 2, "head_dim_k": 8, "dtype": torch.half, **PAGING["paged"]}
    with pytest.raises((TypeError, ValueError), match=f"{name} is None; accepted"):
        te.InferenceParams(2, 8, **given | {name: None})


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_in_a_cuda_graph(device):
    cache, xs = make_cache("paged", torch.half), sequence(device, torch.half)
    module, graph = te.DotProductAttention(HEADS, SIZES, GROUPS), torch.cuda.CUDAGraph()
    want, new = module(*(x[:, None] for x in xs)), [x[:1, None].clone() for x in xs]
    cache.pre_step({0: 1})
    module(*new, inference_params=cache)
    with torch.cuda.graph(graph):
        out = module(*new, inference_params=cache)
    for position in range(1, LONGEST):
        cache.pre_step({0: 1})
        torch._foreach_copy_(new, [x[position, None, None] for x in xs])
        graph.replay()
        assert_close(out[0], want[position], atol=2e-3, rtol=2e-3)
