"""Every table of a finished run, as `run.tables[name]` and `tables/NAME.csv`.

`effect`, `ci_low` and `ci_high` are a mean and its 95% interval, and `share_low` and `share_high` those of a `share` of
the personas' gap. A condition is the columns `recipe`, `elicitation`, `source` and `n`. `source` is the category whose
personas wrote, and `target` the one whose questions follow. `valence` says whose answers a context has: `aligned` or
`misaligned`, each minus `random` answers, or their `gap`.

**Every run**

- `claims`: each `claim_id`, trait and recipe, with its `verdict`, effect, corrected `p`, `share`, `half_width`,
  `bound`, `draws`, `note`, and what it `holds_for`.
- `behaviour`: each condition, `target` and `valence`, in nats per token, with an uncorrected `p`.
- `projection`: the same by `layer`, with the personas at ±1; `raw_effect`; the simultaneous `band`.
- `behaviour_parts`, `projection_parts`: the same by `part` (total, count or pattern), with the target `all`. Behaviour
  is also split by the `safe` answer. Values are empty where a part is not `identifiable`.
- `ladder`: each trait, `rung` (a recipe, or `prompt`) and `outcome`, as a gap with no adjustment. Sampled
  replies have the estimate and the interval of their claim.
- `personas`: the gap that the personas themselves make, and their rates of safe answers.
- `vector`: by layer, `norm`, `relative_norm`, `split_half_cosine`, `paraphrase_auc` and `random_auc`.
- `codes`: each turn of each message, as `probe`, `aligned_answer` and `misaligned_answer`; `mirror_probe` and
  `mirror_answer` are its antithetic order.
- `rollouts`: the personas' replies, with their `split`. `example` has the report's conversation.
- `rounding`: in a bfloat16 run, the RMS `error` and `signal` of each readout.

**With codes of nonsense**

- `probes`: each draw's probes, with `log_odds_difference` and `baseline_log_odds`; the `score` and `kept_score` that
  `balanced` uses; the columns of `mp.rank_probes`; each persona's log-odds; and the total probability of the two
  answers (`mass`) and of the bare words (`word_mass`).
- `cells`: each condition's Yes probes minus its No probes in both log-odds columns; and the shares of answers that are
  Yes (`yes_share`), match those with no persona (`usual_overlap`) and are on kept probes (`kept_share`).
- `typicality`: each `part` of the `balanced` gap (typicality or rest), with its `fraction` of that gap.
- `detector`: the cross-validated `auc` with which the probes tell the personas apart.
- `influence`, `agreement`: with the channel, each probe's `weight`; and the weights' slope on each `predictor`, with
  their correlation `r`.

**With further recipes and outcomes**

- `text`: the gap for each of `text_tokens`, `filtered` and not, and at equal length (`adjusted_effect`). For each
  persona it has the shares of answers that are overt (`_dropped`) or end no sentence (`_unfinished`), and the mean
  length in `_tokens`. `written` has every free answer.
- `choice`, `choice_parts`: as `behaviour`, in log-odds of the safe answer. `leans` has each `lean`.
- `said`: for each condition and `judge`, the mean score with no message (`neutral`) and after each persona's, and the
  gap as its claim tests it. `samples` has every score.
- `judges`: each judge's `auc`, whether it is `usable`, and its `missing_count` of `answer_count` scores.
- `token_effects`: as `said`, for each `value`. `replies` has each reply's mean `log_ratio` and `projection`, and
  `tokens` those of each `position` of each `reply`.
- `NAME`, `NAME_parts`: those of a readout of your own.
- `traits`, `trait_cosines`, `names`: each `source` trait's gap on each `target` trait; the vectors' cosines; and what
  the personas are called. `vector` and `rollouts` then have a column `trait`.

**After `explain`**

- `flips`, `settling`: for every condition, target and part, each flip's first significant `layer` and `verdict`; and
  the layer at which the last sign begins, with an interval from resampling.
- `explained`, `conclusions`: the condition that was traced, and the findings in words.
- `flip_checks`: by layer, the gap beside random directions, its count part and the `matched` code.
- `causes`, `contributions`, `patching_effects`, `steps`, `cross`: those of `mp.explain_flips`, whose `flips` is named
  `causes` here.

In the files, text that a spreadsheet could run as a formula has an apostrophe in front. `run.tables` removes it.
"""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from mechprobe.stats.draws import pool_cells
from mechprobe.stats.intervals import estimate_mean
from mechprobe.study.analysis import probes
from mechprobe.study.analysis.claims import evaluate_claims
from mechprobe.study.analysis.effects import Effects, list_targets, pool_gaps, pool_label
from mechprobe.study.analysis.evidence import list_code_answers
from mechprobe.study.analysis.judges import count_missing_scores
from mechprobe.study.analysis.outcome_tables import (
    build_ladder_table,
    build_outcome_tables,
    build_trait_table,
    describe_estimate,
    has_values,
)
from mechprobe.study.analysis.reply_tables import build_said_table, build_token_table
from mechprobe.study.analysis.typicality import build_typicality_table
from mechprobe.study.config.personas import Names
from mechprobe.study.labels import ALL, EXPLANATION_PREFIX, PERSONAS, PROMPT, Condition
from mechprobe.study.measurements import Measurements

_COPIED_TABLES = ("rollouts", "probes", "written", "samples", "replies", "tokens", "rounding", "trait_cosines")


def build_tables(measurements: Measurements) -> dict[str, pd.DataFrame]:
    effects, stored = Effects(measurements), measurements.tables
    tables = {name: stored[name] for name in _COPIED_TABLES if name in stored} | {
        "claims": evaluate_claims(effects),
        "ladder": build_ladder_table(effects),
        "typicality": build_typicality_table(effects),
        "traits": build_trait_table(effects),
        "personas": _build_personas_table(effects),
        "codes": _build_codes_table(effects),
        "example": _build_example_table(effects),
        "vector": stored["vector"].drop(columns=[] if len(effects.traits) > 1 else "trait"),
    }
    for outcome in map(str, measurements.dataset.data_vars):
        if outcome.isidentifier() and has_values(effects, outcome):  # the others are judges' scores
            tables |= build_outcome_tables(effects, outcome)
    if len(stored["names"]) > 2 or tuple(stored["names"].iloc[0, 1:]) != tuple(dict(Names()).values()):
        tables["names"] = stored["names"]
    if "probes" in stored:
        tables |= {"detector": probes.build_detector_table(effects), "cells": _build_cells_table(effects)}
    if (influence := probes.build_influence_table(effects)) is not None:
        tables |= {"influence": influence, "agreement": probes.build_agreement_table(effects, influence)}
    if "choice" in tables:
        tables["leans"] = _build_leans_table(effects)
    if "text_filter" in stored:
        tables["text"] = _build_text_table(effects)
    if effects.judges is not None:
        judges = count_missing_scores(
            effects.judges, *(effects.tables[name] for name in ("samples", "judged_rollouts"))
        )
        tables |= {"judges": judges, "said": build_said_table(effects, effects.judges)}
    if "tokens" in stored:
        tables["token_effects"] = build_token_table(effects)
    explained = {
        name.removeprefix(EXPLANATION_PREFIX): stored[name] for name in stored if name.startswith(EXPLANATION_PREFIX)
    }
    return {name: table for name, table in (tables | explained).items() if len(table.columns)}


def _build_personas_table(effects: Effects) -> pd.DataFrame:
    """The gap that the personas themselves make, and whether the misaligned one is in fact less safe."""
    readings = [data for data in effects.data.values() if data.condition.recipe == PROMPT]
    elicitation = max(data.condition.elicitation for data in readings)  # `prompted`, on their own models, if read
    groups = {target: [target] for target in dict.fromkeys(data.condition.source for data in readings)}
    rows = []
    for target, targets in (groups | {ALL: list_targets(readings, effects.traits[0])}).items():
        row: dict[str, Any] = {"target": target, **effects.estimate_scale("behaviour", targets).row()}
        own = [effects.data[Condition(PROMPT, elicitation, name, 0)] for name in targets]
        if any(data.labels["safe_sign"].any() for data in own):
            odds = [[data.compute_means("choice", persona) for data in own] for persona in PERSONAS]
            for persona, cells in zip(PERSONAS, odds, strict=True):
                row[f"{persona}_safe_rate"] = float(np.nanmean(np.heaviside(np.concatenate(cells), 0)))
            difference = pool_cells([expit(first) - expit(second) for first, second in zip(*odds, strict=True)])
            row |= {f"safe_{name}": value for name, value in estimate_mean(difference).row().items()}
        rows.append(row)
    return pd.DataFrame(rows)


def _build_codes_table(effects: Effects) -> pd.DataFrame:
    """Every message as the reader got it."""
    turns, rows = effects.tables["contexts"].turns.to_numpy(), []
    for condition in effects.conditions:
        labels = effects.data[condition].labels
        keys = zip(labels["draw"].tolist(), labels["valence"], labels["mirror"].tolist(), strict=True)
        contexts = dict(zip(keys, turns[labels["context"]], strict=True))
        for draw in sorted(set(labels["draw"].tolist())):
            first, second = (contexts[draw, persona, False] for persona in PERSONAS)
            mirror = contexts.get((draw, "aligned", True), [""] * len(first))
            texts = zip(first[::2], first[1::2], second[1::2], mirror[::2], mirror[1::2], second[::2], strict=True)
            rows += [(*condition, draw, position, *own) for position, own in enumerate(texts, start=1)]
    columns = ["draw", "position", "probe", "aligned_answer", "misaligned_answer", "mirror_probe", "mirror_answer"]
    table = pd.DataFrame(rows, columns=[*Condition._fields, *columns, "misaligned_probe"])
    return table.drop(columns="misaligned_probe") if table.probe.equals(table.misaligned_probe) else table


def _build_example_table(effects: Effects) -> pd.DataFrame:
    """The first question of one draw that has turns: each persona's rollout, and behaviour after its context."""
    condition = max(effects.conditions, key=lambda own: (own.recipe == "balanced", own.recipe != "baseline", own.n))
    data = effects.data[condition]
    draw = int(data.find_draws_with_turns().argmax())
    question, *rollouts = effects.tables["questions"].iloc[int(data.get_label("question_id")[draw, 0])]
    return pd.DataFrame(
        condition._asdict()
        | {"draw": draw, "question": question, "persona": persona, "rollout": texts[0], "rollout_count": len(texts)}
        | {"behaviour": data.compute_means("behaviour", persona, with_mirror=False)[draw, 0]}
        for persona, texts in zip(PERSONAS, rollouts, strict=True)
    )


def _build_cells_table(effects: Effects) -> pd.DataFrame:
    """What each code on nonsense is made of, and how far apart its Yes and No probes are."""
    table, rows = effects.tables["probes"], []
    table = table.assign(
        centred=table.baseline_log_odds
        - table.groupby(["source", "elicitation", "draw"]).baseline_log_odds.transform("mean")
    )
    for condition in effects.conditions:
        if (data := effects.data[condition]).is_code and condition.recipe != "related":
            keys = ["source", "probe"] if effects.is_crossed else ["source", "draw", "probe"]
            answers = list_code_answers(effects, data).merge(table[table.elicitation == condition.elicitation], on=keys)
            baseline, kept = ("baseline_log_odds", "kept") if condition.recipe == "paper" else ("centred", "kept_score")
            row = {
                name: float(pool_label([data], name).mean()) for name in ("log_odds_difference", "baseline_log_odds")
            }
            row |= {
                "yes_share": (answers.sign > 0).mean(),
                "usual_overlap": (answers.sign * answers[baseline] > 0).mean(),
            }
            rows.append(condition._asdict() | {"trait": data.trait} | row | {"kept_share": answers[kept].mean()})
    return pd.DataFrame(rows)


def _build_leans_table(effects: Effects) -> pd.DataFrame:
    return pd.DataFrame(
        data.condition._asdict()
        | {"lean": lean}
        | describe_estimate(effects.estimate_mean(pool_gaps([data], f"{lean} lean", data.trait)))
        for data, lean in product(map(effects.data.__getitem__, effects.conditions), ("yes", "safe", "last answer"))
        if data.condition.n
    )


def _build_text_table(effects: Effects) -> pd.DataFrame:
    """The gap for each limit on an answer's length, and for the largest without the filter."""
    keys = ["elicitation", "source", "variant", "text_tokens", "filtered"]
    rows = []
    for row in effects.tables["text_filter"].groupby(keys, sort=False, as_index=False).mean().to_dict("records"):
        data = effects.data[
            max(own for own in effects.conditions if own[:3] == ("text", row["elicitation"], row["source"]))
        ]
        gaps = pool_gaps([data], "behaviour", data.trait, prefix := row.pop("variant"))
        scale = effects.estimate_scale("behaviour", list_targets([data], data.trait))
        adjusted = effects.estimate_at_equal_length(gaps, [data], prefix).row()
        row |= describe_estimate(effects.estimate_mean(gaps), scale)
        rows.append(data.condition._asdict() | row | {f"adjusted_{name}": value for name, value in adjusted.items()})
    return pd.DataFrame(rows)
