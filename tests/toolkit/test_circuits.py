"""Gradients, neurons, joint patches, MLP receivers and distribution readouts, against plain transformers."""

import numpy as np
import pytest
import tiny
import torch
from hook_reference import HookReference, hook_input
from tiny import tokens

import mechprobe as mp

PROMPTS = [tokens(10), tokens(10)[:6] + tokens(5, 1), tokens(10)]
SOURCE, TARGET, ANSWERS = tokens(2) + tokens(6, 1), tokens(8), [[7, 8, 9], [7, 5]]
METRIC = mp.LogProb([ANSWERS], weights=[1.0, -1.0], reduce="sum")


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float().squeeze(), expected.squeeze(), atol=1e-4, rtol=1e-4)


def score_metric(reference, prompt, create_hooks=lambda answer: ()):
    first, second = (reference.score_answer(prompt, answer, create_hooks(answer)) for answer in ANSWERS)
    return first - second


@pytest.mark.parametrize(("site", "at"), [("resid_post", "last"), ("resid_mid", "all"), ("head", [2, 7]), ("k", 3)])
def test_gradients_are_those_of_autograd(models, site, at):
    model, reference = models
    metric = mp.LogProb([ANSWERS] * 3, weights=[1.0, -1.0], reduce="sum")
    actual = mp.compute_gradients(model, PROMPTS, metric, site=site, at=at)
    assert not torch.is_grad_enabled()
    for prompt, gradients in zip(PROMPTS, actual, strict=True):
        positions = slice(None) if at == "all" else model.span(prompt, at)
        shifts = torch.zeros_like(gradients, requires_grad=True)

        def create_hook(layer, positions=positions, shifts=shifts):
            def add_shift(rows):
                shifted = rows.clone()
                shifted[positions] += shifts[layer]
                return shifted

            return site, layer, add_shift

        with torch.enable_grad():
            value = score_metric(reference, prompt, lambda answer: [create_hook(layer) for layer in range(3)])
            assert_close(gradients, torch.autograd.grad(value, shifts)[0])


def test_gradients_are_packed_and_exact_on_half_weights(tmp_path):
    path = tiny.build(tmp_path, dtype=torch.bfloat16)
    half, wide = (mp.load(path, weights=weights) for weights in ("half", "float32"))
    prompts, readout = [tokens(200) + tokens(2, seed) for seed in range(4)], mp.TokenSetLogProb([5, 6])
    initial_count = half.engine.token_count
    assert_close(*(mp.compute_gradients(model, prompts, readout) for model in (half, wide)))
    assert half.engine.token_count - initial_count == 208 and all(own.grad is None for own in wide.hooked.parameters())


def test_attribution_in_bfloat16_is_near_that_in_float32(model):
    exact = mp.attribute(model, SOURCE, TARGET, METRIC, top=0).estimate
    with model.arithmetic("bfloat16"):
        rounded = mp.attribute(model, SOURCE, TARGET, METRIC, top=0).estimate
    assert 0 < (rounded - exact).norm() < 0.3 * exact.norm()


def create_copy_hook(reference, answer, site, layer, columns=slice(None)):
    source = reference.read_site(SOURCE + answer, site, layer)

    def copy_columns(rows):
        edited = rows.clone()
        edited[:, columns] = source[:, columns]
        return edited

    return site, layer, copy_columns


def test_a_joint_patch_acts_at_all_its_heads_or_layers(models):
    model, reference = models
    heads = [(0, 1), (1, 0), (1, 3), (2, 2)]
    sweep = mp.patch(model, SOURCE, TARGET, {"x": METRIC}, site="head", by="layer", heads=heads, joint=True)
    expected = score_metric(
        reference, TARGET, lambda own: [create_copy_hook(reference, own, "head", *head) for head in heads]
    )
    assert sweep["x"].shape == (1,) and len(sweep.summary("x")) == 1 and sweep.heatmap("x").data
    assert_close(sweep["x"], expected)
    sweep = mp.patch(model, SOURCE, TARGET, {"x": METRIC}, site="mlp_out", by="layer", layers=[0, 2], joint=True)
    expected = score_metric(
        reference, TARGET, lambda own: [create_copy_hook(reference, own, "mlp_out", i) for i in (0, 2)]
    )
    assert_close(sweep["x"], expected)
    ablated = mp.ablate(model, TARGET, {"x": METRIC}, heads=[0, 1, 2, 3], layers=[1, 2], joint=True)
    assert_close(
        ablated["x"], score_metric(reference, TARGET, lambda own: [("head", i, torch.zeros_like) for i in (1, 2)])
    )


class NeuronReference(HookReference):
    def register_hooks(self, site, layer, function):
        mlp = self.blocks[layer].mlp
        return [hook_input(getattr(mlp, "down_proj", None) or mlp.c_proj, lambda x: function(x[0])[None])]


def test_neurons_are_patched_and_attributed(models):
    model, reference = models[0], NeuronReference(models[1].model)
    neurons = [(0, 5), (1, 60), (2, 5)]
    sweep = mp.patch(model, SOURCE, TARGET, {"x": METRIC}, by="layer", neurons=neurons)
    attribution = mp.attribute(model, SOURCE, TARGET, METRIC, site="neuron", by="layer", top=2)
    assert sweep.axes["x"]["patch_neuron"] == [5, 60] and attribution.exact.isfinite().sum() == 2
    for layer, neuron in neurons:
        exact = score_metric(
            reference, TARGET, lambda own, at=(layer, neuron): [create_copy_hook(reference, own, "", *at)]
        )
        assert_close(sweep["x"][0, layer, [5, 60].index(neuron)], exact)
        fraction = torch.zeros((), requires_grad=True)

        def create_hooks(answer, layer=layer, neuron=neuron, fraction=fraction):
            copy = create_copy_hook(reference, answer, "", layer, neuron)[2]
            return [("", layer, lambda rows: rows + fraction * (copy(rows) - rows).detach())]

        with torch.enable_grad():
            slope = torch.autograd.grad(score_metric(reference, TARGET, create_hooks), fraction)[0]
        assert_close(attribution.estimate[0, layer, neuron], slope)


def test_a_path_to_an_mlp(models):
    model, reference = models
    sweep = mp.patch_path(model, SOURCE, TARGET, {"x": METRIC}, to={"mlp": [1]}, heads=[2])

    def create_hooks(answer, sender):
        outputs = [reference.read_site(TARGET + answer, "head", layer) for layer in range(3)]
        held = [("head", layer, lambda _, output=output: output) for layer, output in enumerate(outputs)]
        sent = create_copy_hook(reference, answer, "head", sender, 2)
        arrived = reference.read_site(TARGET + answer, "mlp_out", 1, [*held, sent])
        return [("mlp_out", 1, lambda _: arrived)]

    expected = [score_metric(reference, TARGET, lambda own, i=i: create_hooks(own, i)) for i in range(3)]
    assert_close(sweep["x"], torch.stack(expected))
    assert (sweep.effects("x").flatten().abs() > 1e-4).tolist() == [True, True, False]


def test_kl_divergence_and_a_token_set(models):
    model, reference = models
    readouts = {"kl": mp.KLDivergence(), "mean": mp.KLDivergence(at=[3, 6]), "set": mp.TokenSetLogProb([7, 9, 7])}
    sweep = mp.patch(model, SOURCE, TARGET, readouts, site="attn_out", by="layer", layers=1)
    source, target = (reference.compute_log_probs(prompt) for prompt in (SOURCE, TARGET))
    patched = reference.compute_log_probs(TARGET, [create_copy_hook(reference, [], "attn_out", 1)])
    divergences = [(target.exp() * (target - other)).sum(-1) for other in (patched, source)]
    assert_close(sweep["kl"], divergences[0][-1])
    assert_close(sweep["mean"], divergences[0][[3, 6]].mean())
    assert_close(sweep.source["kl"], divergences[1][-1])
    assert_close(sweep["set"], patched[-1, [7, 9]].logsumexp(0))
    with model.edit(lambda x, layer: 0 * x, site="mlp_out", layers=0):
        edited = reference.compute_log_probs(TARGET, [("mlp_out", 0, torch.zeros_like)])
        out = model.read(TARGET, {"kl": mp.PerToken(mp.KLDivergence(at="all"))})
    assert_close(out["kl"], (target.exp() * (target - edited)).sum(-1))


@pytest.mark.parametrize(
    "name",
    ["blocks.1.hook_resid_post", "blocks.2.attn.hook_z", "blocks.0.mlp.hook_pre", "hook_embed", "ln_final.hook_out"],
)
def test_a_full_hook_name_is_a_site(model, name):
    expected = model.hooked.run_with_cache(torch.tensor([TARGET]))[1][name][0, -1]
    assert_close(model.read(TARGET, {"x": mp.Activations(site=name)})["x"], expected)
    source = model.hooked.run_with_cache(torch.tensor([SOURCE]))[1][name]
    logits = model.hooked.run_with_hooks(torch.tensor([TARGET]), fwd_hooks=[(name, lambda x, hook: source)])
    sweep = mp.patch(model, SOURCE, TARGET, {"x": mp.TokenSetLogProb([7])}, site=name, by="layer", joint=True)
    assert_close(sweep["x"], logits[0, -1].log_softmax(0)[7].detach())
    with model.edit(lambda x, layer: 0 * x, site=name):
        assert model.read(TARGET, {"x": mp.KLDivergence()})["x"] > 0 or name.startswith("ln_final")


def test_results_keep_their_labels_and_take_groups(model, direction):
    labels = {"topic": ["a", "a", "b"], "level": [1, 2, 3]}
    readouts = {"x": mp.Projection(direction), "y": mp.Projection(direction, layers=[1])}
    out = model.read(PROMPTS, readouts, labels=labels)
    dataset = out.to_xarray()
    assert dataset.x.dims == ("prompt", "layer") and dataset.y.notnull().any("prompt").to_numpy().tolist() == [0, 1, 0]
    by_topic = dataset.x.groupby("topic").mean().to_numpy()
    np.testing.assert_allclose(
        out.summary("x", groups="topic").ci_high, mp.summarise(by_topic).to_frame().ci_high, 1e-4
    )
    assert out.to_frame().query("prompt == 2").topic.unique().tolist() == ["b"]
    sweep = mp.patch(model, PROMPTS[::-1], PROMPTS, readouts, by="layer", at=[1, 8], labels=labels)
    dataset = sweep.to_xarray()
    effects = (dataset.x - dataset.x_target).groupby("topic").mean().to_numpy()
    np.testing.assert_allclose(sweep.summary("x", groups="topic").effect, effects.mean(0).ravel(), atol=1e-5)
    parts = mp.decompose(model, PROMPTS, direction)
    assert not parts.summary(groups=labels["topic"]).equals(parts.summary())


def test_bad_arguments_are_refused(model, direction):
    readouts = {"x": mp.Projection(direction)}
    for call, message in (
        (lambda: mp.compute_gradients(model, TARGET, readouts["x"]), "one number for each prompt"),
        (lambda: mp.compute_gradients(model, TARGET, mp.Activations(layers=1)), "one number for each prompt"),
        (lambda: mp.compute_gradients(model, TARGET, mp.TokenSetLogProb([5]), at="response"), "is empty"),
        (lambda: mp.patch(model, SOURCE, TARGET, readouts, neurons=[(0, 64)]), "neurons 0 to 63"),
        (lambda: mp.patch(model, SOURCE, TARGET, readouts, site="head", neurons=[1]), "goes with site='neuron'"),
        (lambda: mp.patch_path(model, SOURCE, TARGET, readouts, to={"mlp": [(0, 1)]}), "layers under mlp"),
        (lambda: mp.attribute(model, SOURCE, TARGET, METRIC, joint=True), "joint"),
        (lambda: mp.attribute(model, SOURCE, TARGET, mp.KLDivergence()), "gradient of zero"),
        (lambda: mp.TokenSetLogProb("I"), "list of texts"),
        (lambda: mp.Activations(site="blocks.1.hook_attn_out", layers=2), "names its own layer"),
        (lambda: model.read(TARGET, {"x": mp.Activations(site="blocks.7.hook_attn_out")}), "layers 0 to 2"),
        (lambda: model.read(PROMPTS, readouts, labels={"a": [1]}), "each of the 3 prompts"),
        (lambda: model.read(TARGET, readouts, labels={"layer": [1]}), "also an axis"),
        (lambda: model.read(PROMPTS, readouts).summary("x", groups="topic"), "not a column"),
    ):
        with pytest.raises(mp.MechprobeError, match=message):
            call()
    assert torch.is_grad_enabled()
