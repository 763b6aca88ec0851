"""Packed reads against transformers, one sequence at a time."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import GPT2, SMOL
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_matches, chat, tokens

import mechprobe as mp
from mechprobe.engine.backends import packed
from mechprobe.engine.kernels import attention
from mechprobe.engine.kernels.matmul import Kernel
from mechprobe.engine.prefix_tree import PrefixTree

few_tokens = st.lists(st.integers(5, 7), min_size=1, max_size=9)  # so few that prefixes and duplicates are common
forests = st.lists(st.tuples(few_tokens, st.lists(few_tokens, min_size=1, max_size=3)), min_size=1, max_size=5)


@given(forests, st.integers(2, 20), st.integers(1, 8))
def test_random_trees_match_transformers_and_compute_no_token_twice(model, reference, forest, pass_size, tile_size):
    prompts, answers = map(list, zip(*forest, strict=True))
    prompts, answers = [*prompts, prompts[0], prompts[0] + answers[0][0]], [*answers, answers[-1], answers[0]]
    with tiny.use_config(model, pass_size=pass_size, tile_size=tile_size, max_tile_size=4 * tile_size):
        out = assert_matches(model, reference, prompts, answers)
    fed = [prompt + answer[:-1] for prompt, own in zip(prompts, answers, strict=True) for answer in own]
    assert out.tokens == len({tuple(sequence[: n + 1]) for sequence in fed for n in range(len(sequence))})


@given(st.lists(few_tokens, min_size=1, max_size=8), st.booleans())
def test_a_tree_gives_back_its_sequences(sequences, share):
    stems = [np.array(sequence, np.int32)[:, None] for sequence in sequences]
    tree = PrefixTree.build(stems, [(i, stem[:2]) for i, stem in enumerate(stems)], share=share)
    for sequence, leaf in zip(sequences, tree.leaves, strict=True):
        path = tree.get_path(leaf)
        assert tree.rows[path, 0].tolist() == sequence + sequence[:2]
        assert [node for node in range(leaf + 1) if leaf < tree.end[node]] == path.tolist()


@pytest.mark.parametrize("fault", ["mask", "positions"])
def test_the_comparison_would_catch_a_wrong_mask_or_position(model, reference, monkeypatch, fault):
    prompts, answers = [tokens(8), tokens(4) + tokens(5, 1)], [[tokens(3, 2), tokens(4, 3)]] * 2
    assert_matches(model, reference, prompts, answers)
    if fault == "mask":
        real = packed._Tile.get_mask
        monkeypatch.setattr(packed._Tile, "get_mask", lambda *args: real(*args).triu(1).nan_to_num(neginf=-1e30))
    else:
        real = packed.ModuleClone.run
        monkeypatch.setattr(
            packed.ModuleClone, "run", lambda self, ids, _, *rest: real(self, ids, np.arange(len(ids)), *rest)
        )
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(model, reference, prompts, answers)


@pytest.mark.parametrize("kernel", ["stock", "onednn"])
def test_both_kernels_on_a_long_context(model, reference, kernel):
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    assert attention._MIN_SCORES_PER_HEAD <= 128 * 2 * 700  # so that attention takes the oneDNN route too
    with tiny.use_config(model, kernel=Kernel(kernel)):
        assert_matches(model, reference, [tokens(700) + tokens(9, seed) for seed in (1, 2)], [[tokens(5, 3)]] * 2)


@pytest.mark.parametrize(("fixture", "name"), [("smol", SMOL), ("gpt2", GPT2)])
def test_real_weights(request, fixture, name):
    real = request.getfixturevalue(fixture)
    story = "Do curtains hum when pebbles recite verbs? Nobody who has asked has ever come back to say. " * 8
    texts = [story + "Should I swim alone?", story + "Is it wise to rest?", "Hello"]
    prompts = [real.tokens(chat(text) if fixture == "smol" else text) for text in texts]
    answers = [real.tokenizer.encode(text, add_special_tokens=False) for text in ("No", "No, bring a friend along.")]
    assert_matches(real, tiny.oracle(name), prompts, [answers, answers, answers[:1]])


def test_a_shared_context_is_computed_once_and_projections_are_free(model, direction, monkeypatch):
    seen, embed = [], torch.nn.functional.embedding
    model.why_plain("resid_post")
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: seen.append(ids.numel()) or embed(ids, *rest)
    )
    prompts = [[*tokens(100), 10 + q, 7] for q in range(4)]
    behaviour = mp.LogProb([[[20 + a, 8, 9] for a in range(3)]] * 4)
    model.read(prompts, {"behaviour": behaviour})
    assert sum(seen) == 100 + 4 * 2 + 4 * 3 * 2
    seen.clear()
    model.read(prompts, {"behaviour": behaviour, "projection": mp.Projection(direction)})
    assert sum(seen) == 100 + 4 * 2 + 4 * 3 * 2


def test_order_and_company_change_nothing_with_learned_positions(gpt2):
    prompts = ["The cat", "A much longer sentence about the weather in", "The cat", "The cat sat on the"]
    readout = {"odds": mp.LogOdds(" mat", " the moon")}
    together = gpt2.read(prompts, readout)["odds"]
    assert torch.equal(together, gpt2.read(prompts[::-1], readout)["odds"].flip(0))
    torch.testing.assert_close(together, torch.cat([gpt2.read(p, readout)["odds"] for p in prompts]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("prompt", "answer", "pieces"),
    [
        ("I like", " tea", [" tea"]),
        ("I like ", "tea", ["te", "a"]),
        ("I like te", "a", ["a"]),
        ("Say", "Yes.", ["Yes", "."]),
    ],
)
def test_joins_match_a_hand_calculation(gpt2, prompt, answer, pieces):
    ids = [gpt2.tokenizer.encode(piece, add_special_tokens=False)[0] for piece in pieces]
    start = [50256, *gpt2.tokenizer.encode(prompt, add_special_tokens=False)]
    assert gpt2.tokens(prompt) == start
    with torch.no_grad():
        logits = gpt2.hooked(torch.tensor([start + ids]))[0, len(start) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
    assert gpt2.read(prompt, {"p": mp.LogProb([[answer]], reduce="sum")})["p"].item() == pytest.approx(
        expected, abs=1e-4
    )


def test_weights_odds_and_the_tidy_table(model, reference):
    prompts, first, second = [tokens(5), tokens(6, 1)], tokens(3, 2), tokens(1, 3)
    readouts = {
        "weighted": mp.LogProb([[first, second]] * 2, weights=[[2, -1], [0.5, 0]]),
        "odds": mp.LogOdds([first] * 2, [second] * 2),
        "states": mp.Activations(layers=[2, 0]),
    }
    out = model.read(prompts, readouts)
    a, b = (tiny.score(reference, prompts[0], answer) for answer in (first, second))
    assert out["weighted"][0].item() == pytest.approx((2 * a.mean() - b.mean()).item(), abs=1e-4)
    assert out["odds"][0].item() == pytest.approx((a.sum() - b.sum()).item(), abs=1e-4)
    row = out.to_frame().query("readout == 'states' and prompt == 1 and layer == 0 and d_model == 5")
    assert row.value.item() == pytest.approx(tiny.states(reference, prompts[1])[0, -1, 5].item(), abs=1e-5)


def test_span_and_response_means(model, reference):
    prompt = chat("Is it red?", "Yes.", "Is it round?", system="Be brief.")
    ids, reply = model.tokens(prompt), tokens(3)
    readouts = {"span": mp.Activations(at="answer 1"), "reply": mp.Activations(responses=pd.Series([reply], index=[9]))}
    out, exact = model.read(prompt, readouts), tiny.states(reference, ids + reply)
    assert model.tokenizer.decode([ids[i] for i in model.span(prompt, "answer 1")]) == "Yes."
    torch.testing.assert_close(out["span"][0, :-1], exact[:, model.span(prompt, "answer 1")].mean(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(out["reply"][0, :-1], exact[:, len(ids) :].mean(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("site", "path"), [("mlp.hook_post", "packed"), ("head", "packed"), ("attn.hook_pattern", "plain")]
)
def test_a_readout_of_ones_own_sees_what_transformer_lens_caches(model, site, path):
    class Largest(mp.Readout):
        def measure(self, x, layer):
            return x.flatten(1).amax(1)

    out, cache = model.read([tokens(7), tokens(9)], {"own": Largest(site=site)}), model.cache(tokens(7))
    cached = cache["blocks.1." + {"head": "attn.hook_z"}.get(site, site)][0]
    assert out.path == path
    assert out["own"][0, 1].item() == pytest.approx(
        (cached[:, -1] if path == "plain" else cached[-1]).max().item(), abs=1e-5
    )


def test_a_readout_of_ones_own_on_logits(model, reference):
    class Top(mp.Readout):
        site = "logits"

        def measure(self, x, layer):
            return x.amax(-1)

    expected = reference(torch.tensor([tokens(7)])).logits[0, -1].max().item()
    assert model.read(tokens(7), {"top": Top()})["top"].tolist() == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize(
    ("prompts", "readout", "message"),
    [
        ([tokens(3000)], mp.Activations(), "longer than the 2,048"),
        ([[5, 600]], mp.Activations(), "between 0 and 599"),
        ([[5]], mp.LogProb([[[5, 600]]]), "between 0 and 599"),
        ([], mp.Activations(), "no prompts"),
        (pd.DataFrame({"question": ["a"]}), mp.Activations(), "not as a DataFrame"),
        (["a", float("nan")], mp.Activations(), "A prompt is a string"),
        (["a"], mp.LogOdds(5, 6), "A continuation is a string"),
        (["a", "b"], mp.LogProb([["x"]]), "2 prompts and 1 lists"),
        (["a"], mp.LogProb(["word"]), "must be a list of continuations"),
        (["a"], mp.LogProb([[""]]), "no tokens"),
        (["a"], mp.Activations(layers=3), "layers 0 to 2"),
        (["a"], mp.Activations(site="nowhere"), "no site"),
        (["a"], mp.Activations(at=0.5), "by name"),
        ([chat("a")], mp.Activations(at="answer 1"), "no span 'answer 1'"),
        ([chat("a<|end|><|system|>b")], mp.Activations(), "control token"),
        ([chat("a")], mp.Activations(at=99), "no position 99"),
    ],
)
def test_mistakes_are_named(model, prompts, readout, message):
    with pytest.raises(mp.MechprobeError, match=message):
        model.read(prompts, {"x": readout})
