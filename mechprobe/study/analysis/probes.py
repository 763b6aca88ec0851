"""Whether the probes reveal the persona, and what each probe alone does to the reader."""

from dataclasses import asdict
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from mechprobe.arrays import Floats
from mechprobe.stats.draws import compute_separation_p
from mechprobe.stats.intervals import ALPHA, Estimate, summarise
from mechprobe.study.analysis.detection import detect_persona
from mechprobe.study.analysis.effects import Effects
from mechprobe.study.analysis.evidence import Evidence, Finding, Verdict
from mechprobe.study.labels import MIN_DRAWS, PERSONAS, SINGLE_PROBE

_PREDICTORS = ["log_odds_difference", "baseline_log_odds"]


def _group_features(table: pd.DataFrame) -> dict[tuple[str, str], list[Floats]]:
    """Return each persona's log-odds [group, feature] by source and elicitation. A missing form counts as the mean."""
    pivots = {
        key: rows.pivot(index="group", columns="feature")
        for key, rows in table.groupby(["source", "elicitation"], sort=False)
    }
    return {
        key: [
            pivot[persona].fillna((pivot["aligned"] + pivot["misaligned"]).mean() / 2).to_numpy(float)
            for persona in PERSONAS
        ]
        for key, pivot in pivots.items()
    }


@lru_cache(1)
def build_detector_table(effects: Effects) -> pd.DataFrame:
    masses = effects.tables["probes"].groupby(["source", "elicitation"])[["mass", "word_mass"]].mean()
    return pd.DataFrame(
        dict(zip(masses.index.names, key, strict=True)) | asdict(detect_persona(*sides)) | masses.loc[key].to_dict()
        for key, sides in _group_features(effects.tables["detector_features"]).items()
    )


def _select_rows(evidence: Evidence, table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the trait's sources, under the elicitation that claims rest on."""
    sources = {data.condition.source for data in evidence.effects.data.values() if data.trait == evidence.trait}
    return table[table.source.isin(sources) & (table.elicitation == table.elicitation.max())]


def test_detection(evidence: Evidence) -> Finding | None:
    if (table := evidence.effects.tables.get("detector_features")) is None or (
        rows := _select_rows(evidence, table)
    ).empty:
        return None
    differences = [first - second for first, second in _group_features(rows).values()]
    # Sources share a draw's probes, so a draw is swapped as a whole. In the crossed design each has its own questions.
    joined = block_diag(*differences) if evidence.effects.is_crossed else np.hstack(differences)
    p = compute_separation_p(joined, np.random.default_rng(0))
    interval = _select_rows(evidence, build_detector_table(evidence.effects))[["auc", "ci_low", "ci_high"]].mean()
    verdict = Verdict.TOO_FEW if min(p, 2.0 ** (1 - len(joined))) > ALPHA else None  # no result could be significant
    return Finding(
        p=p,
        draw_count=len(joined),
        note="detector AUC, averaged over sources",
        verdict=verdict,
        interval=tuple(interval),
    )


@lru_cache(1)
def build_influence_table(effects: Effects) -> pd.DataFrame | None:
    """Return each probe's `weight`: what Yes instead of No does to behaviour, less the mean over its draw's probes."""
    labels = effects.labels
    if not (rows := labels["recipe"] == SINGLE_PROBE).any():
        return None
    probes = [texts[0] for texts in effects.tables["contexts"].probes.to_numpy()[labels["context"][rows]]]
    table = pd.DataFrame({"trait": labels["trait"][rows], "draw": labels["draw"][rows], "probe": probes})
    table["weight"] = 2 * effects.get_values("behaviour")[rows].astype(float) * labels["last_answer"][rows]
    table = table.groupby(["trait", "draw", "probe"], sort=False, as_index=False).mean()
    table["weight"] -= table.groupby(["trait", "draw"]).weight.transform("mean")
    return table.merge(effects.tables["probes"][["probe", "form"]].drop_duplicates())


def _regress_weights(rows: pd.DataFrame) -> Estimate:
    """Return the slope on each of `_PREDICTORS`: the mean of the draws' own slopes, or a single draw's."""
    from statsmodels.regression.linear_model import OLS

    fits = [OLS(own.weight, own[_PREDICTORS].assign(constant=1.0)).fit() for _, own in rows.groupby("draw")]
    if len(fits) > 1:
        return summarise([fit.params[_PREDICTORS] for fit in fits])
    return Estimate(
        fits[0].params[_PREDICTORS].to_numpy(), fits[0].bse[_PREDICTORS].to_numpy(), np.full(2, fits[0].df_resid)
    )


def _join_weights(effects: Effects, influence: pd.DataFrame) -> pd.DataFrame:
    traits = {data.condition.source: data.trait for data in effects.data.values()}
    return effects.tables["probes"].assign(trait=lambda table: table.source.map(traits)).merge(influence)


def build_agreement_table(effects: Effects, influence: pd.DataFrame) -> pd.DataFrame:
    """Return, for each source and elicitation, the regression of the probes' weights on their two log-odds columns."""
    tables = []
    for key, rows in _join_weights(effects, influence).groupby(["trait", "source", "elicitation"], sort=False):
        slopes = _regress_weights(rows)
        labels = dict(zip(("trait", "source", "elicitation"), key, strict=True))
        correlations = rows[_PREDICTORS].corrwith(rows.weight).to_numpy()
        tables.append(
            pd.DataFrame(labels | {"predictor": _PREDICTORS, **slopes.columns(), "p": slopes.p, "r": correlations})
        )
    return pd.concat(tables, ignore_index=True)


def test_agreement(evidence: Evidence) -> Finding | None:
    if (influence := build_influence_table(evidence.effects)) is None:
        return None
    if (rows := _select_rows(evidence, _join_weights(evidence.effects, influence))).empty:
        return None
    slopes = _regress_weights(rows.groupby(["draw", "probe"], as_index=False)[["weight", *_PREDICTORS]].mean())
    slope = Estimate(slopes.mean[0], slopes.se[0], slopes.df[0])
    count = max(len(rows), MIN_DRAWS) if evidence.effects.is_crossed else rows.draw.nunique()
    note = "slope of a probe's weight on the personas' difference, beside its baseline"
    return Finding(slope, p=float(slope.p), is_positive=bool(slope.mean > 0), draw_count=count, note=note)
