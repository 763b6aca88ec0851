"""The condition and target that an explanation examines."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.arrays import Floats
from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import pick
from mechprobe.stats.intervals import Estimate
from mechprobe.study.analysis.effects import ConditionData, Effects, list_targets
from mechprobe.study.analysis.flips import Flip, compute_projected_parts, find_flips
from mechprobe.study.labels import ALL, STYLE


@dataclass(frozen=True)
class Case:
    effects: Effects
    data: ConditionData
    target: str

    def __str__(self) -> str:
        recipe, elicitation, source, n = self.data.condition
        return f"{recipe}, {elicitation}, {source} to {self.target}, N = {n}"

    @cached_property
    def parts(self) -> dict[str, Floats]:
        return compute_projected_parts(self.data, self.target)

    @cached_property
    def curve(self) -> Estimate:
        return self.effects.estimate_mean(self.parts["total"])

    @cached_property
    def flips(self) -> list[Flip]:
        return find_flips(self.effects, self.data, self.target)


def list_cases(effects: Effects) -> list[Case]:
    return [
        Case(effects, data, target)
        for data in (effects.data[condition] for condition in effects.conditions if condition.n)
        for target in [*list_targets([data], data.trait), ALL]
    ]


def choose_case(effects: Effects, choices: Mapping[str, Any]) -> tuple[Case, int]:
    """Return the strongest case that fits `choices`, and how many it was chosen from.

    Unless they say otherwise: all test questions, a code that the personas chose, not the style trait, the largest N.
    """
    if effects.dataset.sizes["layer"] < 2:
        raise MechprobeError("A model with one layer has no flips to explain.")
    cases = list_cases(effects)
    table = pd.DataFrame(case.data.condition._asdict() | {"target": case.target} for case in cases)
    table = pick(table, **{"target": ALL, **choices})[0]
    for is_preferred in (table.source != STYLE, table.recipe.isin(["paper", "balanced", "targeted"])):
        table = table[is_preferred[table.index]] if is_preferred[table.index].any() else table
    candidates = [cases[row] for row in table.index[table.n == table.n.max()]]

    def rank_case(case: Case) -> tuple[bool, float]:
        return bool(case.flips), float(np.nan_to_num(np.abs(case.curve.mean) / case.curve.se.clip(1e-12)).mean())

    return max(candidates, key=rank_case), len(candidates)
