"""Checkpoints pass between tek and NVIDIA's Transformer Engine, where that is installed."""

import io

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch  # noqa: E402
from tek_perf import peers, steps  # noqa: E402

pytestmark = pytest.mark.gpu
LAYERS = {
    "default": {},
    "llama": {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "fuse_qkv_params": True},
}


def train(te, layer, indices):
    for index in indices:
        torch.manual_seed(index)
        # Both now, since TE's attention moves the generator even with no dropout.
        x, grad = steps.normal(torch.device("cuda"), 2, 128, 2, 128)
        x = (x * (1 + index)).requires_grad_()
        with steps.scope(te, "DelayedScaling", amax_history_len=8)():
            y = layer(x)
        y.backward(grad)
    return y.detach().float(), x.grad.float()


def scales(layer):
    modules = [(name, x.fp8_meta) for name, x in layer.named_modules() if name.endswith(("qkv", "proj", "mlp"))]
    return {
        (name, side, part): getattr(meta[side], part).clone()
        for name, meta in modules
        for side in ("scaling_fwd", "scaling_bwd")
        for part in ("scale", "amax_history")
    }


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("ours_first", [True, False])
def test_a_transformer_layer_resumes_on_the_other_side_with_its_scales(monkeypatch, ours_first, kind):
    try:
        engines = [tek.pytorch, peers.transformer_engine()][:: 1 if ours_first else -1]
    except peers.Unavailable as error:
        pytest.skip(str(error))
    monkeypatch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": steps.DTYPE, **LAYERS[kind]}
    layers = writer, reader = [te.TransformerLayer(128, 256, 2, **options) for te in engines]
    train(engines[0], writer, range(3))
    torch.save(writer.state_dict(), file := io.BytesIO())
    reader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert len(saved := scales(writer)) == 12 and all(x.flatten()[0] != 1 for x in saved.values())
    torch.testing.assert_close(scales(reader), saved, rtol=0, atol=0)
    for found, expected in zip(
        *(train(te, layer, [3]) for te, layer in zip(engines, layers, strict=True)), strict=True
    ):
        assert (found - expected).norm() < 2**-4 * expected.norm()  # one rounding to E4M3
    # The step used the loaded histories: the three amaxes of each have moved up by one.
    for key, history in scales(reader).items():
        if key[2] == "amax_history":
            torch.testing.assert_close(history[-4:-1, 0], saved[key][-3:, 0], rtol=0, atol=0)
