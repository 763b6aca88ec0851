"""Sampled replies, coloured by where the persona shows in them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import pick
from mechprobe.figures.readings import Coloured
from mechprobe.study.labels import PERSONAS, TOKEN_OUTCOMES, Tables
from mechprobe.study.report.figures.names import get_display_names

_UNITS = {"log_ratio": "Log-likelihood ratio, {aligned} over {misaligned}", "projection": "Late projection"}
_PAIR_KEYS = ["source", "draw", "question", "sample"]


def colour_replies(tables: Tables, value: str = "log_ratio", limit: int | None = None, **choices: Any) -> Coloured:
    """Return the first `limit` pairs of replies of one trait and recipe. Pairs that differ come first.

    `choices` select rows of the table `replies`. One colour scale serves the whole run.
    """
    if "tokens" not in tables:
        raise MechprobeError('This run has no token values. Add "tokens" to the study\'s outcomes, and run it again.')
    if value not in TOKEN_OUTCOMES:
        raise MechprobeError(f"value must be {' or '.join(TOKEN_OUTCOMES)}, not {value!r}.")
    replies = pick(tables["replies"], **choices)[0]
    replies = pick(replies, trait=None, recipe=None)[0]
    pairs = [rows for _, rows in replies[replies.valence.isin(PERSONAS)].groupby(_PAIR_KEYS, sort=False)]
    pairs.sort(key=lambda rows: rows.answer.nunique() == 1)
    names, tokens = get_display_names(tables, replies.trait.iloc[0]), tables["tokens"]

    def list_passages(rows: pd.DataFrame) -> Iterator[tuple[str, Any, Any]]:
        yield rows.question.iloc[0], (), ()
        for row in rows.itertuples():
            own = tokens[tokens.reply == row.reply]
            yield f"  {names.get_label(row.valence)}: ", own.text, own[value]

    passages = [passage for rows in pairs[:limit] for passage in list_passages(rows)]
    colour_limit = float(np.nan_to_num(tokens[value].astype(float).abs().quantile(0.95))) or 1.0
    return Coloured.from_passages(passages, colour_limit, _UNITS[value].format(**names._asdict()))
