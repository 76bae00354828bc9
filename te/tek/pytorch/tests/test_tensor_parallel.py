"""What tensor parallelism does in one process. `tek_validation.distributed` has the checks across ranks."""

import copy
import functools

import pytest
import torch

import tek.pytorch as te
from tek.pytorch.casting import Caster
from tek.pytorch.mixed import values
from tek.pytorch.parallel.copies import divided, is_aligned, joined
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.tests.support import assert_same, randn
from tek_kernels.spec import QuantSpec

SPECS = [
    QuantSpec("block", pow2=True),
    QuantSpec("block", square=True),
    QuantSpec("mx"),
    QuantSpec("mx", swizzled=True),
    QuantSpec("mx", square=True, swizzled=True),
]


@pytest.mark.parametrize("rows", [5, 32, 128])
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.label)
def test_shards_that_hold_whole_blocks_join_to_the_whole_copy(spec, rows):
    x, caster = randn(3 * rows, 200, device="cpu"), Caster(spec, torch.device("cpu"))
    wholes = caster.cast(x, 3 * rows, 200, True, True, None)
    shards = [caster.cast(part, rows, 200, True, True, None) for part in x.chunk(3)]
    for index, side in enumerate(("row", "col")):
        assert is_aligned(spec, side, rows) == (rows % spec.block == 0 or (side == "row" and not spec.square))
        if is_aligned(spec, side, rows):
            found = joined(spec, side, torch.stack([shard[index] for shard in shards]), rows, 200)
            assert_same(*(values(spec, side, one, 3 * rows, 200, torch.float32) for one in (found, wholes[index])))
    if is_aligned(spec, "row", rows):
        parts = [values(spec, "row", part, rows, 200, torch.float32) for part in divided(spec, wholes[0], 3, rows, 200)]
        assert_same(torch.cat(parts), values(spec, "row", wholes[0], 3 * rows, 200, torch.float32))


def marks(model):
    names = ("partition_dim", "sequence_parallel")
    return {name: (*p.shape, *(getattr(p, mark, None) for mark in names)) for name, p in model.named_parameters()}


@pytest.mark.parametrize("way", ["built", "copied", "meta", "emptied", "assigned"])
def test_parameters_are_shards_and_say_so(way):
    options = {"tp_size": 2, "set_parallel_mode": True, "sequence_parallel": True, "qk_norm_type": "RMSNorm"}
    make = functools.partial(te.TransformerLayer, 32, 48, 4, 2, activation="swiglu", **options)
    layer = make(device="cpu" if way in ("built", "copied") else "meta")
    if way == "assigned":
        layer.load_state_dict(make(device="cpu").state_dict(), assign=True)
    if way == "emptied":
        layer.to_empty(device="cpu")
    layer = copy.deepcopy(layer) if way == "copied" else layer
    if way == "meta":
        for module in layer.to_empty(device="cpu").modules():
            getattr(module, "reset_parameters", dict)()
    found = {name.split(".", 1)[1]: value for name, value in marks(layer).items()}
    expected = {
        "layernorm_qkv.layer_norm_weight": (32, None, True),
        "layernorm_qkv.query_weight": (16, 32, 0, None),
        "layernorm_qkv.key_bias": (8, 0, None),
        "q_norm.weight": (8, None, True),
        "proj.weight": (32, 16, 1, None),
        "proj.bias": (32, None, True),
        "fc1_weight": (48, 32, 0, None),
        "fc1_bias": (48, 0, None),
        "fc2_weight": (32, 24, 1, None),
        "fc2_bias": (32, None, True),
    }
    assert {name: found[name] for name in expected} == expected


def test_weights_are_drawn_from_the_trackers_stream():
    def build(seed):
        torch.manual_seed(0)
        (tracker := te.CudaRNGStatesTracker()).add("model-parallel-rng", seed)
        return te.Linear(8, 8, tp_size=2, parallel_mode="row", get_rng_state_tracker=lambda: tracker).weight

    assert torch.equal(build(1), build(1)) and not torch.equal(build(1), build(2))


@pytest.mark.parametrize(
    ("action", "told"),
    [
        (lambda: te.Linear(8, 9, tp_size=2, parallel_mode="column"), "out_features is 9"),
        (lambda: te.Linear(9, 8, tp_size=2, parallel_mode="row"), "in_features is 9"),
        (lambda: te.Linear(8, 8, tp_size=2, parallel_mode="column", parameters_split={"a": 3, "b": 5}), "split is 3"),
        (lambda: te.Linear(8, 8, tp_group="all", parallel_mode="row"), "tp_group is 'all'"),
        (lambda: te.Linear(8, 8, tp_size=2, parallel_mode="column", device="cpu")(torch.ones(8)), "tp_group is None"),
        (lambda: te.LayerNormLinear(8, 8, tp_size=2, parallel_mode="row"), "parallel_mode is 'row'"),
        (lambda: te.MultiheadAttention(24, 3, tp_size=2, set_parallel_mode=True), "num_attention_heads is 3"),
        (lambda: te.initialize_ub([8], 2), "shape is"),
        (lambda: te.initialize_ub([8, 8], 2, ub_cfgs={"fc1_fprop": {"method": "fast"}}), "method is 'fast'"),
        (lambda: te.initialize_ub([8, 8], 2, quantization_modes=["fp8"]), "quantization_modes is"),
    ],
)
def test_bad_arguments_are_named(action, told):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"{told}.*; accepted"):
        action()


def test_gemms_are_chunked_between_initialize_ub_and_destroy_ub():
    first, second = Overlap(True, True, False, "fc1"), Overlap(True, True, False, "fc2")
    assert first.chunked("column") == (False, False)
    te.initialize_ub([8, 8], 2, False, [te.UserBufferQuantizationMode.FP8], ub_cfgs={"fc2_dgrad": {"method": "bulk"}})
    try:
        assert (first.chunked("column"), first.chunked("row")) == ((True, False), (True, True))
        assert second.chunked("row") == (True, False)
        with pytest.raises(RuntimeError, match="after destroy_ub"):
            te.initialize_ub([8, 8], 2)
    finally:
        te.destroy_ub()
    assert first.chunked("column") == (False, False)
