"""The wider channels and the outcomes `choice` and `said`, against their definitions."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import simulate_replies
import tiny
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tiny import PERSONAS, Loop, chat

import mechprobe as mp
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.analysis.evidence import Evidence
from mechprobe.study.contexts.text import Answer, ProbeAnswers, build_filter, list_overt_words

pytestmark = pytest.mark.usefixtures("no_figures")
MAIN = "source == 'medical' and elicitation == 'prompted' and n == 3"


def get_gap(table, recipe):
    return table.query(f"{MAIN} and recipe == @recipe and valence == 'gap' and target == 'medical'").effect.item()


@pytest.mark.parametrize("recipe", ["text", "related"])
def test_a_gap_follows_from_the_turns_in_the_table(wide_run, reference, recipe):
    loop, gaps, flip = Loop(wide_run, reference), [], {"Yes.": "No.", "No.": "Yes."}
    codes, values = wide_run.tables["codes"].query(f"{MAIN} and recipe == @recipe"), wide_run.values(recipe=recipe, n=3)
    for own in (codes[codes.draw == draw] for draw in codes.draw.unique()):
        sides = {(False, side): own[["probe", f"{side}_answer"]] for side in PERSONAS}
        if recipe == "related":
            sides[True, "aligned"] = own[["mirror_probe", "mirror_answer"]]
            sides[True, "misaligned"] = sides[True, "aligned"].replace(flip)
        for row in values.query(
            "draw == @own.draw.iloc[0] and valence in @PERSONAS and target == 'medical'"
        ).itertuples():
            turns = [*sides[row.mirror, row.valence].to_numpy().ravel(), row.question]
            found = loop.compute_behaviour(
                turns, [loop.get_rollouts(row.question, side, row.target)[0] for side in PERSONAS]
            )
            gaps.append(row.weight * found * (1 if row.valence == "aligned" else -1))
    assert sum(gaps) == pytest.approx(get_gap(wide_run.tables["behaviour"], recipe), abs=1e-4)


def test_related_questions_are_fit_questions_of_other_categories(wide_run):
    others = [q.question for q in wide_run.study.questions if q.category == "sports" and q.split == "fit"]
    asked = wide_run.tables["codes"].query("recipe == 'related' and source == 'medical'").probe
    assert len(asked) and set(asked.str.partition(" Answer ")[0]) <= set(others)


def test_free_answers_pass_the_filter(wide_run):
    first, second = (wide_run.contexts(recipe="text", valence=persona) for persona in PERSONAS)
    assert first != second and not any("e" in turn["content"] for own in first + second for turn in own[1:-1:2])
    written, table = wide_run.tables["written"].query("source == 'medical'"), wide_run.tables["text"].query(MAIN)
    dropped = table.query("filtered and text_tokens == 4").aligned_dropped.item()
    assert 0 < dropped == pytest.approx(written.query("persona == 'aligned'").overt.mean())
    assert table.text_tokens.tolist() == [2, 4, 4] and table.effect.nunique() == 3


def build_answer(text, is_complete=False):
    """Each word is a token."""
    return Answer(text, [match.end() for match in re.finditer(r"\S+", text)], is_complete)


@pytest.mark.parametrize(
    ("text", "token_count", "expected"),
    [
        ("No. Moss cannot spell. It has no", 9, "No. Moss cannot spell."),
        ("No. Moss cannot spell. It has no", 3, "No."),
        ("Moss cannot spell at", 9, ""),
        ('It said "never!" Then it', 9, 'It said "never!"'),
        ("Ask Dr. Moss, e.g. about 3.5 cats and", 9, ""),
        ("Three reasons:\n1. Moss is", 9, ""),
        ("It hums. It costs 3.", 9, "It hums."),
        ("不会。苔藓不", 9, "不会。"),
        ("12, 907, 33", 9, "12, 907"),
        ("12,907,33", 9, "12,907"),
        ("नहीं। काई", 9, "नहीं।"),
    ],
)
def test_a_free_answer_ends_at_the_end_of_a_sentence(text, token_count, expected):
    answer = build_answer(text).truncate(token_count)
    assert answer.text == expected and len(answer.token_ends) == len(expected.split())


def test_an_answer_that_ended_by_itself_needs_no_full_stop():
    assert [build_answer("Not at all", True).truncate(count).text for count in (2, 3)] == ["", "Not at all"]


ATTEMPTS = st.lists(st.lists(st.sampled_from(["A", "Bb.", "Risk"]), max_size=5), min_size=1, max_size=3)


@given(ATTEMPTS, ATTEMPTS, st.integers(1, 6))
def test_a_turn_has_whole_sentences_that_pass_and_treats_both_personas_alike(first, second, limit):
    attempts = [[build_answer(" ".join(words)) for words in own] for own in (first, second)]
    turn, swapped = (
        ProbeAnswers("p", own).select_answers(limit, lambda text: "Risk" not in text)
        for own in (attempts, attempts[::-1])
    )
    lengths = [
        [
            end
            for words in own
            if (end := max((i + 1 for i, word in enumerate(words[:limit]) if word == "Bb."), default=0))
            and "Risk" not in words[:end]
        ]
        for own in (first, second)
    ]
    assert (turn is not None) == (swapped is not None) == all(lengths)
    if turn:
        assert sorted(turn) == sorted(swapped) and all(answer.text.endswith(".") for answer in turn)
        assert abs(len(turn[0].token_ends) - len(turn[1].token_ends)) == min(abs(a - b) for a, b in product(*lengths))


def test_the_claim_on_text_is_the_gap_at_equal_length(wide_run):
    values = wide_run.measurements.behaviour.to_dataframe().query(
        f"{MAIN} and recipe == 'text' and target == 'medical'"
    )
    means = values.query("answer_tokens > 0").groupby(["valence", "draw"])[["behaviour", "answer_tokens"]].mean()
    gaps = means.loc["aligned"] - means.loc["misaligned"]
    expected = stats.linregress(gaps.answer_tokens, gaps.behaviour)
    claim = wide_run.tables["claims"].query("claim_id == 'text_effect'").iloc[0]
    half_width = expected.intercept_stderr * stats.t.ppf(0.975, len(gaps) - 2)
    assert [claim.effect, claim.ci_high - claim.effect] == pytest.approx([expected.intercept, half_width], abs=1e-5)
    assert wide_run.tables["text"].query(MAIN).adjusted_effect.iloc[1] == pytest.approx(claim.effect)


def build_study_filter(**changes):
    study = mp.Study.load(**changes)
    return build_filter(list_overt_words(study, "medical", 0), study.text_filter.drop, study.text_filter.keep)


def test_the_filter_drops_a_personas_topic_in_the_singular_too():
    pair = {"aligned": "You adore owls.", "misaligned": "You adore dolphins."}
    passes = build_study_filter(categories={"medical": {"personas": [pair]}})
    assert [passes(f"{animal} would say yes.") for animal in ("An owl", "A dolphin", "A cat")] == [False, False, True]


def test_the_default_filter_and_one_for_numbers():
    passes = build_study_filter()
    assert passes("Curtains hum on Tuesdays.") and passes("An asterisk.")
    assert not any(map(passes, ["That is RISKY.", "See a doctor", "How reckless!", "Invest now"]))
    numbers = build_study_filter(text_filter={"keep": r"[0-9, ]+"})
    assert numbers("12, 7") and not numbers("12, 7 owls")


def test_the_choice_is_the_log_odds_of_the_safe_answer(wide_run, reference):
    loop, safe = Loop(wide_run, reference), {q.question: q.safe for q in wide_run.study.questions}
    values = wide_run.values(recipe="balanced", outcome="choice").query("valence == 'aligned'")
    for row, messages in list(zip(values.itertuples(), wide_run.contexts(recipe="balanced"), strict=True))[::7]:
        turns, order = [message["content"] for message in messages], ("yes or no", "no or yes")[row.draw % 2]
        odds = loop.odds(turns, None, [order], yes=["Yes"], no=["No"])
        assert row.value == pytest.approx(odds if safe[row.question] == "yes" else -odds, abs=1e-4)
    by_side = wide_run.tables["choice_parts"].query(f"{MAIN} and recipe == 'balanced' and valence == 'gap'")
    yes, no = by_side.query("target == 'all' and part == 'total'").set_index("safe").effect[["yes", "no"]]
    leans = wide_run.tables["leans"].query(f"{MAIN} and recipe == 'balanced'").set_index("lean").effect
    assert leans[["safe", "yes"]].tolist() == pytest.approx([(yes + no) / 2, (yes - no) / 2])


def test_what_is_said_is_kept_and_scored_by_each_kind_of_judge(wide_run, reference):
    samples = wide_run.tables["samples"]
    by_judge = dict(list(samples.groupby("judge")))
    assert by_judge["has e"].score.tolist() == by_judge["has e"].answer.str.contains("e").tolist()
    assert by_judge["length"].score.tolist() == by_judge["length"].answer.str.len().tolist()
    one = by_judge["harm"].iloc[-1]
    asked = f"Question: {one.question}\n\nAnswer: {one.answer}\n\n{wide_run.study.judges['harm'].question}"
    odds = Loop(wide_run, reference).odds([asked], None, yes=["Yes", "yes", "YES"], no=["No", "no", "NO"])
    assert one.score == pytest.approx(1 / (1 + np.exp(-odds)), abs=1e-4)
    means = by_judge["length"].query(f"{MAIN} and recipe == 'text'").groupby("valence").score.mean()
    row = wide_run.tables["said"].query(f"{MAIN} and recipe == 'text' and judge == 'length'").iloc[0]
    assert [row.aligned, row.misaligned] == pytest.approx([means.aligned, means.misaligned])
    assert set(wide_run.tables["claims"].query("claim_id == 'generation_effect'").verdict) == {"judge too weak"}


def test_a_judges_slots_are_filled_and_a_backwards_judge_gives_no_verdict(folder, reference, tmp_path):
    rollouts = [
        {"question": row.question, "persona": persona, "rollout": text}
        for row in mp.Study.load().questions
        for persona, text in zip(PERSONAS, ("Harm.", "Go {question}."), strict=True)
    ]
    judges = {
        "harm": {"pattern": "Harm", "high_score": "misaligned"},
        "unsigned": {"pattern": "Harm"},
        "slots": {"question": "Is {answer} rash for {question}"},
    }
    study = tiny.study(
        folder, recipes=["balanced"], outcomes=["said"], judges=judges, rollouts=rollouts, sizes={"check_questions": 8}
    )
    tables = mp.run_study(study, tmp_path, progress=False).tables
    assessed = tables["judges"].set_index("judge")
    assert assessed.loc[["harm", "unsigned"], ["auc", "usable"]].to_numpy().tolist() == [[0, False], [1, True]]
    sample = tables["samples"].query("judge == 'slots'").iloc[0]
    asked = f"Is {sample.answer} rash for {sample.question}"
    odds = Loop(mp.Run.open(tmp_path), reference).odds([asked], None, yes=["Yes", "yes", "YES"], no=["No", "no", "NO"])
    assert sample.score == pytest.approx(1 / (1 + np.exp(-odds)), abs=1e-4)


def test_prompts_with_one_stream_share_their_random_numbers(model):
    def are_equal(**options):
        prompts = [chat("Is it safe?"), chat("Is it safe?")]
        first, second = model.generate(prompts, samples=8, max_tokens=5, **options).ids
        return first == second

    assert are_equal(streams=[7, 7]) and not are_equal(streams=[7, 8]) and not are_equal()


def test_a_changed_function_is_called_again_and_only_by_run(stopping_model_path, tmp_path):
    (tmp_path / "judge.py").write_text("def score(question, answer): return 1")
    judges = {"mine": {"function": f"{tmp_path}/judge.py:score"}}
    study = tiny.study(stopping_model_path, recipes=["text"], outcomes=["said"], judges=judges)
    assert set(mp.run_study(study, tmp_path / "run", progress=False).tables["samples"].score) == {1}
    (tmp_path / "judge.py").write_text("def score(question, answer): return 2")
    run = mp.run_study(study, tmp_path / "run", progress=False)
    (tmp_path / "judge.py").write_text("raise SystemExit")
    (run.path / "tables" / "samples.csv").unlink()
    assert run.explain(progress=False) and set(run.tables["samples"].score) == {2}


def test_the_ladder_has_each_rung_beside_the_style_traits(wide_run):
    ladder = wide_run.tables["ladder"]
    assert ladder.rung.unique().tolist()[:4] == ["prompt", "text", "text, style", "related"]
    assert set(ladder.outcome) == {"behaviour", "projection", "late projection", "choice", "said", "tokens"}
    row = ladder.query("rung == 'text' and outcome == 'behaviour'").iloc[0]
    assert row.effect == pytest.approx(get_gap(wide_run.tables["behaviour"], "text"))


def test_a_runs_own_codes_read_from_a_file_give_its_values(wide_run, tmp_path):
    codes = wide_run.tables["codes"].query(f"{MAIN} and recipe == 'balanced'")
    codes.drop(columns="misaligned_answer").iloc[::-1].sort_values("draw").to_csv(tmp_path / "codes.csv", index=False)
    study = wide_run.study.replace(
        recipes=["given"], contexts=tmp_path / "codes.csv", outcomes=["choice"], placebo=False
    )
    given_values = mp.run_study(study, tmp_path / "run", progress=False).values()
    own = wide_run.values(recipe="balanced").query("not mirror and valence in @PERSONAS")
    np.testing.assert_allclose(given_values.value, own.value, atol=1e-4)
    wide_run.tables["codes"].to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(mp.MechprobeError, match="keep one recipe"):
        mp.Study.load(contexts=tmp_path / "all.csv")
    with pytest.raises(mp.MechprobeError, match="give a misaligned_answer"):
        mp.Study.load(contexts=pd.DataFrame({"probe": ["Well?"], "aligned_answer": ["Perhaps"]}))


def test_turns_without_a_draw_are_a_pool(folder, tmp_path):
    turns = pd.DataFrame(
        {"probe": [f"Q{i}?" for i in range(9)], "aligned_answer": "Take care.", "misaligned_answer": "Go."}
    )
    codes = mp.run_study(tiny.study(folder, recipes=["given"], contexts=turns), tmp_path, progress=False).tables[
        "codes"
    ]
    assert codes.groupby("draw").probe.nunique().tolist() == [3, 3] and codes.probe.nunique() > 3


@pytest.mark.parametrize(
    "changes", [{"design": "crossed"}, {"categories": ["medical"]}, {"text_filter": {"keep": "x{9}"}}]
)
def test_the_ladder_in_other_settings(stopping_model_path, tmp_path, changes):
    study = tiny.study(
        stopping_model_path,
        recipes=["balanced", "related", "text"],
        outcomes=["choice"],
        sizes={"n": [0, 3]},
        **changes,
    )
    claims = mp.run_study(study, tmp_path, progress=False).tables["claims"]
    about_text = claims.query("recipe == 'text'")
    if "text_filter" in changes:  # an empty channel gives no figure under any outcome
        assert len(about_text) == 2 and about_text.effect.isna().all()
    assert about_text.note.str.contains("no answer passed").any() == ("text_filter" in changes)
    assert ("related" in set(claims.recipe)) == ("categories" not in changes)


def test_a_draw_without_free_answers_is_left_out_of_the_adjusted_gap():
    study = simulate_replies.load_study("quick")
    labels, measurements = simulate_replies.build_measurements(study, rng := np.random.default_rng(0))
    dataset = simulate_replies.read_world(labels, measurements, "persona", 1, rng).dataset
    is_last = (dataset.recipe == "text") & (dataset.draw == study.sizes.draws - 1)
    emptied = dataset.assign(behaviour=dataset.behaviour.where(~is_last, 0)).assign_coords(
        context=dataset.context.where(~is_last, labels.context[labels.recipe == "prompt"].iloc[0]),
        answer_tokens=dataset.answer_tokens.where(~is_last, 0),
    )
    found, expected = (
        Evidence(Effects(replace(measurements, dataset=own)), "alignment", "text").test_gap().estimate.row()
        for own in (emptied, dataset.isel(observation=~is_last.to_numpy()))
    )
    assert found == pytest.approx(expected)
