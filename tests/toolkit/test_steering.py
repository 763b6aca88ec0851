import pytest
import torch
from tiny import chat, tokens

import mechprobe as mp

PROMPT = chat("Is it red?", "Yes.", "Well?")


def test_steered_minus_clean_is_the_vector_where_asked_and_zero_elsewhere(model, direction):
    clean = model.cache(PROMPT)["resid_post", 1][0]
    readouts = {span: mp.Activations(at=span) for span in ("answer 1", "question")}
    before = model.read(PROMPT, readouts)
    with model.steer(direction, layers=1, strength=-1.5, at="answer 1"):
        steered, after = model.cache(PROMPT)["resid_post", 1][0], model.read(PROMPT, readouts)
    expected = torch.zeros_like(clean)
    expected[model.span(PROMPT, "answer 1")] = -1.5 * direction.vectors[1]
    torch.testing.assert_close(steered - clean, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        (after["answer 1"] - before["answer 1"])[0, 1], -1.5 * direction.vectors[1], atol=1e-5, rtol=0
    )
    assert torch.equal(after["question"][0, :2], before["question"][0, :2])
    assert not torch.allclose(after["question"][0, 2], before["question"][0, 2], atol=1e-3)
    assert torch.equal(model.read(PROMPT, readouts)["question"], before["question"])


@pytest.mark.parametrize("at", ["last", "prompt", "response", "all"])
def test_steering_one_prompt_does_not_leak_into_another_that_extends_it(model, direction, at):
    prompts = [tokens(5), tokens(8)]
    assert prompts[1][:5] == prompts[0]
    readouts = {"scores": mp.LogProb([[tokens(8)[5:]], [[7, 8]]])}
    clean = model.read(prompts, readouts)["scores"]
    with model.steer(direction, layers=0, at=at), model.steer(-direction, layers=1, at="last", mode="ablate"):
        fast, slow = (model.read(prompts, readouts, path=path)["scores"] for path in ("auto", "plain"))
    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=0)
    assert (fast - clean).abs().min() > 1e-3


def test_ablating_and_capping(model, direction):
    prompts = [tokens(6, seed) for seed in range(12)]
    readouts = {"raw": mp.Projection(direction, raw=True, layers=1), "scaled": mp.Projection(direction, layers=1)}
    clean = model.read(prompts, readouts)["scaled"]
    assert clean.min() < 0.2 < clean.max()
    with model.steer(direction, layers=1, mode="ablate"):
        assert model.read(prompts, readouts)["raw"].abs().max() < 1e-5
    with model.steer(direction, layers=1, mode="cap", strength=0.2):
        torch.testing.assert_close(model.read(prompts, readouts)["scaled"], clean.clamp(max=0.2), atol=1e-5, rtol=0)


def test_a_sweep_equals_steered_reads_and_chooses_on_fit_prompts_alone(model, direction):
    fit, test, other = ([tokens(5, seed) for seed in range(start, start + 3)] for start in (0, 3, 6))
    odds, likelihood = mp.LogOdds([[7, 8]] * 3, [[9]] * 3), mp.LogProb([[[7, 8], [9]]] * 3)
    sweep = mp.steering_sweep(model, direction, fit=(fit, odds), test=(test, odds), strengths=[-1, 0.5], controls=2)
    for split, prompts in (("fit", fit), ("test", test)):
        for index, vector in enumerate([direction, direction.random(0)]):
            clean = model.read(prompts, {"effect": odds, "cost": likelihood})
            with model.steer(vector, layers=sweep.layer, strength=sweep.strength):
                steered = model.read(prompts, {"effect": odds, "cost": likelihood})
            chosen = f"layer == {sweep.layer} and strength == {sweep.strength}"
            rows = sweep.to_frame().query(f"split == '{split}' and direction == {index} and {chosen}")
            assert rows.effect.tolist() == pytest.approx((steered["effect"] - clean["effect"]).tolist(), abs=1e-4)
            assert rows.cost.tolist() == pytest.approx((clean["cost"] - steered["cost"]).mean(1).tolist(), abs=1e-4)
    again = mp.steering_sweep(model, direction, fit=(fit, odds), test=(other, odds), strengths=[-1, 0.5], controls=2)
    assert (again.layer, again.strength) == (sweep.layer, sweep.strength)
    assert len(sweep.heatmap().data) == 3
