"""Every contest runs to its report on the CPU at a tiny size, with tek standing in for the peers."""

import functools
import importlib.util
import inspect
import json
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch  # noqa: E402
from tek_kernels.plan import Array  # noqa: E402
from tek_perf import casts, contest, device, peers, shapes, steps, summary  # noqa: E402
from tek_perf.benchmarks import (  # noqa: E402
    bench_attention,
    bench_casts,
    bench_grouped_casts,
    bench_hyper,
    bench_kernels,
    bench_layers,
    bench_linear,
    bench_routing,
)
from tek_perf.benchmarks.bench_compile import test_compiled_step as compiled_step  # noqa: E402
from tek_perf.benchmarks.bench_ops import test_mlp as ops_mlp  # noqa: E402
from tek_perf.benchmarks.bench_optimizers import test_adam as adam  # noqa: E402
from tek_perf.benchmarks.bench_optimizers import test_l2norm as l2norm  # noqa: E402
from tek_perf.on_pytorch import meter_for  # noqa: E402
from tek_perf.steps import kernels, layers  # noqa: E402
from tek_perf.tests.test_contest import Benchmark  # noqa: E402
from tek_validation.evidence import Evidence  # noqa: E402
from tek_validation.parity.targets import open_frontend  # noqa: E402
from tek_validation.results import Check, Status  # noqa: E402
from tek_validation.tests.made_up import H100  # noqa: E402

CPU, LAYER = torch.device("cpu"), shapes.Layer(32, 64, 4, 2, 8, 2)
CASES = [
    *((bench_layers.test_step, f"1b-{recipe}") for recipe in ("bf16", "delayed")),
    *((bench_attention.test_module, variant) for variant in bench_attention.VARIANTS),
    (bench_attention.test_triton_kernel,),
    (bench_layers.test_graphed_step, "1b-delayed"),
    (bench_kernels.test_norm, "RMSNorm", "forward"),
    (bench_kernels.test_norm, "LayerNorm", "backward"),
    (bench_kernels.test_activation, "clamped_swiglu", "backward"),
    (bench_kernels.test_fused, "LayerNorm", "forward", "delayed"),
    (bench_kernels.test_fused, "gelu", "backward", "nvfp4"),
    (bench_kernels.test_rope, "sbhd", "forward"),
    (bench_kernels.test_rope, "thd", "backward"),
    *((bench_kernels.test_cross_entropy, direction) for direction in ("forward", "backward", "both")),
    *((adam, "600m", storage) for storage in ("fp32", "fp8-moments")),
    (l2norm,),
    (bench_hyper.test_mhc, "projection", "forward"),
    (bench_hyper.test_mhc, "block", "backward"),
    (bench_hyper.test_mla_query, "mx"),
    (bench_routing.test_permute, "8-skewed"),
    (bench_routing.test_unpermute, "32-even-index"),
    *((bench_routing.test_router, work) for work in ("softmax-8", "sigmoid-256", "balance-32")),
    (bench_casts.test_quantize, "mx"),
    *((bench_grouped_casts.test_grouped_cast, f"{what}-2-even-delayed") for what in ("tokens", "weights", "dswiglu")),
    (ops_mlp, "1b-delayed"),
    (compiled_step, "1b-delayed"),
    (bench_linear.test_pytorch, "current"),
    (bench_linear.test_host_time, "delayed"),
]


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(shapes, "LAYERS", {"1b": LAYER})
    monkeypatch.setattr(shapes, "ATTENTION", shapes.Attention(4, 2, 16, 16, 2, 3, (16, 11, 5)))
    monkeypatch.setattr(shapes, "MODELS", {"600m": [(4, 8), (8,)]})
    monkeypatch.setattr(shapes, "ROPE", (2, 32, 2, 16))
    monkeypatch.setattr(shapes, "LOGITS", (2, 4, 50))
    monkeypatch.setattr(casts, "MATRIX", Array((16, 64), "bfloat16"))
    monkeypatch.setattr(bench_linear, "LARGE", (16, 32, 16))
    monkeypatch.setattr(bench_linear, "DEPTH", 1)
    monkeypatch.setattr(bench_grouped_casts, "MATRIX", (32, 32))
    monkeypatch.setattr(bench_routing, "ROWS", (32, 16))
    monkeypatch.setattr("tek_perf.steps.hyper.STREAMS", (4, 2, 16))
    monkeypatch.setattr("tek_perf.steps.hyper.LATENT", (8, 32, 2, 16, 16))
    monkeypatch.setattr(contest, "_MOST_STEPS", 1)
    monkeypatch.setattr(contest, "_KERNEL_STEPS", 1)
    monkeypatch.setattr(contest, "_WARM_UP_STEPS", 1)
    monkeypatch.setattr(device, "_PROFILED_STEPS", 1)
    monkeypatch.setattr(steps, "_fresh_peer", lambda: tek.pytorch)
    ops = SimpleNamespace(ClampedSwiGLU=torch.nn.GLU)
    monkeypatch.setattr(peers, "transformer_engine", lambda: SimpleNamespace(ops=ops))
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    if not importlib.util.find_spec("torchao"):
        monkeypatch.setattr(peers, "torchao", lambda: SimpleNamespace(convert_to_float8_training=lambda model: model))


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__[5:], *case[1:]]))
def test_a_case_runs_on_every_side(tiny, case):
    evidence, (function, *arguments) = Evidence(), case
    if "pytorch" in inspect.signature(function).parameters:
        arguments.insert(0, open_frontend("pytorch", use_gpu=False))
    function(
        contest.Contest(Benchmark(), evidence, meter_for("cpu"), 0, "CPU", peers.NAMES, 1, profiled=True), *arguments
    )
    document = json.loads(json.dumps(summary.document([Check("a", Status.PASSED, facts=evidence.facts)], H100, [])))
    ours, *rivals = document["cases"][0]["sides"]
    assert [side.get("reason") for side in rivals] == [None] * len(document["cases"][0]["ratios"])
    assert ours["launches"] == sum(kernel["launches"] for kernel in document["kernels"] if kernel["side"] == "tek") > 0


@pytest.mark.parametrize(
    "name, cast, direction, expected",
    [
        ("gelu", "", "forward", 4),
        ("swiglu", "", "backward", 5),
        ("swiglu", "delayed", "forward", 3),
        ("swiglu", "current", "backward", 8),
        ("RMSNorm", "delayed", "forward", 4),
    ],
)
def test_bytes_per_element_of_the_input(name, cast, direction, expected):
    assert kernels.op_step(name, cast, (256, 512), direction, CPU).moved / 2**17 == pytest.approx(expected, abs=0.02)


def test_the_plain_layer_computes_what_tek_does(monkeypatch):
    """Or its time would be that of other work. tek's QKV rows are grouped by KV head unless told otherwise."""
    built = []
    make = functools.partial(tek.pytorch.TransformerLayer, qkv_weight_interleaved=False)
    monkeypatch.setattr(tek.pytorch, "TransformerLayer", lambda *a, **k: built.append(make(*a, **k)) or built[0])
    layers.engine_step(tek.pytorch, LAYER, "", CPU)
    ours, plain = built[0].float(), layers.PlainLayer(LAYER, CPU).float()
    pairs = zip(ours.parameters(), plain.parameters(), strict=True)
    with torch.no_grad():
        for mine, theirs in pairs:
            mine.copy_(theirs.normal_(std=0.3))
    x = torch.randn(LAYER.batch, LAYER.sequence, LAYER.hidden)
    got, want = plain(x), ours(x, rotary_pos_emb=tek.pytorch.RotaryPositionEmbedding(LAYER.head_size)(LAYER.sequence))
    assert (got - want).norm() < 2**-8 * (want - x).norm()  # the plain layer's angles are BF16
