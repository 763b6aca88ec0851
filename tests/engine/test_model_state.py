"""A model is left as it was found, and what the user does to it still counts."""

import subprocess
import sys

import pytest
import tiny
import torch
from tiny import tokens
from transformer_lens.model_bridge import TransformerBridge

import mechprobe as mp
from mechprobe.engine.backends import packed

PROMPTS = [tokens(8), tokens(5) + tokens(6, 1)]
READOUTS = {"odds": mp.LogOdds([[7, 8]] * 2, [[9]] * 2), "states": mp.Activations()}


def snapshot(bridge):
    modules = list(bridge.original_model.modules())
    points = [(len(point.fwd_hooks), len(point._forward_hooks)) for point in bridge.hook_dict.values()]
    weights = [(name, p.dtype, p.data_ptr(), p.stride()) for name, p in bridge.original_model.named_parameters()]
    return points, weights, [(type(m), m.training) for m in modules], bridge.original_model.config._attn_implementation


def test_a_users_hook_still_acts_and_stays(folder):
    own = mp.load(folder)
    clean = own.read(PROMPTS, READOUTS)
    own.hooked.add_hook("blocks.0.hook_resid_post", lambda x, hook: x + 1)
    for _ in range(2):
        hooked = own.read(PROMPTS, READOUTS)
        assert hooked.path == "plain" and "hooks" in own.why_plain()
        torch.testing.assert_close(hooked["states"][:, 0], clean["states"][:, 0] + 1, atol=1e-4, rtol=0)
    own.hooked.reset_hooks()
    assert torch.equal(own.read(PROMPTS, READOUTS)["odds"], clean["odds"])
    own.hooked.blocks[1].mlp.original_component.register_forward_hook(lambda module, args, out: out * 0)
    assert own.read(PROMPTS, {"mlp": mp.Activations(site="mlp_out", layers=1)})["mlp"].eq(0).all()


@pytest.mark.parametrize("path", ["auto", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_interrupt_leaves_no_trace(folder, path, dtype):
    class Impatient(mp.Readout):
        def measure(self, x, layer):
            raise KeyboardInterrupt

    bridge = TransformerBridge.boot_transformers(str(folder), dtype=dtype, device="cpu").train()
    before = snapshot(bridge)
    with pytest.raises(KeyboardInterrupt):
        mp.load(bridge).read(PROMPTS, {"x": Impatient(layers=1)}, path=path)
    assert snapshot(bridge) == before


def test_training_mode_changes_nothing(tmp_path):
    folder = tiny.build(tmp_path, "gpt2", resid_pdrop=0.5, attn_pdrop=0.5, num_key_value_heads="unset")
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu").train()
    assert not torch.equal(bridge(torch.tensor(PROMPTS[:1])), bridge(torch.tensor(PROMPTS[:1])))
    for path in ("auto", "plain"):
        found = mp.load(bridge).read(PROMPTS, READOUTS, path=path)["odds"]
        torch.testing.assert_close(found, mp.load(folder).read(PROMPTS, READOUTS)["odds"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_edited_and_processed_weights_count(tmp_path, kind):
    own = mp.load(tiny.build(tmp_path, kind, num_key_value_heads=2 if kind == "llama" else "unset"))
    before = own.read(PROMPTS, READOUTS)["odds"]
    own.hooked.blocks[0].attn.q.weight.data.mul_(-1)
    edited = own.read(PROMPTS, READOUTS)
    assert edited.path == "packed" and not torch.allclose(edited["odds"], before, atol=1e-2)
    torch.testing.assert_close(edited["odds"], own.read(PROMPTS, READOUTS, path="plain")["odds"], atol=1e-4, rtol=0)
    own.hooked.enable_compatibility_mode(disable_warnings=True)
    fast, slow = own.read(PROMPTS, READOUTS), own.read(PROMPTS, READOUTS, path="plain")
    torch.testing.assert_close(fast["states"], slow["states"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral"])
def test_half_weights_give_the_numbers_of_float32_weights(tmp_path, kind):
    folder = tiny.build(tmp_path, kind, dtype=torch.bfloat16, head_dim=8)
    wide, half = mp.load(folder, weights="float32"), mp.load(folder, weights="half")
    assert any(p.dtype == torch.bfloat16 for p in half.hooked.original_model.parameters())
    exact = wide.read(PROMPTS, READOUTS)
    for path in ("auto", "plain"):
        torch.testing.assert_close(dict(half.read(PROMPTS, READOUTS, path=path)), dict(exact), atol=1e-4, rtol=1e-5)
    assert half.why_plain() is None
    rough = mp.load(folder, precision="bfloat16").read(PROMPTS, READOUTS)["odds"]
    assert rough.dtype == torch.float32 and 1e-4 < (rough - exact["odds"]).abs().max() < 1


def test_a_half_precision_bridge_is_read_in_float32(tmp_path):
    folder = tiny.build(tmp_path, dtype=torch.bfloat16)
    bridge = TransformerBridge.boot_transformers(str(folder), dtype=torch.bfloat16, device="cpu")
    exact = mp.load(folder).read(PROMPTS, READOUTS)["odds"]
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(mp.load(bridge).read(PROMPTS, READOUTS)["odds"], exact, atol=1e-4, rtol=0)


def test_a_lowered_matmul_precision_is_suspended(model):
    seen, exact = [], model.read(PROMPTS, READOUTS, path="plain")["odds"]

    class Spy(mp.Activations):
        def measure(self, x, layer):
            seen.append(torch.get_float32_matmul_precision())
            return x

    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(model.read(PROMPTS, READOUTS | {"spy": Spy()}, path="plain")["odds"], exact)
        assert set(seen) == {"highest"} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_config_that_claims_half_precision_rounds_nothing(tmp_path):
    config = tiny.build(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    tiny.assert_matches(mp.load(tmp_path, weights="half"), tiny.oracle(tmp_path), PROMPTS, [[[7, 8]]] * 2)


def test_a_device_map_is_honoured(folder, reference):
    layout = {
        "model.embed_tokens": "cpu",
        "model.layers": "cpu",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    spread = mp.load(folder, device_map=layout)
    tiny.assert_matches(spread, reference, PROMPTS, [[[7, 8]]] * 2)


def test_the_hooks_that_move_tensors_between_cards_are_followed(folder, reference):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    original = tiny.oracle(folder)
    for part in (*original.model.layers, original.model.norm, original.lm_head):
        add_hook_to_module(part, AlignDevicesHook(execution_device="cpu"))
    spread = mp.load(TransformerBridge.boot_transformers(str(folder), hf_model=original))
    tiny.assert_matches(spread, reference, PROMPTS, [[[7, 8]]] * 2)


def test_running_out_of_memory_shrinks_the_pass_for_that_read_alone(folder, reference, monkeypatch):
    own, real, limit = mp.load(folder), packed.ModuleClone.run, [40]

    def run(self, ids, *rest):
        states = real(self, ids, *rest)  # fails late, when readers have seen the pass already
        if len(ids) > limit[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return states

    own.why_plain("resid_post")
    monkeypatch.setattr(packed.ModuleClone, "run", run)
    tiny.assert_matches(own, reference, [tokens(50), tokens(90, 1)], [[tokens(4)]] * 2)
    limit[0] = 1
    unseen_site = {"mlp": mp.Activations(site="mlp_out")}
    for readouts in (READOUTS, unseen_site):
        with pytest.raises(mp.MechprobeError, match="ran out of memory"):
            own.read(PROMPTS, readouts)
    limit[0] = 512
    assert own.read(PROMPTS, unseen_site).path == "packed" and own.engine.config.pass_size == 512


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
def test_peak_memory_is_flat_from_10_to_1000_prompts(tmp_path):
    folder = tiny.build(tmp_path, hidden_size=128, num_key_value_heads=4, num_hidden_layers=4)
    script = f"""
import resource, numpy, mechprobe as mp
model = mp.load({str(folder)!r}, device="cpu")
for n in (10, 1000):
    prompts = numpy.random.default_rng(0).integers(5, 600, (n, 100)).tolist()
    model.read(prompts, {{"odds": mp.LogOdds([[7, 8]] * n, [[9]] * n), "states": mp.Activations()}})
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
    few, many = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert many - few < 60  # MiB; keeping every token's keys and values would take 400


def test_the_memory_of_attribution_is_linear_in_the_length(tmp_path):
    folder = tiny.build(tmp_path, max_position_embeddings=4096, num_hidden_layers=2)
    script = f"""
import resource, mechprobe as mp
model = mp.load({str(folder)!r}, device="cpu")
for length in (50, 4000):
    mp.attribute(model, [[6] * length], [[5] * length], mp.LogOdds([[7]], [[9]]), site="head", by="layer", top=0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
    short, long = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert long - short < 120  # MiB; one layer's attention weights would take 244
