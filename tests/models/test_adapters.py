"""Adapters and transformers models, against peft and transformers themselves."""

import json
import shutil
import subprocess
import warnings

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import tokens

import mechprobe as mp

PROMPTS, ANSWERS = [tokens(8), tokens(5) + tokens(6, 1)], [[[7, 8], [9]]] * 2
KINDS = {
    "lora": ("llama", {}, {"target_modules": "all-linear"}),
    "dora": ("llama", {}, {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "use_rslora": True}),
    "a trained norm": ("llama", {}, {"target_modules": ["v_proj"], "modules_to_save": ["model.norm"]}),
    "one of two tied tables": ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
    "a fused projection": ("gpt2", {"num_key_value_heads": "unset"}, {"target_modules": ["c_attn"]}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def tuned(base, **settings):
    torch.manual_seed(1)
    model = peft.get_peft_model(tiny.oracle(base), peft.LoraConfig(r=4, lora_dropout=0.5, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    return model.eval()


@pytest.fixture(scope="module")
def adapter(folder, tmp_path_factory):
    tuned(folder, target_modules=["q_proj", "v_proj"]).save_pretrained(path := tmp_path_factory.mktemp("adapter"))
    return path


def scores(model):
    return model.read(PROMPTS, {"scores": mp.LogProb(ANSWERS)})["scores"]


def snapshot(model):
    modules = [(name, type(m), m.training, len(m._forward_hooks)) for name, m in model.named_modules()]
    weights = [(name, w.dtype, w.requires_grad, w.stride(), w.tolist()) for name, w in model.named_parameters()]
    return modules, weights, model.config._attn_implementation, model.config.to_dict()


@pytest.mark.parametrize("name", KINDS)
def test_an_adapters_readouts_are_pefts_own(tmp_path, name):
    kind, sizes, settings = KINDS[name]
    base = tiny.build(tmp_path / "base", kind, **sizes)
    own = tuned(base, **settings)
    own.save_pretrained(tmp_path / "adapter")
    tiny.states(own, PROMPTS[0])  # transformers adds hooks of its own on this first call
    before = snapshot(own)
    for model in (
        mp.load(tmp_path / "adapter"),
        mp.load(base, adapter=tmp_path / "adapter"),
        mp.load(tiny.oracle(base), adapter=tmp_path / "adapter"),
        mp.load(own, tokenizer=tiny.tokenizer()),
    ):
        tiny.assert_matches(model, own, PROMPTS, ANSWERS)
    assert snapshot(own) == before
    assert (scores(model) - scores(mp.load(base))).abs().max() > 0.01


def test_an_adapter_on_half_weights_is_not_rounded(tmp_path):
    base = tiny.build(tmp_path / "base", dtype=torch.bfloat16)
    (own := tuned(base, target_modules=["q_proj", "v_proj"])).save_pretrained(tmp_path / "adapter")
    tiny.assert_matches(mp.load(tmp_path / "adapter", weights="half"), own, PROMPTS, ANSWERS)


def test_an_adapter_counts_as_it_stands_in_the_model_handed_in(folder, adapter, model):
    own, expected = peft.PeftModel.from_pretrained(tiny.oracle(folder), adapter), scores(mp.load(adapter))
    with own.disable_adapter():
        torch.testing.assert_close(scores(mp.load(own)), scores(model), atol=1e-4, rtol=0)
    own.merge_adapter()
    for given in (own, tiny.oracle(adapter)):  # transformers attaches an adapter without a PeftModel
        torch.testing.assert_close(scores(mp.load(given)), expected, atol=1e-4, rtol=0)


def test_an_adapter_loads_by_its_hub_name(folder, adapter, tmp_path, monkeypatch):
    """From a hub cache of this test's own, offline."""
    repository = tmp_path / "models--someone--tuned"
    shutil.copytree(adapter, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    named = mp.load("someone/tuned")
    assert named.revision.startswith("a" * 40) and torch.equal(scores(named), scores(mp.load(adapter)))


def test_an_adapter_that_could_be_ignored_or_applied_twice_is_refused(folder, adapter, tmp_path):
    both = shutil.copytree(adapter, shutil.copytree(folder, tmp_path / "both"), dirs_exist_ok=True)
    renamed = shutil.copytree(adapter, tmp_path / "renamed")
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({f"old.{key}": value for key, value in weights.items()}, renamed / "adapter_model.safetensors")
    prefix = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for arguments, message in (
        ({"model": both}, "both a model's weights and an adapter"),
        ({"model": adapter, "adapter": adapter}, "an adapter itself"),
        ({"model": tiny.oracle(adapter), "adapter": adapter}, "has an adapter already"),
        ({"model": folder, "adapter": folder}, "is not an adapter"),
        ({"model": renamed}, "does not fit"),
        ({"model": tiny.build(tmp_path / "short", num_hidden_layers=2), "adapter": adapter}, "does not fit"),
        ({"model": tiny.build(tmp_path / "wide", hidden_size=64), "adapter": adapter}, "does not fit"),
        ({"model": peft.get_peft_model(tiny.oracle(folder), prefix)}, "virtual tokens"),
    ):
        with pytest.raises(mp.MechprobeError, match=message):
            mp.load(**arguments)


def test_an_adapter_is_part_of_a_models_identity(folder, adapter, direction, tmp_path):
    with pytest.raises(mp.MechprobeError, match="weights are not those"):
        mp.load(adapter).read(PROMPTS, {"x": mp.Projection(direction)})
    stronger = shutil.copytree(adapter, tmp_path / "adapter")
    mp.run_study(tiny.study(stronger), tmp_path / "run", progress=False)
    config = json.loads((stronger / "adapter_config.json").read_text())
    (stronger / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 99}))
    with pytest.raises(mp.MechprobeError, match="holds another run"):
        mp.run_study(tiny.study(stronger), tmp_path / "run", progress=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_model_is_left_as_it_was_found(tmp_path, dtype):
    folder = tiny.build(tmp_path, dtype=dtype)
    own, words = transformers.AutoModelForCausalLM.from_pretrained(folder).train(), tiny.tokenizer()
    before = snapshot(own), words.backend_tokenizer.to_str(), words.pad_token
    model = mp.load(own, tokenizer=words)
    tiny.assert_matches(model, tiny.oracle(folder), PROMPTS, ANSWERS)
    assert model.identity() == mp.load(folder).identity()
    assert (snapshot(own), words.backend_tokenizer.to_str(), words.pad_token) == before


def test_a_hook_on_a_transformers_model_still_acts(folder):
    own = tiny.oracle(folder)
    own.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, arguments, out: out * 0)
    tiny.assert_matches(mp.load(own), own, PROMPTS, ANSWERS, path="plain")


def quantised(folder, method, weights):
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": method} if method else {})))
    return folder


def test_fp8_weights_get_their_scales_or_are_refused(folder, tmp_path):
    weights, exact = load_file(folder / "model.safetensors"), tiny.oracle(folder)
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        scales = 0.002 + 0.002 * torch.rand(*(side // 16 for side in weights[key].shape))
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[key], weights[f"{key}_scale_inv"] = (weights[key] / spread).to(torch.float8_e4m3fn), scales
        exact.get_parameter(key).data = weights[key].float() * spread
    path = shutil.copytree(folder, tmp_path / "model")
    with pytest.raises(mp.MechprobeError, match="quantised weights"):
        mp.load(quantised(path, None, weights))
    with pytest.raises(mp.MechprobeError, match="quantised with gptq"):
        mp.load(quantised(path, {"quant_method": "gptq", "bits": 4}, weights))
    quantised(path, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}, weights)
    tiny.assert_matches(mp.load(path, weights="half"), exact, PROMPTS, ANSWERS)
    down = exact.model.layers[0].mlp.down_proj
    down.weight = torch.nn.Parameter(down.weight.to(torch.float8_e4m3fn))
    with pytest.raises(mp.MechprobeError, match="are quantised"):
        mp.load(exact)


@pytest.mark.parametrize(
    ("block_size", "scale_name", "message"),
    [
        (24, "weight_scale_inv", "not a whole number of scale blocks"),
        (7, "weight_scale_inv", "not a whole number"),
        (16, "weight_scale", "without its scales"),
    ],
)
def test_fp8_scales_that_transformers_would_misapply_are_refused(folder, tmp_path, block_size, scale_name, message):
    weights, key = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    weights[key.replace("weight", scale_name)] = torch.rand(*(-(-side // block_size) for side in weights[key].shape))
    weights[key] = weights[key].to(torch.float8_e4m3fn)
    config = {"quant_method": "fp8", "weight_block_size": [block_size] * 2, "activation_scheme": "dynamic"}
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load(quantised(shutil.copytree(folder, tmp_path / "model"), config, weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp4_weights_get_their_scales(tmp_path, dtype):
    sizes = {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    tiny.build(tmp_path, "gpt_oss", dtype=dtype, **sizes)
    weights, exact = load_file(tmp_path / "model.safetensors"), tiny.oracle(tmp_path)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # of the format E2M1, whose fourth bit is the sign
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-5, -2, codes.shape[:-1])
        weights[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{key}_scales"] = (powers + 127).byte()
        exact.get_parameter(key).data = (torch.cat([sizes, -sizes])[codes] * 2.0 ** powers[..., None]).flatten(2).mT
    model = mp.load(quantised(tmp_path, {"quant_method": "mxfp4"}, weights), weights="half")
    assert {weight.dtype for weight in model.hooked.parameters() if weight.ndim == 3} == {dtype}
    tiny.assert_matches(model, exact, PROMPTS, ANSWERS)


def test_the_reference_shares_no_cast_with_what_it_checks(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mechprobe.engine.kernels.precision._Cast.forward", lambda self, weight: weight.to(self.dtype) * 1.1
    )
    with pytest.raises(mp.MechprobeError, match="does not reproduce"):
        mp.load(tiny.build(tmp_path, dtype=torch.bfloat16), weights="half")


def test_loading_a_multimodal_model_installs_nothing(tmp_path, monkeypatch):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.SIZES | {"head_dim": 8}, vision_config=eyes | {"image_size": 32}, mm_tokens_per_image=4
    )
    (own := transformers.Gemma3ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()  # Mistral Small 3.1 keeps its template in the next file alone
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    started = []
    monkeypatch.setattr(subprocess, "check_call", started.append)
    with warnings.catch_warnings(action="ignore"):
        model = mp.load(tmp_path)
    assert not started and model.tokenizer.decode(model.tokens(tiny.chat("Hi"))).endswith("<|assistant|>")
    assert scores(model)[0, 0].item() == pytest.approx(tiny.score(own, PROMPTS[0], [7, 8]).mean().item(), abs=1e-4)
