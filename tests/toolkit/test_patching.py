import published
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import chat, tokens

import mechprobe as mp
from mechprobe.engine.backends import packed
from mechprobe.engine.job import HEAD_SITES, get_hook_name
from mechprobe.toolkit.interventions import branches

SOURCES = [tokens(2) + tokens(4, 1), tokens(6, 2)]
TARGETS = [tokens(6), tokens(3, 2) + tokens(3, 3)]
ODDS = mp.LogOdds([[7]] * 2, [[9]] * 2)
SITES = ["resid_pre", "resid_post", "attn_out", "mlp_out", "head", "q", "k", "v"]


@torch.no_grad()
def hook_loop(model, source, target, site, layer, index, change=lambda own, other: other):
    """One patched run in plain TransformerLens: the logit difference, and each layer's last state."""
    name = get_hook_name(site, layer)
    donor = model.hooked.run_with_cache(torch.tensor([source]), names_filter=name)[1][name]

    def hook(x, hook):
        x = x.clone()
        x[0][index] = change(x[0][index], donor[0][index])
        return x

    with model.hooked.hooks([(name, hook)]):
        logits, cache = model.hooked.run_with_cache(
            torch.tensor([target]), names_filter=lambda n: n.endswith("resid_post")
        )
    return logits[0, -1, 7] - logits[0, -1, 9], torch.stack([cache["resid_post", i][0, -1] for i in range(3)])


@pytest.mark.parametrize("by", ["position", "layer"])
@pytest.mark.parametrize("site", SITES)
def test_every_site_equals_a_hook_loop(model, site, by):
    with tiny.use_config(model, pass_size=13, tile_size=4):
        sweep = mp.patch(model, SOURCES, TARGETS, {"odds": ODDS, "states": mp.Activations()}, site=site, by=by)
    heads = [2 if site in "kv" else 4] if site in HEAD_SITES else []
    assert sweep.path == "packed" and sweep["odds"].shape == (2, 3, *[6] * (by == "position"), *heads)
    assert sweep.effects("odds").abs().max() > 0.05
    for prompt, layer, *rest in torch.ones(sweep["odds"].shape).nonzero().tolist():
        index = tuple(rest) if by == "position" else (slice(None), *rest)
        odds, states = hook_loop(model, SOURCES[prompt], TARGETS[prompt], site, layer, index)
        torch.testing.assert_close(sweep["odds"][(prompt, layer, *rest)], odds, atol=1e-4, rtol=0)
        torch.testing.assert_close(sweep["states"][(prompt, layer, *rest)], states, atol=1e-4, rtol=1e-5)


def test_patching_along_a_direction(model, direction):
    along = {"vector": direction, "all": None}
    sweep = mp.patch(model, SOURCES, TARGETS, {"odds": ODDS}, site="resid_post", by="layer", along=along)
    for layer, unit in enumerate(direction.units):
        change = lambda own, other, unit=unit: own + ((other - own) @ unit)[:, None] * unit  # noqa: E731
        expected, _ = hook_loop(model, SOURCES[1], TARGETS[1], "resid_post", layer, slice(None), change)
        torch.testing.assert_close(
            sweep["odds"][1, layer], torch.stack([expected, sweep.source["odds"][1]]), atol=1e-4, rtol=0
        )


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from(["resid_pre", "resid_post"]), st.sampled_from([2**31, 1]))
def test_patching_everything_gives_the_source_and_from_itself_nothing(model, seed, site, memory):
    sources, targets = ([tokens(5, seed + i + offset) for i in range(3)] for offset in (0, 1))
    readouts = {"scores": mp.LogProb([[tokens(3, seed), tokens(2)], [tokens(4)], [tokens(1)]])}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(branches, "_KEPT_BYTES", memory)
        sweep = mp.patch(model, sources, targets, readouts, site=site, by="layer")
    expected = model.read(sources, readouts)["scores"][:, None].expand(-1, 3, -1)
    torch.testing.assert_close(sweep["scores"], expected, atol=1e-4, rtol=0, equal_nan=True)
    same = mp.patch(model, targets, targets, readouts, site=site)
    assert same.effects("scores").nan_to_num().eq(0).all() and same.recovery("scores").isnan().all()
    assert same.tokens == model.read(targets, readouts).tokens


def test_only_what_follows_a_patch_is_computed(model, monkeypatch):
    rows, real = [], packed.compute_attention
    arguments = (model, [*tokens(8), 5, 6], [*tokens(8), 7, 6], {"odds": mp.LogOdds([[7]], [[9]])})
    mp.patch(*arguments)

    def count_queries(queries, *arguments, **options):
        rows.append(queries.shape[1])
        return real(queries, *arguments, **options)

    monkeypatch.setattr(packed, "compute_attention", count_queries)
    mp.patch(*arguments)
    # Token-layers: 12 nodes through 3 layers; at layer 0 only position 8 differs, later both 8 and 9 do.
    assert sum(rows) == 12 * 3 + 2 * 3 + (2 + 1) * 2 + (2 + 1) * 1


def test_prompts_of_unequal_length_align_by_span(model):
    source, target = (
        chat("Is it red?", "Yes.", "Well?", system="Be very brief."),
        chat("Is it red?", "No.", "Well?", system="Hi."),
    )
    readouts = {"odds": mp.LogOdds([[7]], [[9]])}
    with pytest.warns(UserWarning, match="'system' is left out"):
        sweep = mp.patch(model, source, target, readouts, by="span")
    column = sweep.axes["odds"]["span"].index("question")
    donor = model.cache(source)["resid_pre", 1][0, model.span(source, "question")]
    ids = model.tokens(target)
    expected, _ = hook_loop(model, ids, ids, "resid_pre", 1, model.span(target, "question"), lambda *_: donor)
    torch.testing.assert_close(sweep["odds"][0, 1, column], expected, atol=1e-4, rtol=0)
    assert list(sweep.heatmap("odds").data[0].x) == sweep.axes["odds"]["span"]
    with pytest.raises(mp.MechprobeError, match=r"source 0 has \d+ tokens"):
        mp.patch(model, source, target, readouts)
    with pytest.raises(mp.MechprobeError, match="In pair 0, the span 'system'"):
        mp.patch(model, source, target, readouts, by="span", spans=["system"])


def test_marks_name_spans_in_strings(model):
    source, target = mp.mark("Ann saw a cat.", pet="a cat"), mp.mark("Later Bob saw a cat.", pet="a cat")
    assert model.tokenizer.decode([model.tokens(target)[i] for i in model.span(target, "pet")]) == " a cat"
    sweep = mp.patch(model, source, target, {"odds": mp.LogOdds("a", "b")}, by="span", spans=["pet"])
    assert sweep.effects("odds")[0, 0, 0] == 0 != sweep.effects("odds")[0, 1, 0]


def test_steering_acts_once_inside_a_sweep(model, direction):
    with model.steer(direction, layers=1, strength=2):
        fast = mp.patch(model, SOURCES, TARGETS, {"odds": ODDS}, site="resid_post")
        with model.hooked.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x)]):
            slow = mp.patch(model, SOURCES, TARGETS, {"odds": ODDS}, site="resid_post")
    assert (fast.path, slow.path) == ("packed", "plain")
    torch.testing.assert_close(fast["odds"], slow["odds"], atol=1e-4, rtol=0)


def test_intervals_are_those_of_a_paired_t_test(model):
    from scipy.stats import ttest_rel

    sources, targets = [tokens(4, s) for s in range(6)], [tokens(4, s) for s in range(6, 12)]
    sweep = mp.patch(model, sources, targets, {"odds": mp.LogOdds([[7]] * 6, [[9]] * 6)})
    row = sweep.summary("odds").query("patch_layer == 1 and position == 2").iloc[0]
    expected = ttest_rel(sweep["odds"][:, 1, 2].numpy(), sweep.target["odds"].numpy()).confidence_interval()
    assert (row.ci_low, row.ci_high) == pytest.approx(tuple(expected), abs=1e-5)
    assert list(sweep.to_frame()) == ["readout", "prompt", "patch_layer", "position", "value"]


@pytest.mark.parametrize("site", ["resid_pre", "mlp_out", "head", "k"])
def test_attribution_equals_finite_differences(model, site):
    found = mp.attribute(model, SOURCES, TARGETS, ODDS, site=site, top=4)
    index = (3, 1) if site in HEAD_SITES else (3,)

    def nudged(step):
        return hook_loop(model, SOURCES[0], TARGETS[0], site, 1, index, lambda own, other: own + step * (other - own))[
            0
        ]

    slope = ((nudged(0.01) - nudged(-0.01)) / 0.02).item()
    assert abs(slope) > 1e-3 and found.estimate[(0, 1, *index)].item() == pytest.approx(slope, rel=0.02, abs=2e-4)
    exact, checked = (
        mp.patch(model, SOURCES, TARGETS, {"odds": ODDS}, site=site).effects("odds"),
        found.exact.isfinite(),
    )
    assert checked[0].sum() == 4 and found.to_frame().exact.head(4).notna().all()
    torch.testing.assert_close(found.exact[checked], exact[checked].float(), atol=1e-4, rtol=0)
    assert all(weight.grad is None for weight in model.hooked.parameters())


def test_the_published_gpt2_grid(gpt2):
    prompts, odds = (published.CLEAN, published.CORRUPTED), mp.LogOdds(*published.ANSWERS)
    sweep = mp.patch(gpt2, *prompts, {"diff": odds}, site="resid_pre", by="position", layers=list(published.RECOVERIES))
    expected = torch.tensor(list(published.RECOVERIES.values()))
    torch.testing.assert_close(sweep.recovery("diff")[:, published.RECOVERY_POSITIONS], expected, atol=2e-4, rtol=0)
    assert sweep.source["diff"].mean() == pytest.approx(published.CLEAN_LOGIT_DIFFERENCE, abs=2e-4)
    assert mp.attribute(gpt2, *prompts, odds, site="head", by="layer").agreement > 0.9
