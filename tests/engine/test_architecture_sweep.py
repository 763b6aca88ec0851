"""A representative part of the sweep in architecture_checks.py, and models that were edited in memory."""

import copy
import json
import sys
import types
from functools import wraps

import architectures
import pytest
import tiny
import torch
import transformers
from architecture_checks import ODDS, TARGET, assert_close, check_architecture, check_model, check_read
from hook_reference import HookReference
from safetensors.torch import save_file
from torch import nn

import mechprobe as mp
from mechprobe.engine.kernels import precision

# The path of reads and the checks that are refused, by architecture.
EXPECTED = {
    "deepseek_v3": ("packed", ["export"]),
    "gemma3n_text": ("packed", ["block sites", "decompose", "lens", "attention", "source spans", "export"]),
    "gemma4": ("packed", ["attention", "export"]),
    "gemma4_text, keys as values": ("packed", ["attention", "export"]),
    "gpt_neox": ("packed", ["block sites"]),
    "gpt_oss": ("packed", ["export"]),
    "granitemoehybrid": ("cached", ["block sites", "neurons", "export"]),
    "granitemoehybrid, dense": ("packed", ["neurons", "export"]),
    "lfm2": ("cached", ["export"]),
    "llama4": ("cached", ["attention", "export"]),
    "qwen3_5": ("cached", ["source spans", "export"]),
    "qwen3_next": ("cached", ["source spans", "export"]),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_an_architecture(tmp_path, name):
    outcome = check_architecture(name, tmp_path)
    assert not outcome.wrong, "\n".join(outcome.wrong.values())
    assert (outcome.path, list(outcome.refused)) == EXPECTED[name], outcome.refused


@pytest.mark.parametrize("name", ["bert", "gpt_bigcode, multi-head", "biogpt"])
def test_an_unsupported_architecture_is_refused_on_loading(tmp_path, name):
    outcome = check_architecture(name, tmp_path)
    assert outcome.status == "refused" and list(outcome.refused) == ["load"]


def test_the_checks_notice_a_wrong_model():
    model, other = architectures.build_model("llama"), architectures.build_model("llama")
    other.model.layers[0].self_attn.o_proj.weight.data *= 1.01
    assert len(check_model(lambda: mp.load(other), model).wrong) >= 9


def test_gemma_3n_loads_from_its_published_layout_without_timm(tmp_path):
    text_model = architectures.build_model("gemma3n_text")
    weights = {f"model.language_model.{key}": value for key, value in text_model.model.state_dict().items()}
    save_file(weights | {"model.vision_tower.stem.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    config = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text_model.config.to_dict()}))
    tiny.tokenizer().save_pretrained(tmp_path)
    with torch.no_grad():
        check_read(mp.load(tmp_path), HookReference(text_model))


def test_an_installed_gpu_kernel_package_is_not_used(monkeypatch):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
    from transformers.models.lfm2 import modeling_lfm2

    def require_cuda(*args, **kwargs):
        raise RuntimeError("Expected x.is_cuda() to be true")

    model = architectures.build_model("lfm2")
    with torch.no_grad():
        expected = model(torch.tensor([TARGET])).logits[0, -1, [7, 8]].diff()
    monkeypatch.setitem(sys.modules, "causal_conv1d", types.SimpleNamespace(causal_conv1d_fn=require_cuda))
    decorate = use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", decorate(modeling_lfm2.causal_conv1d_fn.__wrapped__))
    monkeypatch.setattr(precision, "_find_kernel_overrides", precision._find_kernel_overrides.__wrapped__)
    assert_close(mp.load(model).read([TARGET], ODDS)["odds"], -expected)
    with pytest.raises(RuntimeError, match="is_cuda"):
        model(torch.tensor([TARGET]))


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_the_length_limit_follows_rotary_scaling(tmp_path, kind):
    rotary = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    model = mp.load(tiny.build(tmp_path, max_position_embeddings=32, rope_parameters=rotary))
    actual = model.read([tiny.tokens(80)], {"x": mp.LogProb([[[7]]])})["x"]
    assert_close(actual[0], tiny.score(tiny.oracle(tmp_path), tiny.tokens(80), [7]))
    with pytest.raises(mp.MechprobeError, match="longer than the 128"):
        model.read([tiny.tokens(129)], ODDS)


def halve_output(module, args, output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


def wrap_forward(module):
    forward = module.forward
    module.forward = wraps(forward)(lambda *args, **kwargs: halve_output(module, args, forward(*args, **kwargs)))


def replace_class(module):
    class Halved(type(module)):
        def forward(self, *args, **kwargs):
            return halve_output(self, args, super().forward(*args, **kwargs))

    module.__class__ = Halved


def halve_input(module, args, kwargs):
    return args, kwargs | {"hidden_states": kwargs["hidden_states"] / 2}


def delete_block(decoder):
    del decoder.layers[1]
    decoder.config.num_hidden_layers -= 1


def swap_blocks(decoder):
    decoder.layers[0], decoder.layers[2] = decoder.layers[2], decoder.layers[0]


EDITS = {
    "a hook on attention": lambda decoder: decoder.layers[1].self_attn.register_forward_hook(halve_output),
    "a pre-hook on attention": lambda decoder: decoder.layers[1].self_attn.register_forward_pre_hook(
        halve_input, with_kwargs=True
    ),
    "a hook on a norm": lambda decoder: decoder.norm.register_forward_hook(halve_output),
    "a hook on a block": lambda decoder: decoder.layers[1].register_forward_hook(halve_output),
    "a wrapped forward": lambda decoder: wrap_forward(decoder.layers[1].mlp),
    "a subclass of attention": lambda decoder: replace_class(decoder.layers[1].self_attn),
    "a subclass of a norm": lambda decoder: replace_class(decoder.layers[1].input_layernorm),
    "another activation": lambda decoder: setattr(decoder.layers[1].mlp, "act_fn", nn.Tanh()),
    "a deleted block": delete_block,
    "swapped blocks": swap_blocks,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_that_was_edited_in_memory_is_the_one_that_runs(edit):
    model = architectures.build_model("llama")
    before = model(torch.tensor([TARGET])).logits
    EDITS[edit](model.model)
    assert not torch.allclose(model(torch.tensor([TARGET]), use_cache=False).logits, before, atol=1e-3)
    outcome = check_model(lambda: mp.load(model), model, name="openai-gpt")  # hooks change the sums within a block
    assert not outcome.wrong, "\n".join(outcome.wrong.values())
    assert set(outcome.refused) <= {"decompose", "lens", "attention", "source spans", "neurons", "export"}, (
        outcome.refused
    )


def test_a_hook_on_a_fused_projection_acts():
    model = architectures.build_model("gpt2")
    model.transformer.h[1].attn.c_attn.register_forward_hook(halve_output)
    with torch.no_grad():
        check_read(mp.load(model), HookReference(model))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda decoder: decoder.layers.pop(1), "has 3 blocks"),
        (lambda decoder: decoder.layers.__setitem__(1, decoder.layers[0]), "one block module at several layers"),
        (lambda decoder: setattr(decoder.layers[1], "mlp", nn.Identity()), "does not support LlamaForCausalLM"),
    ],
)
def test_an_edit_that_cannot_run_is_refused(edit, message):
    model = architectures.build_model("llama")
    edit(model.model)
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load(model)


def test_a_change_after_loading_is_refused_by_name():
    source = architectures.build_model("llama")
    block = source.model.layers[1]
    with block.mlp.register_forward_hook(halve_output):
        hooked_model = mp.load(source)
    with pytest.raises(mp.MechprobeError, match=r"model\.layers\.1\.mlp changed after mp\.load"):
        hooked_model.read([TARGET], ODDS)

    model = mp.load(source)
    expected = model.read([TARGET], ODDS)["odds"]
    with block.self_attn.register_forward_hook(halve_output), pytest.raises(mp.MechprobeError, match=r"1\.self_attn"):
        model.read([TARGET], ODDS)
    assert torch.equal(model.read([TARGET], ODDS)["odds"], expected)
    with (
        model.hooked.blocks[0].attn.original_component.register_forward_hook(halve_output),
        pytest.raises(mp.MechprobeError, match=r"model\.layers\.0\.self_attn has a hook"),
    ):
        model.read([TARGET], ODDS)
    block.mlp = copy.deepcopy(source.model.layers[0].mlp)
    with pytest.raises(mp.MechprobeError, match="on the model again"):
        model.generate([TARGET])


@pytest.mark.parametrize(
    "edit",
    [
        lambda decoder: replace_class(decoder.layers[1].mlp),
        lambda decoder: setattr(decoder.layers[1].self_attn, "scaling", 0.0),
        lambda decoder: setattr(decoder.rotary_emb, "inv_freq", decoder.rotary_emb.inv_freq * 0),
    ],
    ids=["class", "attribute", "buffer"],
)
def test_other_changes_after_loading_are_refused(edit):
    model = mp.load(source := architectures.build_model("llama"))
    edit(source.model)
    with pytest.raises(mp.MechprobeError, match="changed after"):
        model.read([TARGET], ODDS)


def test_a_write_to_an_upcast_weight_after_loading_is_refused(tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(tiny.build(tmp_path, dtype=torch.bfloat16))
    model = mp.load(source)
    with torch.no_grad():
        source.model.norm.weight.mul_(2)
    with pytest.raises(mp.MechprobeError, match=r"model\.norm changed"):
        model.read([TARGET], ODDS)
