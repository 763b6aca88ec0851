"""The cached path gives the plain path's numbers for fewer tokens."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tokens

import mechprobe as mp

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
FEW_TOKENS = st.lists(st.integers(5, 7), min_size=1, max_size=9)  # so that sequences often begin alike


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return mp.load(tiny.build(tmp_path_factory.mktemp("dynamic"), rope_parameters=DYNAMIC, max_position_embeddings=400))


@given(st.lists(st.tuples(FEW_TOKENS, st.lists(FEW_TOKENS, min_size=1, max_size=3)), min_size=1, max_size=6), st.data())
def test_any_tree_under_steering(unpacked, sequences, data):
    prompts, answers = zip(*sequences, strict=True)
    readouts = {"scores": mp.LogProb(answers), "each": mp.PerToken(mp.Activations(site="head", at="all"))}
    unpacked.engine.configure(pass_size=data.draw(st.sampled_from([4, 16, 64, 512])))
    with unpacked.edit(lambda x, layer: x * 1.5, layers=1, at=data.draw(st.sampled_from(["last", "all"]))):
        fast, slow = (unpacked.read(list(prompts), readouts, path=path) for path in ("auto", "plain"))
    unpacked.engine.configure(pass_size=512)
    assert (fast.path, slow.path) == ("cached", "plain")
    torch.testing.assert_close(dict(fast), dict(slow), atol=1e-4, rtol=0, equal_nan=True)


def test_a_shared_context_is_computed_once(unpacked):
    prompts = [tokens(300) + tokens(10, seed) for seed in range(1, 5)]
    readouts = {"scores": mp.LogProb([[tokens(12, seed) for seed in range(8)]] * 4)}
    assert unpacked.read(prompts, readouts).tokens == 300 + 4 * (10 + 8 * 11)


def test_sampling_and_patching_match_the_plain_path(unpacked):
    prompts = [tokens(9), tokens(4, 1), tokens(6, 2)]

    def measure():
        before = unpacked.engine.token_count
        with unpacked.edit(lambda x, layer: x * 1.5, layers=1, at="last"):
            drawn = unpacked.generate(prompts, samples=3, max_tokens=12).ids
        cost = unpacked.engine.token_count - before
        return drawn, cost, mp.patch(unpacked, tokens(7), tokens(7, 1), {"odds": mp.LogOdds([7, 8], [9])})

    drawn, cost, sweep = measure()
    with unpacked.hooked.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        plain_drawn, plain_cost, plain_sweep = measure()
    assert drawn == plain_drawn and cost < plain_cost / 5 and (sweep.path, plain_sweep.path) == ("cached", "plain")
    torch.testing.assert_close(sweep["odds"], plain_sweep["odds"], atol=1e-4, rtol=0)


def test_a_run_says_beforehand_that_it_is_not_packed(tmp_path, capsys):
    longrope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    folder = tiny.build(tmp_path / "m", "phi3", original_max_position_embeddings=8, rope_parameters=longrope)
    run = mp.run_study(tiny.study(folder, categories=["medical"], recipes=["paper"]), tmp_path / "run")
    assert "slower plain path" in capsys.readouterr().err and run.manifest["engine"]["path"] == "plain"
