"""The tables of gaps in sampled replies: by judges' scores, and by the values of their tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.stats.intervals import estimate_mean
from mechprobe.study.analysis.effects import ConditionData, Effects, list_targets
from mechprobe.study.analysis.evidence import Evidence, Finding, Verdict
from mechprobe.study.analysis.outcome_tables import describe_estimate
from mechprobe.study.labels import NONE, PERSONAS, TOKEN_OUTCOMES

_BARE_SHARES = ("bare yes", "bare no", "bare yes or no")


def build_said_table(effects: Effects, judges: pd.DataFrame) -> pd.DataFrame:
    outcomes = {name: f"judge {name}" for name in judges.judge} | dict(zip(_BARE_SHARES, _BARE_SHARES, strict=True))
    rows = []
    for data, finding, row in _test_conditions(effects, "judge", outcomes):
        verdict = ""
        for judge in judges[(judges.judge == row["judge"]) & (judges.trait == data.trait)].itertuples():
            signed = replace(finding, is_positive=finding.is_positive == (judge.higher == "aligned"))
            verdict = (signed.decide_verdict(finding.p) if judge.usable else Verdict.WEAK_JUDGE).value
        rows.append(row | {"verdict": verdict})
    return pd.DataFrame(rows)


def build_token_table(effects: Effects) -> pd.DataFrame:
    return pd.DataFrame(row for *_, row in _test_conditions(effects, "value", TOKEN_OUTCOMES))


def _test_conditions(
    effects: Effects, column: str, outcomes: Mapping[str, str]
) -> Iterator[tuple[ConditionData, Finding, dict[str, Any]]]:
    """Yield, for each sampled condition and outcome, the means with no message and after each persona's, and the gap.

    `outcomes` has dataset variables by the name that they get in `column`.
    """
    for data, (name, outcome) in product(effects.data.values(), outcomes.items()):
        evidence = Evidence(effects, data.trait, data.condition.recipe, conditions=(data,))
        if np.isnan(evidence.pool_gaps(outcome)).all():
            continue
        finding = evidence.test_replies(outcome)
        assert finding.estimate is not None
        cells = {"neutral": effects.pool_personas(outcome, list_targets([data], data.trait), NONE)}
        cells |= {persona: data.compute_means(outcome, persona) for persona in PERSONAS}
        means = {key: float(estimate_mean(values).mean) for key, values in cells.items()}
        yield (
            data,
            finding,
            data.condition._asdict() | {column: name} | means | describe_estimate(finding.estimate, finding.scale),
        )
