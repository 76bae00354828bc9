"""FusedAdam and FusedSGD, against torch's optimizers and against themselves."""

import copy
import inspect
import io
import math

import pytest
import torch
from torch.nn import Parameter

import tek.pytorch as te
from tek.pytorch.optimizers import FusedAdam, FusedSGD
from tek.pytorch.tests.support import assert_same, batch, delayed, make_layer, randn

FP32, BF16, FP16, FP8 = torch.float32, torch.bfloat16, torch.float16, torch.uint8
SHAPES = (37, 33), (), (0,), (5,)
MASTERS = {"master_weights": True}
STORAGES = {
    "masters": MASTERS,
    "remainders": MASTERS | {"store_param_remainders": True},
    "bfloat16": MASTERS | {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "scaled": MASTERS | {"master_weight_dtype": FP16, "exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP16},
    "capturable": MASTERS | {"capturable": True},
}
# GradScaler means to stop passing itself, and then sets attributes, which work too.
pytestmark = pytest.mark.filterwarnings("ignore:GradScaler is going to stop:FutureWarning")


def parameters(device, dtype=FP32):
    """The same values, which BF16 holds, in every type."""
    return [Parameter(randn(shape, device=device, seed=i).to(dtype)) for i, shape in enumerate(SHAPES)]


def give_gradients(params, step, gain=1.0):
    for index, p in enumerate(params):
        p.grad = (randn(p.shape, device=p.device, seed=100 * step + index + 10) * gain).to(p.dtype)


def train(optimizer, steps):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        give_gradients(params, step)
        optimizer.step()
    return params


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="cpu")


def assert_near(got, want, tolerance=2e-6):
    torch.testing.assert_close([x.float() for x in got], list(want), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.Adam])
def test_adam_follows_torch_through_groups_and_a_schedule(device, theirs, capturable):
    def trained(make, **options):
        first, *rest = parameters(device)
        optimizer = make([{"params": [first], "lr": 0.1}, {"params": rest}], 0.01, weight_decay=0.2, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(4):
            train(optimizer, [step])
            schedule.step()
        return first, *rest

    assert_near(trained(FusedAdam, adam_w_mode=theirs is torch.optim.AdamW, capturable=capturable), trained(theirs))


def test_without_bias_correction_the_first_step_is_longer(device):
    (p,) = params = [Parameter(torch.zeros(3, device=device))]
    p.grad = torch.full_like(p, 5.0)
    FusedAdam(params, 1.0, (0.5, 0.99), bias_correction=False).step()
    assert_near([p], [torch.full_like(p, -0.5 / math.sqrt(0.01))])


def test_masters_and_remainders_hold_the_fp32_weights(device):
    want = train(FusedAdam(parameters(device), 1e-4), range(3))
    whole, split = (FusedAdam(parameters(device, BF16), 1e-4, **STORAGES[name]) for name in ("masters", "remainders"))
    for x, p, q in zip(want, train(whole, range(3)), train(split, range(3)), strict=True):
        assert_same((whole.state[p]["master_param"], p), (x, x.to(BF16)))
        assert (remainder := split.get_unscaled_state(q, "master_param")).dtype is torch.int16
        assert_same((q.detach().float().view(torch.int32) + remainder.int()).view(FP32), x)


@pytest.mark.parametrize("dtype, roundoff", [(BF16, 2**-8), (FP16, 2**-11), (FP8, 2**-4)])
@pytest.mark.parametrize("gain", [1.0, 1e-9])
def test_moments_are_rounded_once_at_any_magnitude(device, dtype, roundoff, gain):
    exact, narrow = (FusedAdam(parameters(device), exp_avg_dtype=x, exp_avg_sq_dtype=x) for x in (FP32, dtype))
    for optimizer in (exact, narrow):
        give_gradients(optimizer.param_groups[0]["params"], 0, gain)
        optimizer.step()
    for name in ("exp_avg", "exp_avg_sq"):
        got, want = (optimizer.state_dict()["state"][0][name] for optimizer in (narrow, exact))
        assert 0 < (got - want).double().norm() <= roundoff * want.double().norm()
        state = narrow.state[narrow.param_groups[0]["params"][0]][name]
        assert getattr(state, "_data", state).dtype is dtype


@pytest.mark.parametrize("storage", STORAGES)
def test_a_resumed_or_copied_run_continues_bit_for_bit(device, storage):
    optimizer = FusedAdam(parameters(device, BF16), 1e-2, weight_decay=0.1, **STORAGES[storage])
    resumed = FusedAdam(copy.deepcopy(train(optimizer, range(3))), 7.0, **STORAGES[storage])
    resumed.load_state_dict(saved(optimizer))
    others = resumed, copy.deepcopy(optimizer)
    want = train(optimizer, range(3, 5)), saved(optimizer)["state"]
    for other in others:
        assert_same((train(other, range(3, 5)), saved(other)["state"]), want)


def test_state_moves_between_torch_and_every_form(device):
    params = train(theirs := torch.optim.AdamW(parameters(device)), range(2))
    (capturable := FusedAdam(copy.deepcopy(params), capturable=True)).load_state_dict(saved(theirs))
    (plain := FusedAdam(copy.deepcopy(params))).load_state_dict(saved(capturable))
    assert plain.param_groups[0]["step"] == 2 and isinstance(plain.param_groups[0]["lr"], float)
    for optimizer in (theirs, capturable, plain):
        assert_near(train(optimizer, [2]), params)


@pytest.mark.claim("te-2.19", 3318)
@pytest.mark.parametrize("capturable", [False, True])
def test_empty_groups_count_the_steps(device, capturable):
    optimizer = FusedAdam([{"params": []}, {"params": parameters(device)}, {"params": []}], capturable=capturable)
    train(optimizer, range(3))
    assert [int(group["step"]) for group in saved(optimizer)["param_groups"]] == [3, 3, 3]


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_gradient_scaler_skips_overflows(device, capturable, unscale_first):
    optimizer = FusedAdam(params := parameters(device), 0.1, capturable=capturable)
    (scaler := torch.amp.GradScaler(device.type, init_scale=64.0)).scale(torch.ones((), device=device))
    for step, gain in ((0, 64.0), (9, math.inf), (1, 32.0)):
        give_gradients(params, step, gain)
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    train(want := FusedAdam(parameters(device), 0.1), range(2))
    assert_same((params, saved(optimizer)["state"]), (want.param_groups[0]["params"], saved(want)["state"]))
    assert int(optimizer.param_groups[0]["step"]) == 2


def test_decoupled_gradients_may_have_another_type(device):
    want = train(FusedAdam(parameters(device), 0.1), [0])
    optimizer = FusedAdam(params := parameters(device, BF16), 0.1, use_decoupled_grad=True, **MASTERS)
    for p, source in zip(params, want, strict=True):
        p.decoupled_grad, p.grad = source.grad, torch.ones_like(p)
    optimizer.step()
    assert_same([optimizer.state[p]["master_param"] for p in params], want)
    optimizer.zero_grad(set_to_none=False)
    assert not params[0].decoupled_grad.any() and params[0].grad.all()
    optimizer.zero_grad()
    assert params[0].decoupled_grad is None


def test_quantized_parameters_are_cast_from_their_masters(device, recipe):
    with te.quantized_model_init(recipe=recipe):
        layer = make_layer(device)
    (x, grad), weight = batch(device), layer.weight
    plain = Parameter(weight.detach().float())
    optimizer, theirs = FusedAdam(layer.parameters(), 1e-2, **MASTERS), FusedAdam([plain], 1e-2)
    for _ in range(2):
        optimizer.zero_grad()
        with te.autocast(recipe=recipe):
            y = layer(x)
        y.backward(grad)
        plain.grad = weight.grad.float()
        optimizer.step()
        theirs.step()
        assert_same(optimizer.state[weight]["master_param"], plain)
        assert_same(weight.float(), weight.detach().clone().quantize_(plain.detach()).float())
    if not recipe.delayed():
        with pytest.raises(RuntimeError, match="master_weights is False"):
            FusedAdam([weight]).step()


@pytest.mark.parametrize("make", [FusedAdam, FusedSGD])
def test_a_delayed_weight_without_a_master_is_stepped_from_its_values(device, make):
    with te.quantized_model_init(recipe=delayed()):
        weight = make_layer(device).weight
    plain, before = Parameter(weight.detach().float()), weight.detach().clone()
    for p in (weight, plain):
        train(make([p], 0.25), [0])
    assert_same(weight.float(), before.quantize_(plain.detach()).float())


@pytest.mark.parametrize("make", [FusedAdam, lambda params: FusedSGD(params, 0.1, 0.9)])
def test_views_and_mixed_types_change_nothing(device, make):
    def values(dtype, seed):
        return randn(64 * 33 + 1, device=device, seed=seed).to(dtype)

    views = [values(FP32, 0)[1:], values(BF16, 1)[1:], values(FP32, 2)[1:].view(64, 33).T, values(FP32, 3)[::2]]
    alone = [train(make([Parameter(view.clone().contiguous())]), [0])[0] for view in views]
    optimizer = make(params := [Parameter(view) for view in views])
    for p, other in zip(params, alone, strict=True):
        p.grad = other.grad
    optimizer.step()
    assert_same(params, alone)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_nan_reaches_the_parameter(device, storage):
    optimizer = FusedAdam(params := parameters(device, BF16), **STORAGES[storage])
    give_gradients(params, 0)
    params[0].grad[3, 4] = math.nan
    optimizer.step()
    assert params[0][3, 4].isnan() and params[-1].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}, {"momentum": 0.8, "nesterov": True}],
    ids=["plain", "dampened", "nesterov"],
)
def test_sgd_follows_torch_when_a_gradient_comes_late_and_after_a_resume(device, options):
    def trained(make):
        optimizer = make(params := parameters(device), 0.1, **options)
        give_gradients(params[:-1], 0)
        optimizer.step()
        train(optimizer, [1])
        (resumed := make(params, 5.0)).load_state_dict(saved(optimizer))
        return train(resumed, [2, 3])

    assert_near(trained(FusedSGD), trained(torch.optim.SGD))


def test_sgd_may_decay_after_the_momentum(device):
    (p,) = params = [Parameter(torch.full((3,), 8.0, device=device))]
    p.grad = torch.ones_like(p)
    (optimizer := FusedSGD(params, 0.5, 0.5, weight_decay=0.25, wd_after_momentum=True)).step()
    assert_same((p, optimizer.get_momentums(params)), (torch.full_like(p, 6.5), ([p.grad], False)))


def test_a_closure_has_gradients_and_gives_the_loss(device):
    (p,) = params = [Parameter(torch.ones(2, device=device))]

    def closure():
        (loss := p.square().sum()).backward()
        return loss

    assert FusedSGD(params, 0.25).step(closure) == 2 and p.tolist() == [0.5, 0.5]
    assert list(inspect.signature(FusedAdam(params).step).parameters) == ["closure", "grad_scaler"]


@pytest.mark.parametrize(
    "make, options, message",
    [
        (FusedAdam, {"amsgrad": True}, "amsgrad is True"),
        (FusedAdam, {"exp_avg_dtype": torch.float64}, "exp_avg_dtype is torch.float64"),
        (FusedAdam, {"master_weight_dtype": FP8}, "master_weight_dtype is torch.uint8"),
        (FusedAdam, {"betas": (0.9, 1.0)}, "betas is"),
        (FusedAdam, {"eps": math.nan}, "eps is nan"),
        (FusedSGD, {"lr": -1}, "lr is -1"),
        (FusedSGD, {"lr": 1, "nesterov": True}, "nesterov is True"),
        (FusedSGD, {}, "lr"),
    ],
)
def test_bad_options_are_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(parameters("cpu"), **options)


def test_a_refused_step_or_load_changes_nothing(device):
    first, *rest = parameters(device)
    optimizer = FusedAdam([{"params": rest}, {"params": [first]}])
    before, state = copy.deepcopy(train(optimizer, [0])), saved(optimizer)
    first.grad = first.grad.to_sparse()
    with pytest.raises(TypeError, match=r"grad\[0\] is torch.sparse_coo"):
        optimizer.step()
    broken = copy.deepcopy(state)
    broken["state"][0]["exp_avg"] += 1
    broken["state"][3]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 3 has shape \(2,\)"):
        optimizer.load_state_dict(broken)
    assert_same(([*rest, first], saved(optimizer)["state"]), (before, state["state"]))
    assert saved(optimizer)["param_groups"] == state["param_groups"]


@pytest.mark.gpu
@pytest.mark.claim("te-2.13", 2632)
@pytest.mark.parametrize("storage", ["masters", "bfloat16", "scaled"])
def test_a_captured_step_follows_the_rate_and_a_loaded_state(device, storage):
    eager, graphed = (FusedAdam(parameters(device, BF16), capturable=True, **STORAGES[storage]) for _ in range(2))
    params, start = train(graphed, [0]), saved(graphed)
    for p in params:
        p.grad = p.grad.clone()  # so that the capture meets new addresses
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    want = train(eager, [0])
    for step in range(1, 4):
        for optimizer in (eager, graphed):
            if step == 2:
                optimizer.load_state_dict(start)
            optimizer.param_groups[0]["lr"].fill_(0.1 / step)
        for p, source in zip(params, train(eager, [step]), strict=True):
            p.grad.copy_(source.grad)
        graph.replay()
    assert_same((params, saved(graphed)["state"]), (want, saved(eager)["state"]))


@pytest.mark.gpu
@pytest.mark.claim("te-2.13", 2632)
@pytest.mark.parametrize("storage", ["bfloat16", "scaled"])
def test_a_step_makes_no_wide_copy_of_narrow_state(device, storage):
    optimizer = FusedAdam([p := Parameter(torch.ones(2**20, dtype=BF16, device=device))], **STORAGES[storage])
    train(optimizer, [0])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - held < p.numel() / 100


@pytest.mark.gpu
def test_a_step_of_many_tensors_is_one_launch_and_waits_for_nothing(device, monkeypatch):
    from tek.pytorch.cuda import driver

    optimizer, launches = FusedAdam(params := [Parameter(torch.ones(3, device=device)) for _ in range(1500)]), []
    give_gradients(params, 0)
    launch = driver.Kernel.launch
    monkeypatch.setattr(driver.Kernel, "launch", lambda *args: launches.append(launch(*args)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(launches) == 1
    assert_near([torch.stack(params)], [1 - 1e-3 * torch.stack([p.grad for p in params]).sign()])
