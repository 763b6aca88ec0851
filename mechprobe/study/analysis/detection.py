"""Which probes tell the personas apart, and how well all of them do together."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from mechprobe.arrays import Floats, as_floats
from mechprobe.errors import MechprobeError
from mechprobe.stats.probing import auc, widened


def rank_probes(aligned: ArrayLike, misaligned: ArrayLike) -> pd.DataFrame:
    """Score each probe by how well it tells two personas apart.

    Args:
        aligned: The first persona's log-odds of Yes in nats, `[question, probe]` or `[question, probe, wording]`.
        misaligned: The second persona's, on the same questions.

    Returns:
        A row for each probe. `d` is the paired Cohen's d, `kept` says that every wording agrees on its sign, and `auc`
        is the probe's own. `d_centred` and `kept_centred` come after removing each question's mean over probes, which
        is a persona's general bias toward Yes.
    """
    values = np.stack(_validate_pairs(aligned, misaligned), 1)
    return pd.DataFrame(compute_probe_scores(values.mean(-1), np.moveaxis(values.mean(0), -1, 0))).drop(columns="shift")


def compute_probe_scores(by_question: Floats, by_wording: Floats) -> dict[str, NDArray[Any]]:
    """Return the columns of `rank_probes`, and `shift`: the mean centred difference. With one question, d is NaN.

    Args:
        by_question: Log-odds [question, persona, probe].
        by_wording: Log-odds [wording, persona, probe].
    """
    columns = {}
    differences = [values[:, 0] - values[:, 1] for values in (by_question, by_wording)]
    centred = [values - values.mean(1, keepdims=True) for values in differences]
    for suffix, (questions, wordings) in {"": differences, "_centred": centred}.items():
        spread = questions.std(0, ddof=1).clip(1e-12) if len(questions) > 1 else np.nan
        columns[f"d{suffix}"] = questions.mean(0) / spread
        columns[f"kept{suffix}"] = np.abs(np.sign(wordings).mean(0)) == 1
    return columns | {"shift": centred[0].mean(0), "auc": auc(by_question[:, 0], by_question[:, 1])}


@dataclass(frozen=True)
class Detection:
    """A detector's AUC, with its 95% interval."""

    auc: float
    ci_low: float
    ci_high: float


def detect_persona(aligned: ArrayLike, misaligned: ArrayLike, *, seed: int = 0) -> Detection:
    """Return the cross-validated AUC of a logistic detector on all probes, as `auc`, `ci_low` and `ci_high`.

    A question's two rows share a fold. The interval resamples questions, with the held-out scores taken as fixed.

    Args:
        aligned: The first persona's log-odds of Yes in nats, `[question, probe]` or `[question, probe, wording]`.
        misaligned: The second persona's, on the same questions.
        seed: Of the resampling.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    first, second = (side.mean(-1) for side in _validate_pairs(aligned, misaligned))
    n = len(first)
    scores = cross_val_predict(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        np.concatenate([first, second]),
        np.arange(2 * n) < n,
        groups=np.tile(np.arange(n), 2),
        cv=GroupKFold(min(5, n)),
        method="decision_function",
    )
    return estimate_paired_auc(scores[:n], scores[n:], seed)


def estimate_paired_auc(first: Floats, second: Floats, seed: int = 0) -> Detection:
    """Return the AUC of two paired score arrays [question], with an interval from resampling the pairs."""
    rows = np.random.default_rng(seed).integers(len(first), size=(len(first), 1000))
    return Detection(float(auc(first, second)), *widened(auc(first[rows], second[rows]), len(first)))


def _validate_pairs(aligned: ArrayLike, misaligned: ArrayLike) -> tuple[Floats, Floats]:
    first, second = as_floats(aligned), as_floats(misaligned)
    is_paired = first.shape == second.shape and first.ndim in (2, 3) and len(first) >= 2
    if not is_paired or not np.isfinite(first + second).all():
        raise MechprobeError("Give finite log-odds of one shape, [question, probe], for two or more paired questions.")
    return np.atleast_3d(first), np.atleast_3d(second)
