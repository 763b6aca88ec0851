"""Attention weights, source spans and pattern patching, against eager attention in plain transformers."""

import numpy as np
import pytest
import tiny
import torch
from hook_reference import HookReference
from tiny import tokens

import mechprobe as mp

PROMPTS = [tokens(12), tokens(12)[:5] + tokens(9, 1), tokens(4, 2)]
SOURCE, TARGET, ANSWER = tokens(2) + tokens(10, 1), tokens(12), [7, 8, 9]
SCORE = {"score": mp.LogProb([[ANSWER]], weights=[1.0], reduce="sum")}


@torch.no_grad()
def read_patterns(reference, ids):
    """[layer, head, query, key]"""
    return torch.cat(reference.model(torch.tensor([ids]), output_attentions=True).attentions)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_weights_by_position_and_by_span(models):
    model, reference = models
    spans = {"start": [0, 1], "end": "last", "reply": "response"}
    readouts = {
        "last": mp.AttentionWeights(),
        "each": mp.PerToken(mp.AttentionWeights(at="all")),
        "spans": mp.AttentionWeights(spans, responses=[ANSWER] * 3),
    }
    out = model.read(PROMPTS, readouts)
    assert out.path == ("packed" if model.path() == "packed" else "plain")
    assert out.axes["spans"] == {"prompt": None, "layer": [0, 1, 2], "head": None, "key_span": list(spans)}
    for index, prompt in enumerate(PROMPTS):
        patterns, length = read_patterns(reference, prompt + ANSWER), len(prompt)
        assert_close(out["last"][index, ..., :length], patterns[:, :, length - 1, :length])
        assert out["last"][index, ..., length:].isnan().all()
        assert_close(out["each"][index, :length, ..., :length], patterns[:, :, :length, :length].movedim(2, 0))
        mean = patterns[:, :, length:].mean(2)
        expected = [mean[..., :2].sum(-1), mean[..., length - 1], mean[..., length:].sum(-1)]
        assert_close(out["spans"][index], torch.stack(expected, -1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 3}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8, "sliding_window": 4}),
    ],
)
def test_windows_and_sinks(tmp_path, kind, settings):
    model = mp.load(path := tiny.build(tmp_path, kind, **settings))
    out = model.read(PROMPTS[:1], {"weights": mp.AttentionWeights()})
    assert out.path == "packed"
    assert_close(out["weights"][0], read_patterns(HookReference(tiny.oracle(path)), PROMPTS[0])[:, :, -1])


def test_a_heads_part_is_split_by_source_span(models):
    model, reference = models
    vector = mp.Direction(torch.randn(3, 32, generator=torch.Generator().manual_seed(0)))
    split = mp.decompose(model, PROMPTS, vector, layer=1, source_spans={"a": [1, 2], "b": [2, 3]})
    whole, table = mp.decompose(model, PROMPTS, vector, layer=1), split.to_frame()
    sums = table.groupby(["prompt", "part", "layer", "head"], sort=False, dropna=False).value.sum()
    np.testing.assert_allclose(sums, whole.values.flatten(), atol=1e-4)
    prompt, rows = PROMPTS[1], table.query("prompt == 1 and layer == 1 and head == 3")
    weights, values = read_patterns(reference, prompt)[1, 3, -1], reference.read_site(prompt, "v", 1)[:, -1]
    outputs = [weights[keys] @ values[keys] for keys in ([1, 2], [3], [0, *range(4, len(prompt))])]
    assert rows.source_span.tolist() == ["a", "b", "rest"]
    if model.hooked.cfg.n_key_value_heads == 2 and "Llama" in type(reference.model).__name__:
        matrix = reference.find_projection("head", 1).weight[:, -8:]
        np.testing.assert_allclose(rows.value, [vector.unit(1) @ matrix @ own for own in outputs], atol=1e-4)
    assert split.figure().data[0].z == pytest.approx(np.array(whole.figure().data[0].z), abs=1e-4, nan_ok=True)


def score_with_source_patterns(reference, heads, positions):
    patterns, values = read_patterns(reference, SOURCE + ANSWER), {}

    def keep_values(layer):
        return lambda rows: values.setdefault(layer, rows)

    def replace_outputs(layer):
        def edit_rows(rows):
            edited, group = rows.clone(), rows.shape[1] // values[layer].shape[1]
            for head in (head for own, head in heads if own == layer):
                edited[positions, head] = (patterns[layer, head] @ values[layer][:, head // group])[positions]
            return edited

        return edit_rows

    layers = {layer for layer, _ in heads}
    hooks = [hook for own in layers for hook in (("v", own, keep_values(own)), ("head", own, replace_outputs(own)))]
    return reference.score_answer(TARGET, ANSWER, hooks)


def test_patching_patterns_by_head_and_jointly(models):
    model, reference = models
    heads = [(0, 1), (1, 2), (2, 0)]
    for at, positions in (("all", slice(None)), ([5, 11], [5, 11])):
        options = {"site": "pattern", "by": "layer", "heads": heads, "at": at}
        sweep, joint = (mp.patch(model, SOURCE, TARGET, SCORE, joint=flag, **options) for flag in (False, True))
        for layer, head in heads:
            assert_close(
                sweep["score"][0, layer, head], score_with_source_patterns(reference, [(layer, head)], positions)
            )
        assert_close(joint["score"][0], score_with_source_patterns(reference, heads, positions))
        assert joint.effects("score").abs() > 1e-3


def test_an_edit_of_the_pattern_acts_in_reads_and_in_generation(model):
    with model.edit(lambda x, layer: 0 * x, site="pattern", layers=1):
        score, sample = model.read(TARGET, SCORE)["score"], model.generate(TARGET, temperature=0, max_tokens=4).ids
    with model.edit(lambda x, layer: 0 * x, site="head", layers=1):
        assert_close(score, model.read(TARGET, SCORE)["score"])
        assert sample == model.generate(TARGET, temperature=0, max_tokens=4).ids


def test_name_movers_attend_to_the_indirect_object_until_s_inhibition_is_patched(gpt2):
    """Wang et al., "Interpretability in the Wild". The source has a third name in place of the repeated one."""
    names = [("Mary", "John", "Paul"), ("Tom", "James", "Anna"), ("Dan", "Amy", "Mark"), ("Martin", "Kate", "Lisa")]
    template = "When {0} and {1} went to the store, {2} gave a drink to"
    target, source = (
        [template.format(first, second, third if is_corrupted else second) for first, second, third in names]
        for is_corrupted in (False, True)
    )
    readouts = {"weights": mp.AttentionWeights({"indirect object": 2, "subject": 4}, layers=9)}
    s_inhibition = [(7, 3), (7, 9), (8, 6), (8, 10)]
    sweep = mp.patch(gpt2, source, target, readouts, site="head", by="layer", at="last", heads=s_inhibition, joint=True)
    before, after = (weights[:, 0, [9, 6]].mean(0) for weights in (sweep.target["weights"], sweep["weights"]))
    assert sweep.path == "packed" and (before[:, 0] > 0.5).all() and (before[:, 0] > 4 * before[:, 1]).all()
    assert (after[:, 0] < 0.7 * before[:, 0]).all() and (after[:, 1] > before[:, 1]).all()


def test_bad_arguments_are_refused(model):
    for call, message in (
        (lambda: mp.AttentionWeights([]), "at least one span"),
        (lambda: model.read(TARGET, {"x": mp.AttentionWeights(["system"])}), "no span 'system'"),
        (lambda: mp.patch(model, SOURCE[1:], TARGET, SCORE, site="pattern", by="layer", at="last"), "equal length"),
        (lambda: model.read(TARGET, {"x": mp.Activations(site="pattern")}), "with mp.AttentionWeights"),
        (lambda: mp.ablate(model, TARGET, SCORE, site="pattern"), "no zero or mean"),
        (lambda: mp.attribute(model, SOURCE, TARGET, SCORE["score"], site="pattern"), "Use mp.patch"),
    ):
        with pytest.raises(mp.MechprobeError, match=message):
            call()
