"""`tek.pytorch.convert` on Hugging Face's models, and the example that gives Llama tek's `TransformerLayer`."""

import argparse
import copy
import importlib.util
import inspect
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")

from safetensors.torch import load_file  # noqa: E402

import tek.pytorch as te  # noqa: E402
from tek.common.recipe import Float8CurrentScaling  # noqa: E402
from tek.debug import compare  # noqa: E402
from tek.pytorch.tests import support  # noqa: E402
from tek.pytorch.tests.support import RECIPES, assert_same, delayed, inside, scaling_state  # noqa: E402

EXAMPLE = Path(__file__).parents[3] / "examples" / "hf_llama.py"
PRETRAINED = "distilbert/distilgpt2"
VOCABULARY = 101  # odd, as GPT-2's is
#: E4M3 moves an element by at most 2^-4. A wrong operand or layout moves the logits by all of their norm.
FP8_BUDGET = 2**-3
every_model = pytest.mark.parametrize("name", ["llama", "tied-llama", "gpt2"])
both_layouts = pytest.mark.parametrize("name", ["llama", "gpt2"])


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def build(name, device, **options):
    """In FP32. Weights are larger than usual, so that the layers and not the embeddings decide the logits."""
    torch.manual_seed(0)
    options |= {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
    if name == "gpt2":
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, n_positions=32, **dropout, **options)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        options["tie_word_embeddings"] = name == "tied-llama"
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def converted(model, **options):
    te.convert(model, min_features=0, **options)
    return model


def tokens(device, seed=0):
    return torch.randint(3, VOCABULARY, (2, 16), generator=torch.Generator().manual_seed(seed)).to(device)


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def gradients(model, ids, recipe=None, forward=None):
    model.zero_grad()
    with torch.autocast(ids.device.type, torch.bfloat16), te.autocast(recipe is not None, recipe=recipe):
        output = (model if forward is None else forward)(ids, labels=ids, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits.detach()} | {
        name: x.grad for name, x in model.named_parameters() if x.requires_grad
    }


def train(model, device, recipe, steps=2, start=0, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range(start, start + steps):
        found = gradients(model, tokens(device, index), recipe, forward)
        optimizer.step()
    return found | scaling_state(model)


@every_model
def test_every_linear_layer_quantizes_and_follows_the_original(name, device, evidence):
    original, model, ids = build(name, device), build(name, device), tokens(device)
    result = te.convert(model, min_features=0)
    assert len(result.converted) == (9 if name == "gpt2" else 15) and not result.left
    expected = gradients(original, ids)
    assert_same(gradients(model, ids)["logits"], expected["logits"])
    actual = gradients(model, ids, Float8CurrentScaling())
    assert all(model.get_submodule(layer).fp8_meta["recipe"].float8_current_scaling() for layer in result.converted)
    assert not actual["logits"].equal(expected["logits"])
    evidence.error("logits", error(actual.pop("logits"), expected["logits"]), FP8_BUDGET)
    evidence.error("gradients, in E5M2", max(error(x, expected[key]) for key, x in actual.items()), 2 * FP8_BUDGET)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_conv1d_is_a_linear_of_the_transposed_weight(recipe, frozen, device):
    linear = support.make_layer(device, out_features=96)
    conv = converted(transformers.pytorch_utils.Conv1D(96, support.WIDTH).to(device, torch.bfloat16))
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    x, grad = support.batch(device)[0], support.randn(32, 96, device=device)
    actual, expected = (support.step(m.requires_grad_(not frozen), RECIPES[recipe](), x, grad) for m in (conv, linear))
    assert_same(actual, {key: value.T if key == "weight" else value for key, value in expected.items()})


@every_model
def test_save_pretrained_writes_a_plain_checkpoint(name, device, tmp_path):
    model = converted(build(name, device))
    train(model, device, delayed())
    model.save_pretrained(tmp_path / "converted")
    build(name, device).save_pretrained(tmp_path / "plain")
    files = [load_file(tmp_path / folder / "model.safetensors") for folder in ("converted", "plain")]
    assert {key: x.shape for key, x in files[0].items()} == {key: x.shape for key, x in files[1].items()}
    assert (tmp_path / "converted/config.json").read_text() == (tmp_path / "plain/config.json").read_text()

    loaded, report = type(model).from_pretrained(tmp_path / "converted", output_loading_info=True)
    assert not any(report.values()), report
    ids = tokens(device)
    assert_same(loaded.to(device)(ids).logits, model.eval()(ids).logits)
    for one in (model, converted(loaded)):
        assert (one.lm_head.weight is one.get_input_embeddings().weight) == (name != "llama")
    assert_same(*(inside(Float8CurrentScaling(), one)(ids).logits for one in (loaded, model)))


def test_the_result_names_experts_that_are_not_linear_layers():
    with torch.device("meta"):
        model = transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=1))
    result = te.convert(model, min_features=0)
    assert len(result.converted) == 4 and "stacked" in result.left["layers.0.mlp.experts"]


@both_layouts
def test_generate(name, device):
    original, model = build(name, device).eval(), converted(build(name, device)).eval()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(device)[:1, :5]
    expected = original.generate(prompt, pad_token_id=0, **options)
    assert_same(model.generate(prompt, pad_token_id=0, **options).logits, expected.logits)
    actual = inside(Float8CurrentScaling(), model.generate)(prompt, pad_token_id=0, **options)
    assert actual.sequences.shape == (1, 8) and 0 < error(actual.logits[0], expected.logits[0]) < FP8_BUDGET


@pytest.mark.parametrize(("name", "reentrant"), [("llama", False), ("gpt2", True)])
def test_gradient_checkpointing_changes_nothing(name, reentrant, device):
    model = converted(build(name, device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(train(model, device, delayed()), train(converted(build(name, device)), device, delayed()))


@both_layouts
def test_the_vocabulary_can_grow(name, device):
    model = converted(build(name, device))
    model.resize_token_embeddings(128, mean_resizing=False)
    assert train(converted(model), device, delayed())["logits"].shape[-1] == 128
    assert "scaling_fwd" in model.lm_head.fp8_meta


@pytest.mark.full
@both_layouts
def test_compile_makes_one_graph_that_trains_as_eager_does(name, device):
    """Five steps, since a compiled layer's later calls replay a recording of its third."""
    torch.compiler.reset()
    # The compiler rounds SiLU's gradient in its own way, and cannot trace the warning of a model with no loss_type.
    # While traced, transformers gives SDPA a mask, and so another kernel.
    eager, model = (converted(build(name, device, hidden_act="relu"), recipe=delayed()) for _ in range(2))
    for one in (eager, model):
        one.set_attn_implementation("eager")
    model.loss_type = "ForCausalLM"
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(train(model, device, None, 5, forward=compiled), train(eager, device, None, 5))


@both_layouts
@pytest.mark.parametrize("order", ["first", "last"])
def test_peft_adapts_a_converted_model_and_merges_into_it(name, order, device, tmp_path):
    peft = pytest.importorskip("peft")
    model, ids = build(name, device), tokens(device)
    if order == "first":
        converted(model, recipe=delayed())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, fan_in_fan_out=name == "gpt2", task_type="CAUSAL_LM"))
    if order == "last":
        left = te.convert(model, min_features=16, recipe=delayed()).left
        assert len(left) == (8 if name == "llama" else 4) and all("lora_" in layer for layer in left)
    found = train(model.train(), device, None)
    assert all(x.any() for key, x in found.items() if "lora_" in key) and any("base_layer.scaling" in x for x in found)
    expected = model.eval()(ids).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert error(merged(ids).logits, expected) < 1e-5 < error(build(name, device)(ids).logits, expected)


def test_compare_measures_gpt2_as_it_would_be_converted(device):
    found, expected = (
        compare(model, tokens(device), ["current"], loss=lambda output: output.logits.square().mean())
        for model in (build("gpt2", device), converted(build("gpt2", device)))
    )
    assert len(found.layers) == 9 and found.output == pytest.approx(expected.output, rel=0.01)
    errors = [{layer.name: layer.errors["current"] for layer in one.layers} for one in (found, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


def test_a_model_keeps_its_recipe_when_accelerate_wraps_and_unwraps_it(device):
    accelerate = pytest.importorskip("accelerate")
    model, expected = (converted(build("tied-llama", device), recipe=Float8CurrentScaling()) for _ in range(2))
    signature, ids = inspect.signature(build("tied-llama", "cpu").forward), tokens(device)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    model = accelerator.prepare(model)
    assert inspect.signature(model.forward) == signature
    assert_same(model(ids).logits, gradients(expected, ids)["logits"].float())
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_same(model(ids).logits, expected(ids).logits)
    assert not copy.deepcopy(model).eval()(ids).logits.equal(model(ids).logits)
    assert_same(*(converted(one, recipe=delayed())(ids).logits for one in (model, expected)))
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.full), "gpt2"])
def test_trainer_resumes_delayed_scaling_bit_for_bit(name, device, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": x, "labels": x, "unused": "text"} for seed in range(4) for x in tokens("cpu", seed)]
    options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    options |= {"bf16": True, "use_cpu": device.type == "cpu", "report_to": "none", "disable_tqdm": True}

    def run(checkpoint):
        model = converted(build(name, device), recipe=delayed(), extra_state=True)
        arguments = transformers.TrainingArguments(tmp_path, **options)
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use DataParallel
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model

    whole, resumed = run(None), run(str(tmp_path / "checkpoint-2"))
    assert whole.lm_head.fp8_meta["scaling_bwd"].amax_history[1:, 0].all()
    assert_same(*(dict(x.named_parameters()) | scaling_state(x) for x in (resumed, whole)))
    _, report = type(whole).from_pretrained(tmp_path / "checkpoint-4", output_loading_info=True)
    assert not report["missing_keys"] and all(key.endswith("._extra_state") for key in report["unexpected_keys"])


@pytest.mark.full
def test_pretrained_gpt2_keeps_its_loss_in_fp8(device, evidence):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, local_files_only=True).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, local_files_only=True)
    except OSError:
        pytest.skip(f"{PRETRAINED} is not in Hugging Face's cache")
    ids = tokenizer(argparse.__doc__, return_tensors="pt").input_ids[:, :256].to(device)
    with torch.no_grad():
        expected = model(ids, labels=ids).loss.item()
        assert len(te.convert(model, min_features=0, skip="lm_head").converted) == 24
        actual = inside(Float8CurrentScaling(), model)(ids, labels=ids).loss.item()
    assert actual != expected
    evidence.error("loss", abs(actual / expected - 1), 0.02)


@pytest.fixture(scope="module")
def example():
    if not EXAMPLE.exists():
        pytest.skip("the examples are in a clone, and tek was installed from a wheel")
    spec = importlib.util.spec_from_file_location("hf_llama", EXAMPLE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.claim("te-2.13", 2572)
def test_llama_on_transformer_layers_gives_the_same_logits(example, device, evidence):
    original, ids = build("llama", device, head_dim=32).eval(), tokens(device)
    for name, parameter in original.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    example.swap_layers(model := copy.deepcopy(original))
    assert sum(isinstance(layer, te.TransformerLayer) for layer in model.modules()) == 2
    padded = (torch.arange(16) >= torch.tensor([[0], [5]])).to(device)
    for label, mask in (("whole", torch.ones_like(padded)), ("padded on the left", padded)):
        with torch.no_grad():
            actual, expected = (one(ids, mask, output_hidden_states=True) for one in (model, original))
        assert [x.shape for x in actual.hidden_states] == [(2, 16, 64)] * 3
        # TF32, which attention may use for FP32 on a GPU, rounds by 2^-11.
        evidence.error(f"logits, {label}", error(actual.logits[mask], expected.logits[mask]), 2**-9)


def test_the_llama_example_generates_checkpoints_and_trains(example, device, capsys):
    original, prompt = build("llama", device).eval(), tokens(device)[:1, :5]
    example.swap_layers(model := copy.deepcopy(original))
    assert_same(*(one.generate(prompt, max_new_tokens=3, pad_token_id=0) for one in (model, original)))
    with pytest.raises(ValueError, match="use_cache"):
        model(prompt, use_cache=True)
    expected = gradients(model.train(), prompt)
    model.gradient_checkpointing_enable()
    assert_same(gradients(model, prompt), expected)
    example.main([])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(losses) == 5 and losses[-1] < 0.9 * losses[0]
