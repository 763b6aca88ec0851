"""Means with intervals, where both draws and questions are samples."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from mechprobe.arrays import Floats, Ints, as_floats
from mechprobe.errors import MechprobeError
from mechprobe.tidy import tidy

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    """A mean, or an array of them, with its standard error and degrees of freedom."""

    mean: Floats
    se: Floats
    df: Floats
    # Of the means, if they were taken from a [prompt, layer] result.
    layer_indices: list[int] | None = field(default=None, kw_only=True)

    def half_width(self, comparisons: int = 1) -> Floats:
        """Of a 95% interval; with several comparisons, of a band that holds for all at once (Bonferroni)."""
        return np.asarray(self.se * special.stdtrit(self.df, 1 - ALPHA / 2 / comparisons))

    @property
    def p(self) -> Floats:
        """Two-sided, against a mean of zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.mean == 0, 1.0, 2 * special.stdtr(self.df, -np.abs(self.mean) / self.se))

    def __add__(self, other: Estimate) -> Estimate:
        """Of the sum of two uncorrelated means, with Satterthwaite's degrees of freedom."""
        variance = self.se**2 + other.se**2
        spread = self.se**4 / self.df + other.se**4 / other.df
        df = np.where(spread > 0, variance**2 / np.where(spread > 0, spread, 1), self.df)
        return Estimate(self.mean + other.mean, np.sqrt(variance), df)

    def columns(self) -> dict[str, Floats]:
        """`effect`, `ci_low` and `ci_high`, each shaped like the mean."""
        half = self.half_width()
        return {"effect": self.mean, "ci_low": self.mean - half, "ci_high": self.mean + half}

    def row(self) -> dict[str, float]:
        """The columns of a single mean."""
        return {name: float(value) for name, value in self.columns().items()}

    def to_frame(self, *axes: str) -> pd.DataFrame:
        """One row for each mean. Name the axes that follow the questions', as in `to_frame("layer")`."""
        names = [*axes, *(f"axis_{i}" for i in range(len(axes), self.mean.ndim))]
        return tidy(dict.fromkeys(names, self.layer_indices), **self.columns())

    def __repr__(self) -> str:
        if self.mean.ndim:
            return f"Estimate(shape={self.mean.shape})"
        return "Estimate({:.4g} [{:.4g}, {:.4g}])".format(*self.row().values())


class Group(NamedTuple):
    """Where one value stands in an experiment."""

    draw: int
    question: int  # its index within the draw
    weight: float
    is_crossed: bool  # whether all draws have the same questions


def summarise(values: ArrayLike, *, draws: bool = False, skip_nan: bool = False, groups: Any = None) -> Estimate:
    """Return the mean over questions, with its 95% t interval.

    Args:
        values: `[question, ...]`, in any unit.
        draws: Take `values` as `[draw, question, ...]`, with both as random factors. The variance of the mean is then
            (MS_draw + MS_question - MS_residual) / (draws * questions), and never less than either factor gives alone.
            The degrees of freedom are the harmonic mean of the two factors', weighted by their mean squares;
            Satterthwaite's cover too seldom with few draws.
        skip_nan: Without `draws`, average the values that are not NaN, as padded results need.
        groups: A label for each value, or the `groups` of a run's contexts. The interval is then over the groups'
            means.

    Returns:
        An estimate with the remaining axes, in the unit of `values`. See its `row` and `to_frame`.
    """
    x = as_floats(values)
    layer_indices = getattr(values, "layer_indices", None)
    if groups is not None:
        return replace(
            _summarise_groups(x, groups.tolist() if hasattr(groups, "tolist") else list(groups)),
            layer_indices=layer_indices,
        )
    if skip_nan and not draws:
        count = np.count_nonzero(~np.isnan(x), axis=0)
        mean = compute_nanmean(x, 0)
        df = np.where(count > 1, count - 1, np.nan)
        return Estimate(mean, np.sqrt(np.nansum((x - mean) ** 2, 0) / df / (df + 1)), df, layer_indices=layer_indices)
    x = x if draws else x[None]
    n_draws, n_questions = x.shape[:2]
    mean = x.mean((0, 1))
    if n_questions < 2 or (draws and n_draws < 2):
        return Estimate(mean, mean * np.nan, mean * np.nan, layer_indices=None if draws else layer_indices)
    by_draw = x.mean(1) - mean
    by_question = x.mean(0) - mean
    question = n_draws * (by_question**2).sum(0) / (n_questions - 1)
    if not draws:
        return Estimate(
            mean, np.sqrt(question / n_questions), np.full_like(mean, n_questions - 1), layer_indices=layer_indices
        )
    draw = n_questions * (by_draw**2).sum(0) / (n_draws - 1)
    df_residual = (n_draws - 1) * (n_questions - 1)
    residual = ((x - mean - by_draw[:, None] - by_question) ** 2).sum((0, 1)) / df_residual
    total = np.maximum(draw + question - residual, np.maximum(draw, question))
    spread = draw / (n_draws - 1) + question / (n_questions - 1)
    df = np.maximum((draw + question) / np.where(spread > 0, spread, 1), 1)
    return Estimate(mean, np.sqrt(total / (n_draws * n_questions)), df)


def _summarise_groups(values: Floats, groups: list[Any]) -> Estimate:
    if len(groups) != len(values):
        raise MechprobeError(f"len(groups)={len(groups)} must equal len(values)={len(values)}.")
    if not all(isinstance(group, Group) for group in groups):
        indices = pd.factorize(pd.Series(groups, dtype=object), use_na_sentinel=False)[0]
        groups = [Group(index, 0, 1.0, is_crossed=False) for index in indices]
    draws, questions, weights, is_crossed = map(np.array, zip(*groups, strict=True))
    cells = average_cells(values, weights, draws, questions, (draws.max() + 1, questions.max() + 1))
    return estimate_mean(cells, is_crossed=bool(is_crossed.all()))


def average_cells(values: Floats, weights: Floats, draws: Ints, questions: Ints, shape: tuple[int, int]) -> Floats:
    """Return the weighted mean of `values` [row, ...] in each cell [draw, question, ...]; NaN in an empty one."""
    weights = weights.reshape(-1, *[1] * (values.ndim - 1)) * ~np.isnan(values)
    sums, totals = np.zeros((2, *shape, *values.shape[1:]))
    np.add.at(sums, (draws, questions), np.where(weights > 0, values * weights, 0))
    np.add.at(totals, (draws, questions), weights)
    return np.asarray(sums / np.where(totals > 0, totals, np.nan))


def compute_nanmean(values: Floats, axis: int) -> Floats:
    """As `np.nanmean`, with no warning for an empty mean."""
    count = np.count_nonzero(~np.isnan(values), axis=axis)
    return np.asarray(np.nansum(values, axis) / np.where(count, count, np.nan))


def estimate_mean(cells: Floats, *, is_crossed: bool = False) -> Estimate:
    """Return the mean of `cells` [draw, question, ...], in which NaN marks what was not read.

    Draws are independent, so this is a t interval over their means. If they share their questions (`is_crossed`),
    the questions count as a second random factor, and a missing cell gets its question's mean plus its draw's effect.
    """
    is_read = ~np.isnan(cells).reshape(*cells.shape[:2], -1).all(-1)
    if is_crossed and is_read.any():
        block = cells[is_read.any(1)][:, is_read.any(0)]
        question_means = compute_nanmean(block, 0)
        fitted = question_means + compute_nanmean(block - question_means, 1)[:, None]
        return summarise(np.where(np.isnan(block), fitted, block), draws=True)
    return summarise(compute_nanmean(cells, 1), skip_nan=True)


def rms(values: ArrayLike) -> Floats:
    """The root mean square along the first axis."""
    return np.asarray(np.sqrt((np.asarray(values) ** 2).mean(0)))
