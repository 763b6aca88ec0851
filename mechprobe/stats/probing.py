"""How well a linear classifier tells two classes apart on examples that it was not fitted on."""

import numpy as np
from scipy.special import ndtri, stdtrit

from mechprobe.arrays import Bools, Floats, Ints


def auc(positive: Floats, negative: Floats) -> Floats:
    """Along the first axis, with ties counting half."""
    from scipy.stats import rankdata

    ranks = rankdata(np.concatenate([positive, negative]), axis=0)[: len(positive)]
    return np.asarray((ranks.mean(0) - (len(positive) + 1) / 2) / len(negative))


def held_out_scores(x: Floats, labels: Bools, groups: Ints, folds: int, seed: int) -> Floats:
    """For x [example, feature], each example's logit from a logistic probe that saw none of its group."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold

    scores = np.zeros(len(x))
    for fit, test in StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(x, labels, groups):
        centred = x - x[fit].mean(0)
        # Examples get a root-mean-square norm of 10, which equals a ridge penalty of 0.01 at unit norm.
        if spread := np.sqrt((centred[fit] ** 2).sum(1).mean()) / 10:
            probe = LogisticRegression(class_weight="balanced", solver="newton-cholesky")
            scores[test] = probe.fit(centred[fit] / spread, labels[fit]).decision_function(centred[test] / spread)
    return scores


def in_own_span(x: Floats) -> Floats:
    """The same examples, rotated into no more features than there are examples. A ridge penalty cannot tell."""
    return np.asarray(np.linalg.qr(x.T, mode="r")).T if len(x) < x.shape[1] else x


def auc_interval(scores: Floats, labels: Bools, groups: Ints, rng: np.random.Generator) -> tuple[float, float]:
    """95%, from resampling groups with the scores taken as fixed."""
    n_groups = int(groups.max()) + 1
    weights = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), 1000)[:, groups].astype(float)
    wins = (1 + np.sign(np.subtract.outer(scores[labels], scores[~labels]))) / 2
    first, second = weights[:, labels], weights[:, ~labels]
    pairs = first.sum(1) * second.sum(1)
    return widened(((first @ wins) * second).sum(1)[pairs > 0] / pairs[pairs > 0], n_groups)


def widened(resampled_aucs: Floats, n_groups: int) -> tuple[float, float]:
    """Return a 95% interval for a cross-validated AUC, from resamples that take the held-out scores as fixed.

    Every pair of examples counts twice, since each helps to fit the probe that scores the other. Where there is no
    signal that doubles the variance, which resampling does not see. A run of successes cannot rule out a lower rate.
    """
    low, median, high = np.quantile(resampled_aucs, [0.025, 0.5, 0.975])
    inflation = np.sqrt(2) * stdtrit(max(n_groups - 1, 1), 0.975) / ndtri(0.975)
    low, high = np.clip(median + inflation * (np.array([low, high]) - median), 0, 1)
    floor = 0.025 ** (1 / n_groups)
    return float(min(low, floor)), float(max(high, 1 - floor))


def shuffled(labels: Bools, groups: Ints, rng: np.random.Generator) -> Bools:
    """Labels that mean nothing: permuted within groups that hold both classes, and among the groups that hold one."""
    found = labels.copy()
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    pure = [rows for rows in members if labels[rows].all() or not labels[rows].any()]
    for of_group in members:
        found[of_group] = rng.permutation(labels[of_group])
    for of_group, other in zip(pure, rng.permutation(len(pure)), strict=True):
        found[of_group] = labels[pure[other][0]]
    return found
