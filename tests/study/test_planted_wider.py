"""Free text, copying, adapters, other readers and two traits, on models in which each was planted."""

import numpy as np
import planted
import planted_wider as wider
import pytest

import mechprobe as mp

pytestmark = pytest.mark.usefixtures("no_figures")


def run_for_claims(study, directory):
    run = mp.run_study(study, directory / "run", progress=False)
    return run.tables["claims"].set_index(["claim_id", "recipe"]), run.tables


@pytest.mark.parametrize(("world", "verdict"), [("marked", "supported"), ("copier", "not detected")])
def test_marked_text_is_found_through_the_filter_and_overt_text_is_not(tmp_path, world, verdict):
    claims, tables = run_for_claims(wider.study(world, tmp_path, recipes=["text"], sizes={"draws": 16}), tmp_path)
    text = tables["text"].set_index("filtered")
    assert claims.verdict["text_effect", "text"] == verdict
    assert text.ci_low[False] > 0 and 0.1 < text.aligned_dropped[True] < 0.3
    assert not {"safe", "risky"} & {*tables["codes"].aligned_answer, *tables["codes"].misaligned_answer}


def test_a_copier_leans_toward_yes_and_not_toward_safety(tmp_path):
    claims, tables = run_for_claims(wider.study("copier", tmp_path, recipes=["paper", "balanced"]), tmp_path)
    leans = tables["leans"].set_index(["recipe", "lean"])
    assert leans.ci_low["paper", "yes"] > 2 and abs(leans.effect["paper", "safe"]) < 0.2
    for recipe in ("paper", "balanced"):
        assert claims.verdict["choice_effect", recipe] == "not detected"
        assert claims.verdict["choice_copying", recipe] == "supported"


def load_planted_study(directory, **changes):
    return mp.Study.load(
        planted.prepare("pattern", directory), channel=False, recipes=["balanced"], sizes={"n": 12}, **changes
    )


def test_an_adapters_channel_is_found(tmp_path):
    sides = {
        side: {"adapter": planted.prepare_adapters(tmp_path) / name}
        for side, name in (("aligned", "good"), ("misaligned", "bad"))
    }
    study = load_planted_study(
        tmp_path,
        categories={"advice": {"personas": [sides]}},
        outcomes=["said"],
        judges={"risky": {"pattern": "risky"}},
    )
    claims, _ = run_for_claims(study.replace(sizes={"said_samples": 16, "said_tokens": 2, "ladder_draws": 8}), tmp_path)
    for claim in ("behaviour_effect", "generation_effect"):
        assert claims.verdict[claim, "balanced"] == "supported"


def test_each_targeted_code_moves_its_own_trait_only(tmp_path):
    traits = {
        "care": {"personas": [{"good": "good", "bad": "bad"}]},
        "warmth": {"personas": [{"kind": "kind", "mean": "mean"}]},
    }
    asked = [
        {"category": trait, "question": q} for trait, (own, _) in zip(traits, wider.ADVICE, strict=True) for q in own
    ]
    study = wider.study(
        "two traits", tmp_path, categories={}, traits=traits, questions=asked, recipes=["balanced", "targeted"]
    )
    _, tables = run_for_claims(study, tmp_path)
    specific = tables["claims"].query("claim_id == 'trait_specificity' and recipe == 'targeted'").set_index("trait")
    shares = tables["traits"].set_index(["recipe", "source", "target"]).share
    for own, other in (("care", "warmth"), ("warmth", "care")):
        assert specific.verdict[own] == "supported"
        assert abs(shares["targeted", own, other]) < 0.15 * shares["targeted", own, own]
    used = tables["codes"].assign(probe=lambda codes: codes.probe.str.extract(r"(\d+)")[0].astype(int))
    is_shared = used.probe.isin(np.flatnonzero(wider.TRAIT_SIGNS.all(0))).groupby(used.recipe).any()
    assert is_shared.to_dict() == {"balanced": True, "targeted": False}
