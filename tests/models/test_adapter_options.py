"""Adapters over peft's options, against peft itself on float32 weights. The base must stay as it was."""

import copy
import json

import architectures
import peft
import pytest
import tiny
import torch
import transformers
from tiny import tokens

import mechprobe as mp

ATTENTION = {"target_modules": ["q_proj", "v_proj"], "r": 4}
CONFIGS = {
    "all biases": lambda: peft.LoraConfig(**ATTENTION, bias="all"),
    "its own layers' biases": lambda: peft.LoraConfig(**ATTENTION, bias="lora_only"),
    "lora_bias": lambda: peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_bias=True),
    "OLoRA": lambda: peft.LoraConfig(**ATTENTION, init_lora_weights="olora"),
    "PiSSA": lambda: peft.LoraConfig(**ATTENTION, init_lora_weights="pissa"),
    "DoRA with patterns": lambda: peft.LoraConfig(**ATTENTION, use_dora=True, rank_pattern={"q_proj": 2}),
    "modules_to_save": lambda: peft.LoraConfig(**ATTENTION, modules_to_save=["lm_head", "up_proj"]),
    "tied modules_to_save": lambda: peft.LoraConfig(
        **ATTENTION, modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "tied targets": lambda: peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True),
    "tied trainable tokens": lambda: peft.LoraConfig(**ATTENTION, trainable_token_indices=[7, 8]),
    "a saved MLP": lambda: peft.LoraConfig(**ATTENTION, modules_to_save=["mlp"]),
    "replicated layers": lambda: peft.LoraConfig(**ATTENTION, layer_replication=[(0, 2), (1, 3)]),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "LoHa": lambda: peft.LoHaConfig(**ATTENTION),
}
PROMPT, ANSWER = tokens(8), [7, 8, 9]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train_adapter(base, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(base, config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight) * weight.requires_grad)
    return model.eval()


def assert_same_scores(model, reference, answer=ANSWER):
    for path in ("auto", "plain"):
        actual = model.read([PROMPT], {"x": mp.PerToken(mp.LogProb([[answer]]))}, path=path)["x"][0, 0]
        torch.testing.assert_close(actual, tiny.score(reference, PROMPT, answer), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_an_option(tmp_path, name, dtype):
    base = tiny.build(tmp_path / "base", dtype=dtype, attention_bias=True, tie_word_embeddings="tied" in name)
    trained = train_adapter(tiny.oracle(base), CONFIGS[name]())
    trained.save_pretrained(adapter := tmp_path / "adapter")
    reference = peft.PeftModel.from_pretrained(tiny.oracle(base), adapter).eval()
    assert (tiny.score(reference, PROMPT, ANSWER) - tiny.score(tiny.oracle(base), PROMPT, ANSWER)).abs().max() > 0.01
    assert_same_scores(mp.load(adapter, weights="half"), reference)
    assert_same_scores(mp.load(trained), trained)

    in_memory = transformers.AutoModelForCausalLM.from_pretrained(base)
    before = copy.deepcopy(in_memory.state_dict())
    assert_same_scores(mp.load(in_memory, adapter=adapter), reference)
    torch.testing.assert_close(in_memory.state_dict(), before, atol=0, rtol=0)


def test_an_adapter_that_depends_on_the_tokens_is_refused(folder):
    config = peft.LoraConfig(**ATTENTION, alora_invocation_tokens=[7], task_type="CAUSAL_LM")
    with pytest.raises(mp.MechprobeError, match="cannot merge"):
        mp.load(train_adapter(tiny.oracle(folder), config))


def test_a_randomised_initialisation_is_refused_from_files(folder, tmp_path):
    trained = train_adapter(tiny.oracle(folder), peft.LoraConfig(**ATTENTION, init_lora_weights="pissa_niter_4"))
    trained.save_pretrained(tmp_path)
    with pytest.raises(mp.MechprobeError, match="randomised SVD"):
        mp.load(tmp_path)
    assert_same_scores(mp.load(trained), trained)


def test_an_adapter_on_expert_parameters(tmp_path):
    base = tiny.oracle(tiny.build(tmp_path / "base", "mixtral", num_local_experts=4))
    trained = train_adapter(base, peft.LoraConfig(**ATTENTION, target_parameters=["mlp.experts.down_proj"]))
    trained.save_pretrained(tmp_path / "adapter")
    for given in (trained, tmp_path / "adapter"):
        assert_same_scores(mp.load(given), trained)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=["frozen", "trained"])
def test_added_tokens(tmp_path, is_tied, options):
    base = tiny.oracle(tiny.build(tmp_path / "base", tie_word_embeddings=is_tied))
    base.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    trained = train_adapter(base, peft.LoraConfig(**ATTENTION, **options))
    trained.save_pretrained(tmp_path / "adapter")
    assert_same_scores(mp.load(tmp_path / "adapter"), trained, [7, tiny.VOCAB + 1, 9])


@pytest.mark.parametrize("name", ["llama4", "qwen3_5"])
def test_an_adapter_of_a_multimodal_checkpoints_text_model(tmp_path, name):
    architectures.build_model(name).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    trained = train_adapter(tiny.oracle(tmp_path / "base"), peft.LoraConfig(**ATTENTION))
    trained.save_pretrained(tmp_path / "adapter")
    assert_same_scores(mp.load(tmp_path / "adapter"), trained)
    assert_same_scores(mp.load(tmp_path / "base", adapter=tmp_path / "adapter"), trained)


def test_an_adapter_of_a_quantised_base_is_told_how_to_load(tmp_path):
    base = tiny.build(tmp_path / "base")
    train_adapter(tiny.oracle(base), peft.LoraConfig(**ATTENTION)).save_pretrained(tmp_path / "adapter")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"load_in_4bit": True}}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(mp.MechprobeError, match=r"mp\.load\(unquantised_model, adapter="):
        mp.load(tmp_path / "adapter")
