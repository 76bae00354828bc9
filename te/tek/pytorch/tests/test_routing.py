"""The router's and the permutations' public functions. The parity suite covers the kernels' options."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tek.pytorch as te
from tek.pytorch import router
from tek.pytorch.tests.support import assert_same, randn

T, E, K, H = 24, 8, 2, 32
E4M3 = te.DType.kFloat8E4M3


def route(logits, topk=K, score="softmax", bias=None, groups=(None, None), **options):
    return router.fused_topk_with_score_function(logits, topk, False, *groups, None, score, bias, **options)


def leaves(device, tokens=T, seed=0):
    sizes = {"x": H, "logits": E}
    return [
        randn(tokens, n, device=device, seed=seed + n, dtype=torch.float32).requires_grad_() for n in sizes.values()
    ]


def gradients(function, x, logits):
    y = function(x, logits)
    return y.detach(), *torch.autograd.grad(y, (x, logits), x.detach().cos())


def by_mask(x, logits):
    probs, chosen = route(logits)
    rows, row_id_map = te.moe_permute(x, chosen, len(x) * K)
    return te.moe_unpermute(rows.tanh(), row_id_map, probs, x.shape)


def by_index(x, logits):
    probs, ids = route(logits, topk_indices=x.new_empty(len(x), K, dtype=torch.int64))
    rows, row_id_map = te.moe_permute(x, ids, -1, map_type="index")
    return te.moe_unpermute(rows.tanh(), row_id_map, probs.gather(1, ids), map_type="index")


def by_chunks(x, logits):
    probs, chosen = route(logits)
    rows, weights, row_id_map = te.moe_permute_with_probs(x, probs, chosen, len(x) * K)
    counts, order = chosen.sum(0), torch.arange(E, device=x.device).roll(3)
    rows, weights = te.moe_sort_chunks_by_index_with_probs(rows, weights, counts, order)
    rows = te.moe_sort_chunks_by_index(rows.tanh() * weights[:, None], counts[order], order.argsort())
    return te.moe_unpermute(rows, row_id_map, restore_shape=x.shape)


def padded(x, logits):
    probs, chosen = route(logits)
    rows, weights, row_id_map, offsets, _ = te.moe_permute_and_pad_with_probs(x, probs, chosen, chosen.sum(0), 16)
    return te.moe_unpermute(rows.tanh() * weights[:, None], row_id_map, pad_offsets=offsets)


def balanced(x, logits):
    chosen, scores = router.fused_compute_score_for_moe_aux_loss(logits, K, "sigmoid")
    return x * router.fused_moe_aux_loss(scores, chosen.sum(0), len(x), E, K, 0.5)


def scaled_by_expert(block):
    """A token's weights sum to 1, so only their differences have a gradient: every other expert's is doubled."""

    def run(x, logits):
        with pytest.MonkeyPatch.context() as patch:
            original = router.fused_topk_with_score_function

            def doubled(*arguments, **options):
                probs, chosen = original(*arguments, **options)
                return probs * (1 + torch.arange(E, device=x.device) % 2), chosen

            patch.setattr(router, "fused_topk_with_score_function", doubled)
            return block(x, logits)

    return run


BLOCKS = by_mask, by_index, by_chunks, padded


@contextlib.contextmanager
def no_read_back(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("tokens", [T, 1, 0])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_equals_its_dense_form(device, block, tokens):
    def dense(x, logits):
        best, ids = logits.topk(K)
        return x.tanh() * (best.softmax(1) * (1 + ids % 2)).sum(1, keepdim=True)

    given = leaves(device, tokens)
    torch.testing.assert_close(gradients(scaled_by_expert(block), *given), gradients(dense, *given))


@pytest.mark.parametrize("total", [T, torch.tensor(T)], ids=["number", "tensor"])
def test_the_balance_loss(device, total):
    _, logits = leaves(device)
    chosen, scores = router.fused_compute_score_for_moe_aux_loss(logits, K, "sigmoid")
    loss = router.fused_moe_aux_loss(scores, chosen.sum(0), total, E, K, 0.5)
    loss *= 2
    shares = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True)
    want = (shares.sum(0) * logits.topk(K).indices.flatten().bincount(minlength=E)).sum() * E / (K * T * T)
    torch.testing.assert_close((loss, torch.autograd.grad(loss, logits)), (want, torch.autograd.grad(want, logits)))


def test_leading_dimensions_strides_and_the_forms_of_the_map(device):
    logits = randn(11, 3, 4, device=device).permute(2, 1, 0)
    probs, chosen = route(logits, 3, "sigmoid")
    assert_same((probs.view(12, 11), chosen.view(12, 11)), route(logits.reshape(12, 11), 3, "sigmoid"))
    bits = route(logits, 3, "sigmoid", routing_map_format=router.RoutingMapFormat.BITMAP_U8)[1]
    expert = torch.arange(11, device=device)
    assert bits.dtype is torch.uint8 and bits.shape == (4, 3, 2)
    assert_same((bits[..., expert // 8] >> expert % 8) & 1 == 1, chosen)
    ids = torch.empty(4, 3, 3, dtype=torch.int16, device=device)
    assert route(logits, 3, "sigmoid", topk_indices=ids)[1] is ids
    assert_same(probs.gather(2, ids.long()), probs.topk(3).values)


def test_padding(device):
    x, chosen = randn(4, H, device=device), torch.tensor([[1, 0, 1], [1, 0, 0], [1, 0, 0], [0, 0, 0]], device=device)
    probs, counts = torch.arange(1.0, 13, device=device).view(4, 3), torch.tensor([3, 0, 1])
    rows, weights, row_id_map, offsets, sizes = te.moe_permute_and_pad_with_probs(x, probs, chosen, counts, 4)
    assert_same(rows, torch.cat([x, x * 0])[[0, 1, 2, 7, 0, 7, 7, 7]])
    assert (weights.tolist(), offsets.tolist(), sizes.tolist()) == ([1, 4, 7, 0, 3, 0, 0, 0], [0, 1, 1], [4, 0, 4])
    assert sizes.device == x.device and te.moe_permute_and_pad_with_probs(x, probs, chosen, counts, 1)[3] is None
    rows = torch.where(weights[:, None] == 0, torch.nan, rows).requires_grad_()
    y = te.moe_unpermute(rows, row_id_map, pad_offsets=offsets)
    assert_same(y, x * chosen.sum(1, keepdim=True))
    assert_same(torch.autograd.grad(y.sum(), rows)[0], (weights != 0)[:, None].expand(-1, H).to(x.dtype))


def test_dropped_tokens_and_idle_experts_need_no_read_back(device):
    x = randn(4, H, device=device).requires_grad_()
    ids = torch.tensor([[5, -1], [-1, -1], [5, 0], [-1, 5]], dtype=torch.int32, device=device)
    weights = torch.full((4, 2), 2.0, device=device, requires_grad=True)
    with no_read_back(device):
        rows, row_id_map = te.moe_permute(x, ids, 4, map_type="index")
        y = te.moe_unpermute(rows, row_id_map, weights, map_type="index")
        dx, dweights = torch.autograd.grad(y, (x, weights), x.detach())
    want = 2 * x.detach() * (ids >= 0).sum(1, keepdim=True)
    assert_same((rows, y, dx, dweights != 0), (x[[2, 0, 2, 3]], want, want, ids >= 0))


@pytest.mark.parametrize("change", ["copied", "overwritten", "other rows"])
def test_a_map_need_not_be_as_permute_left_it(device, change):
    x, chosen = randn(4, H, device=device), torch.eye(4, device=device)
    row_id_map, fewer = (te.moe_permute(x, routing, 4)[1] for routing in (chosen, chosen * chosen[0]))
    rows, used = randn(6 if change == "other rows" else 4, H, device=device).requires_grad_(), 1
    if change == "other rows":
        used = 4
    else:
        row_id_map = fewer.clone() if change == "copied" else row_id_map.copy_(fewer)
    te.moe_unpermute(rows, row_id_map).sum().backward()
    assert (rows.grad[:used] == 1).all() and (rows.grad[used:] == 0).all()


def test_an_unknown_number_of_rows_is_counted(device):
    x, logits = leaves(device)
    for count in (-1, None, (logits > 0).sum()):
        assert_same(te.moe_permute(x, logits > 0, count)[0], x[(logits > 0).T.nonzero()[:, 1]])


@pytest.mark.parametrize(
    "make, stays",
    [
        (lambda device: te.Float8CurrentScalingQuantizer(E4M3, device), True),
        (lambda _: te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=1), True),
        (lambda _: te.MXFP8Quantizer(E4M3), True),
        (lambda _: te.NVFP4Quantizer(), True),
        (lambda _: te.NVFP4Quantizer(row_scaled_nvfp4=True), True),
        (lambda _: te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True), False),
    ],
    ids=["tensor", "1x128", "mxfp8", "nvfp4", "nvfp4-rows", "128x128"],
)
def test_quantized_rows_move_as_they_are(device, make, stays):
    x = (randn(T, 160, device=device) * 2 ** randn(T, 1, device=device, seed=1)).requires_grad_()
    quantized, (probs, chosen) = make(device)(x), route(leaves(device)[1].detach())
    rows, *got, offsets, _ = te.moe_permute_and_pad_with_probs(quantized, probs, chosen, chosen.sum(0), 16)
    want, *others, _, _ = te.moe_permute_and_pad_with_probs(quantized.dequantize(), probs, chosen, chosen.sum(0), 16)
    assert type(rows) is (type(quantized) if stays else torch.Tensor)
    assert_same([rows.dequantize() if stays else rows, *got], [want, *others])
    y = te.moe_unpermute(rows, got[1], pad_offsets=offsets)
    assert_same((y, *torch.autograd.grad(y.sum(), x)), (K * quantized.dequantize(), torch.full_like(x, K)))
    if stays:  # and so does a quantized gradient
        y = te.moe_unpermute(leaf := want.detach().requires_grad_(), got[1], pad_offsets=offsets)
        assert_same(torch.autograd.grad(y, leaf, quantized.detach())[0].dequantize(), want)


@pytest.mark.parametrize("block", [*BLOCKS, balanced])
def test_compiled(device, block):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, backend=counter)
    for tokens in (T, 13, 40):
        assert_same(gradients(compiled, *leaves(device, tokens)), gradients(block, *leaves(device, tokens)))
    assert counter.frame_count == 2  # the first size, then any size


@pytest.mark.full
def test_inductor(device):
    def blocks(x, logits):
        return by_mask(x, logits) + by_index(x, logits) + by_chunks(x, logits) + balanced(x, logits)

    torch.compiler.reset()
    got, want = (gradients(one, *leaves(device)) for one in (torch.compile(blocks, fullgraph=True), blocks))
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [by_mask, by_index, by_chunks, balanced])
def test_a_cuda_graph_replays_with_other_routings(device, block):
    block, graph, stream = scaled_by_expert(block), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        gradients(block, *(given := leaves(device)))
    with torch.cuda.graph(graph, stream=stream):
        got = gradients(block, *given)
    for seed, skew in ((1, 0), (2, 100)):
        x, logits = leaves(device, seed=seed)
        logits.data[:, -K:] += skew
        given[0].data.copy_(x), given[1].data.copy_(logits)
        graph.replay()
        assert_same(got, gradients(block, x, logits))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, p, m: route(p, 9), "topk is 9; accepted: 1 to 8"),
        (lambda x, p, m: route(p, 7.0), "topk is 7.0; accepted: an integer"),
        (lambda x, p, m: te.moe_permute(x, m, 1013.0), "num_out_tokens is 1013.0; accepted: an integer"),
        (lambda x, p, m: route(p, score="tanh"), "score_function is 'tanh'"),
        (lambda x, p, m: route(p, groups=(3, 1)), "num_groups is 3"),
        (lambda x, p, m: route(p, groups=(None, 1)), "num_groups is None"),
        (lambda x, p, m: route(p, groups=(8, 1)), "group_topk is 1; accepted: 2 to 2"),
        (lambda x, p, m: route(p, bias=p[0]), "expert_bias is given with softmax"),
        (lambda x, p, m: route(p, score="sigmoid", bias=x[0]), r"bias is float32\[32\]; accepted: \[8\]"),
        (lambda x, p, m: route(p.double()), "logits is float64"),
        (lambda x, p, m: route(p, topk_indices=m), "topk_indices is torch.bool"),
        (lambda x, p, m: route(p, routing_map_format="bits"), "routing_map_format is 'bits'"),
        (lambda x, p, m: router.fused_moe_aux_loss(p, m.sum(1), T, E, K, 1.0), r"counts is int64\[24\]"),
        (lambda x, p, m: router.fused_moe_aux_loss(p, m.sum(0), 0, E, K, 1.0), "total_num_tokens is 0"),
        (lambda x, p, m: te.moe_permute(x, m[1:], 4), r"routing_map has shape \(23, 8\)"),
        (lambda x, p, m: te.moe_permute(x, m, -2), "num_out_tokens is -2"),
        (lambda x, p, m: te.moe_permute(x, m, 4, map_type="ids"), "map_type is 'ids'"),
        (lambda x, p, m: te.moe_permute(x, p, 4, map_type="index"), "routing_map has type torch.float32"),
        (lambda x, p, m: te.moe_permute(x[:, None], m, 4), r"inp has shape \(24, 1, 32\)"),
        (lambda x, p, m: te.moe_permute_with_probs(x, x, m, 4), r"probs is torch.float32 \(24, 32\)"),
        (lambda x, p, m: te.moe_permute_and_pad_with_probs(x, p, m, m.sum(0), 0), "align_size is 0"),
        (lambda x, p, m: te.moe_unpermute(*te.moe_permute(x, m, 4), restore_shape=(3, H)), "restore_shape is"),
        (lambda x, p, m: te.moe_unpermute(*te.moe_permute(x, m, 4), p, probs=p), "both merging_probs and probs"),
        (lambda x, p, m: te.moe_unpermute(*te.moe_permute(x, m, 4), map_type="index"), "row_id_map has shape"),
        (lambda x, p, m: te.moe_unpermute(x, m.int()), r"row_id_map has shape \(24, 8\)"),
        (lambda x, p, m: te.moe_sort_chunks_by_index(x, m.sum(0), m.sum(1)), r"sorted_index \(24,\)"),
    ],
)
def test_refusals(device, call, message):
    x, logits = leaves(device)
    with pytest.raises((ValueError, TypeError), match=message):
        call(x, logits, logits > 0)
