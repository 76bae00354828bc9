"""Checks that `test_names.py` runs in one process under the drop-in, which must not be imported beside other tests."""

import copy
import importlib.util
import inspect
import io
import json
import pickle
import pkgutil
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformer_engine as te
import transformer_engine_torch as tex
from transformer_engine.common import recipe

import tek

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def recipes():
    names = "DelayedScaling Float8CurrentScaling Float8BlockScaling MXFP8BlockScaling".split()
    return [*(getattr(recipe, name)(fp8_format=recipe.Format.HYBRID) for name in names), recipe.NVFP4BlockScaling()]


def same_modules(folder):
    import transformer_engine.pytorch.attention.linear_attention.gdn
    import transformer_engine.pytorch.cpu_offload_v1
    import transformer_engine.pytorch.newton_schulz  # noqa: F401

    aliases = {name: module for name, module in sys.modules.items() if name.startswith("transformer_engine.")}
    assert len(aliases) > 100
    for name, module in aliases.items():
        assert module is sys.modules[own := name.replace("transformer_engine", "tek", 1)]
        assert module.__name__ == module.__spec__.name == own
    assert te.pytorch is tek.pytorch and inspect.isfunction(te.pytorch.newton_schulz)
    assert "class DelayedScaling" in inspect.getsource(recipe.DelayedScaling)
    assert "jax" not in sys.modules


def extension(folder):
    from tek.pytorch.attention.context_parallel import thd_get_partitioned_indices

    assert tex.DType is tek.pytorch.DType and tex.thd_get_partitioned_indices is thd_get_partitioned_indices
    assert DEVICE == "cpu" or tex.get_cublasLt_version() > 120000


def internals(folder):
    """The private names that Megatron reads, and changes in place."""
    with te.pytorch.quantized_model_init(recipe=recipe.DelayedScaling(), preserve_high_precision_init_val=True):
        layer = te.pytorch.Linear(32, 48)
    weight = layer.weight
    assert weight.get_high_precision_init_val().shape == weight._data.shape == (48, 32)
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None and weight._fp8_dtype == tex.DType.kFloat8E4M3
    assert torch.equal(weight._data.view(torch.float8_e4m3fn).float() * weight._scale_inv, weight.dequantize())
    weight._data.random_(100)
    weight._reset_caches()
    assert weight._transpose_invalid
    weight._create_transpose()
    assert torch.equal(weight._transpose, weight._data.T) and not weight._transpose_invalid
    assert isinstance(weight._quantizer, te.pytorch.Float8Quantizer)
    blocks = te.pytorch.MXFP8Quantizer(tex.DType.kFloat8E4M3)(weight.dequantize()[:32].detach())
    assert blocks._rowwise_data.shape == blocks._columnwise_data.shape == (32, 32)
    with te.pytorch.autocast(recipe=recipe.DelayedScaling(amax_history_len=4)):
        layer.init_fp8_metadata()
    assert layer.fp8_meta["scaling_fwd"].amax_history.shape == (4, 3)


class Strict(pickle.Unpickler):
    """As Megatron's, it allows the recipes only by TE's names."""

    def find_class(self, module, name):
        assert module.partition(".")[0] in ("transformer_engine", "torch", "collections"), f"{module}.{name}"
        return super().find_class(module, name)


def trained():
    torch.manual_seed(0)
    layers = te.pytorch.Linear(32, 32), te.pytorch.LayerNormMLP(32, 32), te.pytorch.ops.Linear(32, 32)
    model, x = torch.nn.Sequential(*layers), torch.randn(16, 32, device=DEVICE)
    with te.pytorch.autocast(recipe=recipe.DelayedScaling(margin=1)):
        y = model(x)
    y.sum().backward()
    return model


def megatron_pickles_by_tes_names(folder):
    """The last check, since it renames the recipes."""
    (core := folder / "megatron" / "core").mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    (core / "__init__.py").write_text("from . import safe_globals")
    (core / "safe_globals.py").touch()
    sys.path.insert(0, str(folder))
    assert importlib.util.find_spec("megatron.core") and recipe.DelayedScaling.__module__ == "tek.common.recipe"
    importlib.import_module("megatron.core")
    for made in recipes():
        assert Strict(io.BytesIO(pickle.dumps(made))).load() == made == copy.deepcopy(made)
    opens_stored_samples(folder)
    model = trained()
    state = Strict(io.BytesIO(model[0].get_extra_state().numpy().tobytes())).load()
    Strict(io.BytesIO(again := pickle.dumps(state))).load()
    (fresh := te.pytorch.Linear(32, 32)).set_extra_state(torch.frombuffer(bytearray(again), dtype=torch.uint8))
    assert torch.equal(fresh.fp8_meta["scaling_fwd"].scale, model[0].fp8_meta["scaling_fwd"].scale)


def stores(folder):
    """For a process without the drop-in to open."""
    model = trained()
    with te.pytorch.quantized_model_init(recipe=recipe.MXFP8BlockScaling()):
        quantized = te.pytorch.Linear(32, 32)
    with te.pytorch.quantized_model_init(recipe=recipe.DelayedScaling()):
        experts = te.pytorch.GroupedLinear(2, 32, 32)
    saved = {"modules": [model, quantized, experts, te.pytorch.TransformerLayer(32, 32, 2)], "recipes": recipes()}
    torch.save(saved | {"states": [one.state_dict() for one in saved["modules"]]}, folder / "saved.pt")


def opens_stored_samples(folder):
    from safetensors.torch import load_file

    assert torch.load(Path(__file__).parent / "data" / "recipes_v1.pt", weights_only=False) == recipes()
    data = Path(tek.pytorch.__file__).parent / "tests" / "data"
    assert torch.load(data / "linear_module_v1.pt", weights_only=False, map_location="cpu")
    state = load_file(data / "linear_v1.safetensors")
    (layer := te.pytorch.Linear(*state["weight"].shape[::-1])).load_state_dict(state)
    assert layer.fp8_meta["scaling_fwd"].amax_history.any()


def compiles(folder):
    layer, x = te.pytorch.Linear(32, 32), torch.randn(16, 32, device=DEVICE)

    def forward(x):
        with te.pytorch.autocast(recipe=te.common.recipe.Float8CurrentScaling()):
            return layer(x)

    assert torch.equal(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), forward(x))


def replaced_gemm(folder):
    for path, kind in (("linear", te.pytorch.Linear), ("layernorm_linear", te.pytorch.LayerNormLinear)):
        home = pkgutil.resolve_name(f"transformer_engine.pytorch.module.{path}")
        layer, x = kind(32, 48, bias=False), torch.randn(5, 3, 32, device=DEVICE, requires_grad=True)
        original, layouts = home.general_gemm, []

        def doubled(*args, original=original, layouts=layouts, **kwargs):
            layouts.append(kwargs["layout"])
            return 2 * original(*args, **kwargs)[0], None, None, None

        def step(layer=layer, x=x):
            return (y := layer(x)), *torch.autograd.grad(y, [x, layer.weight], torch.ones_like(y))

        before, home.general_gemm = step(), doubled
        tek.pytorch.watch.watch.install("features", lambda module, gemm, inp, q: q)  # as debugging does
        during = step()
        tek.pytorch.watch.watch.install("features", None)
        for got, want in zip((*during, *step()), before * 2, strict=True):
            torch.testing.assert_close(got, 2 * want, atol=1e-4, rtol=1e-4)
        with warnings.catch_warnings(record=True) as said, te.pytorch.autocast():
            warnings.simplefilter("always")
            layer(x)
        assert any("quantized products ignore it" in str(one.message) for one in said)
        home.general_gemm = original
        assert torch.equal(step()[0], before[0]) and sorted(layouts) == sorted(["NN", "NT", "TN"] * 2)
    assert tek.pytorch.watch.watch.wrap is None


if __name__ == "__main__":
    results = {}
    for name in sys.argv[2:]:
        try:
            results[name] = globals()[name](Path(sys.argv[1]))
        except Exception:
            results[name] = traceback.format_exc()
    print(json.dumps(results))
