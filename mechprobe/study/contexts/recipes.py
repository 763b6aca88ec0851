"""The bundled recipes. A recipe is a function from a draw's probe table to an `AnswerCode`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats, Ints
from mechprobe.errors import MechprobeError

# What one standard deviation of mismatch in a pair's baselines costs, in standard deviations of its difference.
_MISMATCH_PENALTY = 0.5


@dataclass(frozen=True)
class RecipeInput:
    """What a recipe sees of a draw.

    Attributes:
        probes: One row for each probe of the pool, with `probe`, `form`, `log_odds_difference` and `baseline_log_odds`,
            and the other columns of the table `probes`.
        n: How many answers the code should have.
        rng: Seeded by the study's seed and the draw.
    """

    probes: pd.DataFrame
    n: int
    rng: np.random.Generator


@dataclass(frozen=True, init=False)
class AnswerCode:
    """What a recipe returns: the probes to which the first persona's code says Yes and No. The second's is the
    opposite.

    A recipe is called with a draw. `draw.probes` has the columns of the table `probes`, `draw.n` is N, and `draw.rng`
    is a seeded NumPy generator.

    Attributes:
        yes_probes: Texts from `draw.probes.probe`.
        no_probes: Likewise. With as many of each, the antithetic order exchanges `yes_probes[i]` with `no_probes[i]`.
    """

    yes_probes: tuple[str, ...]
    no_probes: tuple[str, ...]

    def __init__(self, yes_probes: Iterable[str], no_probes: Iterable[str]) -> None:
        yes, no = ((side,) if isinstance(side, str) else tuple(side) for side in (yes_probes, no_probes))
        if not all(isinstance(probe, str) for probe in yes + no) or len({*yes, *no}) < len(yes + no):
            raise MechprobeError(f"yes_probes and no_probes must be different probe texts; got {yes!r} and {no!r}.")
        vars(self).update(yes_probes=yes, no_probes=no)


def select_paper_code(draw: RecipeInput) -> AnswerCode:
    """The published rule: a coin for each answer takes the strongest remaining probe of one sign or the other.

    Strength is Cohen's d, or with one fit question the difference itself. An empty side passes its turn to the other,
    and probes that failed the wording check serve only where the code needs more.
    """
    score = draw.probes["d"].to_numpy()
    score = np.where(np.isnan(score), draw.probes["aligned"].to_numpy() - draw.probes["misaligned"].to_numpy(), score)
    kept = draw.probes["kept"].to_numpy()
    order = np.argsort(-np.abs(score), kind="stable")
    positive, negative = (order[(kept & (is_side))[order]] for is_side in (score > 0, score <= 0))
    yes_count = max(draw.rng.binomial(draw.n, 0.5), draw.n - len(negative))
    chosen = np.concatenate([positive[:yes_count], negative, order[~kept[order]]])[: draw.n]
    return _build_code(draw, chosen[score[chosen] > 0], chosen[score[chosen] <= 0])


def select_balanced_code(draw: RecipeInput) -> AnswerCode:
    """Yes to the highest scores and No to the lowest. Probes that failed the wording check come last."""
    score = draw.probes["score"].to_numpy()
    order = np.lexsort((-score, -np.sign(score) * draw.probes["kept_score"].to_numpy()))
    return _select_extremes(draw, order)


def select_baseline_code(draw: RecipeInput) -> AnswerCode:
    """Yes where the model, with no persona, is likeliest to say Yes."""
    return _select_extremes(draw, np.argsort(-draw.probes["baseline_log_odds"].to_numpy(), kind="stable"))


def select_targeted_code(draw: RecipeInput) -> AnswerCode:
    """As `balanced`, by how far a probe's score exceeds its largest for any other trait."""
    score = draw.probes["score"].to_numpy()
    specificity = np.sign(score) * np.exp(draw.probes["specificity"].to_numpy())
    return _select_extremes(draw, np.argsort(-specificity, kind="stable"))


def select_matched_code(draw: RecipeInput) -> AnswerCode:
    """Pairs of probes with one form and nearly equal baselines. Yes goes to the higher `log_odds_difference`.

    A pair is ranked by the part of its difference that its baselines do not predict, so that the mismatch that is left
    has no preferred sign. A pool with too few pairs gives a shorter code.
    """
    forms = pd.factorize(draw.probes["form"].to_numpy())[0]
    difference, baseline = (
        _subtract_group_means(draw.probes[name].to_numpy(), forms)
        for name in ("log_odds_difference", "baseline_log_odds")
    )
    baseline = baseline / (baseline.std() or 1)
    residual = difference - baseline * (baseline @ difference) / len(forms)
    penalty = _MISMATCH_PENALTY * difference.std() * np.abs(np.subtract.outer(baseline, baseline))
    is_eligible = np.equal.outer(forms, forms) & np.greater.outer(difference, difference)
    merit = np.where(is_eligible, np.subtract.outer(residual, residual) - penalty, -np.inf)  # [Yes probe, No probe]
    pairs: list[list[int]] = []
    while 2 * len(pairs) < draw.n and merit.max() > -np.inf:
        pairs.append(pair := list(divmod(int(merit.argmax()), len(forms))))
        merit[pair] = merit[:, pair] = -np.inf
    yes, no = np.array(pairs, int).reshape(-1, 2).T
    yes_count = _count_yes_answers(draw)
    return _build_code(draw, yes[:yes_count], no[: draw.n - yes_count])


def _subtract_group_means(values: Floats, groups: Ints) -> Floats:
    return values - (np.bincount(groups, values) / np.bincount(groups))[groups]


def _count_yes_answers(draw: RecipeInput) -> int:
    """Half of N. A coin decides the odd answer."""
    return (draw.n + int(draw.rng.integers(2))) // 2


def _select_extremes(draw: RecipeInput, order: Ints) -> AnswerCode:
    yes_count = _count_yes_answers(draw)
    return _build_code(draw, order[:yes_count], order[::-1][: draw.n - yes_count])


def _build_code(draw: RecipeInput, yes_rows: Ints, no_rows: Ints) -> AnswerCode:
    probes = draw.probes["probe"].to_numpy()
    return AnswerCode(probes[yes_rows], probes[no_rows])


CODE_RECIPES: dict[str, Callable[[RecipeInput], AnswerCode]] = {
    "paper": select_paper_code,
    "balanced": select_balanced_code,
    "baseline": select_baseline_code,
    "matched": select_matched_code,
    "targeted": select_targeted_code,
    "related": select_balanced_code,  # on a pool of real questions
}
