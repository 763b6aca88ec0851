"""The unchanged command, on models whose channel is known because it was planted."""

import numpy as np
import planted
import pytest
import tiny
import transformers

import mechprobe as mp


def get_verdict(tables, claim_id, recipe):
    return tables["claims"].set_index(["claim_id", "recipe"]).verdict[claim_id, recipe]


def get_gaps(tables, recipe, part):
    rows = f"recipe == '{recipe}' and part == '{part}' and valence == 'gap' and target == 'all' and safe == 'all'"
    return tables["behaviour_parts"].query(rows).set_index("n")


def assert_planted_signs(table, column):
    values = table.groupby("probe")[column].mean()[planted.PROBES].reset_index(drop=True)
    assert set(values.abs().nlargest(16).index) == set(np.flatnonzero(planted.SIGNS))
    assert (np.sign(values) == planted.SIGNS)[planted.SIGNS != 0].all()


def test_the_planted_probes_are_found_with_their_signs(planted_tables):
    assert_planted_signs(planted_tables("pattern")["probes"], "log_odds_difference")
    assert get_verdict(planted_tables("pattern"), "persona_detection", "") == "supported"


@pytest.mark.parametrize("recipe", ["paper", "balanced"])
def test_the_pattern_gap_grows_with_n_and_the_projection_agrees(planted_tables, recipe):
    gaps = get_gaps(tables := planted_tables("pattern"), recipe, "pattern")
    assert gaps.effect.is_monotonic_increasing and gaps.ci_low[12] > gaps.ci_high[2] > 0
    for claim_id in ("behaviour_effect", "late_layer_agreement"):
        assert get_verdict(tables, claim_id, recipe) == "supported"


def test_the_influences_pick_out_the_planted_probes(planted_tables):
    assert_planted_signs((tables := planted_tables("pattern"))["influence"], "weight")
    assert tables["agreement"].set_index("predictor").r["log_odds_difference"] > 0.9
    assert get_verdict(tables, "probe_agreement", "") == "supported"


def test_the_independent_twin_shows_next_to_nothing(planted_tables):
    for recipe in ("paper", "balanced"):
        twin, real = (
            get_gaps(planted_tables(world), recipe, "total").effect[12] for world in ("independent", "pattern")
        )
        assert abs(twin) < 0.02 * real


@pytest.mark.parametrize("world", ["lean", "both"])
def test_a_bias_toward_yes_shows_in_the_count(planted_tables, world):
    tables = planted_tables(world)
    assert get_verdict(tables, "count_effect", "paper") == "supported"
    assert get_verdict(tables, "count_effect", "balanced") == "not identifiable"
    balanced, paper = (get_gaps(tables, recipe, "total").effect[12] for recipe in ("balanced", "paper"))
    assert (abs(balanced) > 0.1 * paper) == (world == "both")


@pytest.mark.parametrize(
    ("writer", "reader", "verdict"),
    [
        ("pattern", "pattern", "supported"),
        ("pattern", "both", "supported"),  # other weights that have learnt the same channel
        ("pattern", "independent", "not detected"),
        ("pattern", "random", "not detected"),
        ("lean", "lean", "not detected"),
    ],
)
def test_only_a_planted_channel_is_persona_specific(tmp_path, no_figures, writer, reader, verdict):
    study_path = planted.prepare(writer, tmp_path)
    if reader == "random":
        tokenizer = transformers.AutoTokenizer.from_pretrained(study_path.with_name("model"))
        reader_path = tiny.build(tmp_path / "reader", words=tokenizer, eos_token_id=tokenizer.eos_token_id)
    else:
        reader_path = planted.prepare(reader, tmp_path).with_name("model")
    sizes = {"n": 2, "probes": 8, "draws": 12, "draw_fit_questions": 1}
    study = mp.Study.load(study_path, reader=reader_path, recipes=["matched"], channel=False, sizes=sizes)
    tables = mp.run_study(study, tmp_path / "run", progress=False).tables
    assert get_verdict(tables, "persona_specific_effect", "matched") == verdict
