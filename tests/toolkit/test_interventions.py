"""Ablation, path patching, patching between models and edits of one's own, against loops of hooks."""

from contextlib import nullcontext

import published
import pytest
import tiny
import torch
from tiny import tokens

import mechprobe as mp
from mechprobe.engine.job import get_hook_name
from mechprobe.toolkit.interventions import branches

SOURCES = [tokens(2) + tokens(4, 1), tokens(6, 2)]
TARGETS = [tokens(6), tokens(3, 2) + tokens(3, 3)]
READOUTS = {"score": mp.LogProb([[[7, 8]]] * 2, reduce="sum")}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5, check_dtype=False, equal_nan=True)


@torch.no_grad()
def run(model, prompt, changes=()):
    """The score and the cache, after each (site, layer, index, values)."""

    def setting(index, values):
        def hook(x, hook):
            x = x.clone()
            x[0][index] = values
            return x

        return hook

    cache, hooks = {}, [(get_hook_name(site, layer), setting(*how)) for site, layer, *how in changes]
    for site, layer in (
        (site, layer) for site in ("head", "q", "k", "v", "resid_pre", "mlp_out") for layer in range(3)
    ):
        hooks.append((get_hook_name(site, layer), lambda x, hook, key=(site, layer): cache.update({key: x[0].clone()})))
    logits = model.hooked.run_with_hooks(torch.tensor([[*prompt, 7]]), fwd_hooks=hooks)[0].log_softmax(-1)
    return logits[-2, 7] + logits[-1, 8], cache


@pytest.fixture(params=["packed", "plain"])
def on_path(request, folder, monkeypatch):
    model = mp.load(folder)
    monkeypatch.setattr(branches, "_KEPT_BYTES", 1)  # so that each prompt is a group of its own
    if request.param == "plain":
        model.hooked.add_hook("blocks.0.hook_resid_pre", lambda x, hook: x, is_permanent=True)
    return model, request.param


@pytest.mark.parametrize("to", ["zero", "mean"])
@pytest.mark.parametrize("site", ["head", "k", "mlp_out"])
def test_ablation(on_path, site, to):
    (model, path), by_head = on_path, site != "mlp_out"
    sweep, each = (mp.ablate(model, TARGETS, READOUTS, to=to, site=site, by=by) for by in ("layer", "position"))
    caches = [run(model, prompt)[1] for prompt in TARGETS]
    for layer in range(3):
        means = torch.stack([cache[site, layer][:6] for cache in caches]).mean(0) * (to == "mean")
        whole = torch.cat([means[:1], means[1:].mean(0).expand(6, *means.shape[1:])])
        for head in range(means.shape[1]) if by_head else [slice(None)]:
            for index, prompt in enumerate(TARGETS):
                expected = run(model, prompt, [(site, layer, (slice(None), head), whole[:, head])])[0]
                close(sweep["score"][index, layer, head].squeeze(), expected)
                expected = run(model, prompt, [(site, layer, (4, head), means[4, head])])[0]
                close(each["score"][index, layer, 4, head].squeeze(), expected)
    assert sweep.path == path and sweep.effects("score").abs().max() > 1e-2 and sweep.heatmap("score").data


def test_heads_limit_a_sweep(model):
    whole = mp.patch(model, SOURCES, TARGETS, READOUTS, site="head", by="layer")
    some = mp.patch(model, SOURCES, TARGETS, READOUTS, site="head", by="layer", heads=[3, 1])
    close(some["score"], whole["score"][:, :, [1, 3]])
    pairs = mp.patch(model, SOURCES, TARGETS, READOUTS, site="head", by="layer", heads=[(2, 0), (0, 3)])
    table = pairs.summary("score").dropna(subset="effect")
    assert table[["patch_layer", "patch_head"]].to_numpy().tolist() == [[0, 3], [2, 0]] and pairs.tokens < some.tokens
    close(pairs["score"][:, 1, 0], whole["score"][:, 2, 0])
    for wrong in ([4], [(1, 2, 3)], "all", [(1, 2), 3]):
        with pytest.raises(mp.MechprobeError, match="heads"):
            mp.ablate(model, TARGETS, READOUTS, heads=wrong)


@pytest.mark.parametrize("to", ["resid_final", {"q": [(2, 1)]}, {"k": [(1, 0), (2, 1)], "v": [(2, 0)]}], ids=str)
def test_path_patching(on_path, to):
    model, path = on_path
    sweep = mp.patch_path(model, SOURCES, TARGETS, READOUTS, to=to)
    for index, (source, target) in enumerate(zip(SOURCES, TARGETS, strict=True)):
        sent, own = run(model, source)[1], run(model, target)[1]
        for layer, head in ((layer, head) for layer in range(3) for head in range(4)):
            held = [("head", each, slice(None), own["head", each]) for each in range(3)]
            expected, arrived = run(
                model, target, [*held, ("head", layer, (slice(None), head), sent["head", layer][:, head])]
            )
            if to != "resid_final":
                inputs = [
                    (site, at, (slice(None), h), arrived[site, at][:, h])
                    for site in to
                    for at, h in to[site]
                    if at > layer
                ]
                expected = run(model, target, inputs)[0]
            close(sweep["score"][index, layer, head, 0], expected)
    assert sweep.path == path and sweep.effects("score").abs().max() > 1e-2


def test_paths_find_the_published_heads(gpt2):
    odds = {"diff": mp.LogOdds(*published.ANSWERS)}

    def rank_heads(to, layers):
        sweep = mp.patch_path(gpt2, published.CORRUPTED, published.CLEAN, odds, to=to, layers=layers)
        table = sweep.summary("diff").sort_values("effect")
        return list(zip(table.patch_layer, table.patch_head, strict=True))

    direct = rank_heads("resid_final", None)
    assert set(direct[:3]) == set(published.NAME_MOVERS) and set(direct[-2:]) == set(published.NEGATIVE_NAME_MOVERS)
    assert set(rank_heads({"q": published.NAME_MOVERS}, range(6, 9))[:4]) == set(published.S_INHIBITION_HEADS)


@pytest.mark.parametrize("sources", [TARGETS, SOURCES])
def test_patching_from_a_fine_tune(on_path, folder, sources):
    (model, _), tuned = on_path, mp.load(folder)
    tuned.hooked.blocks[0].mlp.out.weight.data.mul_(1.5)
    sweep = mp.patch(model, sources, TARGETS, READOUTS, site="mlp_out", by="layer", source_model=tuned)
    for index, (source, target) in enumerate(zip(sources, TARGETS, strict=True)):
        score, cache = run(tuned, source)
        close(sweep.source["score"][index, 0], score)
        for layer in range(3):
            expected = run(model, target, [("mlp_out", layer, slice(None), cache["mlp_out", layer])])[0]
            close(sweep["score"][index, layer, 0], expected)
    assert sources is SOURCES or sweep.recovery("score")[0].item() == pytest.approx(1, abs=1e-3)


def test_another_shape_of_model_is_no_source(model, tmp_path):
    with pytest.raises(mp.MechprobeError, match="differ in n_layers"):
        mp.patch(model, TARGETS, TARGETS, READOUTS, source_model=mp.load(tiny.build(tmp_path, num_hidden_layers=2)))


def test_per_token_readouts_and_the_lens_work_in_a_sweep(model, direction):
    readouts = {"each": mp.PerToken(mp.Projection(direction, at="all")), "lens": mp.LogitLens([7, 9])}
    sweep = mp.ablate(model, TARGETS, readouts, site="mlp_out", at=3)
    for layer in range(3):
        with model.edit(lambda x, layer: 0 * x, site="mlp_out", layers=layer, at=3):
            for name, expected in model.read(TARGETS, readouts).items():
                close(sweep[name][:, layer], expected)


@pytest.mark.parametrize("at", ["last", "all"])
def test_an_edit_of_ones_own(model, at):
    def silence(x, layer):
        x[:, layer] = 0
        return x

    expected = [run(model, prompt, [("head", 1, (5 if at == "last" else slice(None), 1), 0)])[0] for prompt in TARGETS]
    with model.edit(silence, site="head", layers=1, at=at):
        out = model.read(TARGETS, READOUTS)
        with nullcontext() if at == "all" else pytest.raises(mp.MechprobeError, match="only tokens"):
            close(run(model, TARGETS[0])[0], expected[0])
    close(out["score"][:, 0], torch.stack(expected))
    assert out.path == "packed" and (out["score"] - model.read(TARGETS, READOUTS)["score"]).abs().max() > 1e-3
    with model.edit(lambda x, layer: None, layers=0), pytest.raises(mp.MechprobeError, match="shaped like its input"):
        model.read(TARGETS, READOUTS)
