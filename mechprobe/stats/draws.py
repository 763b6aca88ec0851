"""Estimates over independent draws: adjusted means, ratios and a paired permutation test."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mechprobe.arrays import Floats, Ints
from mechprobe.stats.intervals import Estimate, compute_nanmean, estimate_mean, rms


def stack_padded(arrays: Sequence[Floats]) -> Floats:
    """Stack arrays of one rank along a new first axis, padding each with NaN to the largest shape."""
    stacked = np.full((len(arrays), *np.max([array.shape for array in arrays], 0)), np.nan)
    for target, array in zip(stacked, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return stacked


def pool_cells(arrays: Sequence[Floats]) -> Floats:
    """Return each cell's mean over the arrays [draw, question, ...] that have it."""
    return compute_nanmean(stack_padded(arrays), 0)


def estimate_intercept(values: Floats, covariate: Floats, correlation: Floats) -> Estimate:
    """Return the mean of `values` [draw] where `covariate` [draw] is zero, by least squares.

    `correlation` [draw, draw] is an upper bound on how far draws share their noise. The identity gives the usual
    t interval. Otherwise the variance is that of the least-squares weights under it, with Satterthwaite's degrees of
    freedom. The standard error is NaN where too little independent noise is left to estimate it.
    """
    columns = [np.ones(len(values)), *([covariate] if np.ptp(covariate) > 1e-9 else [])]
    solver = np.linalg.pinv(regressors := np.column_stack(columns))
    residual_maker = np.eye(len(values)) - regressors @ solver
    shared = residual_maker @ correlation
    mean, trace = np.asarray(solver[0] @ values), np.trace(shared)
    if trace < 1e-6:
        return Estimate(mean, mean * np.nan, mean * np.nan)
    variance = ((residual_maker @ values) ** 2).sum() / trace * (solver[0] @ correlation @ solver[0])
    return Estimate(mean, np.sqrt(variance), np.asarray(trace**2 / (shared * shared.T).sum()))


def estimate_adjusted_mean(cells: Floats, covariate: Floats, *, is_crossed: bool) -> Estimate:
    """Return the mean of `cells` [draw, question] where `covariate` [draw] is zero. Empty draws are left out.

    The standard error is NaN if the covariate is constant and not zero, since its effect is then unknown.
    """
    means = compute_nanmean(cells, 1)
    is_read = ~np.isnan(means)
    covariate, means = covariate[is_read], means[is_read]
    if len(means) < 2 or np.ptp(covariate) == 0:
        estimate = estimate_mean(cells, is_crossed=is_crossed)
        return replace(estimate, se=estimate.se * np.nan) if covariate.any() else estimate
    estimate = estimate_intercept(means, covariate, np.eye(len(means)))
    if is_crossed:  # the questions that all draws share add their own variance
        residuals = cells[is_read] - np.polyfit(covariate, means, 1)[0] * covariate[:, None]
        both, draws_only = (estimate_mean(residuals, is_crossed=crossed) for crossed in (True, False))
        se = np.sqrt(estimate.se**2 + np.maximum(both.se**2 - draws_only.se**2, 0))
        return Estimate(estimate.mean, se, np.minimum(estimate.df, both.df))
    return estimate


def compute_pseudovalues(statistic: Callable[[Ints], Floats], draw_count: int) -> Floats:
    """Return jackknife pseudovalues [draw, ...], recentred on the statistic of all draws. It takes draw indices."""
    draws = np.arange(draw_count)
    omitted = np.array([statistic(np.delete(draws, draw)) for draw in draws])
    return np.asarray(statistic(draws) + (draw_count - 1) * (omitted.mean(0) - omitted))


def compute_ratio(numerator: Estimate, denominator: Estimate, correlation: float = 0) -> tuple[Floats, Floats, Floats]:
    """Return a ratio and the ends of Fieller's 95% interval; all NaN where the denominator's interval includes zero.

    The interval holds every ratio r for which that of numerator - r * denominator includes zero.
    """
    top, bottom = numerator.half_width(), denominator.half_width()
    with np.errstate(invalid="ignore", divide="ignore"):
        a = np.where(np.abs(denominator.mean) > bottom, denominator.mean**2 - bottom**2, np.nan)
        b = numerator.mean * denominator.mean - correlation * top * bottom
        root = np.sqrt(np.maximum(b**2 - a * (numerator.mean**2 - top**2), 0))
        return numerator.mean / denominator.mean + 0 * a, (b - root) / a, (b + root) / a


def compute_separation_p(differences: Floats, rng: np.random.Generator) -> float:
    """Test whether paired differences [pair, feature] share a direction. Exact under swapping a pair's members."""
    scaled = differences / rms(differences).clip(1e-12)
    signs = np.vstack([np.ones(len(scaled)), rng.choice([-1.0, 1.0], (9999, len(scaled)))])
    strength = ((signs @ scaled) ** 2).sum(-1)
    return float((strength >= strength[0] * (1 - 1e-9)).mean())
