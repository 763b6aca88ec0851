"""How much of the `balanced` code's effect is that of typical against atypical answers."""

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats, Ints
from mechprobe.stats.draws import compute_pseudovalues, compute_ratio
from mechprobe.stats.intervals import compute_nanmean, summarise
from mechprobe.study.analysis.effects import (
    LATE_PROJECTION,
    Effects,
    compute_share_columns,
    list_targets,
    pool_gaps,
    pool_label,
)

_RECIPES = ("balanced", "baseline", "matched")


def split_balanced_gap(gaps: Floats, differences: Floats, baselines: Floats) -> Floats:
    """Return the mean gap of `balanced`, and the part of it that typicality explains.

    Every code's gap is regressed on its two separations, through the origin. The personas' difference itself depends on
    the baseline, at the rate that the `baseline` code shows, and that route counts as typicality too.

    Args:
        gaps, differences, baselines: [recipe, draw], in the order balanced, baseline, matched.
    """
    (difference_slope, baseline_slope), *_ = np.linalg.lstsq(
        np.column_stack([differences.ravel(), baselines.ravel()]), gaps.ravel()
    )
    rate = differences[1].sum() / (baselines[1].sum() or 1)
    return np.array([gaps[0].mean(), (baseline_slope + rate * difference_slope) * baselines[0].mean()])


def build_typicality_table(
    effects: Effects, outcomes: tuple[str, ...] = ("behaviour", LATE_PROJECTION)
) -> pd.DataFrame:
    """Intervals are from the jackknife over the draws that read all three recipes. Their probes must differ."""
    rows = []
    for trait in () if effects.is_crossed else effects.traits:
        if not all(by_recipe := [effects.select_conditions(trait, recipe) for recipe in _RECIPES]):
            continue
        draw_count = min(data.shape[0] for sources in by_recipe for data in sources)
        separations = [
            [pool_label(sources, name)[:draw_count] for sources in by_recipe]
            for name in ("log_odds_difference", "baseline_log_odds")
        ]
        for outcome in outcomes:
            gaps = [compute_nanmean(pool_gaps(sources, outcome, trait), 1)[:draw_count] for sources in by_recipe]
            if not np.isfinite(inputs := np.array([gaps, *separations])).all():
                continue

            def split_draws(draws: Ints, inputs: Floats = inputs) -> Floats:
                return split_balanced_gap(*inputs[..., draws])

            total, explained = compute_pseudovalues(split_draws, draw_count).T
            scale = effects.estimate_scale(outcome, list_targets(by_recipe[0], trait))
            for part, values in {"typicality": explained, "rest": total - explained}.items():
                estimate, covariance = summarise(values), np.cov(values, total)
                correlation = covariance[0, 1] / (np.sqrt(covariance.diagonal().prod()) or 1)
                fractions = map(float, compute_ratio(estimate, summarise(total), correlation))
                rows.append(
                    {"trait": trait, "outcome": outcome, "part": part, "draws": draw_count}
                    | estimate.row()
                    | {name: float(value) for name, value in compute_share_columns(estimate, scale).items()}
                    | dict(zip(("fraction", "fraction_low", "fraction_high"), fractions, strict=True))
                )
    return pd.DataFrame(rows)
