"""One condition's chats and values, so that a researcher can read or patch it by hand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mechprobe.figures.draw import pick
from mechprobe.stats.intervals import Group
from mechprobe.study.contexts.chats import Chat, ScoredQuestion, build_chat
from mechprobe.study.labels import ALL, PERSONAS, PROMPT, SINGLE_PROBE, Condition
from mechprobe.study.measurements import Measurements

if TYPE_CHECKING:
    from mechprobe.toolkit.readouts.log_probs import LogProb


class GroupedChat(list[dict[str, str]]):
    """A chat that knows its draw, so that summaries of reads and sweeps give the run's own interval."""

    def __init__(self, chat: Chat, group: Group) -> None:
        super().__init__(chat)
        self.group = group


class Contexts(list[GroupedChat]):
    """Chats, in the order of `run.values`.

    Attributes:
        metric: The behavioural metric on these chats.
        weights: The sum of these times a readout's values is their mean in the tables.
        groups: For `mp.summarise(values, groups=...)`.
    """

    def __init__(self, chats: Iterable[GroupedChat], metric: LogProb) -> None:
        super().__init__(chats)
        self.metric, self.groups = metric, [chat.group for chat in self]
        self.weights = np.array([group.weight for group in self.groups])

    def __repr__(self) -> str:
        return f"Contexts({len(self)} chats in {len({group.draw for group in self.groups})} independent groups)"


def select_observations(measurements: Measurements, target: str = ALL, **choices: Any) -> pd.DataFrame:
    """Return one condition's coordinates, indexed by observation. A choice left out is the first, or the largest N."""
    labels = measurements.dataset.behaviour.to_dataframe()
    listed = labels[~labels.recipe.isin([PROMPT, SINGLE_PROBE])]
    rows = pick(labels if choices.get("recipe") else listed, **dict.fromkeys(Condition._fields) | choices)[0]
    rows = rows[rows.trait == rows.source_trait] if target == ALL else pick(rows, target=target)[0]
    return rows.assign(weight=rows.weight / rows.groupby("valence").weight.transform("sum"))


def select_values(measurements: Measurements, outcome: str, **choices: Any) -> pd.DataFrame:
    pick(pd.DataFrame({"outcome": list(measurements.dataset.data_vars)}), outcome=outcome)
    rows = select_observations(measurements, **choices)
    values = measurements.dataset[outcome].reset_coords(drop=True)[rows.index.to_numpy()]
    table = values.to_dataframe("value").astype(float).reset_index().join(rows.reset_index(drop=True), "observation")
    return table[["draw", "mirror", "target", "question", "valence", *values.dims[1:], "weight", "value"]]


def select_contexts(measurements: Measurements, valence: str, **choices: Any) -> Contexts:
    """`valence` may also be what the source's trait calls a persona."""
    from mechprobe.study.outcomes.readouts import build_behaviour_readout

    rows, tables, attrs = select_observations(measurements, **choices), measurements.tables, measurements.dataset.attrs
    names = tables["names"].set_index("trait").loc[rows.source_trait.iloc[0]]
    rows = pick(rows, valence={names[f"{persona}_name"]: persona for persona in PERSONAS}.get(valence, valence))[0]
    is_crossed = attrs["design"] == "crossed" and rows.recipe.iloc[0] != PROMPT
    draws = rows.draw % attrs["group_count"] if "group_count" in attrs else rows.draw
    contexts = tables["contexts"].iloc[rows.context]
    chats = [
        GroupedChat(
            build_chat(system if isinstance(system, str) else None, [*turns, row.question]),
            Group(draw, row.question_index, row.weight, is_crossed),
        )
        for row, draw, system, turns in zip(rows.itertuples(), draws, contexts.system, contexts.turns, strict=True)
    ]
    return Contexts(
        chats,
        build_behaviour_readout(
            [ScoredQuestion(*row) for row in tables["questions"].iloc[rows.question_id].to_numpy()]
        ),
    )


def group_rollouts(rollouts: pd.DataFrame, split: str) -> dict[tuple[str, str], ScoredQuestion]:
    """Return each question of `split` with all of its rollouts, by category and question."""
    groups = pick(rollouts, split=split)[0].groupby(["category", "question"], sort=False)
    return {
        key: ScoredQuestion(key[1], *(tuple(rows.rollout[rows.persona == side]) for side in PERSONAS))
        for key, rows in groups
    }
