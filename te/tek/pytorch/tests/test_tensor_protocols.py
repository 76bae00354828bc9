"""What frameworks, tracers and users' own layers ask of quantizers and their tensors."""

import pytest
import torch

import tek.pytorch as te
from tek.pytorch import constants, utils
from tek.pytorch.tensor import GroupedTensorStorage
from tek.pytorch.tensor.utils import clear_columnwise_cache
from tek.pytorch.tests.support import assert_same, randn
from tek.pytorch.tests.test_export import exported, floats

E4M3, BF16 = constants.TE_DType[torch.float8_e4m3fn], torch.bfloat16


def blocks(dims):
    return te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True, block_scaling_dim=dims)


def given_scale(device):
    return te.Float8Quantizer(torch.full((1,), 16.0, device=device), torch.zeros(1, device=device), E4M3)


def hybrid(device):
    return te.HybridQuantizer(rowwise_quantizer=given_scale(device), columnwise_quantizer=te.MXFP8Quantizer(E4M3))


#: A quantizer, and the classes of its tensors and of its storages.
KINDS = {
    "delayed": (given_scale, te.Float8Tensor, te.Float8TensorStorage),
    "current": (lambda device: te.Float8CurrentScalingQuantizer(E4M3, device), te.Float8Tensor, te.Float8TensorStorage),
    "runs": (lambda _: blocks(1), te.Float8BlockwiseQTensor, te.Float8BlockwiseQTensorStorage),
    "tiles": (lambda _: blocks(2), te.Float8BlockwiseQTensor, te.Float8BlockwiseQTensorStorage),
    "mxfp8": (lambda _: te.MXFP8Quantizer(E4M3), te.MXFP8Tensor, te.MXFP8TensorStorage),
    "nvfp4": (lambda _: te.NVFP4Quantizer(), te.NVFP4Tensor, te.NVFP4TensorStorage),
    "identity": (lambda _: te.IdentityQuantizer(dtype=BF16), te.IdentityTensor, te.IdentityTensorStorage),
    "hybrid": (hybrid, te.HybridQuantizedTensor, te.HybridQuantizedTensorStorage),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def both_copies(x):
    return [x._dequantized(torch.float32, side) for side in ("row", "col")]


@every_kind
def test_megatrons_checkpoint_writer_finds_dequantize_in_the_class_itself(device, kind):
    made = KINDS[kind][0](device)(randn(32, 64, device=device))
    assert type(vars(type(made))["dequantize"](made)) is torch.Tensor


@every_kind
def test_the_classes_rebuild_a_result_from_its_metadata(device, kind):
    make, tensor, storage = KINDS[kind]
    x = randn(32, 64, device=device)
    made, other = make(device).multi_quantize([x, 2 * x])
    assert_same(both_copies(other), both_copies(make(device)(2 * x)))
    assert_same(both_copies(tensor(x.shape, BF16, **made.get_metadata())), both_copies(made))
    held = storage(**made.get_metadata())
    assert not isinstance(held, torch.Tensor) and held.size() == x.shape and held.device == x.device
    assert_same(held.view((2, 16, 64)).dequantize(), made.dequantize().view(2, 16, 64))


@pytest.mark.parametrize("internal", [False, True], ids=["tensor", "storage"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "hybrid"])
def test_buffers_and_metadata_make_a_tensor_that_can_be_written(device, kind, internal):
    quantizer, x = KINDS[kind][0](device), randn(2, 16, 64, device=device)
    quantizer.internal = internal
    wanted, buffers = quantizer(x), quantizer.alloc_tensors(x.shape, device=device)
    held = {name: getattr(wanted, name) for name in buffers}
    assert quantizer.inner_tensor_specs(x.shape) == {name: (tuple(y.shape), y.dtype) for name, y in held.items()}
    metadata = quantizer.create_metadata(x.shape, dtype=BF16)
    made = te.QuantizedTensor.__tensor_unflatten__(buffers, metadata, x.shape, x.stride())
    assert type(made) is KINDS[kind][1 + internal] is quantizer.storage_metadata(BF16)["cls"]
    made.quantize_(x)
    assert_same(both_copies(made), both_copies(wanted))
    assert all(getattr(made, name) is buffer for name, buffer in buffers.items())


def test_a_copy_that_is_not_used_has_no_buffers(device):
    specs = te.MXFP8Quantizer(E4M3, columnwise=False).inner_tensor_specs((128, 256))
    scales = 128, 256 // constants.MXFP8_BLOCK_SCALING_SIZE
    assert specs == {"_rowwise_data": ((128, 256), torch.uint8), "_rowwise_scale_inv": (scales, torch.uint8)}
    fp4 = te.NVFP4Quantizer(columnwise=False)
    specs = fp4.inner_tensor_specs((128, 256))
    assert specs["_rowwise_data"][0] == fp4.convert_shape_for_fp4((128, 256)) == (128, 128)
    assert specs["_rowwise_scale_inv"][0] == (128, 256 // constants.NVFP4_BLOCK_SCALING_SIZE)
    with pytest.raises(NotImplementedError, match="HybridQuantizedTensor holds storages"):
        hybrid(device).inner_tensor_specs((128, 256))


@every_kind
def test_the_joined_buffers_of_shards_are_the_whole_weights(device, kind):
    quantizer, whole = KINDS[kind][0](device), randn(256, 160, device=device)
    whole[::128, 0] = 8  # each shard has the amax, as if it had been reduced
    shards = [quantizer(part) for part in whole.chunk(2)]
    (first, meta), (second, _) = (shard.fsdp_extract_buffers() for shard in shards)
    assert len(first) == len(shards[0].fsdp_buffer_fields())
    gathered = quantizer(torch.ones_like(whole))
    with pytest.raises(ValueError, match="gathered holds"):
        gathered.fsdp_assign_gathered(first, meta)
    gathered.fsdp_assign_gathered([torch.cat(pair) for pair in zip(first, second, strict=True)], meta)
    assert_same(both_copies(gathered), both_copies(quantizer(whole)))


def test_shards_that_cut_a_block_have_no_buffers_to_gather(device):
    with pytest.raises(ValueError, match=r"shape \(48, 64\); accepted: an unswizzled matrix of whole blocks"):
        te.MXFP8Quantizer(E4M3)(randn(48, 64, device=device)).fsdp_extract_buffers()


class Rounds(torch.nn.Module):
    def __init__(self, quantizers):
        super().__init__()
        self.quantizers = quantizers

    def forward(self, x):
        return tuple(each.onnx_dequantize(each.onnx_quantize(x)) for each in self.quantizers)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("runtime", [False, pytest.param(True, marks=pytest.mark.full)], ids=["torch", "onnxruntime"])
def test_a_quantizer_exports_as_the_rounding_that_it_does(device, runtime):
    model, x = Rounds([make(device) for make, *_ in KINDS.values()]).eval(), floats(32, 64, device=device)
    wanted = [each(x).dequantize(dtype=torch.float32) for each in model.quantizers]
    assert_same(list(model(x)), wanted)
    if runtime:
        found = [y.to(device) for y in exported(model, None, x)[0](x)]
    else:
        with te.onnx_export(True):
            found = list(model(x))
    torch.testing.assert_close(found, wanted, rtol=2**-20, atol=0)  # a scale is divided by, and not multiplied


def test_only_one_scale_lets_a_gather_send_the_rows_alone(device):
    quantizers = {kind: make(device) for kind, (make, *_) in KINDS.items()}
    alone = {kind for kind, each in quantizers.items() if each.supports_only_rowwise_all_gather()}
    assert alone == {"delayed", "current", "identity"}
    odd = randn(3, 5, device=device)
    assert quantizers["mxfp8"].is_quantizable(odd) and not quantizers["mxfp8"].is_quantizable(odd.long())


@pytest.mark.parametrize("drop", [clear_columnwise_cache, lambda x: x.remove_caches()])
def test_a_transpose_is_dropped_and_made_again(device, drop):
    x = given_scale(device)(randn(32, 64, device=device))
    before = both_copies(x)
    drop(x)
    assert x._transpose is None
    x.update_usage(columnwise_usage=True)
    assert_same(both_copies(x), before)


def test_a_tensor_like_another_takes_new_bytes_and_no_stale_transpose(device):
    x, y = (given_scale(device)(randn(32, 64, device=device, seed=seed)) for seed in range(2))
    assert te.Float8Tensor.make_like(x)._transpose is x._transpose
    assert te.Float8Tensor.make_like(x, data=y._data)._transpose is None
    assert te.Float8Tensor.make_like(x, data_transpose=None)._transpose is None
    made = te.Float8Tensor.make_like(x, data=y._data, data_transpose=y._transpose, dtype=torch.float32)
    assert made.dtype is torch.float32
    assert_same(both_copies(made), both_copies(y))


def test_a_grouped_storage_says_what_its_members_share(device):
    quantizer = te.MXFP8Quantizer(E4M3, columnwise=False)
    group = GroupedTensorStorage.make_grouped_tensor_with_shapes(3, [(32, 64)] * 3, quantizer, device, BF16)
    assert (group.get_common_first_dim(), group.get_dtype(), group.has_columnwise_data()) == (32, BF16, False)


def test_a_weak_reference_shows_the_same_memory(device):
    x = randn(4, 8, device=device)
    alias = utils.make_weak_ref({"x": x})["x"]
    x.mul_(2)
    assert alias.data_ptr() == x.data_ptr() and torch.equal(alias, x)


def test_sizes_round_up():
    assert [utils.round_up_to_nearest_multiple(size, 16) for size in (0, 1, 16, 17)] == [0, 16, 16, 32]
