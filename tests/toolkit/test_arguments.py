"""Arguments in any ordinary container give the list's result, and wrong ones get a message."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from tiny import tokens

import mechprobe as mp

TEXTS, OTHERS = ["Is it safe?", "Can I swim?", "May I run?"], ["Is it wise?", "Can I dive?", "May I fly?"]
ODDS = {"odds": mp.LogOdds([7], [9])}
CONTAINERS = {
    "array": np.array,
    "series": lambda values: pd.Series(values, index=range(10, 10 + len(values))),
    "tuple": tuple,
}


def run_all_calls(model, direction, wrap):
    readouts = {
        "scores": mp.LogProb(wrap([["Yes.", "No."]] * 3), weights=wrap([1.0, -1.0])),
        "odds": mp.LogOdds(wrap(OTHERS), wrap(TEXTS)),
        "states": mp.Activations(layers=wrap([0, 2]), at=wrap([1, 2])),
        "responses": mp.Activations(responses=wrap(OTHERS)),
        "lens": mp.LogitLens(wrap([7, 8])),
    }
    groups = wrap([0, 1, 2]), wrap([0, 1, 2])
    examples = wrap(TEXTS), mp.LogOdds("Yes.", "No.")
    steering = {"fit": examples, "test": examples, "layers": wrap([1]), "controls": 1, "max_cost": 99}
    return {
        "read": dict(model.read(wrap(TEXTS), readouts)),
        "chats": model.read(wrap([tiny.chat(text) for text in TEXTS]), ODDS)["odds"],
        "generate": model.generate(wrap(TEXTS), seed=wrap([1, 2, 3]), streams=wrap([4, 5, 6]), max_tokens=3).ids,
        "patch": mp.patch(model, tokens(4), tokens(4, 1), ODDS, site="head", by="layer", heads=wrap([0, 2]))["odds"],
        "probe": mp.linear_probe(model, wrap(TEXTS), wrap(OTHERS), groups=groups, layers=0).scores,
        "steer": mp.steering_sweep(model, direction, strengths=wrap([-0.5, 0.5]), **steering).values.effect.tolist(),
    }


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_gives_the_lists_result(model, direction, container):
    torch.testing.assert_close(*(run_all_calls(model, direction, wrap) for wrap in (CONTAINERS[container], list)))


def test_samples_are_accepted_as_responses(model):
    samples = model.generate(TEXTS + OTHERS, max_tokens=4, seed=np.arange(6))
    texts = [text for (text,) in samples]
    ids = [own for (own,) in samples.ids]
    for responses, answers in ((samples, ids), ((samples[:3], samples[3:]), texts)):
        expected = mp.contrast(model, TEXTS, OTHERS, responses=(answers[:3], answers[3:])).vectors
        assert torch.equal(mp.contrast(model, TEXTS, OTHERS, responses=responses).vectors, expected)
    pairs = model.generate(TEXTS + OTHERS, samples=2, max_tokens=4)
    columns = [(answers[:3], answers[3:]) for answers in zip(*pairs.ids, strict=True)]
    expected = sum(mp.contrast(model, TEXTS, OTHERS, responses=column).vectors for column in columns) / 2
    torch.testing.assert_close(mp.contrast(model, TEXTS, OTHERS, responses=pairs).vectors, expected, atol=1e-4, rtol=0)


def test_from_pca_takes_a_dict(direction):
    directions = {"fitted": direction, "random": direction.random()}
    assert torch.equal(mp.Direction.from_pca(directions).vectors, mp.Direction.from_pca([*directions.values()]).vectors)


PAIR = tokens(4), tokens(4, 1)


def decompose_under_steering(model, direction):
    with model.steer(direction, layers=0):
        mp.decompose(model, TEXTS, direction)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, _: mp.attribute(model, *PAIR, ODDS["odds"], source_model=model), "does not take source_model="),
        (lambda model, _: mp.attribute(model, *PAIR, ODDS["odds"], to="mean"), "does not take to="),
        (lambda model, _: mp.ablate(model, TEXTS, ODDS, layer=1), "does not take layer="),
        (lambda model, _: mp.patch(model, *PAIR, ODDS, source_model="name"), "must be a model from mp.load"),
        (lambda model, _: mp.Direction.from_pca([]), "at least one direction"),
        (lambda model, vector: mp.decompose(model, TEXTS, vector, layer=[0, 1]), "layer must be one index"),
        (lambda model, _: mp.linear_probe(model, TEXTS, OTHERS, groups=[0, 1, 2]), "groups must be two lists"),
        (lambda model, vector: vector.project(torch.zeros(3, 32)), "takes an ActivationCache"),
        (decompose_under_steering, "Steering or an edit writes"),
    ],
)
def test_a_wrong_argument_gets_a_message(model, direction, call, message):
    with pytest.raises(mp.MechprobeError, match=message):
        call(model, direction)


def test_a_readout_prints_its_options():
    assert repr(mp.PerToken(mp.Activations(layers=[1], at="all"))) == "PerToken(Activations(at='all', layers=[1]))"


def test_a_sweep_of_a_wide_custom_readout_is_refused_before_any_pass(model, monkeypatch):
    class Wide(mp.Readout):
        def measure(self, x, layer):
            return x.repeat(1, 20)

    prompts, before = [tokens(1000, seed) for seed in range(2)] * 800, model.engine.token_count
    monkeypatch.setattr("mechprobe.engine.memory.get_free_bytes", lambda device: 2**33)
    with pytest.raises(mp.MechprobeError, match=r"needs 34\.3 GiB"):
        mp.patch(model, prompts, prompts[::-1], {"wide": Wide()})
    assert model.engine.token_count == before
