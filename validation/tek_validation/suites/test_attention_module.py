"""Rung 3: `DotProductAttention` on each of its backends, against an FP64 model."""

import contextlib
from dataclasses import replace

import pytest

from tek.common.recipe import DelayedScaling, Float8CurrentScaling
from tek_validation.parity.catalogue import case
from tek_validation.parity.compare import relative_error

torch = pytest.importorskip("torch")

from tek.pytorch import DotProductAttention, autocast  # noqa: E402
from tek.pytorch.attention import backends, cudnn  # noqa: E402
from tek_validation.parity.attention_module import Case, Trial, budget  # noqa: E402

pytestmark = pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)

RAGGED, OTHER = (72, 5, 131), (100, 64, 131)
THD = Case(RAGGED, layout="thd", mask="padding_causal")
CROSS = Case((40, 40), (136, 136))
PADDED = Case(RAGGED, mask="padding_causal")
PLAIN = Case(mask="no_mask")

#: What cuDNN's frontend must take on Hopper. Torch's SDPA must take those of `SDPA_CASES`.
SDPA_CASES = {
    "causal": Case(),
    "sbhd-float16": Case(layout="sbhd", mask="no_mask", dtype="float16", scale=0.1),
    "top-left": CROSS,
    "qkv-layer": Case(heads=(4, 4), packed=("qkv_layer", -3)),
    "qkv-layer-by-head": Case(heads=(4, 4), layout="sbhd", packed=("qkv_layer", -2)),
    "kv-layer": replace(CROSS, mask="no_mask", packed=("kv_layer", -3)),
}
CUDNN_CASES = SDPA_CASES | {
    "bottom-right": replace(CROSS, mask="causal_bottom_right"),
    "window": Case((200,), window=(33, 0)),
    "window-both-sides": replace(CROSS, mask="no_mask", window=(20, 7)),
    "window-top-left": replace(CROSS, mask="no_mask", window=(20, 7), bottom_right=False),
    "off-by-one": Case(softmax="off-by-one"),
    "sink": Case(softmax="learnable", window=(16, 0)),
    "padding": replace(PADDED, layout="sbhd"),
    "padding-bottom-right": replace(PADDED, keys=OTHER, mask="padding_causal_bottom_right"),
    "thd": THD,
    "thd-cross": replace(THD, keys=OTHER, mask="padding"),
    "thd-gaps-sink": replace(THD, gap=3, softmax="learnable"),
    "thd-kv-layer": replace(THD, packed=("kv_layer", -2)),
    "thd-empty": replace(THD, queries=(0, 70, 0, 9)),
    "thd-many": replace(THD, queries=(7, 0, 150, 31, 2) * 15),
    "thd-many-gaps-sink": replace(THD, queries=(40, 3) * 17, keys=(9, 70) * 17, gap=3, softmax="learnable"),
    "thd-256-window": replace(THD, sizes=(256, 256), window=(63, 0)),
    "thd-192-128": replace(THD, sizes=(192, 128)),
    "no-keys": replace(THD, keys=(0, 64, 131), mask="padding"),
    "unseeing-queries": replace(THD, queries=OTHER, keys=RAGGED, mask="padding_causal_bottom_right"),
    "unseeing-window": replace(THD, queries=OTHER, keys=RAGGED, window=(8, 0)),
}
CASES = CUDNN_CASES | {
    "float32": Case(dtype="float32", sizes=(24, 40)),
    "one-query": Case((1, 1), (50, 50), mask="causal_bottom_right"),
    "more-queries": Case((136, 136), (40, 40), mask="causal_bottom_right"),
    "padding-mask": replace(PADDED, padding="right", mask="padding"),
    "padding-mask-left": replace(PADDED, padding="left", layout="sbhd"),
    "padding-masks": replace(PADDED, padding="right", keys=OTHER, mask="padding_causal_bottom_right"),
    "arbitrary": replace(CROSS, mask="arbitrary"),
    "alibi": Case(heads=(6, 2), bias="alibi"),
    "alibi-slopes": replace(CROSS, mask="no_mask", bias="alibi", bias_shape="bh"),
    "alibi-top-left": replace(CROSS, bias="alibi", bias_shape="h"),
    "bias-pre-scale": Case(bias="pre_scale_bias", bias_shape="1hss"),
    **{f"bias-{s}": replace(PLAIN, bias="post_scale_bias", bias_shape=s) for s in "1hss b1ss bhss 11ss 111s".split()},
    "max-logit": replace(PADDED, max_logit=True, bias="post_scale_bias", bias_shape="1hss"),
    "max-logit-thd": replace(THD, max_logit=True, softmax="off-by-one"),
    "score-mod": replace(PLAIN, softcap="given"),
    "score-mod-derived": replace(THD, softcap="derived"),
}
QUICK = {("triton", "thd"), ("sdpa", "causal"), ("cudnn", "causal")}
CLAIMS = dict.fromkeys([("triton", "thd"), ("cudnn", "causal")], ("tek", "attention"))
CLAIMS |= {("triton", f"bias-{shape}"): ("te-2.13", 2537) for shape in ("b1ss", "bhss", "11ss", "111s")}


def device_of(frontend):
    return torch.device("cuda" if frontend.arch else "cpu")


def require_backend(frontend, backend):
    if backend != "triton":
        frontend.require_gpu()
    if backend == "cudnn":
        pytest.importorskip("cudnn", reason="nvidia-cudnn-frontend is not installed")


def expect_close(evidence, got, want, allowed):
    assert got.keys() == want.keys()
    for name, x in want.items():
        # A sink's gradient is one sum over all queries, whose terms cancel: its error follows theirs.
        floor = float(want["out"].norm()) if name == "dsink" else 0.0
        evidence.error(name, relative_error(got[name].numpy(), x.numpy(), floor), allowed)


def parameters():
    for backend, names in (("triton", CASES), ("cudnn", CUDNN_CASES), ("sdpa", SDPA_CASES)):
        for name in names:
            yield case(
                f"{backend}-{name}", backend, name, quick=(backend, name) in QUICK, claim=CLAIMS.get((backend, name))
            )


@pytest.mark.parametrize("backend, name", list(parameters()))
def test_backend(frontend, backend, name, evidence):
    trial = Trial(CASES[name])
    require_backend(frontend, backend)
    try:
        with backends.only(backend):
            got = trial.run(DotProductAttention, device_of(frontend))
    except NotImplementedError as refusal:
        if backend == "triton" or frontend.arch == 90:
            raise
        evidence.not_applicable(str(refusal))
    expect_close(evidence, got, trial.model(), budget(trial.case.dtype))


IN_PARTS = {
    "by-batch": Case((72,) * 6, scale=0.11),
    "by-batch-and-heads": Case(heads=(8, 4), scale=0.11),
    "by-heads-sbhd": Case((72,), heads=(8, 8), layout="sbhd", packed=("qkv_layer", -2), scale=0.11),
    "sbhd-sink": Case(heads=(8, 4), layout="sbhd", softmax="learnable", scale=0.11),
}


@pytest.mark.full
@pytest.mark.parametrize("name", IN_PARTS)
def test_backward_in_parts(frontend, name, evidence, monkeypatch):
    """Small cases, cut up as large ones are. Their scale is their own, so no plan from another check serves them."""
    require_backend(frontend, "cudnn")
    if frontend.arch != 90:
        evidence.not_applicable("the backward pass is cut up only on Hopper")
    monkeypatch.setattr(cudnn, "_PART", 1)
    trial = Trial(IN_PARTS[name])
    with backends.only("cudnn"):
        got = trial.run(DotProductAttention, "cuda")
    expect_close(evidence, got, trial.model(), budget("bfloat16"))


@pytest.mark.full
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_large_causal(frontend, layout, evidence):
    """Large enough for the Gluon forward pass and a backward pass in parts. The model takes one group of heads."""
    frontend.require_gpu()
    trial = Trial(Case((4096,), layout=layout, heads=(2, 1), sizes=(128, 128)))
    copies = (2, 1, 16, 1) if layout == "bshd" else (1, 2, 16, 1)
    leaves = [x.cuda().repeat(copies).requires_grad_() for x in trial.leaves.values()]
    out = DotProductAttention(32, 128, 16, qkv_format=layout)(*leaves)
    results = out.detach(), *torch.autograd.grad(out, leaves, trial.grad.cuda().repeat(copies[:3]))
    for (name, want), got in zip(trial.model().items(), results, strict=True):
        want = want.cuda().repeat(copies[: want.dim()])
        evidence.error(name, float((got - want).norm() / want.norm()), budget("bfloat16"))


#: Only the Triton kernel gives the largest logit, so these run its forward pass and the named backend's backward pass.
MIXED = [("sdpa", "causal"), ("sdpa", "sbhd-float16")]
MIXED += [("cudnn", name) for name in ("padding", "thd-gaps-sink", "no-keys", "unseeing-queries", "unseeing-window")]


@pytest.mark.full
@pytest.mark.parametrize("softmax", ["vanilla", "learnable"])
@pytest.mark.parametrize("backend, name", MIXED)
def test_passes_on_different_backends(frontend, backend, name, softmax, evidence, monkeypatch):
    require_backend(frontend, backend)
    monkeypatch.setattr(backends, "_SHORT", 0)
    trial = Trial(replace(CASES[name], max_logit=True, softmax=softmax))
    with backends.only(backend, "triton"):
        got = trial.run(DotProductAttention, "cuda")
    expect_close(evidence, got, trial.model(), budget(trial.case.dtype))


FP8_CASES = {
    "dense": Case(),
    "thd": THD,
    "thd-long-sink": replace(THD, queries=(1100, 30), softmax="learnable"),
    "alibi": CASES["alibi"],
}
FP8_CLAIMS = {"thd-long-sink": ("te-2.19", 3441)}


@pytest.mark.full
@pytest.mark.parametrize("bf16_backward", [False, True])
@pytest.mark.parametrize("name", [case(name, name, claim=FP8_CLAIMS.get(name)) for name in FP8_CASES])
def test_fp8(frontend, name, bf16_backward, evidence):
    trial, recipe = Trial(FP8_CASES[name]), (DelayedScaling, Float8CurrentScaling)[bf16_backward](fp8_dpa=True)
    with autocast(recipe=recipe):
        got = trial.run(DotProductAttention, device_of(frontend), bf16_backward=bf16_backward)
    want = trial.model()
    expect_close(evidence, got, want, budget("bfloat16", fp8=True))
    assert relative_error(got["out"].numpy(), want["out"].numpy()) > budget("bfloat16"), "nothing was quantized"


@pytest.mark.full
@pytest.mark.parametrize("bf16_backward", [False, True])
def test_fp8_passes_agree_on_large_scores(frontend, bf16_backward, evidence):
    """The values' gradient needs only the probabilities, which the model gives from q and k cast to E4M3."""
    trial = Trial(Case(scale=3.0))
    with autocast(recipe=DelayedScaling(fp8_dpa=True)):
        got = trial.run(DotProductAttention, device_of(frontend), bf16_backward=bf16_backward)
    for name in "qk":
        trial.leaves[name] = (trial.leaves[name] * 32).to(torch.float8_e4m3fn).bfloat16() / 32
    evidence.error("dv", relative_error(got["dv"].numpy(), trial.model()["dv"].numpy()), budget("bfloat16", fp8=True))


@pytest.mark.full
@pytest.mark.parametrize("backend", ["triton", "cudnn"])
def test_dropout(frontend, backend, evidence):
    """With the identity for the values, the output shows which probabilities were kept."""
    require_backend(frontend, backend)
    device, size, rate = device_of(frontend), 64, 0.25
    q, k, grad = torch.randn(3, 2, size, 4, size, device=device, dtype=torch.bfloat16)
    v = torch.eye(size).to(q)[:, None].expand_as(q).contiguous()
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    module = DotProductAttention(4, size, attention_dropout=rate, qkv_format="bshd", attn_mask_type="no_mask")
    with backends.only(backend):
        out, again = module(*leaves).view_as(q), module(*leaves).view_as(q)
    kept = out != 0
    deviation = (rate * (1 - rate) / kept.numel()) ** 0.5
    evidence.error("the share that is dropped", abs(1 - float(kept.double().mean()) - rate), 5 * deviation)
    assert 0.3 < (kept != (again != 0)).double().mean() < 0.45, "two calls' masks are not independent"
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    weights = (torch.einsum("bqhd,bkhd->bqhk", *wide[:2]) / size**0.5).softmax(-1) * kept / (1 - rate)
    model = torch.einsum("bqhk,bkhd->bqhd", weights, wide[2])
    got, want = (
        {name: x.detach().double().cpu() for name, x in zip(("out", "dq", "dk", "dv"), results, strict=True)}
        for results in ([y, *torch.autograd.grad(y, xs, grad.to(y.dtype))] for y, xs in ((out, leaves), (model, wide)))
    )
    expect_close(evidence, got, want, budget("bfloat16"))


@pytest.mark.full
@pytest.mark.parametrize("backend", ["triton", "cudnn"])
def test_equal_packed_sequences_drop_differently(frontend, backend):
    require_backend(frontend, backend)
    device, count, size = device_of(frontend), 70, 16
    x = torch.randn(size, 2, 64, device=device, dtype=torch.bfloat16).repeat(count, 1, 1)
    starts = torch.arange(0, len(x) + 1, size, dtype=torch.int32, device=device)
    module = DotProductAttention(2, 64, attention_dropout=0.5, qkv_format="thd", attn_mask_type="padding")
    with backends.only(backend):
        out = module(x, x, x, cu_seqlens_q=starts, cu_seqlens_kv=starts, max_seqlen_q=size, max_seqlen_kv=size)
    assert len(out.float().view(count, -1).unique(dim=0)) == count


@pytest.mark.full
@pytest.mark.parametrize("name", ["causal", "thd-gaps-sink", "bias-1hss"])
def test_deterministic(frontend, name, monkeypatch):
    frontend.require_gpu()
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    trial = Trial(replace(CASES[name], queries=(1536, 1536)))
    first, *others = (trial.run(DotProductAttention, "cuda") for _ in range(3))
    assert all(torch.equal(other[key], x) for other in others for key, x in first.items())


LONG = {
    "192-128": ((192, 128), None),
    "256-window": ((256, 256), (1023, 0)),
}


@pytest.mark.full
@pytest.mark.parametrize("backend", ["any", "triton"])
@pytest.mark.parametrize("name", LONG)
def test_memory_is_linear(frontend, name, backend, evidence):
    """One head's scores would take 8 GiB. What is allowed is in proportion to q, k and v."""
    frontend.require_gpu()
    (sizes, window), tokens = LONG[name], 65536
    module = DotProductAttention(2, sizes, 1, qkv_format="thd", attn_mask_type="padding_causal", window_size=window)
    shapes = (2, sizes[0]), (1, sizes[0]), (1, sizes[1])
    leaves = [torch.randn(tokens, *shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    offsets = torch.tensor([0, 0, 100, tokens], dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with backends.only(backend) if backend != "any" else contextlib.nullcontext():
        out = module(*leaves, cu_seqlens_q=offsets, cu_seqlens_kv=offsets, max_seqlen_q=tokens, max_seqlen_kv=tokens)
    grads = torch.autograd.grad(out, leaves, out)
    added = torch.cuda.max_memory_allocated() - before
    # The output, the gradients, and FP32 sums for each query head's share of them.
    evidence.error("peak memory over that of q, k and v", added / sum(x.nbytes for x in leaves), 6)
    assert all(x.isfinite().all() for x in (out, *grads))


@pytest.mark.full
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """One sequence, repeated until the queries have more than 2^31 elements. The last copy is checked."""
    if (free := torch.cuda.mem_get_info()[0] >> 30) < 24:
        pytest.skip(f"needs 24 GiB free on the GPU, and there are {free}")
    trial, copies = Trial(Case((128,), heads=(16, 1))), 2**14 + 1
    q, k, v = leaves = [x.cuda().repeat(copies, 1, 1, 1).requires_grad_() for x in trial.leaves.values()]
    out = DotProductAttention(16, 64, 1, qkv_format="bshd")(q, k, v)
    results = out.detach(), *torch.autograd.grad(out, leaves, trial.grad.cuda().repeat(copies, 1, 1))
    got = {name: x[-1:].cpu().double() for name, x in zip(("out", "dq", "dk", "dv"), results, strict=True)}
    expect_close(evidence, got, trial.model(), budget("bfloat16"))
