"""Whole layers under context parallelism, alone and with tensor parallelism, against one process."""

import copy
import itertools

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch as te  # noqa: E402
from tek.common import recipe as recipes  # noqa: E402
from tek.pytorch.parallel import comm  # noqa: E402
from tek.pytorch.parallel.agreement import Ledger  # noqa: E402
from tek_kernels.spec import QuantSpec  # noqa: E402
from tek_validation.distributed.test_context import (  # noqa: E402
    SCHEMES,
    expect_disagreement,
    expect_near,
    held,
    share,
    totals,
)
from tek_validation.parity import budgets  # noqa: E402
from tek_validation.parity.catalogue import case  # noqa: E402
from tek_validation.parity.compare import relative_error  # noqa: E402
from tek_validation.parity.on_pytorch import without_tf32  # noqa: E402

HIDDEN, TOKENS, LENGTHS, ROOMS = 128, 128, (37, 0, 64, 21), (40, 0, 64, 24)
RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling", "NVFP4BlockScaling")
#: FP32 sums of up to 256 terms, in a dozen products one after another.
EXACT = 12**0.5 * budgets.accumulation(256, narrow=False)


class Model:
    """A layer with the same weights wherever it is built, and the whole of its input and gradient."""

    def __init__(self, device, layout, dtype, like=None, **options):
        torch.manual_seed(0)
        options |= {"num_gqa_groups": 2, "hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True}
        options |= {"self_attn_mask_type": "padding_causal" if layout == "thd" else "causal", "params_dtype": dtype}
        self.layer = te.TransformerLayer(HIDDEN, 2 * HIDDEN, 4, attn_input_format=layout, device=device, **options)
        shape = (TOKENS, HIDDEN) if layout == "thd" else (TOKENS, 2, HIDDEN)
        generator, self.rooms = torch.Generator().manual_seed(0), list(ROOMS) if layout == "thd" else [TOKENS]
        self.x, self.grad = torch.randn(2, *shape, generator=generator).bfloat16().to(device, dtype)
        self.arguments = {"rotary_pos_emb": te.RotaryPositionEmbedding(32)(TOKENS).to(device)}
        if layout == "thd":
            self.arguments |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), totals(LENGTHS, device))
            self.arguments |= dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded"), totals(ROOMS, device))
        group = options.get("tp_group")
        with torch.no_grad():
            for name, x in self.layer.named_parameters():
                # Large enough for attention to tell keys apart, and so to show a wrong position.
                drawn = torch.randn(x.shape, generator=generator).bfloat16() / 8 + ("norm_weight" in name)
                x.copy_(drawn if like is None else shard(like.layer.get_parameter(name), x, group))

    def step(self, recipe, tokens=slice(None), amax_group=None, call=None):
        """The second of two, so that delayed scaling has its scales."""
        chosen = recipe and getattr(recipes, recipe)(**{"reduce_amax": bool(amax_group)} if "Delayed" in recipe else {})
        for _ in range(2):
            self.layer.zero_grad()
            x = self.x[tokens].clone().requires_grad_()
            with without_tf32():
                with te.autocast(enabled=bool(recipe), recipe=chosen or None, amax_reduction_group=amax_group):
                    y = (self.layer if call is None else call)(x, **self.arguments)
                y.backward(self.grad[tokens])
        return {"y": y.detach(), "dx": x.grad} | {name: x.grad for name, x in self.layer.named_parameters()}

    def scales(self):
        return {
            f"{name}.{side}": module.fp8_meta[side].scale
            for name, module in self.layer.named_modules()
            for side in ("scaling_fwd", "scaling_bwd")
            if side in getattr(module, "fp8_meta", ())
        }


def shard(whole, like, group):
    axes = [axis for axis in range(whole.dim()) if whole.shape[axis] != like.shape[axis]]
    return whole.chunk(group.size(), axes[0])[group.rank()] if axes else whole


def divided(rank, scheme, layout, recipe, tp=1, way="eager", **options):
    """Without a recipe, in FP32, it is equal. With one, it is no further from that than one process is."""
    dtype, mesh = torch.bfloat16 if recipe else torch.float32, rank.mesh(cp=rank.size // tp, tp=tp)
    contexts, tensors = mesh.get_group("cp"), mesh.get_group("tp")
    exact, alone = (Model(rank.device, layout, kind, **options) for kind in (torch.float32, dtype))
    options |= {"set_parallel_mode": True, "sequence_parallel": True, "tp_group": tensors} if tp > 1 else {}
    model = Model(rank.device, layout, dtype, alone, **options)
    share(model.layer, rank, scheme, contexts)
    tokens = held(model.rooms, contexts.rank(), contexts.size(), scheme).chunk(tp)[tensors.rank()]
    calls = {
        "compiled": lambda: torch.compile(model.layer, backend="aot_eager", fullgraph=True),
        "recomputed": lambda: lambda *args, **kwargs: te.checkpoint(model.layer, *args, **kwargs),
    }
    got = model.step(recipe, tokens, rank.group, calls[way]() if way in calls else None)
    want, usual = exact.step(""), alone.step(recipe)
    for name, x in got.items():
        if name in ("y", "dx"):
            pair = want[name][tokens], usual[name][tokens]
        else:
            whole = getattr(model.layer.get_parameter(name), "sequence_parallel", False) and x.shape == want[name].shape
            x = comm.all_reduce(x.float(), rank.group if whole else contexts).wait()
            pair = shard(want[name], x, tensors), shard(usual[name], x, tensors)
        right, noisy, x = (y.double().cpu().numpy() for y in (*pair, x))
        budget = budgets.propagated([relative_error(noisy, right)] * 2, x.size) + budgets.elementwise("bfloat16")
        rank.evidence.error(name, relative_error(x, right), budget if recipe else EXACT)
    expect_near(rank, scales := model.scales(), alone.scales(), budgets.quantization(QuantSpec("delayed", "e5m2")))
    assert bool(scales) == (recipe == "DelayedScaling")
    for name, scale in scales.items():
        assert (comm.all_gather(scale[None], None).wait() == scale).all(), f"{name} differs between ranks"


@pytest.mark.parametrize("layout", [case("sbhd", "sbhd", quick=False), "thd"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_layer(ranks, scheme, layout):
    ranks.run(divided, scheme, layout, "")


@pytest.mark.full
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_recipes(ranks, scheme, recipe):
    ranks.run(divided, scheme, "sbhd", recipe)


@pytest.mark.worlds(2)
@pytest.mark.parametrize("way", [case("compiled", "compiled", quick=False), "recomputed"])
def test_other_ways_to_call(ranks, way):
    ranks.run(divided, "p2p", "thd", "", way=way)


@pytest.mark.worlds(2)
def test_rope_after_a_norm(ranks):
    ranks.run(divided, "p2p", "thd", "", qk_norm_type="L2Normalization", qk_norm_before_rope=True)


@pytest.mark.worlds(4)
@pytest.mark.parametrize("recipe", ["", RECIPES[0], *(case(name, name, quick=False) for name in RECIPES[1:])])
@pytest.mark.parametrize("scheme, layout", [("p2p", "sbhd"), ("all_gather", "thd"), ("a2a", "sbhd")])
def test_with_tensor_parallelism(ranks, scheme, layout, recipe):
    ranks.run(divided, scheme, layout, recipe, tp=2)


def scaled(rank, scheme, recipe, tp):
    """With no attention in between, a scale that is not the whole tensor's shows as an error of several percent."""
    mesh, rows = rank.mesh(cp=rank.size // tp, tp=tp), 128
    contexts, tensors = mesh.get_group("cp"), mesh.get_group("tp")
    parallel = {"set_parallel_mode": True, "sequence_parallel": True, "tp_group": tensors} if tp > 1 else {}
    alone = Model(rank.device, "sbhd", torch.float32)
    layer = Model(rank.device, "sbhd", torch.float32, alone, **parallel).layer
    options = {"disable_stochastic_rounding": True} if "NVFP4" in recipe else {}
    data = torch.randn(2, rank.size * rows, HIDDEN, generator=torch.Generator().manual_seed(1)).to(rank.device)

    def step(mlp, own):
        mlp.zero_grad()
        with without_tf32():
            with te.autocast(recipe=getattr(recipes, recipe)(**options)):
                y, _ = mlp(x := data[0, own].clone().requires_grad_())
            y.backward(data[1, own])
        return {"y": y.detach(), "dx": x.grad, "fc1": mlp.fc1_weight.grad, "fc2": mlp.fc2_weight.grad}

    own = slice(rank.index * rows, (rank.index + 1) * rows)
    step(layer.layernorm_mlp, own)  # so that there are quantizers to replace
    share(layer, rank, scheme, contexts)
    want = step(alone.layer.layernorm_mlp, slice(None))
    with comm.counting() as sent:
        got = step(copy.deepcopy(layer).layernorm_mlp, own)
    for name in ("fc1", "fc2"):
        got[name], want[name] = comm.all_reduce(got[name], contexts).wait(), shard(want[name], got[name], tensors)
    expect_near(rank, got, want | {"y": want["y"][own], "dx": want["dx"][own]}, budgets.elementwise("bfloat16"))
    if scheme != "a2a+p2p":
        amaxes, n = {"Float8CurrentScaling": 4, "NVFP4BlockScaling": 8}.get(recipe, 0), contexts.size()
        assert sent.of(group=contexts).bytes == 2 * 4 * amaxes * (n - 1) // n, sent.calls


@pytest.mark.parametrize("recipe", [RECIPES[1], *(case(name, name, quick=False) for name in RECIPES[2:])])
@pytest.mark.worlds(4)
@pytest.mark.parametrize("scheme, tp", [("p2p", 1), ("a2a+p2p", 1), ("p2p", 2)])
def test_scales_are_those_of_one_process(ranks, scheme, tp, recipe):
    ranks.run(scaled, scheme, recipe, tp)


def skipped(rank, scheme):
    """Ranks with one seed drop the same sequences."""
    alone, model = (Model(rank.device, "thd", torch.float32, drop_path_rate=0.5) for _ in range(2))
    share(model.layer, rank, scheme)
    tokens = held(model.rooms, rank.index, rank.size, scheme)
    for seed in range(3):
        outputs = []
        for one, own in ((model, tokens), (alone, slice(None))):
            torch.manual_seed(seed)
            with torch.no_grad(), without_tf32():
                outputs.append(one.layer(one.x[own], **one.arguments))
        expect_near(rank, {"y": outputs[0]}, {"y": outputs[1][tokens]}, EXACT)


@pytest.mark.worlds(2)
@pytest.mark.parametrize("scheme", ["p2p", "contiguous"])
def test_drop_path(ranks, scheme):
    ranks.run(skipped, scheme)


def stray(rank):
    share((model := Model(rank.device, "sbhd", torch.bfloat16)).layer, rank, "p2p")
    model.step(RECIPES[1] * rank.index, held(model.rooms, rank.index, rank.size, "p2p"))


@pytest.mark.worlds(2)
def test_ranks_with_different_recipes(ranks):
    expect_disagreement(ranks.attempt(stray), "recipe")


def questions(rank):
    """How often ranks use the store in each step, when the number of sequences varies and layers are recomputed."""
    options = {"qkv_format": "thd", "attn_mask_type": "padding_causal", "cp_group": rank.group}
    layers = [te.DotProductAttention(2, 16, layer_number=number, **options) for number in (1, 2, 3)]
    x, ask, counts = torch.zeros(12, 2, 16, device=rank.device, requires_grad=True), Ledger._ask, []

    def counted(*arguments):
        counts[-1] += 1
        return ask(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "_ask", counted)
        for lengths in ([24], [8, 16], [8, 8, 8], [8, 8, 8]):
            counts.append(0)
            starts = totals(lengths, rank.device)
            for layer, training in itertools.product(layers, (False, True)):
                with torch.set_grad_enabled(training):
                    layer(x, x, x, cu_seqlens_q=starts, cu_seqlens_kv=starts)
    return counts[1:]


@pytest.mark.worlds(2)
def test_only_the_first_layer_compares_new_sizes(ranks):
    assert ranks.run(questions) == [[1, 1, 0]] * 2
