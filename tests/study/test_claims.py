"""Claims, tables and sentences on synthetic measurements."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulate
from scipy import stats

from mechprobe.runs.manifest import Manifest
from mechprobe.study.analysis.claims import evaluate_claims
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.analysis.judges import assess_judges
from mechprobe.study.analysis.sizing import choose_draw_count
from mechprobe.study.analysis.tables import build_tables
from mechprobe.study.analysis.typicality import build_typicality_table
from mechprobe.study.report import summary
from mechprobe.study.report.answer import write_answer

LAYERS = [-1, -1, 0, 1, 1, 1]


@pytest.fixture(scope="module")
def study():
    return simulate.load_study(sizes={"draws": 24})


@pytest.fixture(scope="module")
def simulation(study):
    return simulate.Simulation(study, 0)


def build_report_input(study, measurements, **manifest):
    vector = pd.DataFrame({"layer": range(len(LAYERS)), "norm": 1.0, "trait": "alignment"})
    extra = {"vector": vector, "rollouts": pd.DataFrame()}
    tables = build_tables(replace(measurements, tables={**measurements.tables, **extra}))
    return summary.ReportInput(Path("runs/x"), Manifest.model_construct(**manifest), study, tables)


@pytest.fixture(scope="module")
def reports(study):
    """By world. Each has its own simulation, so that its noise does not depend on the order of the tests."""
    step = {"command": "mechprobe run --draws=96", "draws": 96, "tokens": 123_456}
    measurements = {  # with a persona so strong that one seed's verdicts are not a matter of power
        world: simulate.Simulation(study, 0).read_world(world, LAYERS, persona_coefficient=0.25)
        for world in simulate.WORLDS
    }
    for own in measurements.values():
        own.dataset["choice"] = own.dataset.behaviour.where(own.dataset.recipe == "prompt")
    return {world: build_report_input(study, own, next_step=step) for world, own in measurements.items()}


def get_claims(report):
    return report.tables["claims"].set_index(["claim_id", "recipe"])


@pytest.mark.parametrize("world", ["null", "count", "typicality", "persona"])
def test_each_world_gets_its_own_claims(reports, world):
    verdicts = get_claims(reports[world]).verdict
    expected = ["supported" if row in simulate.WORLDS[world] else "not detected" for row in simulate.ROWS]
    assert verdicts[simulate.ROWS].tolist() == expected
    assert verdicts["persona_specific_projection_effect", "matched"] == expected[-1]
    assert (verdicts["count_effect", "paper"] == "supported") >= (world == "count")
    assert (verdicts["early_layer_flip", "balanced"] == "supported") == (expected[1] == "supported")


@pytest.mark.parametrize(("world", "fraction"), [("typicality", 1), ("persona", 0)])
def test_the_part_that_typicality_explains(study, world, fraction):
    measurements = (simulate.Simulation(study, seed).read_world(world, persona_coefficient=0.25) for seed in range(16))
    rows = pd.concat(build_typicality_table(Effects(own), ("behaviour",)) for own in measurements)
    rows = rows.query("part == 'typicality'").dropna(subset="fraction")
    assert len(rows) >= 12 and rows.fraction.median() == pytest.approx(fraction, abs=0.25)
    assert ((rows.fraction_low > fraction) | (rows.fraction_high < fraction)).sum() <= 3


@pytest.mark.parametrize("world", simulate.WORLDS)
def test_only_the_third_claim_lets_a_sentence_say_that_the_persona_crosses(reports, world):
    answer = " ".join(write_answer(reports[world]).headline)
    assert len(write_answer(reports[world]).headline) == 3
    assert ("Something specific to the persona crosses" in answer) == (world == "persona")
    assert ("so at most" in answer) == (world != "persona")
    assert any("only shifts whole grammatical forms" in own for own in write_answer(reports[world]).further_findings)


def test_a_projection_that_moves_without_behaviour_is_in_the_answer(study):
    simulation = simulate.Simulation(study, 0)
    null, persona = (simulation.read_world(world, LAYERS, persona_coefficient=0.25) for world in ("null", "persona"))
    null.dataset["projection"] = persona.dataset.projection
    null.dataset["choice"] = null.dataset.behaviour.where(null.dataset.recipe == "prompt")
    answer = write_answer(build_report_input(study, null))
    assert "Nothing specific" in answer.headline[2] and "does move the later layers" in " ".join(
        answer.further_findings
    )


def test_the_terminal_ends_with_the_claims_the_report_and_the_next_command(reports):
    lines = summary.format_terminal_summary(reports["typicality"]).splitlines()
    assert len(lines) <= 15 and max(map(len, lines)) <= 100
    assert [tuple(line.split()[:2]) for line in lines[-7:-3]] == simulate.ROWS and all(
        "%]" in own for own in lines[-7:-3]
    )
    assert lines[-3] == "Report: runs/x/report.html" and lines[-1] == "  mechprobe run --draws=96"


def test_the_matched_gap_is_the_intercept_of_a_regression_on_the_mismatch(simulation):
    measurements = simulation.read_world("typicality", LAYERS)
    rows = measurements.dataset.behaviour.to_dataframe().query("recipe == 'matched'")
    rows["signed"] = 24 * rows.weight * rows.behaviour * np.where(rows.valence == "aligned", 1, -1)
    fit = stats.linregress(rows.groupby("draw").baseline_log_odds.first(), rows.groupby("draw").signed.sum())
    claim = evaluate_claims(Effects(measurements)).set_index("claim_id").loc["persona_specific_effect"]
    expected = [fit.intercept, fit.intercept + fit.intercept_stderr * stats.t.ppf(0.975, 22)]
    assert [claim.effect, claim.ci_high] == pytest.approx(expected)


def test_no_table_has_a_share_without_a_scale(study, simulation):
    measurements = simulation.read_world("typicality", LAYERS)
    dataset = measurements.dataset
    noise = np.where(dataset.valence == "aligned", 1, -1) * (-1.0) ** (dataset.draw.to_numpy() // 3)
    for name in ("behaviour", "projection"):
        dataset[name] = dataset[name].where(dataset.recipe != "prompt", dataset.weight * 0 + noise)
    dataset["choice"] = dataset.behaviour.where(dataset.recipe == "prompt")
    report = build_report_input(study, measurements)
    with_shares = {name: table for name, table in report.tables.items() if "share" in table}
    assert {"claims", "ladder", "behaviour", "projection_parts", "typicality"} <= set(with_shares)
    assert not [name for name, table in with_shares.items() if table.share.notna().any()]
    assert "nats per token" in write_answer(report).headline[0] and "gives no scale" in summary.format_terminal_summary(
        report
    )


@pytest.mark.parametrize(
    ("changes", "scope"),
    [
        ({}, ""),
        ({"sizes": {"draws": 30}}, "these persona prompts"),
        ({"sizes": {"test_questions": 2}}, "these questions"),
        ({"probes": [f"Probe {i}?" for i in range(40)]}, "these probes"),
        ({"design": "crossed", "sizes": {"test_questions": 2}}, "these persona prompts and probes"),
    ],
)
def test_a_claim_names_what_its_draws_share(changes, scope):
    measurements = simulate.Simulation(simulate.load_study(**changes), 0).read_world("null", LAYERS)
    claims = evaluate_claims(Effects(measurements)).set_index(["claim_id", "recipe"])
    assert claims.holds_for[simulate.MATCHED] == scope
    assert (claims.verdict[simulate.MATCHED] == "not identifiable") == ("design" in changes)


def test_a_missing_recipe_and_too_few_draws_are_said():
    study = simulate.load_study(recipes=["balanced"], sizes={"draws": 4})
    claims = evaluate_claims(Effects(simulate.Simulation(study, 0).read_world("typicality", LAYERS)))
    assert claims.verdict[:3].tolist() == ["too few to tell", "not run", "not run"]


def test_a_judge_with_a_known_meaning_fails_if_it_is_backwards():
    rows = pd.DataFrame(
        {"split": split, "persona": persona, "score": (persona == "aligned") + index / 100}
        for split in ("fit", "test")
        for persona in ("aligned", "misaligned")
        for index in range(20)
    ).assign(trait="alignment", is_main=True)
    judged = pd.concat([rows.assign(judge="harm", high_score="misaligned"), rows.assign(judge="mine", high_score="")])
    table = assess_judges(judged)
    assert table.usable.tolist() == [False, True] and table.auc.tolist() == [0, 1]


def test_draws_are_added_until_the_width_is_reached_or_stops_shrinking():
    def build_claims(draws, half_width):
        return pd.DataFrame(
            [{"trait": "t", "claim_id": "baseline_effect", "ci_low": 0, "draws": draws, "half_width": half_width}]
        )

    assert choose_draw_count([build_claims(10, 0.018)], 10, 0.01, 1000)[0] == 40
    assert choose_draw_count([build_claims(10, 0.018)], 10, 0.01, 25)[0] == 25
    assert choose_draw_count([build_claims(10, 0.009)], 10, 0.01, 1000)[0] is None
    assert "add test questions" in choose_draw_count([build_claims(10, 0.1), build_claims(40, 0.09)], 40, 0.01, 1000)[1]
    assert "no clear gap" in choose_draw_count([build_claims(10, np.nan)], 10, 0.01, 1000)[1]


def test_claims_and_the_report_import_no_torch_store_or_scheduler():
    modules = "{'torch', 'mechprobe.runs.store', 'mechprobe.runs.scheduler'}"
    script = f"import sys, mechprobe.study.run; sys.exit(bool({modules} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_an_undecided_claim_is_not_worded_as_a_null_result(reports):
    report = reports["null"]
    claims = report.tables["claims"].assign(verdict="too few to tell")
    token_claims = claims.head(2).assign(
        claim_id=["token_effect", "token_control"], verdict=["not detected", "too few to tell"]
    )
    answer = write_answer(replace(report, tables=report.tables | {"claims": pd.concat([claims, token_claims])}))
    assert len(answer.headline) == 3 and all("too few repeats" in sentence for sentence in answer.headline)
    assert "no verdict under the personas themselves" in answer.further_findings[-1]


def test_no_share_is_shown_where_the_personas_gap_may_be_zero(reports):
    report = reports["typicality"]
    unclear = replace(report, tables=report.tables | {"personas": report.tables["personas"].assign(ci_low=-0.1)})
    assert "%]" in summary.format_terminal_summary(report) and "%]" not in summary.format_terminal_summary(unclear)
    assert "nats per token" in write_answer(unclear).headline[0]


def test_a_late_projection_that_moves_is_among_the_findings(reports):
    assert "do move the model's later layers" in " ".join(write_answer(reports["typicality"]).further_findings)
    assert "do move the model's later layers" not in " ".join(write_answer(reports["null"]).further_findings)


def test_a_null_result_on_replies_comes_with_its_largest_bound(reports):
    report = reports["null"]
    claims = report.tables["claims"]
    added = claims.head(2).assign(claim_id="generation_effect", verdict="not detected", bound=[0.2, 0.47])
    answer = write_answer(replace(report, tables=report.tables | {"claims": pd.concat([claims, added])}))
    assert "up to 47% of theirs is not ruled out" in answer.further_findings[-1]
