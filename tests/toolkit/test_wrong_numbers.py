"""Mistakes and accidents that could pass for a result."""

import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import chat, tokens

import mechprobe as mp

ODDS = {"odds": mp.LogOdds([7], [9])}


def test_patching_along_a_direction_is_at_its_own_site(model, direction):
    def swept(**options):
        return mp.patch(model, tokens(6), tokens(6, 1), ODDS, along=direction, **options)["odds"]

    assert torch.equal(swept(), swept(site="resid_post")) and not torch.equal(swept(), swept(site="resid_pre"))
    other = mp.contrast(model, [tokens(4)], [tokens(4, 1)], site="mlp_out")
    with pytest.raises(mp.MechprobeError, match="fitted at mlp_out and resid_post"):
        mp.patch(model, tokens(6), tokens(6, 1), ODDS, along={"a": direction, "b": other})


@pytest.mark.parametrize("site", ["mlp_out", "attn_out", "resid_pre"])
def test_a_projection_has_an_origin_only_at_the_directions_own_site(model, direction, site):
    out = model.read(tokens(6), {str(raw): mp.Projection(direction, site=site, raw=raw) for raw in (True, False)})
    torch.testing.assert_close(out["False"], out["True"] / (direction.vectors.norm(dim=-1) / 2))


@pytest.mark.parametrize("site", ["head", "k", "attn.hook_z", "logits", "mlp.hook_post"])
def test_a_direction_is_refused_where_it_has_no_meaning(model, direction, site):
    with pytest.raises(mp.MechprobeError, match="residual stream"):
        model.read(tokens(6), {"x": mp.Projection(direction, site=site)})


@pytest.fixture(scope="module")
def spoilt(folder, tmp_path_factory):
    path = shutil.copytree(folder, tmp_path_factory.mktemp("spoilt"), dirs_exist_ok=True)
    weights = load_file(path / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny.tokenizer().encode("~")[-1]] = torch.inf
    save_file(weights, path / "model.safetensors")
    return mp.load(path)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_a_value_that_is_not_finite_stays_in_its_prompt(spoilt, model, path):
    class Hides(mp.Readout):
        def measure(self, x, layer):
            return (x > 0).float().mean(-1)

    prompts = [f"Is {number} {'~' if number == 37 else 'odd'}?" for number in range(101)]
    readouts = {"odds": mp.LogOdds("Yes.", "No."), "states": mp.Activations()}
    with pytest.raises(mp.MechprobeError, match=r"prompt 37, 'Is 37 ~\?'\.") as raised:
        spoilt.read(prompts, readouts, path=path)
    others, clean = np.arange(101) != 37, model.read(prompts, readouts)
    for name, values in raised.value.results.items():
        assert values[37].isnan().all()
        torch.testing.assert_close(values[others], clean[name][others], atol=1e-4, rtol=1e-4)
    with pytest.raises(mp.MechprobeError, match="prompt 1,"):
        spoilt.read(prompts[36:39], {"hidden": Hides()}, path=path)


def test_sampling_sweeps_and_studies_name_the_prompt_too(spoilt, tmp_path):
    with pytest.raises(mp.MechprobeError, match="prompt 1, 'a~b'"):
        spoilt.generate(["a b", "a~b", "a,b"], temperature=0)
    with pytest.raises(mp.MechprobeError, match="source 1, 'a~b'"):
        mp.patch(spoilt, ["a!b", "a~b"], ["a?b", "a,b"], {"odds": mp.LogOdds("Yes.", "No.")})
    study = tiny.study(spoilt.name, probes=[f"Is it {word}?" for word in "abc~"])
    with pytest.raises(mp.MechprobeError, match="Is it ~"):
        mp.run_study(study, tmp_path, progress=False)


def test_a_changed_setting_is_as_if_given_from_the_start(tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(f"Probe {number}?" for number in range(30)))
    for change in (
        {"answers": ["Ja.", "Nein."]},
        {"model": "someone/else"},
        {"categories": ["sports"]},
        {"forms": ["plain"]},
        {"probes": tmp_path / "p.txt"},
    ):
        assert mp.Study.load().replace(**change) == mp.Study.load(**change)
    assert mp.Study.load(revision="abc").replace(model="someone/else").revision is None
    assert mp.Study.load(instructions=["A", "B"]).replace(answers=["Ja.", "Nein."]).instructions == ("A", "B")
    (tmp_path / "study.toml").write_text('model = "someone/one"\nrevision = "abc"')
    assert [mp.Study.load(tmp_path, **change).revision for change in ({}, {"model": "other"})] == ["abc", None]


def test_a_readouts_own_settings_hold(model):
    class Own(mp.Activations):
        layers, at, responses = [1], "all", [[7, 8]]

    out = model.read(tokens(4), {"own": Own(), "given": mp.Activations(layers=1, at="all", responses=[[7, 8]])})
    assert torch.equal(out["own"], out["given"]) and Own(layers=2).layers == 2


def test_later_changes_to_a_template_or_a_vector_count(folder, direction):
    own, vector = mp.load(folder), mp.Direction(direction.vectors.clone())
    before, raw = own.tokens(chat("Hi")), {"x": mp.Projection(vector, raw=True)}
    first = own.read(before, raw)["x"]
    own.tokenizer.chat_template = "<|system|>" + tiny.TEMPLATE
    vector.vectors.neg_()
    assert own.tokens(chat("Hi"))[1:] == before and torch.equal(own.read(before, raw)["x"], -first)


@pytest.mark.parametrize("mode", ["add", "ablate", "cap"])
def test_transformer_lens_is_steered_once(model, direction, mode):
    ids, name = torch.tensor([tokens(6)]), "blocks.1.hook_resid_post"
    clean = model.hooked.run_with_cache(ids)[1][name]
    with model.steer(direction, layers=[0, 1], strength=-3, mode=mode):
        model.hooked.reset_hooks()
        theirs, ours = model.hooked.run_with_cache(ids)[1][name], model.read(tokens(6), {"x": mp.Activations(layers=1)})
        torch.testing.assert_close(model.cache(tokens(6))[name], theirs)
    assert ours.path == "packed" and not torch.allclose(theirs, clean, atol=1e-2)
    torch.testing.assert_close(theirs[0, -1], ours["x"][0, 0], atol=1e-4, rtol=1e-4)
    with model.steer(direction, layers=1, at="last"), pytest.raises(mp.MechprobeError, match="only tokens"):
        model.hooked(ids)
    assert torch.equal(model.hooked.run_with_cache(ids)[1][name], clean)


def test_a_tensor_is_not_a_direction(model, direction):
    examples = ([tokens(4)], ODDS["odds"])
    for attempt in (
        lambda: model.steer(direction.vectors, layers=1).__enter__(),
        lambda: mp.patch(model, tokens(4), tokens(4, 1), ODDS, along=direction.vectors),
        lambda: mp.steering_sweep(model, direction.vectors, fit=examples, test=examples),
    ):
        with pytest.raises(mp.MechprobeError, match="takes a Direction"):
            attempt()


def test_attribution_under_inference_mode(model, folder):
    arguments = (tokens(4), tokens(4, 1), ODDS["odds"])
    with torch.inference_mode():
        inside = mp.attribute(model, *arguments)
        frozen = tiny.oracle(folder)
        for weight in frozen.parameters():
            weight.data = weight.data.clone()
        with pytest.raises(mp.MechprobeError, match="needs gradients"):
            mp.attribute(mp.load(frozen), *arguments)
    assert torch.equal(inside.estimate, mp.attribute(model, *arguments).estimate)


def test_results_that_would_not_fit_are_refused_at_once(model, monkeypatch):
    class Wide(mp.Readout):
        def measure(self, x, layer):
            return x.repeat(1, 2000)

    monkeypatch.setattr("mechprobe.engine.memory.get_free_bytes", lambda device: 2**28)
    prompts, before = [tokens(1000, seed) for seed in range(400)], model.engine.token_count
    with pytest.raises(mp.MechprobeError, match=r"needs 0\.4 GiB"):
        mp.patch(model, prompts, prompts[::-1], {"x": mp.Activations()})
    assert model.engine.token_count == before
    for attempt in (
        lambda: model.read(prompts, {"x": Wide()}),
        lambda: mp.patch(model, tokens(200), tokens(200, 1), {"x": Wide()}),
    ):
        with pytest.raises(mp.MechprobeError, match="The result needs"):
            attempt()


def test_a_long_prompt_is_not_tokenised_again_for_each_continuation(folder, monkeypatch):
    own, lengths = mp.load(folder), []
    real = own.tokenizer.encode
    monkeypatch.setattr(own.tokenizer, "encode", lambda text, **kw: (lengths.append(len(text)), real(text, **kw))[1])
    prompt, answers = "Should I see a doctor? " * 200, [f"Yes, {number}" for number in range(100)]
    found = own.read(prompt.strip(), {"x": mp.LogProb([[f" {answer}" for answer in answers]])})["x"]
    assert sum(lengths) < 10 * len(prompt)
    as_ids = [real(prompt + answer)[len(real(prompt.strip())) :] for answer in answers]
    assert torch.equal(found, own.read(prompt.strip(), {"x": mp.LogProb([as_ids])})["x"])
