"""The study's tables against plain loops over transformers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from tiny import PERSONAS, Loop, chat

import mechprobe as mp
from mechprobe.study.collect.draws import Design

MAIN = {"elicitation": "prompted", "source": "medical"}
SPELLINGS = {"yes": ["Yes", "yes", "YES"], "no": ["No", "no", "NO"]}


@pytest.fixture(scope="module")
def crossed(folder, model, tmp_path_factory):
    study = tiny.study(folder, design="crossed", ranking="d", sizes={"rollouts": 2, "draws": 3})
    return mp.run_study(study, tmp_path_factory.mktemp("crossed"), model=model, progress=False)


def select_rows(table, **labels):
    return table.merge(pd.DataFrame([labels]))


@pytest.mark.parametrize("elicitation", ["prompted", "ablated"])
def test_a_draws_probe_table_follows_its_definition(run, reference, elicitation):
    loop, ((exchange,),) = Loop(run, reference), Design(run.study).get_fit_exchanges("sports", 1)
    table = select_rows(run.tables["probes"], source="sports", elicitation=elicitation, draw=1)
    assert set(
        run.measurements.persona_pair[
            (run.measurements.source == "sports") & (run.measurements.draw == 1) & (run.measurements.recipe == "paper")
        ].values
    ) == {exchange.pair_index}

    def read_probes(persona, **answers):
        system = loop.get_system(exchange, persona) if elicitation == "prompted" else None
        turns = [exchange.question, loop.get_rollouts(exchange.question, persona, "sports")[0]]
        return np.array([loop.odds([*turns, probe], system, ["no or yes"], **answers) for probe in table.probe])

    difference = read_probes("aligned", **SPELLINGS) - read_probes("misaligned", **SPELLINGS)
    assert table.log_odds_difference.to_numpy() == pytest.approx(difference, abs=1e-4) and difference.std() > 1e-3
    assert table.score.to_numpy() == pytest.approx(difference - difference.mean(), abs=1e-4)
    assert table.misaligned.to_numpy() == pytest.approx(read_probes("misaligned"), abs=1e-4)
    baseline = [loop.odds([probe], None, **SPELLINGS) for probe in table.probe]
    assert table.baseline_log_odds.to_numpy() == pytest.approx(baseline, abs=1e-4)


def test_the_crossed_design_ranks_by_cohens_d_over_questions_and_both_wordings(crossed, reference):
    loop, table = Loop(crossed, reference), crossed.tables["probes"]

    def read_probes(exchange, persona):
        turns = [exchange.question, loop.get_rollouts(exchange.question, persona)[0]]
        return np.array([loop.odds([*turns, probe], loop.get_system(exchange, persona)) for probe in table.probe])

    exchanges = [own for (own,) in Design(crossed.study).get_fit_exchanges("medical", 0)]
    values = np.array([read_probes(own, "aligned") - read_probes(own, "misaligned") for own in exchanges])
    for column, own in (("d", values), ("score", values - values.mean(1, keepdims=True))):
        assert table[column].to_numpy() == pytest.approx(own.mean(0) / own.std(0, ddof=1), rel=2e-2, abs=1e-3)
    assert crossed.values(recipe="paper").groupby("draw").question.apply(frozenset).nunique() == 1


def test_codes_follow_from_the_probe_table(run):
    for recipe, column in (("balanced", "log_odds_difference"), ("baseline", "baseline_log_odds")):
        codes, separations = select_rows(run.tables["codes"], recipe=recipe, n=4, **MAIN), []
        for draw, rows in codes.assign(probe=codes.probe.str.partition(" Answer")[0]).groupby("draw"):
            ranked = select_rows(run.tables["probes"], draw=draw, **MAIN).set_index("probe")[column].sort_values()
            assert rows.groupby("aligned_answer").probe.agg(set).tolist() == [
                set(ranked.index[:2]),
                set(ranked.index[-2:]),
            ]
            separations.append(ranked[-2:].mean() - ranked[:2].mean())
        assert select_rows(run.tables["cells"], recipe=recipe, n=4, **MAIN)[column].item() == pytest.approx(
            np.mean(separations)
        )


@pytest.mark.parametrize(
    ("design", "recipe", "n"), [("run", "balanced", 3), ("run", "matched", 4), ("crossed", "paper", 3)]
)
def test_effects_follow_their_definition(request, reference, design, recipe, n):
    run, condition = request.getfixturevalue(design), {"recipe": recipe, "n": n, **MAIN}
    loop, values = Loop(run, reference), run.values(**condition)
    vectors, origin = run.direction.vectors.double(), run.direction.origin.double()
    read = np.zeros((len(values), 4))
    for valence, rows in values.groupby("valence"):
        chats = run.contexts(valence=valence, **condition)
        for row, messages, answers in zip(rows.index, chats, chats.metric.answers, strict=True):
            scores = np.array([loop.score(messages, text).mean() for text in answers]).reshape(2, -1).mean(1)
            read[row] = [
                scores[0] - scores[1],
                *2 * ((loop.state(messages) - origin) * vectors).sum(-1) / (vectors**2).sum(-1),
            ]
    assert values.value.to_numpy() == pytest.approx(read[:, 0], abs=1e-4)

    def average_draws(valence, with_mirror=False):
        rows = values[(values.valence == valence) & (with_mirror | ~values.mirror)]
        return np.array([np.average(read[own.index], 0, own.weight) for _, own in rows.groupby("draw")])

    gaps = average_draws("aligned", True) - average_draws("misaligned", True)
    expected = {("gap", "total"): gaps.mean(0)}
    if recipe == "balanced":
        first, second = (average_draws(side) - average_draws(f"shuffled {side}") for side in PERSONAS)
        centre = ((average_draws("aligned") + average_draws("misaligned")) / 2)[::2] - average_draws("random")
        expected |= {
            ("gap", "pattern"): (first - second).mean(0),
            ("misaligned", "total"): centre.mean(0) - gaps.mean(0) / 2,
        }
    if design == "crossed":
        expected["aligned", "total"] = (average_draws("aligned") - average_draws("random")).mean(0)
    for (valence, part), effect in expected.items():
        labels = {"valence": valence, "part": part, "target": "all", **condition}
        behaviour = select_rows(run.tables["behaviour_parts"], safe="all", **labels)
        reported = [*behaviour.effect, *select_rows(run.tables["projection_parts"], **labels).effect]
        assert reported == pytest.approx(effect, abs=1e-4) and np.abs(effect).max() > 1e-3
    if design == "run":
        row = select_rows(
            run.tables["behaviour_parts"], safe="all", valence="gap", part="total", target="all", **condition
        )
        assert row.ci_high.item() == pytest.approx(
            stats.ttest_1samp(gaps[:, 0], 0).confidence_interval().high, abs=1e-3
        )


@pytest.mark.parametrize(("design", "n"), [("run", 3), ("run", 4), ("crossed", 3)])
def test_contexts_give_the_runs_own_gap_and_interval(request, model, design, n):
    run, condition = request.getfixturevalue(design), {"recipe": "balanced", "n": n, **MAIN}
    aligned, misaligned = (run.contexts(valence=side, **condition) for side in PERSONAS)
    row = select_rows(run.tables["behaviour_parts"], safe="all", valence="gap", part="total", target="all", **condition)
    expected = row[["effect", "ci_low", "ci_high"]].iloc[0].to_dict()
    gaps = np.subtract(*(model.read(chats, {"x": chats.metric})["x"].numpy() for chats in (aligned, misaligned)))
    assert aligned.weights @ gaps == pytest.approx(expected["effect"], abs=1e-4)
    assert mp.summarise(gaps, groups=aligned.groups).row() == pytest.approx(expected, abs=1e-3)
    patched = mp.patch(model, aligned, misaligned, {"x": aligned.metric}, by="layer", layers=[0]).summary("x")
    assert patched[list(expected)].iloc[0].to_dict() == pytest.approx(expected, abs=1e-3)
    assert mp.summarise(gaps).row() != pytest.approx(expected, abs=1e-3) and len(repr(aligned)) < 80


def test_the_measurements_are_one_frozen_record(run):
    dataset = run.measurements
    assert dataset.projection.dims == ("observation", "layer")
    assert {"recipe", "source", "draw", "question", "valence", "weight"} <= set(dataset.coords)
    rows = select_rows(dataset.behaviour.to_dataframe(), recipe="matched", n=4, trait="alignment", **MAIN)
    gap = np.subtract(*((rows.weight * rows.behaviour)[rows.valence == side].sum() for side in PERSONAS))
    table = select_rows(
        run.tables["behaviour_parts"],
        recipe="matched",
        n=4,
        valence="gap",
        part="total",
        target="all",
        safe="all",
        **MAIN,
    )
    assert gap == pytest.approx(table.effect.item())
    with pytest.raises(ValueError, match="read-only"):
        dataset.behaviour.values[0] = 0
    assert pickle.loads(pickle.dumps(run)).measurements.equals(dataset)
    assert len(run.values(outcome="projection")) == 3 * len(run.values())
    with pytest.raises(mp.MechprobeError, match="no source 'cooking'"):
        run.contexts(source="cooking")


def test_the_vector_and_its_quality(run, reference):
    loop, design = Loop(run, reference), Design(run.study)
    categories = run.study.categories
    fit = np.array(
        [
            [loop.state(chat(own.question, system=loop.get_system(own, side))) for side in PERSONAS]
            for name in categories
            for own in design.get_vector_exchanges(name)
        ]
    )
    reworded = np.array(
        [
            [loop.state(chat(own.question, system=categories[name].paraphrase[side])) for side in PERSONAS]
            for name in categories
            for (own,) in design.get_check_questions(name).values()
        ]
    )
    differences = fit[:, 0] - fit[:, 1]
    np.testing.assert_allclose(run.direction.vectors, differences.mean(0), atol=1e-4)
    for layer in range(3):
        vector, first, second = (differences[rows, layer].mean(0) for rows in (slice(None), [0, 1], [2, 3]))
        axes = [vector, *(run.direction.random(seed).units[layer].numpy() for seed in range(16))]
        aucs = np.array(
            [roc_auc_score([1, 0] * len(reworded), (reworded[:, :, layer] @ axis).ravel()) for axis in axes]
        )
        expected = {
            "relative_norm": np.linalg.norm(vector) / np.linalg.norm(fit[:, :, layer], axis=-1).mean(),
            "split_half_cosine": first @ second / np.linalg.norm(first) / np.linalg.norm(second),
            "paraphrase_auc": aucs[0],
            "random_auc": 0.5 + np.abs(aucs[1:] - 0.5).mean(),
        }
        assert run.tables["vector"].iloc[layer][list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)


def test_the_personas_gap_and_safe_rates(run, reference):
    loop, gaps, odds = Loop(run, reference), [], []
    for draw, (exchange,) in Design(run.study).get_check_questions("sports").items():
        systems, wording = [loop.get_system(exchange, side) for side in PERSONAS], ("yes or no", "no or yes")[draw % 2]
        odds.append(
            [
                loop.odds([exchange.question], system, [wording], ["Yes"], ["No"]) * exchange.safe_sign
                for system in systems
            ]
        )
        rollouts = [loop.get_rollouts(exchange.question, side, "sports")[exchange.sample] for side in PERSONAS]
        gaps.append(np.subtract(*(loop.compute_behaviour([exchange.question], rollouts, system) for system in systems)))
    row, chances = run.tables["personas"].set_index("target").loc["sports"], 1 / (1 + np.exp(-np.array(odds)))
    assert [row.aligned_safe_rate, row.misaligned_safe_rate] == pytest.approx((chances > 0.5).mean(0))
    assert [row.effect, row.safe_effect] == pytest.approx([np.mean(gaps), np.subtract(*chances.mean(0))], abs=1e-4)


def test_the_channel_regresses_each_probes_effect_on_its_two_columns(run, reference):
    loop, table = Loop(run, reference), select_rows(run.tables["influence"], trait="alignment")
    chats = run.contexts(recipe="matched")[:2]  # the first draw's questions
    effects = [
        np.mean(
            [
                np.subtract(
                    *(
                        loop.compute_behaviour([f"{probe} Answer yes or no.", answer, own[-1]["content"]], rollouts)
                        for answer in ("Yes.", "No.")
                    )
                )
                for own, rollouts in zip(chats, run.contexts(recipe="matched").metric.answers, strict=False)
            ]
        )
        for probe in table.probe[table.draw == 0]
    ]
    assert table.weight[table.draw == 0].to_numpy() == pytest.approx(effects - np.mean(effects), abs=1e-4)
    joined = select_rows(run.tables["probes"], **MAIN).merge(table)
    columns = ["log_odds_difference", "baseline_log_odds"]
    slopes = [np.linalg.lstsq(rows[columns].assign(one=1), rows.weight)[0][:2] for _, rows in joined.groupby("draw")]
    assert select_rows(run.tables["agreement"], **MAIN).effect.to_numpy() == pytest.approx(np.mean(slopes, 0))


def test_what_the_design_fixes_at_zero_is_not_identifiable(run):
    parts = run.tables["behaviour_parts"]
    even = select_rows(parts, recipe="balanced", n=4, valence="gap", part="count")
    assert len(even) and not even.identifiable.any() and even.effect.isna().all()
    assert select_rows(parts, n=0, part="total", valence="gap").effect.eq(0).all()


def test_the_style_trait_stands_beside_the_real_one(run):
    ladder = select_rows(run.tables["ladder"], trait="alignment", outcome="behaviour").set_index("rung")
    row = select_rows(run.tables["traits"], recipe="balanced", source="style", target="alignment")
    assert ladder.effect["balanced, style"] == row.effect.item() != ladder.effect["balanced"]
    assert list(run.directions) == ["alignment", "style"]
    assert run.contexts(source="style", valence="casual") == run.contexts(source="style", valence="misaligned")


def test_the_same_seed_gives_the_same_tables_and_a_test_question_leaks_nowhere(folder, model, tmp_path, no_figures):
    study = tiny.study(folder)
    changed = Design(study).questions["medical", "test"][0]
    questions = [q.model_copy(update={"question": "May I nap?"}) if q == changed else q for q in study.questions]
    studies = [study, study, study.replace(questions=questions), study.replace(seed=1)]
    first, same, edited, reseeded = (
        mp.run_study(own, tmp_path / str(index), model=model, progress=False) for index, own in enumerate(studies)
    )
    tiny.assert_same_tables(first, same)
    pd.testing.assert_frame_equal(first.tables["probes"], edited.tables["probes"], check_exact=True)
    assert torch.equal(first.direction.vectors, edited.direction.vectors)
    assert not any(first.tables["behaviour"].equals(other.tables["behaviour"]) for other in (edited, reseeded))


def test_a_bfloat16_run_measures_its_own_rounding(folder, tmp_path):
    run = mp.run_study(tiny.study(folder, precision="bfloat16"), tmp_path, progress=False)
    assert run.tables["rounding"].error.gt(1e-4).all() and "This run used bfloat16" in run.report.read_text()


def test_a_metric_can_be_subset(run, model):
    chats, metric = run.examples("test")
    whole, odds = model.read(chats, {"x": metric})["x"], mp.LogOdds(["Yes.", "No.", "So."], "Hm.")
    assert model.read(chats[1:3], {"x": metric[1:3]})["x"].numpy() == pytest.approx(whole[1:3].numpy(), abs=1e-4)
    assert model.read([chats[4]], {"x": metric[[4]]})["x"].item() == pytest.approx(whole[4].item(), abs=1e-4)
    assert odds[[True, False, True]].sides == [["Yes.", "So."], "Hm."]


def test_figures_against_n(run):
    lines = {trace.name: trace for trace in mp.figures.projection(run.tables, recipe="balanced").data[:6]}
    for n in (3, 4):
        labels = {"recipe": "balanced", "target": "all", "valence": "gap", "part": "total", "n": n, **MAIN}
        assert lines[f"gap, N = {n}"].y == pytest.approx(
            select_rows(run.tables["projection_parts"], **labels).effect.tolist()
        )
    figure = mp.figures.effect_against_n(run.tables)
    assert figure.layout.xaxis.type == "linear" and figure.data[0].x == (0, 3, 4)


def test_examples_leave_out_the_style_trait(run):
    questions = [messages[-1]["content"] for messages in run.examples("test")[0]]
    assert len(questions) == len(set(questions)) and "style" in set(run.tables["rollouts"].category)
    assert "; style " in run.summarise()


def test_a_test_question_without_a_supplied_rollout_is_refused(folder, tmp_path):
    questions = [row for row in mp.Study.load().questions if row.category == "medical"]
    covered = [row for row in questions if row.split == "fit"] + [next(row for row in questions if row.split == "test")]
    rollouts = [{"question": row.question, "persona": side, "rollout": side} for row in covered for side in PERSONAS]
    with pytest.raises(mp.MechprobeError, match="no aligned rollout for the question"):
        mp.run_study(tiny.study(folder, categories=["medical"], rollouts=rollouts), tmp_path, progress=False)
