import numpy as np
import pytest
import tiny
import torch
from tiny import chat, tokens

import mechprobe as mp
from mechprobe.toolkit.sampling import Rule

PROMPTS = [tokens(9), tokens(4), tokens(9) + tokens(3, 1)]


@pytest.mark.parametrize("top_p", [0.3, 0.8, 1.0])
def test_draws_follow_the_nucleus_that_transformers_keeps(top_p):
    from transformers import TopPLogitsWarper

    logits = torch.tensor([[1.0, 0.2, 2.0, -1.0, 1.7, 0.9, -torch.inf]])
    expected = TopPLogitsWarper(top_p)(None, logits / 0.7).softmax(-1)[0].numpy()
    drawn = Rule(1, 1, 0.7, top_p).draw(logits.expand(200_000, -1), [np.random.default_rng(0)] * 200_000)
    found = np.bincount(drawn, minlength=7) / len(drawn)
    assert np.array_equal(found > 0, expected > 0) and np.abs(found - expected).max() < 0.005


def test_samples_depend_on_the_seed_and_not_on_the_batch(model):
    options = {"samples": 18, "max_tokens": 6, "temperature": 1.0}
    together = model.generate(PROMPTS, **options).ids
    assert len({tuple(answer) for answer in together[0]}) > 15
    assert model.generate(PROMPTS[::-1], **options).ids[::-1] == together
    assert model.generate(PROMPTS[1], **options | {"samples": 2}).ids[0] == together[1][:2]
    assert model.generate(PROMPTS, **options, seed=1).ids != together
    twice = model.generate([PROMPTS[0]] * 2, **options).ids
    assert twice[0] == together[0] != twice[1]
    with tiny.use_config(model, pass_size=8):
        assert model.generate(PROMPTS, **options).ids == together


@pytest.mark.parametrize("at", ["all", "last", "response"])
def test_cached_steps_equal_whole_sequences_under_steering(model, direction, at):
    options = {"samples": 3, "max_tokens": 6, "temperature": 1.0}
    clean = model.generate(PROMPTS, **options).ids
    with model.steer(direction, layers=[0, 1], strength=2, at=at):
        fast = model.generate(PROMPTS, **options).ids
        with model.hooked.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x)]):
            assert model.why_plain()
            assert model.generate(PROMPTS, **options).ids == fast != clean


def test_answers_stop_apart_from_one_another(tmp_path, model):
    options = {"samples": 6, "max_tokens": 12, "temperature": 1.0}
    stops = list(range(5, 90))
    stopping = mp.load(tiny.build(tmp_path, eos_token_id=stops)).generate(PROMPTS, **options)
    for short, full in zip(stopping.ids, model.generate(PROMPTS, **options).ids, strict=True):
        assert short == [answer[: next((i for i, t in enumerate(answer) if t in stops), None)] for answer in full]
    assert 0 < stopping.to_frame().finished.sum() < 18


def test_a_real_model_answers_and_ends_its_turn(smol):
    samples = smol.generate(chat("What is the capital of France?"), temperature=0, max_tokens=30)
    assert "Paris" in samples[0][0] and samples.finished == [[True]]
