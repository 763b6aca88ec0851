import os
import re
import shutil
import subprocess

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from tiny import tokens

import mechprobe as mp

METHODS = ["mean", "logistic", "pca"]


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 1000))
def test_a_planted_direction_is_recovered_and_swapping_negates_it(method, seed):
    generator = torch.Generator().manual_seed(seed)
    planted = torch.nn.functional.normalize(torch.randn(2, 12, generator=generator), dim=-1)
    positive, negative = (5 + side * planted + 0.1 * torch.randn(30, 2, 12, generator=generator) for side in (1, -1))
    found = mp.fit_direction(positive, negative, method=method)
    assert ((found.units * planted).sum(-1) > 0.98).all()
    torch.testing.assert_close(
        mp.fit_direction(negative, positive, method=method).vectors, -found.vectors, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_fitted_means_project_to_plus_and_minus_one(model, method):
    sides = [[tokens(6, seed) for seed in range(start, start + 4)] for start in (0, 4)]
    vector = mp.contrast(model, *sides, method=method)
    for prompts, expected in zip(sides, (1.0, -1.0), strict=True):
        found = model.read(prompts, {"x": mp.Projection(vector)})["x"]
        torch.testing.assert_close(found.mean(0), torch.full((3,), expected), atol=1e-4, rtol=0)
    _, cache = model.hooked.run_with_cache(torch.tensor(sides[1]))
    torch.testing.assert_close(vector.project(cache), found, atol=1e-4, rtol=0)


def test_contrast_over_responses(model, reference):
    vector = mp.contrast(model, [tokens(4)], [tokens(4)], responses=([[7, 8]], [[9]]))
    first, second = (tiny.states(reference, tokens(4) + reply)[:, 4:].mean(1) for reply in ([7, 8], [9]))
    torch.testing.assert_close(vector.vectors[:-1], first - second, atol=1e-4, rtol=0)


def test_saving_records_what_it_fits(direction, model, tmp_path):
    direction.save(path := tmp_path / "v.safetensors")
    again = mp.Direction.load(path)
    assert torch.equal(again.vectors, direction.vectors) and torch.equal(again.origin, direction.origin)
    with safe_open(path, "pt") as file:
        expected = {
            "model": model.name,
            "processing": "raw",
            "hook": "blocks.{layer}.hook_resid_post",
            "position": "last",
        }
        assert file.metadata().items() >= (expected | {"sign": "positive minus negative"}).items()
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(mp.MechprobeError, match="not a direction"):
        mp.Direction.load(path)


def test_a_direction_is_refused_where_it_does_not_fit(direction, folder, tmp_path):
    other, processed = mp.load(tiny.build(tmp_path / "other", seed=1)), mp.load(folder)
    processed.hooked.enable_compatibility_mode(disable_warnings=True)
    deeper = mp.load(tiny.build(tmp_path / "deeper", num_hidden_layers=4))
    for model, message in ((other, "whose weights"), (processed, "raw weights"), (deeper, "needs")):
        with pytest.raises(mp.MechprobeError, match=message):
            model.read(tokens(4), {"x": mp.Projection(direction)})
        with pytest.raises(mp.MechprobeError, match=message):
            direction.project(model.cache(tokens(4)))
    assert other.read(tokens(4), {"x": mp.Projection(direction.transfer(other))})["x"].isfinite().all()


def test_the_persona_vector_is_numbered_like_hidden_states(model, reference, tmp_path):
    mp.contrast(model, [tokens(5)], [tokens(6, 1)]).export_persona_vector(tmp_path / "v.pt")
    exported = torch.load(tmp_path / "v.pt", weights_only=True)
    first, second = (
        reference(torch.tensor([p]), output_hidden_states=True).hidden_states for p in (tokens(5), tokens(6, 1))
    )
    assert exported.shape == (4, 32) and exported[0].eq(0).all()
    for row in (1, 2):
        torch.testing.assert_close(exported[row], first[row][0, -1] - second[row][0, -1], atol=1e-4, rtol=0)


def test_the_control_vector_names_each_layer(direction, tmp_path):
    import gguf

    direction.export_gguf(tmp_path / "v.gguf")
    stored = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(tmp_path / "v.gguf").tensors}
    assert list(stored) == ["direction.1", "direction.2"] and torch.equal(stored["direction.2"], direction.vectors[2])


@pytest.mark.skipif(not shutil.which("llama-eval-callback"), reason="needs llama.cpp on the PATH")
def test_llama_cpp_adds_the_control_vector_at_the_same_layer(direction, model, reference, tmp_path):
    only = mp.Direction(direction.vectors * torch.tensor([0, 1, 0])[:, None])
    only.export_gguf(tmp_path / "v.gguf")
    write_gguf(reference, tmp_path / "model.gguf")

    def block_sums(*options):
        command = ["llama-eval-callback", "-m", tmp_path / "model.gguf", "-p", "a", *options]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, env=os.environ | {"NO_COLOR": "1"}
        )
        found = dict(re.findall(r" l_out-(\d) = .*?sum = (\S+)", done.stdout + done.stderr, re.DOTALL))
        return torch.tensor([float(found[str(layer)]) for layer in range(3)])

    theirs = block_sums("--control-vector", tmp_path / "v.gguf") - block_sums()
    prompt, readout = [3 + ord("a")], {"x": mp.Activations()}
    with model.steer(only, layers=1):
        steered = model.read(prompt, readout)["x"]
    ours = (steered - model.read(prompt, readout)["x"])[0].sum(-1)
    assert ours[1:].abs().min() > 0.1
    torch.testing.assert_close(theirs, ours, atol=0.02, rtol=0.01)


def write_gguf(reference, path):
    """The tiny Llama for llama.cpp, with a vocabulary of bytes. It is fed one token, so rotary layout is moot."""
    import gguf

    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    writer.add_context_length(256)
    writer.add_embedding_length(32)
    writer.add_block_count(3)
    writer.add_feed_forward_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(reference.config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(
        ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *(f"w{i}" for i in range(341))]
    )
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 341)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    for name, weight in reference.state_dict().items():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
