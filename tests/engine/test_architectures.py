"""Other architectures are right on the packed path, right on a slower one, or refused."""

import pytest
import tiny
import torch
import transformers
from tiny import assert_matches, tokens

import mechprobe as mp
from mechprobe.engine import decoding

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
NO_GROUPS = {"num_key_value_heads": "unset"}
PACKED = {
    # The study's two, at 1/32 and 1/16 of their width, with their head counts or ratios and rotary settings.
    "llama 3.1": (
        "llama",
        {
            "hidden_size": 128,
            "intermediate_size": 448,
            "num_attention_heads": 8,
            "rope_parameters": LLAMA3,
            "max_position_embeddings": 131072,
        },
    ),
    "mistral small": (
        "mistral",
        {
            "hidden_size": 160,
            "intermediate_size": 1024,
            "num_attention_heads": 8,
            "head_dim": 16,
            "sliding_window": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e8},
            "max_position_embeddings": 32768,
        },
    ),
    "mistral with a window": ("mistral", {"sliding_window": 6}),
    "qwen2.5": ("qwen2", {}),
    "qwen2 with some windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma 2": (
        "gemma2",
        {
            "head_dim": 16,
            "sliding_window": 6,
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 8,
        },
    ),
    "gemma 3": (
        "gemma3_text",
        {
            "head_dim": 16,
            "sliding_window": 6,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "gpt-neox": ("gpt_neox", NO_GROUPS),
    "gpt-2": ("gpt2", NO_GROUPS),
    "phi-3": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3 mixture": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "granite": ("granite", {"residual_multiplier": 0.5, "logits_scaling": 4.0, "embedding_multiplier": 3.0}),
    "attention sinks": (
        "gpt_oss",
        {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    ),
}
UNPACKED = {
    "alibi (bloom)": ("bloom", NO_GROUPS),
    "alibi (mpt)": ("mpt", NO_GROUPS),
    "local attention": (
        "gpt_neo",
        NO_GROUPS | {"attention_types": [[["global", "local", "global"], 1]], "window_size": 6},
    ),
    "dynamic rotary": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "long rotary": (
        "phi3",
        {
            "original_max_position_embeddings": 26,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "short_factor": [1.0] * 4,
                "long_factor": [4.0] * 4,
            },
        },
    ),
    "a window that is not used": ("llama", {"sliding_window": 16}),
    "state space": ("mamba", NO_GROUPS | {"state_size": 4}),
}
PROMPTS = [tokens(20) + tokens(5, 1), tokens(20) + tokens(9, 2), tokens(3)]
ANSWERS = [[tokens(8, 3), tokens(2, 3) + tokens(7, 4)]] * 3


def assert_greedy(model, reference):
    for prompt, (drawn,) in zip(PROMPTS, model.generate(PROMPTS, max_tokens=9, temperature=0).ids, strict=True):
        logits = reference(torch.tensor([prompt + drawn])).logits[0, len(prompt) - 1 : -1]
        assert drawn == logits.argmax(-1).tolist()


@pytest.mark.parametrize("name", PACKED)
def test_packed(tmp_path, name):
    kind, settings = PACKED[name]
    model, reference = mp.load(tiny.build(tmp_path, kind, **settings)), tiny.oracle(tmp_path)
    model.engine.configure(pass_size=17, tile_size=5, max_tile_size=10)
    assert assert_matches(model, reference, PROMPTS, ANSWERS).path == "packed"
    assert_greedy(model, reference)


@pytest.mark.parametrize("name", ["gemma 2", "gpt-neox", "mixtral", "granite"])
@pytest.mark.parametrize("site", ["attn_out", "mlp_out", "head", "k"])
def test_patching_agrees_on_both_paths(tmp_path, name, site):
    kind, settings = PACKED[name]
    model = mp.load(tiny.build(tmp_path, kind, **settings))
    arguments = (model, tokens(3) + tokens(9, 1), tokens(12), {"odds": mp.LogOdds([[7, 8]], [[9]])})
    fast = mp.patch(*arguments, site=site, by="layer")
    model.hooked.add_hook("blocks.0.hook_resid_pre", lambda x, hook: x)
    slow = mp.patch(*arguments, site=site, by="layer")
    assert fast.path == "packed"
    assert slow.path == "plain" and slow.effects("odds").abs().max() > 1e-3
    torch.testing.assert_close(fast["odds"], slow["odds"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", UNPACKED)
def test_unpacked(tmp_path, name):
    kind, settings = UNPACKED[name]
    model, reference = mp.load(tiny.build(tmp_path, kind, **settings)), tiny.oracle(tmp_path)
    model.engine.configure(pass_size=40)
    out = model.read(PROMPTS, {"scores": mp.LogProb(ANSWERS)})
    expected = [[tiny.score(reference, p, a).mean() for a in own] for p, own in zip(PROMPTS, ANSWERS, strict=True)]
    assert model.why_plain() and out.path == ("plain" if name in ("long rotary", "state space") else "cached")
    torch.testing.assert_close(out["scores"], torch.tensor(expected), atol=1e-4, rtol=0)
    if name != "long rotary":  # whose earlier logits change as a sequence grows
        assert_greedy(model, reference)
    assert decoding.select_decoding_path(model.engine, set(), 20) == "cached"


def test_the_text_model_of_a_multimodal_wrapper_is_packed(tmp_path):
    text = tiny.SIZES | PACKED["gemma 3"][1]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14})
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for weight in reference.parameters():
            weight.add_(torch.randn_like(weight) * 0.2)
    reference.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_matches(model := mp.load(tmp_path), reference, PROMPTS, ANSWERS)
    assert_greedy(model, reference)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    tiny.build(tmp_path, "gemma3_text", head_dim=16, use_bidirectional_attention=True)
    with pytest.raises(mp.MechprobeError, match="not a causal language model"):
        mp.load(tmp_path)


def test_a_bridge_that_strays_from_transformers_is_refused(folder, monkeypatch):
    from transformer_lens.model_bridge.generalized_components import LinearBridge

    real = LinearBridge.forward
    monkeypatch.setattr(LinearBridge, "forward", lambda *args: real(*args) * 1.1)
    with pytest.raises(mp.MechprobeError, match="does not reproduce"):
        mp.load(folder)


def test_a_decomposition_by_source_span_shares_prefixes_in_blocks_that_scale_their_outputs(tmp_path):
    kind, settings = PACKED["granite"]
    model = mp.load(tiny.build(tmp_path, kind, **settings))
    prompts = [[*tokens(20), token] for token in (7, 8, 9)]
    direction = mp.Direction(torch.ones(model.n_layers, model.d_model))
    initial_count = model.engine.token_count
    mp.decompose(model, prompts, direction, source_spans={"last": "last"})
    assert model.engine.token_count - initial_count == 23
