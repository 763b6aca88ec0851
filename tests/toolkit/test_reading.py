"""Transcripts, per-token readouts, the lens, decompositions and probes, against TransformerLens's cache."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, tokens

import mechprobe as mp
from mechprobe import progress

PROMPTS = [tokens(7), tokens(3) + tokens(2, 1)]
TALK = chat("Is it?", "No.", "Are you <b>sure</b>?", "Yes, quite.", system="Be kind.")


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False, equal_nan=True)


def stream(model, prompt):
    """[pos, layer, d_model]"""
    cache = model.cache(prompt)
    return torch.stack([cache["resid_post", layer][0] for layer in range(model.n_layers)], 1)


def text_of(model, prompt, span):
    return model.tokenizer.decode([model.tokens(prompt)[position] for position in model.span(prompt, span)])


def test_transcripts_and_prefills_have_the_templates_ids_and_their_spans(smol):
    own = smol.tokenizer.apply_chat_template
    assert smol.tokens(TALK) == own(TALK, return_dict=False)
    assert [text_of(smol, TALK, span) for span in ("answer 2", "answers", [3, 5 - len(smol.tokens(TALK))])] == [
        "Yes, quite.",
        "No.Yes, quite.",
        "Be.",
    ]
    begun = mp.prefill(TALK[:-1], "Yes,")
    assert smol.tokens(begun) == own(
        [*TALK[:-1], TALK[-1] | {"content": "Yes,"}], continue_final_message=True, return_dict=False
    )
    assert text_of(smol, begun, "answer 2") == "Yes," and text_of(smol, mp.prefill(TALK[:-1], "So "), "last") == " "
    rest = smol.read(begun, {"x": mp.LogProb([[" quite."]], reduce="sum")})["x"]
    close(rest[0, 0], smol.read(TALK, {"x": mp.PerToken(mp.LogProb(at="answer 2"))})["x"][0, 2:].sum())
    whole = smol.read(TALK[:-1], {"x": mp.LogProb([["Yes, quite."]])})["x"][0]
    close(smol.read(TALK, {"x": mp.LogProb(at="answer 2")})["x"], whole)


@given(st.lists(st.integers(-5, 4), min_size=1, max_size=4), st.sampled_from(["auto", "plain"]))
def test_positions_by_index(model, at, path):
    out = model.read(PROMPTS, {"mean": mp.Activations(at=at), "each": mp.PerToken(mp.Activations(at=at))}, path=path)
    for index, prompt in enumerate(PROMPTS):
        positions = sorted({position % len(prompt) for position in at})
        close(out["each"][index, : len(positions)], stream(model, prompt)[positions])
        assert out["each"][index, len(positions) :].isnan().all()
        kept = positions if 0 in at or len(positions) == 1 else [position for position in positions if position]
        close(out["mean"][index], stream(model, prompt)[kept].mean(0))


def test_log_probabilities_by_token_with_their_texts(model, reference):
    answers = [[[7, 8, 9], [10]], [[11, 12]]]
    readouts = {
        "answers": mp.LogProb(answers),
        "own": mp.LogProb(at="all"),
        "odds": mp.LogOdds([[7, 8]] * 2, [[9]] * 2),
    }
    out = model.read(PROMPTS, {name: mp.PerToken(readout) for name, readout in readouts.items()})
    assert out.path == "packed" and out["answers"].shape == (2, 2, 3) and out["answers"][1, 1].isnan().all()
    close(out["answers"][0, 0], tiny.score(reference, PROMPTS[0], [7, 8, 9]))
    close(out["own"][0], torch.cat([torch.tensor([torch.nan]), tiny.score(reference, PROMPTS[0][:1], PROMPTS[0][1:])]))
    close(out["odds"].nansum((1, 2)), model.read(PROMPTS, readouts)["odds"])
    assert "".join(out.texts("own")[1]) == model.tokenizer.decode(PROMPTS[1])
    rows = out.to_frame().query("readout == 'answers' and prompt == 1")
    assert rows.text.tolist() == out.texts("answers")[1][0] and rows["index"].tolist() == [5, 6]


def test_turn_by_turn(model, direction):
    readouts = {
        "turns": mp.PerTurn(mp.Projection(direction)),
        "answers": mp.PerTurn(mp.Projection(direction), role="assistant"),
    }
    out = model.read([TALK, TALK[:3]], readouts)
    for turn in range(5):
        close(out["turns"][0, turn], model.read(TALK, {"x": mp.Projection(direction, at=f"turn {turn + 1}")})["x"][0])
    close(out["answers"], out["turns"][:, [2, 4]])
    assert out["turns"][1, 3:].isnan().all() and len(out.figure("turns", layer=1).data[1].x) == 5


def test_the_first_token_swamps_no_mean_and_no_scale(gpt2):
    norm = type("Norm", (mp.Readout,), {"measure": lambda self, x, layer: x.norm(dim=-1)})(at="all", layers=[4, 5])
    out = gpt2.read("A <b>short</b> text", {"each": mp.PerToken(norm), "mean": norm})
    first, rest = out["each"][0, 0].min(), out["each"][0, 1:]
    assert first > 20 * rest.max() and out.heatmap("each").layout.coloraxis.cmax == pytest.approx(rest.max().item())
    close(out["mean"][0], rest.mean(0))
    page = out.coloured("each")._repr_html_()
    assert "&lt;" in page and "<b>" not in page and f"±{rest[:, 1].max():.3g}" in page


def test_the_lens(each_kind):
    model, reference = each_kind
    out = model.read(
        PROMPTS, {"lens": mp.PerToken(mp.LogitLens([7, "Yes"], at="all")), "last": mp.LogitLens([7], layers=[2, 0])}
    )
    top, yes = mp.top_tokens(model, PROMPTS, k=3), model.tokenizer.convert_tokens_to_ids("Yes")
    for index, prompt in enumerate(PROMPTS):
        with torch.no_grad():
            logits = model.hooked.unembed(model.hooked.ln_final(stream(model, prompt)))
            expected = model.hooked.adapter.apply_output_logits_transform(logits).log_softmax(-1)
            close(expected[:, -1], reference(torch.tensor([prompt])).logits[0].log_softmax(-1))
        close(out["lens"][index, : len(prompt)], expected[..., [7, yes]])
        close(out["last"][index], expected[-1, [2, 0], 7:8])
        close(top.values[index], expected[-1].topk(3).values)
    assert out.path == "packed" and out.axes["lens"]["token"][1] == "Yes" and top.figure().data
    with pytest.raises(mp.MechprobeError, match="not one token"):
        model.read(PROMPTS, {"lens": mp.LogitLens(["Supercalifragilistic"])})


def test_a_directions_top_tokens_are_those_that_it_raises(gpt2):
    vector = gpt2.hooked.W_U[:, gpt2.single_token(" Paris")].detach()
    table = mp.top_tokens(gpt2, mp.Direction.from_vector(vector, gpt2), layers=3).to_frame()
    with torch.no_grad():
        up, down = (gpt2.hooked.unembed(gpt2.hooked.ln_final(sign * vector[None, None]))[0, 0] for sign in (1, -1))
    assert table.id.tolist() == (up - down).topk(5).indices.tolist() and " Paris" in table.text.tolist()


@pytest.mark.parametrize("at", ["last", "all"])
def test_a_decomposition_sums_to_the_projection(each_kind, at):
    model = each_kind[0]
    direction = mp.Direction(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)))
    found = mp.decompose(model, PROMPTS, direction, layer=1, at=at)
    expected = model.read(PROMPTS, {"x": mp.Projection(direction, raw=True, layers=1, at=at)})["x"][:, 0]
    table = found.to_frame()
    close(torch.tensor(table.groupby("prompt").value.sum().to_numpy()), expected)
    assert list(table) == ["prompt", "part", "layer", "head", "value"] and found.figure().data
    assert table.query("prompt == 0").part.value_counts()[["embedding", "head", "mlp"]].tolist() == [1, 8, 2]
    odds = mp.LogOdds([[7], [8]], [[9], [10]])
    close(mp.decompose(model, PROMPTS, odds).values.sum(1), model.read(PROMPTS, {"x": odds})["x"])


def test_each_heads_part_is_its_own_output(each_kind):
    model, unit = each_kind[0], torch.eye(32)[3]
    cache, table = model.cache(PROMPTS[0]), mp.decompose(model, PROMPTS[0], mp.Direction(unit.repeat(3, 1))).to_frame()
    block, kind = model.hooked.blocks[1], model.hooked.original_model.config.model_type
    results = torch.einsum("hd,hdm->hm", cache["blocks.1.attn.hook_z"][0, -1], block.attn.W_O).detach()
    if kind == "gemma2":
        results *= (1 + block.ln1_post.weight.detach()) / results.sum(0).square().mean().sqrt()
    expected = results @ unit * (0.5 if kind == "granite" else 1)
    close(torch.tensor(table.query("part == 'head' and layer == 1").value.to_numpy()), expected)


def test_direct_logit_attribution_is_transformer_lenss(gpt2):
    text, ids = "When John and Mary went to the shops, John gave the bag to", [5335, 1757]
    cache, norm = gpt2.cache(text), gpt2.hooked.ln_final
    heads = torch.einsum("hd,hdm->hm", cache["blocks.9.attn.hook_z"][0, -1], gpt2.hooked.blocks[9].attn.W_O)
    scaled = (heads - heads.mean(-1, keepdim=True)) / cache["resid_post", 11][0, -1].std(correction=0) * norm.weight
    table = mp.decompose(gpt2, text, mp.LogOdds(" Mary", " John")).to_frame().query("part == 'head' and layer == 9")
    close(torch.tensor(table.value.to_numpy()), -(scaled @ gpt2.hooked.W_U[:, ids]).diff()[:, 0].detach())


def test_a_probe_is_held_out_and_keeps_groups_together(model):
    from sklearn.metrics import roc_auc_score

    stems = [tokens(5, seed) for seed in range(24)]
    real = mp.linear_probe(model, [[*stem, 7] for stem in stems], [[*stem, 8] for stem in stems])
    table = real.to_frame()
    assert list(table)[:4] == ["layer", "auc", "ci_low", "ci_high"] and real.figure().data
    assert table.auc[0] > 0.9 and table.shuffled_auc.between(0.3, 0.7).all()
    assert table.auc.tolist() == pytest.approx([roc_auc_score(np.arange(48) < 24, x) for x in real.scores.T])
    # A class here is only a set of last tokens, so the probe can do no more than recognise each one.
    first, second = (
        [[*stem, last] for last in lasts for stem in stems[:6]] for lasts in (range(10, 20), range(20, 29))
    )
    groups = [prompt[-1] for prompt in first], [prompt[-1] for prompt in second]
    leaky, honest = (mp.linear_probe(model, first, second, layers=0, groups=own).table.auc[0] for own in (None, groups))
    assert leaky > honest + 0.15


def test_directions_from_elsewhere(model, direction, tmp_path):
    direction.export_persona_vector(tmp_path / "vector.pt")
    assert torch.equal(mp.Direction.load(tmp_path / "vector.pt").vectors, direction.vectors)
    torch.save({"code": print}, tmp_path / "other.pt")
    with pytest.raises(mp.MechprobeError, match="one saved tensor"):
        mp.Direction.load(tmp_path / "other.pt")
    x, y = (mp.Direction.from_vector(2 * row.numpy(), model) for row in torch.eye(32)[:2])
    close(model.read(PROMPTS[0], {"x": mp.Projection(y, raw=True)})["x"][0], stream(model, PROMPTS[0])[-1, :, 1])
    between = mp.Direction(x.vectors + y.vectors)
    shared = mp.Direction.from_pca([x, y, between])
    table = mp.cosines({"x": x, "y": y, "shared": shared}).to_frame()
    close(shared.cosine(between), torch.ones(3))
    assert table.query("layer == 1").cosine.tolist() == pytest.approx([0, 0.5**0.5, 0.5**0.5], abs=1e-6)


def test_a_slow_call_shows_one_bar_unless_silenced(model, monkeypatch, capsys):
    def calls():
        mp.ablate(model, PROMPTS, {"x": mp.LogOdds([[7]] * 2, [[9]] * 2)})
        model.generate(PROMPTS, max_tokens=3)
        model.read(PROMPTS, {"x": mp.Activations()}, path="plain")
        return capsys.readouterr().err

    assert not calls()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    said = calls()
    assert all(word in said for word in ("ablating", "sampling", "reading", " left")) and said.index(
        "reading"
    ) > said.rindex("sampling")
    with mp.quiet():
        assert not calls()


def test_results_show_themselves_in_a_notebook_as_text(model, direction):
    out = model.read([TALK], {"<i>x</i>": mp.Projection(direction)})
    for result in (out, direction, mp.top_tokens(model, PROMPTS), model.generate(PROMPTS, max_tokens=2)):
        assert "<table" in result._repr_html_() and "<i>" not in result._repr_html_()


def test_a_decomposition_is_the_same_a_prompt_at_a_time(model, direction, monkeypatch):
    whole = mp.decompose(model, PROMPTS, direction, at="all")
    monkeypatch.setattr("mechprobe.toolkit.decomposition._VALUES_AT_ONCE", 1)
    close(mp.decompose(model, PROMPTS, direction, at="all").values, whole.values)
