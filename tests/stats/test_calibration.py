"""Error rates on seeded simulations. benchmarks/calibration.py measures the study's on many more runs."""

import numpy as np
import pytest
import simulate
import simulate_replies
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import mechprobe as mp
from mechprobe.stats.bands import compute_band, find_stretches
from mechprobe.stats.draws import compute_pseudovalues, compute_ratio, compute_separation_p, estimate_intercept
from mechprobe.stats.intervals import estimate_mean

RUN_COUNT = 60


def test_the_default_sizes_are_calibrated_in_every_world():
    claims = simulate.simulate_claims(simulate.load_study(), RUN_COUNT, readers_per_writer=5)
    false_rates, rates = simulate.compute_false_claim_rates(claims), simulate.compute_rates(claims)
    assert false_rates.max() <= stats.binom.ppf(0.9995, RUN_COUNT, 0.05) / RUN_COUNT and false_rates.mean() < 0.07
    assert 0.92 < rates.coverage.mean() < 0.98
    assert rates.set_index(["world", "recipe"]).decided["persona", "matched"] > 0.9


def test_the_claims_on_replies_are_calibrated_and_length_does_not_pass_for_a_persona():
    rates = simulate_replies.compute_rates(
        simulate_replies.simulate_claims(simulate_replies.load_study("quick"), 40, 10)
    )
    assert rates.decided.drop("persona").max() <= stats.binom.ppf(0.9995, 40, 0.05) / 40
    assert rates.coverage.min() >= 0.85 and rates.decided["persona", "text_effect", "text"] > 0.6


def test_a_short_list_of_probes_does_not_pass_for_a_persona():
    """Draws then share probes, whose accidental effects do not average out."""
    study = simulate.load_study(probes=[f"Probe {i}?" for i in range(20)], recipes=["matched"])
    headline = [claim for claim in simulate.CLAIMS if claim.claim_id == "persona_specific_effect"]
    verdicts = []
    for seed in range(40):
        simulation = simulate.Simulation(study, seed)
        simulation.specific = simulation.rng.normal(0, 0.3, 20)  # the reader's effects now owe nothing to the writer's
        verdicts += simulate.evaluate_claims(
            simulate.Effects(simulation.read_world("persona")), headline
        ).verdict.tolist()
    assert verdicts.count("not detected") >= 35


def test_fiellers_interval_covers_and_needs_a_clear_denominator():
    rng = np.random.default_rng(0)
    numerator, denominator = (mp.summarise(rng.normal(mean, 1, (12, 4000))) for mean in (1, 2))
    _, low, high = compute_ratio(numerator, denominator)
    assert 0.94 < ((low < 0.5) & (high > 0.5))[np.isfinite(low)].mean() < 0.975
    assert ((low > 0) == (numerator.columns()["ci_low"] > 0))[np.isfinite(low)].all()
    assert np.isnan(compute_ratio(mp.summarise([1, 2, 3]), mp.summarise([-1, 1, 1]))).all()


@given(st.integers(0, 1000), st.integers(4, 12))
def test_the_intercept_and_the_jackknife_agree_with_their_textbook_cases(seed, count):
    values, covariate = np.random.default_rng(seed).normal(size=(2, count))
    fit, estimate = stats.linregress(covariate, values), estimate_intercept(values, covariate, np.eye(count))
    assert [estimate.mean, estimate.se, estimate.df] == pytest.approx([fit.intercept, fit.intercept_stderr, count - 2])
    assert np.isnan(estimate_intercept(values, 0 * covariate, np.ones((count, count))).se)
    assert compute_pseudovalues(lambda draws: values[draws].mean(), count) == pytest.approx(values)


def test_values_of_one_group_count_once():
    means = np.random.default_rng(0).normal(size=6)
    grouped = mp.summarise(means.repeat(5), groups=np.array(list("abcdef")).repeat(5))
    assert grouped.row() == pytest.approx(mp.summarise(means).row())
    with pytest.raises(mp.MechprobeError, match=r"len\(groups\)=1"):
        mp.summarise(means, groups=["a"])


@pytest.mark.parametrize("is_crossed", [False, True])
def test_the_interval_and_the_band_cover(is_crossed):
    rng, covered, has_stretch = np.random.default_rng(0), [], []
    for _ in range(400):
        questions = rng.normal(size=(1 if is_crossed else 12, 8, 10))
        curve = estimate_mean(
            rng.normal(size=(12, 1, 10)) + questions + rng.normal(size=(12, 8, 10)), is_crossed=is_crossed
        )
        covered.append((np.abs(curve.mean) < curve.half_width()).mean())
        has_stretch.append(bool(find_stretches(curve.mean, compute_band(curve))))
    assert 0.93 < np.mean(covered) < 0.98 and np.mean(has_stretch) < 0.075


def test_the_separation_test_holds_its_level_and_finds_a_shift():
    rng = np.random.default_rng(0)
    assert np.mean([compute_separation_p(rng.normal(size=(10, 6)), rng) <= 0.05 for _ in range(200)]) < 0.09
    assert compute_separation_p(rng.normal(1, size=(10, 6)), rng) < 0.01
