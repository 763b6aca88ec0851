"""Readouts from the passes of `generate`, a strength for each prompt, and samples as responses."""

import pytest
import torch
from tiny import tokens

import mechprobe as mp

PROMPTS = [tokens(5), tokens(9, 1), tokens(5)]
VECTOR = mp.Direction(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("sample_count", [1, 3])
def test_generate_returns_what_a_later_read_gives(models, monkeypatch, sample_count):
    model, reference = models
    monkeypatch.setattr("mechprobe.toolkit.sampling._stop_tokens", lambda model: set(range(0, 600, 4)))

    def create_readouts(**options):
        return {
            "each": mp.PerToken(mp.Projection(VECTOR, at="response", **options)),
            "mean": mp.Activations(site="mlp_out", at="all", layers=[1], **options),
            "lens": mp.LogitLens([5, 6], at="from last", **options),
            "last": mp.Projection(VECTOR, at="last"),
        }

    options = {"samples": sample_count, "max_tokens": 4, "temperature": 1, "seed": 3}
    samples = model.generate(PROMPTS, readouts=create_readouts(), **options)
    assert samples.ids == model.generate(PROMPTS, **options).ids
    assert sample_count == 1 or len({len(ids) for answers in samples.ids for ids in answers}) > 1
    expected = model.read(PROMPTS, create_readouts(responses=samples))
    assert samples.results.axes == expected.axes and ("answer" in expected.axes["each"]) == (sample_count > 1)
    for name in expected:
        torch.testing.assert_close(samples.results[name], expected[name], atol=1e-4, rtol=1e-4, equal_nan=True)
    prompt, sample = next((i, j) for i in range(3) for j in range(sample_count) if samples.ids[i][j])
    states = reference.read_site(PROMPTS[prompt] + (ids := samples.ids[prompt][sample]), "resid_post", 2)[-len(ids) :]
    actual = samples.results["each"][prompt].reshape(sample_count, -1, 3)[sample, : len(ids), 2]
    torch.testing.assert_close(actual, states @ VECTOR.unit(2), atol=1e-4, rtol=1e-4)


def test_empty_answers_give_nan(model, monkeypatch):
    monkeypatch.setattr("mechprobe.toolkit.sampling._stop_tokens", lambda model: set(range(600)))
    samples = model.generate(PROMPTS, samples=2, readouts={"x": mp.Projection(VECTOR)})
    for results in (samples.results, model.read(PROMPTS, {"x": mp.Projection(VECTOR, responses=samples)})):
        assert results["x"].shape == (3, 2, 3) and results["x"].isnan().all()


def test_readouts_cost_one_more_token_for_each_answer_at_most(model):
    counts = []
    for readouts in (None, {"x": mp.Projection(VECTOR)}):
        initial_count = model.engine.token_count
        samples = model.generate(PROMPTS, max_tokens=6, readouts=readouts)
        counts.append(model.engine.token_count - initial_count)
    assert counts[1] == samples.results.tokens <= counts[0] + 3 and samples.results["x"].shape == (3, 3)


@pytest.mark.parametrize("mode", ["add", "ablate", "cap"])
def test_each_prompt_has_its_own_strength(models, mode):
    model, strengths = models[0], [-2.0, 0.5, 3.0]

    def run_steered(prompts, strength):
        with model.steer(VECTOR, layers=1, strength=strength, mode=mode):
            samples = model.generate(prompts, temperature=0, max_tokens=3)
            return samples.ids, model.read(prompts, {"x": mp.LogProb([[[7, 8]]] * len(prompts))})["x"]

    ids, scores = run_steered(PROMPTS, torch.tensor(strengths))
    singles = [run_steered([prompt], strength) for prompt, strength in zip(PROMPTS, strengths, strict=True)]
    assert ids == [own[0][0] for own in singles] and scores[0] != scores[2]
    torch.testing.assert_close(scores, torch.cat([own[1] for own in singles]), atol=1e-4, rtol=0)


def test_a_direction_is_fitted_on_several_samples_of_each_prompt(model):
    samples = model.generate(PROMPTS[:2], samples=3, max_tokens=4, readouts={"x": mp.Activations()})
    fitted = mp.contrast(model, PROMPTS[:1], PROMPTS[1:2], responses=samples)
    means = samples.results["x"].nanmean(1)
    torch.testing.assert_close(fitted.vectors, means[0] - means[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("readout", [mp.LogOdds([5], [6]), mp.AttentionWeights(), mp.KLDivergence(), "resid_post"])
def test_a_readout_that_generate_cannot_take_is_refused(model, readout):
    with pytest.raises(mp.MechprobeError, match=r"model\.read afterwards|must be a readout"):
        model.generate(PROMPTS, readouts={"x": readout})
