"""DDP and FSDP2 give what one process gives, send what docs/data-parallel.md says, and free what they gathered."""

import functools
import io

import pytest

torch = pytest.importorskip("torch")

from torch.distributed.fsdp import MixedPrecisionPolicy  # noqa: E402

import tek.pytorch as te  # noqa: E402
from tek.pytorch import ops  # noqa: E402
from tek.pytorch.optimizers import FusedAdam  # noqa: E402
from tek.pytorch.parallel import comm  # noqa: E402
from tek.pytorch.parallel.data import local  # noqa: E402
from tek.pytorch.tensor.utils import post_all_gather_processing, quantize_master_weights  # noqa: E402
from tek_validation.parity import replicas, sharding  # noqa: E402
from tek_validation.parity.replicas import BLOCK, WIDTH, build, expect_equal, recipe_named, shard, shares_sent  # noqa: E402

RECIPES = [name for name in sharding.BUILT_IN if name != "none"]
#: Bytes an element of a weight's copy, scales included.
QUANTIZED = {"delayed": 1, "current": 1, "block": 1, "mxfp8": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
QUICK = [pytest.param(name, marks=[pytest.mark.full] * (name != "current")) for name in RECIPES]
every_world = pytest.mark.worlds(1, 2, 4)


def adam(model, **options):
    return FusedAdam(model.parameters(), lr=0.02, master_weights=True, **options)


def sharded_linear(rank, recipe, quantized, start="materialized", mesh=None, **options):
    mesh = mesh or rank.mesh(dp=rank.size)
    make = replicas.linear(rank, BLOCK * rank.size, None if start == "materialized" else "meta")
    model = shard(build(make, recipe, quantized), mesh, **options)
    if start == "to_empty":
        model.to_empty(device=rank.device)
    if start != "materialized":
        model.reset_parameters()
    return model


def fsdp(rank, name, quantized, start="materialized", optimizer="adam", reshard=True, recompute=False):
    recipe = recipe_named(name)
    one = build(replicas.linear(rank, BLOCK * rank.size), recipe, quantized)
    many = sharded_linear(rank, recipe, quantized, start, reshard_after_forward=reshard)
    assert type(local(many.weight)) is type(one.weight.detach()), type(local(many.weight))
    assert many.is_fsdp2 and not one.is_fsdp2
    expect_equal(rank, "at the start", replicas.weights(many), replicas.weights(one))
    make = adam if optimizer == "adam" else lambda model: torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    call = (lambda model, x: te.checkpoint(model, x, use_reentrant=False)) if recompute else None
    replicas.train_both(rank, (one, many), (make(one), make(many)), recipe, rank.group, call)
    if optimizer != "adam":  # its shards agree on their scale when they are next gathered
        many.unshard()
        many.reshard()
    expect_equal(rank, "at the end", replicas.weights(many), replicas.weights(one))


@every_world
@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
@pytest.mark.parametrize("name", QUICK)
def test_fsdp(ranks, name, quantized):
    ranks.run(fsdp, name, quantized)


VARIANTS = {
    "meta-to_empty-delayed": ("delayed", True, {"start": "to_empty"}),
    "meta-mxfp8": ("mxfp8", True, {"start": "meta"}),
    "meta-nvfp4": ("nvfp4", True, {"start": "meta"}),
    "meta-plain": ("current", False, {"start": "meta"}),
    "sgd-current": ("current", True, {"optimizer": "sgd"}),
    "sgd-delayed": ("delayed", True, {"optimizer": "sgd"}),
    "kept-mxfp8": ("mxfp8", True, {"reshard": False}),
    "recomputed-mxfp8": ("mxfp8", True, {"recompute": True}),
    "rows-of-128": ("square", True, {}),
    "dequantized": ("dequantized", True, {}),
    "unquantized": ("none", False, {}),
}


@pytest.mark.worlds(2)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.full
def test_fsdp_variants(ranks, variant):
    name, quantized, options = VARIANTS[variant]
    ranks.run(fsdp, name, quantized, **options)


def ddp(rank, name, quantized):
    """Rank 0's weights replace the others', by their values. A weight without a bias is broadcast by itself."""
    recipe, make = recipe_named(name), replicas.linear(rank, 64, bias=name != "current")
    one, own = build(make, recipe, quantized), build(make, recipe, quantized)
    with torch.no_grad():
        one.weight.copy_(one.weight + 0)
        if rank.index:
            own.weight.mul_(0.5)
    many = torch.nn.parallel.DistributedDataParallel(own)
    many.register_comm_hook(None, lambda _, bucket: summed(bucket.buffer()))
    expect_equal(rank, "at the start", replicas.weights(many), replicas.weights(one))
    replicas.train_both(rank, (one, many), (adam(one), adam(many)), recipe, rank.group)
    expect_equal(rank, "at the end", replicas.weights(many), replicas.weights(one))


def summed(x):
    return torch.distributed.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0])


@every_world
@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
@pytest.mark.parametrize("name", QUICK)
def test_ddp(ranks, name, quantized):
    ranks.run(ddp, name, quantized)


def traffic(rank, name, reshard, quantized=True):
    recipe, rows, cols, dtype = recipe_named(name), BLOCK * rank.size, 512, sharding.dtype_on(rank.device)
    make = functools.partial(te.Linear, cols, rows, bias=False, params_dtype=dtype, device=rank.device)
    model = shard(build(make, recipe, quantized), rank.mesh(dp=rank.size), reshard_after_forward=reshard)
    x, optimizer = sharding.randn(16, cols, device=rank.device, seed=rank.index).requires_grad_(), adam(model)
    with shares_sent("all_gather") as gathers, shares_sent("reduce_scatter") as sums, comm.counting() as sent:
        with te.autocast(recipe=recipe):
            y = model(x)
        y.sum().backward()
    each = BLOCK * cols * (QUANTIZED[name] if quantized else dtype.itemsize)
    assert sums == [BLOCK * cols * dtype.itemsize], sums
    assert len(gathers) == 1 + (reshard or name == "mxfp8"), gathers
    assert all(each <= size <= each + 512 for size in gathers), (gathers, each)
    assert len(sent.of("all_amax").calls) == 2 * (name == "delayed"), sent.calls
    with comm.counting() as sent:
        optimizer.step()
    assert sent.bytes == (name in ("delayed", "current", "nvfp4")) * 2 * 4 * (rank.size - 1) // rank.size, sent.calls


@pytest.mark.parametrize("reshard", [True, False], ids=["resharded", "kept"])
@pytest.mark.parametrize("name", QUICK)
def test_bytes_sent(ranks, name, reshard):
    ranks.run(traffic, name, reshard)


@pytest.mark.full
def test_bytes_sent_for_ordinary_weights(ranks):
    ranks.run(traffic, "block", True, quantized=False)


def layer_of(rank, kind, width):
    place = {"params_dtype": sharding.dtype_on(rank.device), "device": rank.device}
    if kind == "transformer":
        return te.TransformerLayer(width, width, 4, hidden_dropout=0.0, attention_dropout=0.0, **place), ()
    if kind == "experts":
        return te.GroupedLinear(2, width, width, **place), ([5, 11],)
    place["dtype"] = place.pop("params_dtype")
    return ops.Sequential(ops.LayerNorm(width, **place), ops.Linear(width, width, **place)), ()


def freed(rank, kind, name, quantized):
    """After the forward pass a layer holds activations of 16 tokens, and nothing as large as its smallest weight."""
    recipe, width = recipe_named(name), 768
    (one, extra), (many, _) = (build(lambda: layer_of(rank, kind, width), recipe, quantized) for _ in range(2))
    shard(many, rank.mesh(dp=rank.size))
    x = sharding.randn(*[4, 1] if kind == "transformer" else [16], width, device=rank.device, seed=0)
    with replicas.saved_for_backward() as saved, te.autocast(recipe=recipe):
        y = many(x.requires_grad_(), *extra)
    assert (held := replicas.bytes_held(saved)) < width * width // 2, held
    with te.autocast(recipe=recipe):
        expected = one(alone := x.detach().requires_grad_(), *extra)
    for output in (y, expected):
        output.backward(x.detach())
    expect_equal(rank, kind, {"y": y}, {"y": expected})
    sharding.expect_close(rank, {"x": x.grad}, {"x": alone.grad}, sharding.budget(rank, recipe, width, True))


@pytest.mark.worlds(2)
@pytest.mark.parametrize(
    "kind, name, quantized",
    [
        ("transformer", "delayed", False),
        ("transformer", "block", True),
        ("experts", "current", True),
        ("experts", "delayed", False),
        ("ops", "mxfp8", True),
        ("ops", "nvfp4", False),
    ],
)
@pytest.mark.full
def test_weights_are_freed_on_reshard(ranks, kind, name, quantized):
    ranks.run(freed, kind, name, quantized)


def without_tokens(rank, name, wrapper):
    recipe = recipe_named(name)
    one = build(replicas.linear(rank, BLOCK * rank.size), recipe, True)
    if wrapper == "fsdp":
        many = sharded_linear(rank, recipe, True)
    else:
        many = torch.nn.parallel.DistributedDataParallel(build(replicas.linear(rank, BLOCK * rank.size), recipe, True))
        many.register_comm_hook(None, lambda _, bucket: summed(bucket.buffer()))
        one.weight.detach().copy_(one.weight.detach() + 0)
    x, grad = replicas.batch(rank, WIDTH, BLOCK * rank.size, 0)
    own = slice(rank.index * BLOCK, (rank.index + 1) * BLOCK * (rank.index > 0))
    found, expected = (
        sharding.step(many, recipe, x[own], grad[own]),
        sharding.step(one, recipe, x[BLOCK:], grad[BLOCK:]),
    )
    found, expected = (
        {replicas.unwrapped(k): replicas.whole(x) for k, x in each.items()} for each in (found, expected)
    )
    for key in ("x", "y"):
        expected[key] = expected[key][(rank.index - 1) * BLOCK :][: len(found[key])]
    sharding.expect_close(rank, found, expected, sharding.budget(rank, recipe, len(x)), True)


@pytest.mark.parametrize("name, wrapper", [("delayed", "fsdp"), ("nvfp4", "fsdp"), ("current", "ddp")])
def test_a_rank_with_no_tokens(ranks, name, wrapper):
    ranks.run(without_tokens, name, wrapper)


def unaligned(rank, rows, name):
    recipe, make = recipe_named(name), replicas.linear(rank, rows)
    one = build(make, recipe, True)
    with pytest.warns(UserWarning, match="is sharded and gathered unquantized"):
        many = shard(build(make, recipe, True), rank.mesh(dp=rank.size))
    data = replicas.batch(rank, WIDTH, rows, 0)
    found, expected = replicas.step(many, recipe, data, rank.group), replicas.step(one, recipe, data)
    sharding.expect_close(rank, found, expected, sharding.recipe_error(recipe))


@pytest.mark.parametrize("rows, name", [(160, "block"), (67, "current"), (48, "mxfp8")])
@pytest.mark.full
def test_shards_that_would_cut_a_block(ranks, rows, name):
    ranks.run(unaligned, rows, name)


@pytest.mark.worlds(2)
def test_fewer_rows_than_ranks(ranks):
    """As a reward model's head has."""
    ranks.run(unaligned, 1, "current")


def initial_values(rank):
    with te.quantized_model_init(recipe=recipe_named("current"), preserve_high_precision_init_val=True):
        model = shard(replicas.linear(rank, 64, "meta")(), rank.mesh(dp=rank.size))
    model.reset_parameters()
    drawn = sharding.share(replicas.linear(rank, 64)().weight.detach().cpu(), 0, rank.group)
    assert torch.equal(local(model.weight).get_high_precision_init_val(), drawn)
    model.weight.clear_high_precision_init_val()
    assert local(model.weight).get_high_precision_init_val() is None


@pytest.mark.worlds(2)
@pytest.mark.full
def test_a_shard_keeps_its_initial_values(ranks):
    ranks.run(initial_values)


def scaled_moments(rank):
    """Each shard has a scale of its own, so the moments differ from one process's by FP8's rounding."""
    recipe, options = recipe_named("current"), {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16}
    models = build(replicas.linear(rank, BLOCK * rank.size), recipe, True), sharded_linear(rank, recipe, True)
    data, states = replicas.batch(rank, WIDTH, BLOCK * rank.size, 0), []
    for model, group in zip(models, (None, rank.group), strict=True):
        replicas.step(model, recipe, data, group)
        (optimizer := adam(model, **options)).step()
        optimizer.load_state_dict(optimizer.state_dict())
        states.append({name: replicas.whole(x) for name, x in optimizer.state_dict()["state"][0].items()})
    sharding.expect_close(rank, states[1], states[0], sharding.recipe_error(recipe))


@pytest.mark.worlds(2)
@pytest.mark.full
def test_moments_in_fp8_and_fp16(ranks):
    ranks.run(scaled_moments)


def transformer(rank, name):
    """As a trainer does it: on the meta device, each layer by itself, and with the gradients' norm clipped."""
    recipe, width, mesh = recipe_named(name), BLOCK * rank.size, rank.mesh(dp=rank.size)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True}

    def make(device):
        place = {"params_dtype": sharding.dtype_on(rank.device), "device": device}
        return torch.nn.Sequential(*(te.TransformerLayer(width, width, 4, **options, **place) for _ in range(2)))

    one, many = (build(functools.partial(make, device), recipe, True) for device in (rank.device, "meta"))
    for module in (*many, many):
        shard(module, mesh)
    for model in (one, many):
        torch.manual_seed(1)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
    expect_equal(rank, "at the start", replicas.weights(many), replicas.weights(one))
    x, losses = sharding.randn(16, 1, width, device=rank.device, seed=0), []
    for model in (one, many):
        optimizer = FusedAdam(model.parameters(), lr=1e-3, master_weights=True)
        for _ in range(3):
            with te.autocast(recipe=recipe):
                losses.append(model(x).float().square().mean())
            (losses[-1] / (rank.size if model is many else 1)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e3)
            optimizer.step()
            optimizer.zero_grad()
    expected, found = torch.stack(losses).detach().view(2, 3)
    assert found[0] == expected[0] and found[2] < found[0], (found, expected)
    sharding.expect_close(rank, {"fall": found.diff()}, {"fall": expected.diff()}, sharding.recipe_error(recipe))


@pytest.mark.worlds(2)
@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
@pytest.mark.full
def test_a_transformer_trains(ranks, name):
    ranks.run(transformer, name)


def hybrid_sharding(rank, name):
    """Two replicas of two shards."""
    recipe, mesh = recipe_named(name), rank.mesh(replica=2, dp=2)
    one, many = build(replicas.linear(rank, BLOCK * 4), recipe, True), sharded_linear(rank, recipe, True, mesh=mesh)
    optimizers = adam(one), adam(many)
    for index in range(2):
        data = replicas.batch(rank, WIDTH, BLOCK * 4, index)
        found, expected = replicas.step(many, recipe, data, rank.group), replicas.step(one, recipe, data)
        sharding.expect_close(rank, found, expected, sharding.budget(rank, recipe, BLOCK * 4), True)
        replicas.give_gradients(many, expected, mesh.get_group("dp"))
        for optimizer in optimizers:
            optimizer.step()
    expect_equal(rank, "at the end", replicas.weights(many), replicas.weights(one))


@pytest.mark.worlds(4)
@pytest.mark.parametrize("name", ["delayed", "current"])
@pytest.mark.full
def test_replicas_of_shards(ranks, name):
    ranks.run(hybrid_sharding, name)


def mixed_precision(rank):
    recipe, make = recipe_named("block"), functools.partial(te.Linear, WIDTH, BLOCK * rank.size, device=rank.device)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    many = shard(build(make, recipe, True), rank.mesh(dp=rank.size), mp_policy=policy)
    data = [x.bfloat16() for x in replicas.batch(rank, WIDTH, BLOCK * rank.size, 0)]
    expected = replicas.step(build(make, recipe, True).bfloat16(), recipe, data)
    found = replicas.step(many, recipe, data, rank.group)
    assert (found["y"].dtype, found["weight"].dtype) == (torch.bfloat16, torch.float32)
    sharding.expect_close(rank, found, expected, 2**-7)  # each side rounds a sum to BF16


@pytest.mark.worlds(2)
def test_mixed_precision_policy(ranks):
    ranks.run(mixed_precision)


def with_tensor_parallel(rank, name, mode, quantized):
    recipe, mesh, dtype = recipe_named(name), rank.mesh(dp=2, tp=2), sharding.dtype_on(rank.device)
    tp, dp, sizes = mesh.get_group("tp"), mesh.get_group("dp"), (2 * BLOCK, 4 * BLOCK)
    make = functools.partial(te.Linear, *sizes, params_dtype=dtype, device=rank.device)
    divided = functools.partial(make, parallel_mode=mode, tp_group=tp)
    dims = (None, 1) if mode == "column" else (1, None)
    part = build(divided, recipe, quantized)
    if quantized and name in ("current", "nvfp4"):
        part.weight._quantizer.with_amax_reduction, part.weight._quantizer.amax_reduction_group = True, tp
    pair = sharding.Pair(build(make, recipe, False), part, tp, dims)
    data = replicas.batch(rank, *sizes, 0)
    for x in data:  # so that each tensor-parallel part has one amax on both data-parallel ranks
        x[:, x.shape[1] // 2] = x[:, 0]
    own = [sharding.share(x, dim, tp) for x, dim in zip(data, dims, strict=True)]
    expected = {replicas.unwrapped(key): x for key, x in pair.expected(recipe, *data).items()}
    found = replicas.step(shard(part, mesh["dp"]), recipe, own, dp)
    sharding.expect_close(rank, found, expected, sharding.budget(rank, recipe, 4 * BLOCK), True)
    if quantized and name != "delayed":  # a write to the shards, which the next gather casts with the whole's amax
        values, stored = pair.whole.weight.detach() * 1.3, build(make, recipe, True).weight.detach()
        local(part.weight).detach().copy_(sharding.share(sharding.share(values, int(mode == "row"), tp), 0, dp))
        torch.save(part.state_dict(), io.BytesIO())
        part.unshard()
        wanted = sharding.share(stored.copy_(values).dequantize(), int(mode == "row"), tp)
        expect_equal(rank, "written", {"weight": part.weight.dequantize()}, {"weight": wanted})


@pytest.mark.worlds(4)
@pytest.mark.parametrize("mode, quantized", [("column", False), ("row", False), ("column", True), ("row", True)])
@pytest.mark.parametrize("name", QUICK)
def test_fsdp_with_tensor_parallelism(ranks, name, mode, quantized):
    ranks.run(with_tensor_parallel, name, mode, quantized)


def separate_scales(rank):
    recipe = recipe_named("delayed")
    model, recipe.reduce_amax = sharded_linear(rank, recipe, True), False
    with pytest.raises(ValueError, match="reduce_amax is False"), te.autocast(recipe=recipe):
        model(replicas.batch(rank, WIDTH, WIDTH, 0)[0])


def other_recipes(rank):
    for name in ("block", "mxfp8"):  # that all have agreed on each before must not matter
        sharded_linear(rank, recipe_named(name), True).unshard()
    model = sharded_linear(rank, recipe_named("block" if rank.index else "mxfp8"), True)
    model.unshard()


@pytest.mark.worlds(2)
@pytest.mark.full
def test_shards_that_cannot_agree_are_refused(ranks):
    ranks.run(separate_scales)
    for outcome in ranks.attempt(other_recipes):
        assert "Ranks disagree" in outcome.error, outcome


def late_gradient(rank, quantized):
    recipe, place = recipe_named("current"), {"params_dtype": sharding.dtype_on(rank.device), "device": rank.device}
    make = functools.partial(te.Linear, WIDTH, WIDTH, delay_wgrad_compute=True, **place)
    model = shard(build(make, recipe, quantized), rank.mesh(dp=rank.size))
    sharding.step(model, recipe, *replicas.batch(rank, WIDTH, WIDTH, 0))
    with pytest.raises(RuntimeError, match="FSDP has resharded the weight"):
        model.backward_dw()


@pytest.mark.worlds(2)
@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
@pytest.mark.full
def test_a_gradient_that_comes_after_resharding_is_refused(ranks, quantized):
    ranks.run(late_gradient, quantized)


def master_slices(rank, name, apart):
    """As Megatron's distributed optimizer: slices begin anywhere, and a rank may have none of a weight."""
    recipe, make = recipe_named(name), replicas.linear(rank, 272)
    one, many = ([build(make, recipe, True).weight for _ in range(2)] for _ in range(2))
    masters = [sharding.randn(272, WIDTH, device=rank.device, seed=seed).float().view(-1) for seed in range(2)]
    cuts = [[0, *range(1002, 1002 * rank.size, 1002), 272 * WIDTH], [0, *[272 * WIDTH] * rank.size]]
    spans = [slice(*each[rank.index : rank.index + 2]) for each in cuts]
    own = [master[span] if span.start < span.stop else None for master, span in zip(masters, spans, strict=True)]
    raw, per_byte = [weight._first_data().view(-1) for weight in many], 1 + (name == "nvfp4")
    held = [data[span.start // per_byte : span.stop // per_byte] for data, span in zip(raw, spans, strict=True)]
    targets = [torch.empty_like(part) for part in held] if apart else None
    with comm.counting() as sent:
        quantize_master_weights(many, own, [span.start for span in spans], rank.group, targets)
    assert len(sent.calls) == 1
    for data, part, source in zip(raw, held, targets or [part.clone() for part in held], strict=True):
        data.zero_()
        part.copy_(source)
        data.copy_(comm.all_reduce(data.int(), rank.group).wait())
    post_all_gather_processing(many)
    for weight, expected, master in zip(many, one, masters, strict=True):
        expected.quantize_(master.view(272, WIDTH).to(expected.dtype))
        expect_equal(rank, "bytes", weight._arrays("row"), expected._arrays("row"))
        if name == "delayed":
            expect_equal(rank, "state", {"amax": weight._quantizer.amax}, {"amax": expected._quantizer.amax})


@pytest.mark.parametrize("name, apart", [*((name, False) for name in RECIPES), ("block", True)])
@pytest.mark.full
def test_master_weights_in_slices(ranks, name, apart):
    ranks.run(master_slices, name, apart)


def first_fsdp(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    recipe, make = recipe_named("delayed"), replicas.linear(rank, 64)
    one, own = build(make, recipe, False), build(make, recipe, False)
    with pytest.raises(TypeError, match="fsdp_root is a Linear"):
        te.distributed.prepare_te_modules_for_fsdp(own)
    many = FullyShardedDataParallel(own, device_id=rank.device)
    te.distributed.prepare_te_modules_for_fsdp(many)
    assert own.fsdp_group is many.process_group and not own.is_fsdp2
    for index in range(2):
        data = replicas.batch(rank, WIDTH, 64, index)
        expected = replicas.step(one, recipe, data)
        found = sharding.step(many, recipe, *(sharding.share(x, 0, rank.group) for x in data))
        found = {key: comm.all_gather(found[key], rank.group).wait() for key in ("x", "y")}
        sharding.expect_close(rank, found, {key: expected[key] for key in found}, sharding.budget(rank, recipe, 64))


@pytest.mark.worlds(1, 2)
@pytest.mark.full
def test_the_first_fsdp(ranks):
    ranks.run(first_fsdp)
