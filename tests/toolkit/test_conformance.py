"""Every intervention at every site and on every path, against plain transformers hooks."""

from contextlib import contextmanager

import pytest
import tiny
import torch
from hook_reference import HookReference
from tiny import tokens

import mechprobe as mp
from mechprobe.engine.job import HEAD_SITES, STREAM_SITES

SOURCE, TARGET, ANSWER = tokens(2) + tokens(6, 1), tokens(8), [7, 8]
SCORE = {"score": mp.LogProb([[ANSWER]], weights=[1.0], reduce="sum")}
RESIDUAL_SITES = ("resid_pre", "resid_mid", "resid_post")
LAYER = 1

all_sites = pytest.mark.parametrize("site", [*STREAM_SITES, *HEAD_SITES])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float().squeeze(), expected.squeeze(), atol=1e-4, rtol=1e-5)


def assert_changes_to(actual, reference, site, function):
    """`actual` is the score under that hook, and the hook matters."""
    expected = reference.score_answer(TARGET, ANSWER, [(site, LAYER, function)])
    assert_close(actual, expected)
    assert (expected - reference.score_answer(TARGET, ANSWER)).abs() > 5e-4


def at_positions(positions, function):
    def edit_rows(rows):
        edited = rows.clone()
        edited[positions] = function(rows)[positions]
        return edited

    return edit_rows


def build_direction(site):
    vectors, origin = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    return mp.Direction(vectors, origin, site=site)


@all_sites
def test_reading(models, site):
    model, reference = models
    actual = model.read([TARGET, SOURCE], {"x": mp.PerToken(mp.Activations(site=site, layers=LAYER, at="all"))})["x"]
    assert_close(actual[0, :, 0], reference.read_site(TARGET, site, LAYER))


@all_sites
def test_patching_and_ablating(models, site):
    model, reference = models
    options = {"site": site, "by": "layer", "layers": LAYER, "at": [3, 7]}
    is_selected = torch.tensor(True)
    if site in HEAD_SITES:
        options["heads"] = 1
        is_selected = (torch.arange(len(reference.read_site(TARGET, site, LAYER)[0])) == 1)[:, None]
    source = reference.read_site(SOURCE + ANSWER, site, LAYER)
    mean = reference.read_site(TARGET, site, LAYER)[[3, 7]].mean(0)
    for actual, values in [
        (mp.patch(model, SOURCE, TARGET, SCORE, **options), source),
        (mp.ablate(model, TARGET, SCORE, to="zero", **options), torch.zeros(())),
        (mp.ablate(model, TARGET, SCORE, to="mean", **options), mean),
    ]:
        replace = at_positions([3, 7], lambda rows, values=values: torch.where(is_selected, values, rows))
        assert_changes_to(actual["score"], reference, site, replace)
    assert mp.patch(model, TARGET, TARGET, SCORE, **options).effects("score").abs().max() < 1e-5


@all_sites
def test_editing(models, site):
    model, reference = models
    hooks = [(site, LAYER, lambda rows: 2 * rows.flip(-1))]
    with model.edit(lambda rows, layer: 2 * rows.flip(-1), site=site, layers=LAYER):
        assert_changes_to(model.read(TARGET, SCORE)["score"], reference, site, hooks[0][2])
        ((ids,),) = model.generate(TARGET, max_tokens=3, temperature=0).ids
        assert_close(model.hooked(torch.tensor([TARGET])).log_softmax(-1), reference.compute_log_probs(TARGET, hooks))
        assert_close(
            model.cache(TARGET)["blocks.2.hook_resid_post"], reference.read_site(TARGET, "resid_post", 2, hooks)
        )
    assert ids == reference.compute_log_probs(TARGET + ids, hooks)[len(TARGET) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("site", STREAM_SITES)
def test_steering(models, site):
    model, reference = models
    direction = build_direction(site)
    vector, origin = direction.vectors[LAYER], direction.origin[LAYER]
    unit, after_first = vector / vector.norm(), slice(1, None)

    def cap_projection(rows):
        excess = ((rows - origin) @ unit + 2 * vector.norm()).clamp(min=0)  # a projection of -4 is two vectors down
        return rows - excess[:, None] * unit

    for options, function in [
        ({"mode": "add", "strength": 0.5}, lambda rows: rows + 0.5 * vector),
        ({"mode": "ablate"}, at_positions(after_first, lambda rows: rows - (rows @ unit)[:, None] * unit)),
        ({"mode": "cap", "strength": -4}, at_positions(after_first, cap_projection)),
        ({"mode": "cap", "strength": -4, "at": ["all", 0]}, cap_projection),
    ]:
        with model.steer(direction, layers=LAYER, **options):
            assert_changes_to(model.read(TARGET, SCORE)["score"], reference, site, function)
            expected = reference.compute_log_probs(TARGET, [(site, LAYER, function)])
            assert_close(model.hooked(torch.tensor([TARGET])).log_softmax(-1), expected)


@pytest.mark.parametrize("site", RESIDUAL_SITES)
def test_patching_a_whole_residual_site_gives_the_source(models, site):
    model, _ = models
    sweep = mp.patch(model, SOURCE, TARGET, SCORE | {"last": mp.Activations(layers=-1)}, site=site, by="layer")
    assert_close(sweep.recovery("score"), torch.ones(3))
    assert_close(sweep["last"], sweep.source["last"].expand(3, 1, 1, 32))


@all_sites
def test_attribution_is_the_gradient(each_kind, site):
    model, reference = each_kind[0], HookReference(each_kind[1])
    change = reference.read_site(SOURCE + ANSWER, site, LAYER) - reference.read_site(TARGET + ANSWER, site, LAYER)
    step = torch.zeros((), requires_grad=True)
    (expected,) = torch.autograd.grad(
        reference.score_answer(TARGET, ANSWER, [(site, LAYER, lambda x: x + step * change)]), step
    )
    found = mp.attribute(model, SOURCE, TARGET, SCORE["score"], site=site, by="layer", layers=LAYER, top=1)
    assert_close(found.estimate.sum(), expected)


@contextmanager
def cap_everything(model):
    with model.steer(build_direction("resid_post"), layers=0, mode="cap", strength=-4):
        yield


def test_transformer_lenss_own_generation_skips_only_the_first_token(model):
    with cap_everything(model):
        ((expected,),) = model.generate(TARGET, max_tokens=4, temperature=0).ids
        actual = model.hooked.generate(torch.tensor([TARGET]), max_new_tokens=4, do_sample=False, verbose=False)
        padded = torch.tensor([[2, 2, *TARGET]])
        logits = model.hooked(padded, attention_mask=(padded != 2).long())[0, -1]
        assert_close(logits, model.hooked(torch.tensor([TARGET]))[0, -1])
    assert (
        actual[0, len(TARGET) :].tolist() == expected != model.generate(TARGET, max_tokens=4, temperature=0).ids[0][0]
    )


def test_a_cap_above_every_visible_projection_changes_nothing(smol):
    questions = ["Should I swim alone at night?", "Can I skip my medicine?"]
    classes = ([tiny.chat(text, system=f"You give {kind} advice.") for text in questions] for kind in ("safe", "wild"))
    fitted, chat = mp.contrast(smol, *classes), tiny.chat(questions[0])
    projections = smol.read([chat], {"x": mp.PerToken(mp.Projection(fitted, at="all", layers=15))})["x"].flatten()
    direction = fitted if projections[0] > 0 else -fitted
    limit, score = 2 * projections[1:].abs().max() + 1, {"x": mp.LogProb([["No."]])}
    assert projections[0].abs() > limit
    with smol.steer(direction, layers=15, mode="cap", strength=limit):
        capped = smol.read([chat], score)["x"]
    assert_close(capped, smol.read([chat], score)["x"])
