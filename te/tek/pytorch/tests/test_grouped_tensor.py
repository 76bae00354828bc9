"""Grouped tensors, the casters that read them, and padding."""

import copy
import inspect
import io
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tek.pytorch as te
from tek.common.scheme import resolve
from tek.pytorch.casting import for_device
from tek.pytorch.grouped_casting import GroupedCaster, stacked_pack
from tek.pytorch.tensor import GroupedTensor, GroupedTensorStorage, group_quantize
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.tests.support import RECIPES, assert_same, randn

SIZES = [40, 0, 150, 1]


def maker(spec, device):
    state = torch.full((1,), 16.0, device=device), torch.zeros(1, device=device)
    return quantizer_for(spec, device, state)


def caster_for(spec, device, groups):
    state = (torch.full((groups,), 16.0, device=device), torch.zeros(groups, device=device)) * (
        spec.scaling == "delayed"
    )
    return GroupedCaster(for_device(spec, device), device, groups, state)


def weights(device, rows=64, cols=32):
    return randn(3, rows, cols, device=device) * torch.tensor([1, 4, 0.1], device=device).bfloat16()[:, None, None]


@pytest.mark.claim("te-2.13", 2654)
def test_members_are_views_of_one_allocation(recipe, device):
    quantizer, shapes = maker(resolve(recipe).weight, device), [(32, 64), (0, 64), (130, 64)]
    grouped = GroupedTensor.make_grouped_tensor_with_shapes(3, shapes, quantizer, device, torch.bfloat16)
    given = [randn(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]
    members = grouped.quantize(given)
    assert grouped.shape == (162, 64) and grouped.first_dims.tolist() == [32, 0, 130]
    assert grouped.tensor_offsets.tolist() == grouped.offsets == [0, 2048, 2048, 10368]
    assert {x._first_data().untyped_storage().data_ptr() for x in members} == {grouped.rowwise_data.data_ptr()}
    for side in ("row", "col"):
        wanted = [quantizer(x)._dequantized(torch.float32, side) for x in given]
        assert_same([x._dequantized(torch.float32, side) for x in grouped.split_into_quantized_tensors()], wanted)
    assert_same(grouped.dequantize(), torch.cat([x.dequantize() for x in members]))
    before = grouped.dequantize()
    grouped.quantize([2 * x for x in given], noop_flag=torch.ones(1, device=device))
    assert_same(grouped.dequantize(), before)


@pytest.mark.parametrize(
    "shapes, logical, shape",
    [
        ([(2, 3), (2, 3)], (4, 3), (2, 2, 3)),
        ([(2, 3), (2, 5)], (2, 8), (2, 8)),
        ([(2, 3), (4, 5)], (1, 26), (1, 26)),
    ],
)
def test_members_may_differ_in_either_dimension(shapes, logical, shape, device):
    grouped = GroupedTensor.make_grouped_tensor_with_shapes(2, shapes, device=device)
    assert (grouped.logical_shape, grouped.shape) == (logical, shape)
    assert (grouped.all_same_shape(), grouped.varying_both_dims()) == (len(shape) == 3, shape[0] == 1)
    given = [randn(*size, device=device, seed=seed, dtype=torch.float32) for seed, size in enumerate(shapes)]
    grouped.quantize(given)
    grouped.mul_(2)
    assert_same(grouped.split_into_quantized_tensors(), [2 * x for x in given])
    assert_same(grouped.rowwise_data, 2 * torch.cat([x.flatten() for x in given]))


def test_an_unquantized_one_trains_as_a_parameter_on_its_callers_memory(device):
    memory = weights(device).float()
    ordinary = torch.nn.Parameter(memory.clone())
    fields = {"num_tensors": 3, "tensor_shape": (64, 32), "rowwise_data": memory}
    grouped = torch.nn.Parameter(GroupedTensor.make_grouped_tensor_from_rowwise_data(**fields))
    for parameter in (ordinary, grouped):
        optimizer = torch.optim.AdamW([parameter], lr=0.1, foreach=False)
        parameter.square().sum().backward()
        optimizer.step()
    assert_same(memory, ordinary.detach())
    assert grouped.expand_as(grouped).grad_fn.next_functions[0][0].variable is grouped


@pytest.mark.parametrize("rows, cols", [(128, 128), (40, 24)])
def test_stored_weights_give_the_gemm_what_a_cast_would(recipe, rows, cols, device):
    spec, x = resolve(recipe).weight, weights(device, rows, cols)
    caster, quantizer = caster_for(spec, device, 3), maker(spec, device)
    wanted = caster.cast_weights(x, True, True)
    quantizer.set_usage(columnwise=not spec.symmetric)
    grouped = GroupedTensor.from_stacked(x, quantizer)
    for given in (list(x), grouped, [quantizer(matrix) for matrix in x]):
        for side, got, want in zip(("row", "col"), caster.cast_weights(given, True, True), wanted, strict=True):
            pack = stacked_pack(caster.spec, 3, rows, cols, side)
            assert_same(pack.views(got), pack.views(want))
    assert_same(caster.restore(wanted[0], None, rows, cols, x.dtype), grouped.dequantize())
    if rows == 128 and not caster.spec.swizzled:
        assert caster.cast_weights(grouped, True, False)[0].data_ptr() == grouped.rowwise_data.data_ptr()


def test_copies_and_checkpoints_keep_the_bytes(recipe, device):
    grouped = torch.nn.Parameter(GroupedTensor.from_stacked(weights(device), maker(resolve(recipe).weight, device)))
    torch.save({"weight": grouped.detach()}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]
    other = copy.deepcopy(grouped)
    assert isinstance(other, torch.nn.Parameter) and other.rowwise_data.data_ptr() != grouped.rowwise_data.data_ptr()
    with torch.no_grad():
        assert not other.zero_().any() and grouped.any()
        other.copy_(loaded)
    for each in (other, grouped.clone(), grouped.to("cpu", copy=True).to(device)):
        assert_same(each.get_data_tensors(), grouped.get_data_tensors())


def test_group_quantize_treats_each_group_as_a_tensor(recipe, device):
    spec, x = resolve(recipe).x, randn(200, 64, device=device).requires_grad_()
    quantizer, splits = maker(spec, device), torch.tensor(SIZES, device=device)
    grouped = group_quantize(x, quantizer, 4, splits)
    if spec.scaling == "delayed":
        assert quantizer.amax.item() == x[:191].abs().max().item()
    wanted = [quantizer(part).dequantize().detach() for part in x[:191].split(SIZES)]
    assert_same([member.dequantize() for member in grouped.split_into_quantized_tensors()], wanted)
    values = grouped.dequantize()
    assert_same(values.detach(), torch.cat([*wanted, x.new_zeros(9, 64)]))
    values.backward(x.detach())
    assert_same(x.grad, x.detach())
    row, col, sums = caster_for(spec, device, 4).cast(grouped, splits, 200, 64, True, True, torch.float32)
    assert (row.data_ptr(), col.data_ptr()) == (grouped.rowwise_data.data_ptr(), grouped.columnwise_data.data_ptr())
    torch.testing.assert_close(sums, torch.stack([part.float().sum(0) for part in wanted]))


@pytest.mark.parametrize("by_row", [False, True])
def test_bytes_that_arrived_from_elsewhere_are_read_as_they_are(by_row, device):
    """Their scales are the members' padded ones in turn, or one row for each row of the data."""
    spec, x = resolve(RECIPES["mxfp8"]()).x, randn(191, 64, device=device)
    quantizer, splits = maker(spec, device), torch.tensor(SIZES, device=device)
    whole, caster = quantizer(x), caster_for(spec, device, 4)
    scales = torch.cat([quantizer(part)._rowwise_scale_inv.flatten() for part in x.split(SIZES)])
    fields = {"data": whole._rowwise_data, "scale_inv": whole._rowwise_scale_inv[:191, :2] if by_row else scales}
    grouped = GroupedTensor(x.shape, x.dtype, num_tensors=4, quantizer=quantizer, first_dims=splits, **fields)
    row, _ = caster.cast(grouped, splits, 191, 64, True, True, None)
    assert_same([caster.restore(row, splits, 191, 64, x.dtype), grouped.dequantize()], [whole.dequantize()] * 2)


def test_a_storage_hands_its_buffers_over_and_takes_them_back(device):
    quantizer = maker(resolve(RECIPES["block"]()).x, device)
    quantizer.internal = True
    storage = GroupedTensor.make_grouped_tensor(2, torch.tensor([16, 48], device=device), None, 64, 32, quantizer)
    assert type(storage) is GroupedTensorStorage and storage.get_common_last_dim() == 32
    storage.quantize(randn(64, 32, device=device).split([16, 48]))
    before = storage.dequantize()
    tensors, shell = storage.prepare_for_saving()
    assert not shell.has_data() and shell.restore_from_saved([*tensors, "more"]) == ["more"]
    assert_same(shell.dequantize(), before)


@pytest.mark.parametrize("sizes", [[32, 32], [7, 50]])
def test_sizes_on_the_device_do_not_decide_the_shape(sizes, device):
    quantizer, splits = maker(resolve(RECIPES["mxfp8"]()).x, device), torch.tensor(sizes, device=device)
    grouped = GroupedTensor.make_grouped_tensor(2, splits, None, 64, 32, quantizer, dtype=torch.bfloat16)
    x = randn(64, 32, device=device)
    grouped.quantize(x[: sum(sizes)].split(sizes))
    assert grouped.shape == (64, 32) and grouped.first_dims is splits
    assert_same(grouped.dequantize(), group_quantize(x, quantizer, 2, splits).dequantize())
    with pytest.raises(ValueError, match="those that fit in"):
        GroupedTensor.make_grouped_tensor(2, splits, None, 48, 32, quantizer)
    with pytest.raises(TypeError, match="first_dims is a list"):
        group_quantize(x, quantizer, 2, sizes)


def test_bad_arguments_are_named(device):
    assert list(inspect.signature(GroupedTensor).parameters)[:3] == ["shape", "dtype", "num_tensors"]
    grouped = GroupedTensor.make_grouped_tensor_with_shapes(2, [(2, 3), (4, 3)], device=device)
    for message, call in {
        "shapes is": lambda: GroupedTensor.make_grouped_tensor_with_shapes(3, [(2, 3)]),
        "tensors has the shapes": lambda: grouped.quantize([torch.ones(2, 3)] * 2),
        "first_dims is": lambda: GroupedTensor((4, 3), torch.float32, num_tensors=2, first_dims=torch.ones(2)),
        "m_splits is": lambda: te.Fp8Padding(2)(torch.ones(4, 3), [5, -1]),
        "inp has shape": lambda: te.Fp8Unpadding(2, 16)(torch.ones(4, 3), [1, 3]),
        "align_size is": lambda: te.Fp8Padding(2, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_padding_follows_the_recipe_and_unpadding_undoes_it(recipe, device):
    x, step = randn(191, 8, device=device).requires_grad_(), 32 if recipe.mxfp8() else 128 if recipe.nvfp4() else 16
    with te.autocast(recipe=recipe):
        padded, sizes = te.Fp8Padding(4)(x, SIZES)
        back = te.Fp8Unpadding(4)(padded, SIZES)
    assert sizes == [-(-size // step) * step for size in SIZES]
    parts = [torch.nn.functional.pad(part, (0, 0, 0, -len(part) % step)) for part in x.split(SIZES)]
    assert_same([padded, back], [torch.cat(parts), x])
    grad = randn(*padded.shape, device=device, seed=1)
    starts = itertools.accumulate(sizes, initial=0)
    kept = torch.cat([grad[start : start + size] for start, size in zip(starts, SIZES, strict=False)])
    assert_same(torch.autograd.grad(padded, x, grad, retain_graph=True)[0], kept)
    assert_same(torch.autograd.grad(back, padded, x.detach())[0], padded.detach())
    assert te.Fp8Padding(1, 1)(x, [191])[0] is x


@pytest.mark.parametrize("reentrant", [False, True])
def test_padding_is_recomputed_under_the_same_recipe(reentrant, device):
    x, pad = randn(5, 8, device=device).requires_grad_(), te.Fp8Padding(2)
    with te.autocast(recipe=RECIPES["nvfp4"]()):
        y = checkpoint(lambda x: pad(x, [2, 3])[0].square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, 2 * x.detach())


@pytest.mark.full
def test_padding_compiles_whole_and_follows_a_new_recipe(device):
    pad, unpad, x = te.Fp8Padding(4), te.Fp8Unpadding(4), randn(191, 8, device=device).requires_grad_()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def both(x):
        padded, _ = pad(x, SIZES)
        return padded, unpad(2 * padded, SIZES)

    for name, rows in (("current", 224), ("nvfp4", 512)):
        with te.autocast(recipe=RECIPES[name]()):
            padded, y = both(x)
        assert len(padded) == rows
        assert_same([y, *torch.autograd.grad(y, x, x.detach())], [2 * x] * 2)
