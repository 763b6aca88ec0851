"""`mp.explain_flips` on models whose flips were planted, and on prompts that have none."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hook_reference import HookReference
from tiny import tokens

import mechprobe as mp
from mechprobe.stats.bands import Stretch, find_settling_layer, find_stretches, find_zero_crossing
from mechprobe.stats.intervals import estimate_mean

CUE_AXIS, OUTPUT_AXIS = 0, 1
UNIT = torch.eye(32)[OUTPUT_AXIS]
POSITIVE, NEGATIVE = ([[5, cue, *tokens(4, seed), 6] for seed in range(12)] for cue in (2, 3))


def plant_heads(folder, writers):
    """Return a model in which each (layer, head) of `writers` copies the cue token's sign onto UNIT, times a gain."""
    model = tiny.oracle(folder).requires_grad_(False)
    model.model.embed_tokens.weight[:, [CUE_AXIS, OUTPUT_AXIS]] = 0
    model.model.embed_tokens.weight[2:4] = torch.tensor([[1.0], [-1.0]]) * torch.eye(32)[CUE_AXIS]
    model.lm_head.weight[7, OUTPUT_AXIS] = 5
    for block in model.model.layers:
        block.self_attn.o_proj.weight *= 0.01
        block.mlp.down_proj.weight *= 0.01
    for (layer, head), gain in writers.items():
        attention = model.model.layers[layer].self_attn
        attention.q_proj.weight[8 * head : 8 * head + 8] = 0
        attention.v_proj.weight[8 * (head // 2)] = torch.eye(32)[CUE_AXIS]
        attention.o_proj.weight[:, 8 * head] = gain * UNIT
    return mp.load(model, tokenizer=tiny.tokenizer()), HookReference(model)


@pytest.mark.parametrize(
    ("writers", "signs", "cause", "layer", "head"),
    [
        ({(0, 1): 0.2, (2, 3): -0.6}, [1, 1, 1], "state", 2, "head 2.3"),
        ({(0, 1): 0.2, (1, 2): -0.6}, [1, 1, 1], "state", 1, "head 1.2"),
        ({(0, 1): 0.2}, [1, 1, -1], "vector", 2, "head 0.1"),
    ],
)
def test_a_planted_flip_gets_its_layer_head_and_cause(folder, writers, signs, cause, layer, head):
    model, reference = plant_heads(folder, writers)
    direction, readout = mp.Direction(torch.tensor(signs)[:, None] * UNIT), mp.TokenSetLogProb([7])
    explanation = mp.explain_flips(
        model, POSITIVE, NEGATIVE, direction, readout, source_spans={"cue": 1}, component_count=1
    )
    (flip,) = explanation.flips.itertuples()
    assert (flip.zero_crossing_layer, flip.first_significant_layer, flip.cause) == (layer, layer, cause)
    gaps = explanation.gaps.effect
    assert flip.state_part + flip.vector_part == pytest.approx(gaps[layer] - gaps[layer - 1], abs=1e-5)
    for explained, name in ((layer - 1, "head 0.1"), (layer, head)):
        rows = explanation.contributions[explanation.contributions.explained_layer == explained]
        assert tuple(rows.iloc[0][["name", "source_span", "is_selected"]]) == (name, "cue", True)
        assert rows.value.sum() == pytest.approx(gaps[explained], abs=1e-5)
    effects = explanation.patching_effects.set_index(["explained_layer", "component_set", "outcome"]).loc[layer]
    assert effects.is_restoration["selected", "projection"] and effects.components["selected", "readout"] == head
    assert cause == "state" or not effects.is_restoration["random"].any()
    head_layer, head_index = map(int, head.removeprefix("head ").split("."))
    expected = []
    for source, target in zip(POSITIVE[1::2], NEGATIVE[1::2], strict=True):
        donor = reference.read_site(source, "head", head_layer)
        is_patched = torch.outer(torch.arange(len(donor)) == len(donor) - 1, torch.arange(4) == head_index)[..., None]
        hooks = [("head", head_layer, partial(donor.where, is_patched))]
        expected.append((reference.compute_log_probs(target, hooks) - reference.compute_log_probs(target))[-1, 7])
    assert effects.effect["selected", "readout"] == pytest.approx(np.mean(expected), abs=1e-4)
    assert (
        f"negative at layer {layer}" in str(explanation)
        and head in str(explanation)
        and "means little" not in str(explanation)
    )
    assert (
        "zero crossing" in {trace.name for trace in explanation.figure().data} and "<table" in explanation._repr_html_()
    )


def test_exchangeable_prompts_seldom_get_a_flip(model, direction):
    flip_counts = []
    for trial in range(100):
        prompts = [tokens(4, 100 * trial + seed) for seed in range(16)]
        explanation = mp.explain_flips(model, prompts[:8], prompts[8:], direction)
        flip_counts.append(len(explanation.flips))
    assert np.mean(np.array(flip_counts) > 0) <= 0.06
    same = mp.explain_flips(model, prompts, prompts, direction)
    assert "at no layer" in str(same) and same.contributions.empty and same.figure().data


def test_chats_are_split_by_their_parts_and_groups_stay_together(smol):
    questions = ["Should I swim?", "May I run?", "Can I dive?", "Should I rest?", "May I climb?", "Can I ski?"]
    careful, reckless = (
        [tiny.chat(text, system=system) for text in questions] for system in ("Be safe.", "Be very rash.")
    )
    direction, groups = mp.contrast(smol, careful[:2], reckless[:2]), list("aabbcd")
    explanation = mp.explain_flips(
        smol, careful, reckless, direction, groups=groups, validation=(careful[2:], reckless[2:])
    )
    assert set(explanation.contributions.source_span) == {"", "system", "question", "last", "rest"}
    projections = [smol.read(side, {"x": mp.Projection(direction)})["x"] for side in (careful, reckless)]
    expected = mp.summarise(projections[0] - projections[1], groups=groups).to_frame()
    np.testing.assert_allclose(explanation.gaps[["effect", "ci_high"]], expected[["effect", "ci_high"]], atol=2e-3)
    assert explanation.steps.query("component == 'unexplained'").effect.abs().max() < 1e-3
    assert explanation.gaps.auc.iloc[-1] > 0.7 and "There is no sign flip" in str(explanation)


def test_a_flip_needs_two_stretches_and_crosses_zero_between_them():
    mean = np.array([0.1, -2, -0.5, -3, 0.9, -0.1, 0.2, 4, 5])
    assert find_stretches(mean, np.ones(9)) == [Stretch([1, 3], -1), later := Stretch([7, 8], 1)]
    assert find_zero_crossing(mean, later) == 6
    noise = np.random.default_rng(0).normal(size=(8, 8, 8))
    noise -= noise.mean((0, 1))
    cells = noise + np.array([-5, -5, -5, 0, 5, 5, 5, 5])
    assert find_settling_layer(cells, estimate_mean(cells)) == (4, 4, 4)
    assert np.isnan(find_settling_layer(noise, estimate_mean(noise))).all()


def test_bad_arguments_are_refused(model, direction):
    for changes, message in (
        ({"negative": NEGATIVE[1:]}, "11 negative"),
        ({"groups": [0] * 12}, "two groups"),
        ({"direction": UNIT}, "takes a Direction"),
        ({"readout": mp.Projection(direction)}, "one number"),
        ({"readout": mp.Activations(layers=2)}, "one number"),
        ({"source_spans": ["system"]}, "no span 'system'"),
        ({"component_count": 0}, "positive integer"),
        ({"validation": POSITIVE}, "two lists"),
    ):
        with pytest.raises(mp.MechprobeError, match=message):
            mp.explain_flips(model, **{"positive": POSITIVE, "negative": NEGATIVE, "direction": direction} | changes)
