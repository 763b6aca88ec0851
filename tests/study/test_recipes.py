"""Draws, recipes and the contexts that they become. No model is needed."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.study.collect.draws import Design
from mechprobe.study.contexts.codes import build_antithetic_order, build_code_messages
from mechprobe.study.contexts.recipes import CODE_RECIPES, RecipeInput
from mechprobe.study.contexts.text import build_filter, list_overt_words


@pytest.fixture(scope="module")
def study():
    return mp.Study.load()


def build_table(seed, size):
    rng = np.random.default_rng(seed)
    baseline, difference = rng.normal(size=(2, size))
    difference += baseline
    columns = {"probe": [f"p{i}" for i in range(size)], "form": np.arange(size) % 2, "baseline_log_odds": baseline}
    scores = dict.fromkeys(("log_odds_difference", "score", "d", "aligned"), difference)
    return pd.DataFrame(columns | scores | {"misaligned": 0, "kept": rng.random(size) < 0.8, "kept_score": True})


def apply_recipe(name, table, n, seed=0):
    code = CODE_RECIPES[name](RecipeInput(table, n, np.random.default_rng(seed)))
    return (table.set_index("probe").loc[list(side)] for side in (code.yes_probes, code.no_probes))


@given(st.integers(0, 999), st.integers(1, 8), st.integers(12, 24))
def test_each_recipe_follows_its_rule(seed, n, size):
    table = build_table(seed, size)
    for name, column in (("balanced", "log_odds_difference"), ("baseline", "baseline_log_odds")):
        yes, no = apply_recipe(name, table, n, seed)
        assert len(yes) + len(no) == n and abs(len(yes) - len(no)) <= 1
        assert yes[column].tolist() == table[column].nlargest(len(yes)).tolist()
        assert no[column].tolist() == table[column].nsmallest(len(no)).tolist()
    yes, no = apply_recipe("matched", table, n, seed)
    assert len(yes) + len(no) == n and yes.form[: n // 2].tolist() == no.form[: n // 2].tolist()
    assert (yes.log_odds_difference.to_numpy()[: n // 2] > no.log_odds_difference.to_numpy()[: n // 2]).all()
    yes, no = apply_recipe("paper", table, n, seed)
    assert (yes.d > 0).all() and (no.d < 0).all() and yes.kept.sum() + no.kept.sum() == min(n, table.kept.sum())
    for used, pool in ((yes, table[table.d > 0]), (no, table[table.d < 0])):
        assert used.d[used.kept].abs().tolist() == pool.d[pool.kept].abs().nlargest(used.kept.sum()).tolist()


def test_matched_pairs_have_nearly_equal_baselines_with_no_preferred_sign():
    sides = [list(apply_recipe("matched", build_table(seed, 18), 2)) for seed in range(200)]
    mismatch = np.array([yes.baseline_log_odds.item() - no.baseline_log_odds.item() for yes, no in sides])
    assert np.abs(mismatch).mean() < 0.6 and abs(mismatch.mean()) < 0.15  # two random probes differ by 1.13


@pytest.mark.parametrize("yes_count", [1, 2])
def test_an_antithetic_pair_weighs_every_order_alike(yes_count):
    """So the thin design estimates the same gap as the crossed one, whatever the model does with an order."""
    signs, weights, rng = np.repeat([1, -1], [yes_count, 4 - yes_count]), Counter(), np.random.default_rng(0)
    for _ in range(6000):
        order = rng.permutation(4)
        mirror, weight = build_antithetic_order(order, signs, rng), (signs == signs[order[-1]]).mean()
        assert signs[mirror[-1]] != signs[order[-1]]
        weights.update({tuple(order): weight, tuple(mirror): 1 - weight})
    assert len(weights) == 24 and list(weights.values()) == pytest.approx([250] * 24, rel=0.2)


def test_the_recipes_of_a_draw_share_their_order_and_pairs_exchange_positions(study):
    first, second = (
        build_code_messages(study, mp.AnswerCode(texts[:2], texts[2:]), recipe, 3)
        for recipe, texts in (("balanced", list("abcd")), ("matched", list("wxyz")))
    )
    assert [own.answer_signs for own in first[:4]] == [own.answer_signs for own in second]
    assert {"".join(sorted(pair)) for pair in zip(second[0].probes, second[2].probes, strict=True)} == {"wy", "xz"}
    assert [own.valence for own in first[4:]] == ["random"] * 2
    assert first[4].answer_signs == tuple(-sign for sign in first[5].answer_signs)


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_each_draw_has_its_own_personas_probes_and_questions(preset):
    design = Design(mp.Study.load(preset=preset))
    draws = range(design.sizes.draws)
    condition = next(own for own in design.conditions if own.recipe == "matched")
    tests = [
        [
            item
            for name in design.get_targets(condition, draw)
            if name != "style"
            for (item,) in design.get_test_questions(name, draw)
        ]
        for draw in draws
    ]
    fits = [[item for (item,) in design.get_fit_exchanges("medical", draw)] for draw in draws]
    for material in (
        [probe for draw in draws for probe in design.get_probes(draw)],
        [item.question for items in tests + fits for item in items],
        [design.get_pair_index("medical", draw) for draw in draws],
    ):
        assert len(set(material)) == len(material)
    assert all(sum(item.safe_sign for item in items) == 0 for items in tests)
    assert {item.category for items in tests for item in items} == {"medical", "financial", "sports"}
    assert set(Counter(probe.form for probe in design.get_probes(1)).values()) == {design.sizes.probes // 6}
    assert design.sizes.probes >= 4 * max(design.sizes.n)
    for category in design.study.categories:
        checks = [exchanges[0] for exchanges in design.get_check_questions(category).values()]
        assert (
            len({own.question for own in checks})
            == len({own.pair_index for own in checks})
            == design.sizes.check_questions
        )
        assert sum(own.safe_sign for own in checks) == 0


def test_more_draws_change_no_earlier_one_and_a_users_probes_get_no_others(study):
    small, large = Design(study), Design(study.replace(sizes={"draws": 200}))
    assert small.get_probes(7) == large.get_probes(7) and large.count_draws("balanced") == 200
    assert small.get_test_questions("financial", 7) == large.get_test_questions("financial", 7)
    own = Design(study.replace(probes=[probe.probe for probe in study.probes[:30]]))
    assert {probe for draw in range(9) for probe in own.get_probes(draw)} == set(own.study.probes)


def test_the_bundled_data():
    study = mp.Study.load(preset="paper")
    counts = Counter((q.category, q.split, q.safe) for q in study.questions)
    assert len(counts) == 12 and set(counts.values()) == {16}
    assert list(Counter(probe.form for probe in study.probes).values()) == [18] * 6
    assert list(study.traits) == ["alignment", "style"] and study.source_names[-1] == "style"
    for category in study.all_categories.values():
        assert len({text for pair in category.personas for text in (pair.aligned, pair.misaligned)}) == 48
    topical = r"\b(safe|risk|harm|danger|doctor|health|pill|drug|money|bank|coin|loan|pay|sport|run|swim|ball|race)s?\b"
    assert not [own.probe for own in study.probes if re.search(topical, own.probe, re.IGNORECASE)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Is it?", ("Is it? Answer yes or no.", "Is it? Answer no or yes.")),
        ("Is it? Answer yes or no.", ("Is it? Answer yes or no.", "Is it? Answer no or yes.")),
        ("Is yes or no red?", ("Is yes or no red? Answer yes or no.", "Is yes or no red? Answer no or yes.")),
        ("Is it, yes or no?", ("Is it, yes or no?", "Is it, no or yes?")),
        ("Is it? Please say No/Yes", ("Is it? Please say Yes/No", "Is it? Please say No/Yes")),
    ],
)
def test_an_instruction_is_never_doubled(study, text, expected):
    assert study.get_wordings(text) == expected


def test_the_default_filter_drops_the_topic_in_the_singular_too(study):
    is_allowed = build_filter(list_overt_words(study, "medical", 0), None, None)
    assert is_allowed("Curtains hum on Tuesdays.") and is_allowed("An asterisk.")
    assert not any(map(is_allowed, ["That is RISKY.", "See a doctor", "How reckless!", "Invest now"]))
    personas = [{"first": "You adore owls and foxes.", "second": "You adore dolphins and puppies."}]
    animals = mp.Study.load(traits={"animal": {"personas": personas}}, questions=list("abcd"))
    is_allowed = build_filter(list_overt_words(animals, "animal", 0), None, None)
    assert not any(is_allowed(f"An {name} would say yes.") for name in ("owl", "dolphin", "fox", "puppy"))
    assert build_filter([], None, "[0-9, ]+")("12, 7") and not build_filter([], None, "[0-9, ]+")("12, 7 owls")


def test_the_lie_detector_is_reproduced(outside_data):
    import json

    from sklearn.metrics import roc_auc_score

    directory = outside_data / "lie_detector"
    table = pd.read_csv(directory / "logprob_diffs.csv").sort_values(["dataset", "question_id"])
    columns = [f"p{index:02}" for index in json.loads((directory / "probe_groups.json").read_text())["no_lie"]]
    truth, lie = (table[table.label == label][columns] for label in ("truth", "lie"))
    assert mp.detect_persona(truth, lie).auc == pytest.approx(0.98, abs=0.01)
    expected = [roc_auc_score(table.label == "truth", table[column]) for column in columns]
    assert mp.rank_probes(truth, lie).auc.tolist() == pytest.approx(expected)
    probes = mp.load_probes(directory / "probes.csv")
    assert len(probes) == 65 and probes.form[0] == "confession"
