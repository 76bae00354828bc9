"""Quantized shards in one process: their stored form, and what must stay as it was. Ranks have a suite of their own."""

import io
from pathlib import Path

import pytest
import torch

import tek.pytorch as te
from tek.pytorch.optimizers import FusedAdam
from tek.pytorch.tensor import GroupedTensor, shards
from tek.pytorch.tests.support import RECIPES, assert_same, randn

SAMPLE = Path(__file__).parent / "data" / "shard_v1.pt"


def weight_of(recipe, device, rows=256):
    with te.quantized_model_init(recipe=recipe):
        return te.Linear(32, rows, params_dtype=torch.bfloat16, device=device).weight


def shard_of(weight, index, count=2):
    """As `fully_shard` makes one."""
    with torch.no_grad():
        chunks = weight.chunk(count)
        return weight.new_zeros(chunks[0].shape).copy_(chunks[index])


def test_shards_add_up_to_the_weights_own_bytes(recipe, device):
    weight, other = weight_of(recipe, device), weight_of(recipe, device).detach()
    for index in range(2):
        torch.save(shard_of(weight, index).cpu(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert type(saved) is type(other)
        other.__get_tensor_shard__(None).narrow(0, 128 * index, 128).copy_(saved)
    for side in weight._sides():
        assert_same(other._dequantized(torch.float32, side), weight._dequantized(torch.float32, side))


def test_values_that_arrive_in_pieces_are_rounded_once(recipe, device):
    weight, other = weight_of(recipe, device).detach(), weight_of(recipe, device).detach()
    values = randn(256, 32, device=device) * torch.linspace(0.1, 2, 256, device=device).bfloat16()[:, None]
    for start, count in ((0, 7), (100, 156), (7, 93)):
        other.__get_tensor_shard__(None).narrow(0, start, count).copy_(values[start : start + count])
    assert_same(other.dequantize(), weight.quantize_(values).dequantize())


def test_a_weight_gives_anyone_else_ordinary_tensors(device):
    weight = weight_of(RECIPES["current"](), device)
    assert {type(x) for x in (weight.new_zeros(128, 32), *weight.chunk(2), weight[:128])} == {torch.Tensor}
    assert type(weight.new_zeros(128, 32)) is torch.Tensor


def test_the_first_stored_form_loads(device):
    """Rows of 0 to 15 were written to it, and are still pending."""
    saved, weight = torch.load(SAMPLE, weights_only=True), weight_of(RECIPES["current"](), device, 16).detach()
    values = torch.arange(16, device=device).bfloat16()[:, None].expand(16, 32)
    assert_same(saved._sharding.pending, values.cpu())
    assert_same(weight.copy_(saved).dequantize(), weight._quantizer(values).dequantize())
    with pytest.raises(ValueError, match="a saved shard has version 2"):
        shards.Shard(None, 2)
    saved._sharding.pending = saved._sharding.pending.T
    torch.save(saved, file := io.BytesIO())
    with pytest.raises(ValueError, match=r"values of shape \(32, 16\)"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_saving_in_the_background_keeps_the_bytes(tmp_path, device):
    """tek knows torch's stager by the name of its module, so this fails if that changes."""
    import torch.distributed.checkpoint as dcp

    weight, other = (weight_of(RECIPES["mxfp8"](), device).detach() for _ in range(2))
    wanted = weight.dequantize()
    saving = dcp.async_save({"weight": weight}, checkpoint_id=tmp_path, no_dist=True)
    weight.zero_()
    saving.result()
    dcp.load({"weight": other}, checkpoint_id=tmp_path, no_dist=True)
    assert_same(other.dequantize(), wanted)


def test_a_grouped_weight_loads_by_slices_and_trains(device):
    quantizer, values = te.MXFP8Quantizer(te.DType.kFloat8E4M3), randn(4, 32, 32, device=device)
    grouped, expected = (GroupedTensor.from_stacked(x, quantizer) for x in (torch.zeros_like(values), values))
    for start in (0, 2):
        grouped.narrow(0, start, 2).copy_(values[start : start + 2])
    assert_same(grouped.dequantize(), expected.dequantize())
    both = [torch.nn.Parameter(x) for x in (grouped, expected.dequantize())]
    optimizer = FusedAdam(both, lr=0.5, master_weights=True)
    for parameter in both:
        parameter.grad = values
    optimizer.step()
    master = optimizer.state[both[1]]["master_param"]
    assert_same(both[0].dequantize(dtype=torch.float32), GroupedTensor.from_stacked(master, quantizer).dequantize())
