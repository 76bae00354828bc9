"""What frameworks build on: the base classes, their hooks, and the smaller methods of TE's interface."""

import contextlib
import copy
import types
import warnings

import pytest
import torch

import tek
import tek.pytorch as te
from tek.common.recipe import CustomRecipe, Float8CurrentScaling, MXFP8BlockScaling
from tek.pytorch.cpp_extensions import gemm, general_gemm
from tek.pytorch.module.base import TransformerEngineBaseModule, get_dummy_wgrad
from tek.pytorch.module.subclassing import ParameterInit
from tek.pytorch.optimizers import FusedAdam, MultiTensorApply, multi_tensor_scale
from tek.pytorch.quantization import FP8GlobalStateManager
from tek.pytorch.tests.support import WIDTH, assert_near, assert_same, batch, delayed, make_layer, randn, step
from tek.pytorch.triton import mhc

BF16 = torch.bfloat16


class Product(torch.autograd.Function):
    """A linear layer as TE's users write one."""

    @staticmethod
    def forward(ctx, x, weight, bias, module):
        ctx.fp8, ctx.use_bias, ctx.sequence_parallel = module.fp8, True, False
        for_x, for_weight, _ = module.quantizers["scaling_fwd"]
        ctx.operands, ctx.quantizer = (for_x(x), for_weight(weight)), module.quantizers["scaling_bwd"][0]
        return general_gemm(ctx.operands[1], ctx.operands[0], BF16, bias=bias)[0]

    @staticmethod
    def backward(ctx, grad):
        grad, for_bias = TransformerEngineBaseModule.grad_output_preprocess(ctx, grad, False, ctx.quantizer)
        assert isinstance(grad, te.QuantizedTensorStorage)
        x, weight = ctx.operands
        products = general_gemm(weight, grad, BF16, layout="NN"), general_gemm(x, grad, BF16, layout="NT")
        return products[0][0], products[1][0], for_bias, None


class Own(TransformerEngineBaseModule):
    def __init__(self, device, **keywords):
        super().__init__()
        self.register_parameter("weight", torch.nn.Parameter(torch.empty(WIDTH, WIDTH, dtype=BF16, device=device)))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(WIDTH, dtype=BF16, device=device)), **keywords)

    def forward(self, x):
        with self.prepare_forward_ctx(x) as x:
            return Product.apply(x, self.weight, self.bias, self)


def test_a_subclass_with_its_own_passes_gives_what_linear_does(device):
    own, layer, recipe = Own(device), make_layer(device), Float8CurrentScaling()
    own.load_state_dict(layer.state_dict())
    found, wanted = (step(model, recipe, *batch(device)) for model in (own, layer))
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=2**-7)  # BF16 sums, and cuBLASLt's faster accumulation
    assert_near(found, {name: x.double() for name, x in wanted.items()}, recipe)


def test_an_unquantized_gradient_is_only_made_a_matrix(device):
    grad, ctx = randn(4, 2, WIDTH, device=device).transpose(0, 1), types.SimpleNamespace(fp8=False, use_bias=True)
    matrix, for_bias = Own.grad_output_preprocess(ctx, grad, False, None)
    assert for_bias is None and matrix.is_contiguous() and torch.equal(matrix, grad.flatten(0, 1))


@pytest.mark.parametrize("place", ["device", "meta"])
def test_parameters_start_as_they_were_registered(device, place):
    forks = []
    tracker = types.SimpleNamespace(fork=lambda: contextlib.nullcontext(forks.append(None)))
    own = Own(
        device if place == "device" else place, init_fn=torch.nn.init.ones_, get_rng_state_tracker=lambda: tracker
    )
    own.reset_parameters(defer_init=True)
    assert not forks
    own.reset_parameters()
    assert len(forks) == 1 and own.bias.device == device and bool((own.bias == 1).all())
    assert own.weight.float().std().item() == pytest.approx(0.023, rel=0.1)


def test_a_parameter_that_is_added_to_a_linear_layer_starts_as_it_was_registered(device):
    layer = make_layer(device)
    layer.register_parameter("gain", torch.nn.Parameter(torch.zeros(4, device=device)), init_fn=torch.nn.init.ones_)
    layer.reset_parameters()
    assert layer.gain.tolist() == [1] * 4 and not layer.bias.any()
    for keywords in ({"init": None}, {"init_fn": 3}):
        with pytest.raises(TypeError, match="init.*; accepted"):
            layer.register_parameter("other", torch.nn.Parameter(torch.zeros(1)), **keywords)
    assert not hasattr(layer, "other")


def test_a_subclass_that_named_no_initializer_keeps_its_values(device):
    own, late = Own(device), Own("meta")
    own.bias.data.fill_(1)
    with pytest.warns(UserWarning, match="Own keeps its values.*init_fn"):
        own.reset_parameters()
    late.reset_parameters()
    assert bool((own.bias == 1).all()) and late.weight.float().std().item() == pytest.approx(0.023, rel=0.1)


def test_modules_do_not_share_their_initializers(device):
    first, state = make_layer(device), make_layer(device).__getstate__()
    del state["param_init_meta"]  # as older pickles are
    (loaded := te.Linear.__new__(te.Linear)).__setstate__(state)
    first.param_init_meta["weight"] = loaded.param_init_meta["bias"] = ParameterInit(torch.nn.init.ones_)
    assert len(first.param_init_meta) == len(loaded.param_init_meta) == 1
    assert not te.Linear(4, 4, init_method=torch.nn.init.zeros_, device=device).weight.any()


def test_the_hooks_of_a_subclass_run_only_if_it_delays(device):
    own, calls = Own(device), []
    own.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(None))
    own.backward_dw()
    own.module_setattr("need_backward_dw", lambda: True)
    own.backward_dw()
    assert len(calls) == 1 and not Own(device)._wgrad_hooks


def test_state_is_made_ahead_of_the_first_call(device):
    own = Own(device)
    own.set_meta_tensor(True, delayed())
    shapes = [own.fp8_meta[FP8GlobalStateManager.get_meta_tensor_key(fwd)].amax_history.shape for fwd in (True, False)]
    assert shapes == [(4, 3), (4, 2)] and FP8GlobalStateManager.get_buffer_info() == "buffer_index_and_autocast_key"


def test_only_a_divided_module_asks_for_one_connection(device, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    with pytest.warns(UserWarning, match="CUDA_DEVICE_MAX_CONNECTIONS=1"):
        make_layer(device, parallel_mode="column", tp_size=2).set_nccl_overlap_warning_if_tp()
    with warnings.catch_warnings(action="error"):
        make_layer(device).set_nccl_overlap_warning_if_tp()


def test_a_graphs_flag_keeps_its_memory(monkeypatch):
    monkeypatch.setattr(FP8GlobalStateManager.quantization_state, "skip_fp8_weight_update_tensor", None)
    FP8GlobalStateManager.set_skip_fp8_weight_update_tensor(True)
    flag = FP8GlobalStateManager.get_skip_fp8_weight_update_tensor()
    assert flag.item() == 1
    FP8GlobalStateManager.set_skip_fp8_weight_update_tensor(False)
    assert flag.item() == 0


def test_scratch_memory_is_shared_until_it_is_cleared(device):
    first = gemm.get_cublas_workspace(device, False, False)
    assert first is gemm.get_cublas_workspace(device, False, False)
    assert first.nbytes == gemm.get_cublas_workspace_size_bytes()
    gemm.get_cublas_workspace.cache_clear()
    assert first is not gemm.get_cublas_workspace(device, False, False)
    gemm.get_cublas_workspace.cache_clear()
    dummy = get_dummy_wgrad([3, 5], BF16).fill_(1)
    assert get_dummy_wgrad([3, 5], BF16, zero=True).data_ptr() == dummy.data_ptr() and not dummy.any()


COPIES = {
    "deepcopy": copy.deepcopy,
    "to_empty": lambda module: module.to_empty(device="meta"),
    "assign": lambda module: (module.load_state_dict(module.state_dict(), assign=True), module)[1],
}


@pytest.mark.parametrize("how", COPIES)
def test_a_sink_keeps_its_partition_marks(device, how):
    module = COPIES[how](te.MultiheadAttention(WIDTH, 2, softmax_type="learnable", device=device))
    marks = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
    assert vars(module.core_attention.softmax_offset) == marks


def test_the_marks_of_experts_are_set_again(device):
    experts = te.GroupedLinear(2, WIDTH, WIDTH, bias=False, parallel_mode="row", tp_size=2, device=device)
    vars(experts.weight1).clear()
    experts.set_tensor_parallel_attributes()
    assert experts.weight1.tensor_model_parallel and experts.weight1.partition_dim == 1


def test_attention_says_which_formats_it_would_take():
    attention, answers = te.DotProductAttention(2, 32), []
    for recipe in (Float8CurrentScaling(), Float8CurrentScaling(fp8_dpa=True), MXFP8BlockScaling(fp8_dpa=True)):
        with te.autocast(recipe=recipe):
            answers.append((recipe.float8_current_scaling(), *attention.get_qkv_quantization_capabilities()))
    assert answers == [(True, False, False), (True, True, False), (False, False, True)]


def test_a_norm_is_reset_by_its_old_method(device):
    norm = te.RMSNorm(WIDTH, device=device)
    norm.weight.data.zero_()
    norm.reset_rms_norm_parameters()
    assert bool((norm.weight == 1).all())


def test_a_subclass_of_a_request_leaves_the_state_to_the_module(device):
    class Short(te.DelayedScalingRequest):
        pass

    request = Short(amax_history_len=4)
    assert isinstance(request, te.QuantizerRequest)
    found = step(make_layer(device), CustomRecipe(lambda role: request), *batch(device))
    assert_same(found, step(make_layer(device), delayed(), *batch(device)))


def test_every_op_is_a_fusible_operation(device):
    def started(op):
        calls = []
        op.pre_first_fuser_forward = lambda: calls.append(te.ops.FusibleOperation.pre_first_fuser_forward(op))
        for _ in range(2):
            te.ops.Sequential(op)(randn(2, WIDTH, device=device))
        return isinstance(op, te.ops.FusibleOperation) and len(calls) == 1

    class Doubles(te.ops.BasicOperation):
        def op_forward(self, ctx, input_, **unused):
            return 2 * input_

    assert started(Doubles())


def test_a_users_op_has_no_reset_that_it_did_not_write(device):
    class Scales(te.ops.BasicOperation):
        pass

    class Resets:
        def reset_parameters(self):
            return self

    class Mixed(te.ops.BasicOperation, Resets):
        pass

    assert not hasattr(Scales(), "reset_parameters") and not hasattr(Scales, "reset_parameters")
    assert (mixed := Mixed()).reset_parameters() is mixed
    bias = te.ops.Bias(WIDTH, device=device)
    bias.bias.data.fill_(1)
    bias.reset_parameters()
    assert not bias.bias.any()


def test_adams_state_is_made_ahead_of_a_step(device):
    weight = torch.nn.Parameter(randn(8, device=device))
    optimizer = FusedAdam([weight], master_weights=True)
    optimizer.initialize_state(weight, False)
    zeros = torch.zeros(8, device=device)
    assert_same(optimizer.state[weight], {"exp_avg": zeros, "exp_avg_sq": zeros, "master_param": weight.float()})


def test_an_applier_of_any_chunk_size_calls_its_function(device):
    x, flag = randn(100, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    MultiTensorApply(7)(multi_tensor_scale, flag, [[x], [y := torch.empty_like(x)]], 2.0)
    assert_same(y, 2 * x)


def test_a_synchronizer_is_driven_by_hand(device):
    synchronizer, x = te.ManualOffloadSynchronizer(1), randn(64, WIDTH, device=device)
    index, wanted = synchronizer.fwd_step(), x.clone()
    token = synchronizer.push_tensor(x)
    synchronizer.start_offload_layer(index)
    synchronizer.release_activation_forward_gpu_memory(index)
    synchronizer.bwd_step(index)
    assert_same(synchronizer.pop_tensor(token), wanted)
    synchronizer.finish_part_of_bwd()


def test_hyper_connections_pass_the_guard_and_repeat_themselves(device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    mhc.check_deterministic("mhc_fused_projection", use_split_k=True)
    x, phi = randn(16, 256, device=device), randn(24, 256, device=device, seed=1, dtype=torch.float32)
    assert_same(*(mhc.mhc_fused_projection(x, phi, use_split_k=True) for _ in range(2)))


def test_expert_parallelism_needs_only_a_framework(monkeypatch):
    tek.require_nccl_ep()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="needs torch or jax"):
        tek.require_nccl_ep()
