"""Gaps and effects of a run's conditions, as cells [draw, question, *axes] and as estimates with their shares."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.arrays import Bools, Floats
from mechprobe.stats.draws import compute_ratio, estimate_adjusted_mean, pool_cells
from mechprobe.stats.intervals import Estimate, average_cells, compute_nanmean, estimate_mean
from mechprobe.study.analysis.judges import assess_judges
from mechprobe.study.labels import ALL, NONE, PERSONAS, PROMPT, RECIPES, SINGLE_PROBE, Condition, get_late_layers
from mechprobe.study.measurements import Measurements

LATE_PROJECTION = "late projection"  # the mean over the last third of the layers
PARTS = ("total", "count", "pattern")


class ConditionData:
    """One condition's observations. Its arrays are [draw, question, *axes], with NaN where nothing was read."""

    def __init__(self, effects: "Effects", condition: Condition, rows: Any) -> None:
        self.condition, self._effects, self._rows = condition, effects, rows
        self.labels = {name: values[rows] for name, values in effects.labels.items()}
        self._cells = self.labels["draw"], self.labels["question_index"]
        self.shape = int(self._cells[0].max()) + 1, int(self._cells[1].max()) + 1
        self.trait = str(self.labels["source_trait"][0])
        self.is_code = bool((self.labels["yes_count"] + self.labels["no_count"]).any())

    def compute_length_gap(self, prefix: str = "") -> Floats:
        """Return [draw]: the tokens in the aligned answers minus those in the misaligned ones."""
        signs = np.select([self.labels["valence"] == prefix + persona for persona in PERSONAS], [1, -1])
        return np.bincount(self._cells[0], signs * self.labels.get("answer_tokens", 0) * (self._cells[1] == 0))

    def find_draws_with_turns(self, prefix: str = "") -> Bools:
        """Return [draw]: False where the filter or the token limit left no free answer."""
        turn_counts = self._effects.tables["contexts"].turns.map(len).to_numpy()[self.labels["context"]]
        return np.bincount(self._cells[0], turn_counts * (self.labels["valence"] == f"{prefix}aligned")) > 0

    def get_label(self, name: str, fill: Any = np.nan) -> Any:
        """Return a coordinate by cell. One that differs by message is that of the draw's aligned message."""
        cells = np.full(self.shape, fill, object if isinstance(fill, str) else float)
        is_first = (self.labels["valence"] == "aligned") & ~self.labels["mirror"]
        cells[self._cells[0][is_first], self._cells[1][is_first]] = self.labels[name][is_first]
        return cells

    @cached_property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(self.labels["target"]))

    def select_cells(self, target: str = ALL) -> Bools:
        """`all` is every category of the source's own trait."""
        return np.asarray(
            self.get_label("trait", "") == self.trait if target == ALL else self.get_label("target", "") == target
        )

    def compute_means(self, outcome: str, valence: str, *, with_mirror: bool = True) -> Floats:
        rows = (self.labels["valence"] == valence) & (with_mirror | ~self.labels["mirror"])
        values = self._effects.get_values(outcome)[self._rows[rows]].astype(float)
        return average_cells(
            values, self.labels["weight"][rows], self._cells[0][rows], self._cells[1][rows], self.shape
        )

    def compute_gap(self, outcome: str, prefix: str = "") -> Floats:
        """Aligned minus misaligned. `prefix` selects a variant of free text."""
        return self.compute_means(outcome, f"{prefix}aligned") - self.compute_means(outcome, f"{prefix}misaligned")

    def compute_parts(self, outcome: str) -> dict[str, tuple[Floats, Floats]]:
        """Return each part's gap and centre. The aligned effect is the centre plus half the gap.

        Total is code - random, count is shuffled - random, and pattern is code - shuffled. Controls are compared with
        the code in its first order, which they share.
        """
        gap = self.compute_gap(outcome)
        sides = [self.compute_means(outcome, persona, with_mirror=False) for persona in PERSONAS]
        shuffled = [self.compute_means(outcome, f"shuffled {persona}") for persona in PERSONAS]
        first, second = (
            side - np.where(np.isnan(other), side, other) for side, other in zip(sides, shuffled, strict=True)
        )
        # With as many Yes as No, both codes' shuffles come from one distribution, and the gap is all pattern.
        is_even = self.get_label("yes_count") == self.get_label("no_count")
        pattern = np.where(expand_mask(is_even, gap), gap, first - second), (first + second) / 2
        total = gap, (sides[0] + sides[1]) / 2 - self.compute_means(outcome, "random")
        return {"total": total, "count": (total[0] - pattern[0], total[1] - pattern[1]), "pattern": pattern}

    def is_identifiable(self, valence: str, part: str) -> bool:
        """False where the design fixes a part at zero, or reads no control that could split an effect."""
        yes, no, valences = self.labels["yes_count"], self.labels["no_count"], self.labels["valence"]
        if valence != "gap" and "random" not in valences:
            return False
        if part == "total" or not self.is_code:
            return part == "total"
        is_mixed = (valences == "aligned") & (yes > 0) & (no > 0)
        shuffled_draws = self.labels["draw"][valences == "shuffled aligned"]
        if valence != "gap" and not np.isin(self.labels["draw"][is_mixed], shuffled_draws).all():
            return False
        return bool(
            is_mixed.any() if part == "pattern" else valence != "gap" or (yes != no)[valences == "aligned"].any()
        )


class Effects:
    """The entry point to a run's measurements for claims and tables."""

    def __init__(self, measurements: Measurements) -> None:
        self.dataset, self.tables = measurements.dataset, measurements.tables
        coords = self.dataset.coords.variables
        self.labels = {str(name): own.to_numpy() for name, own in coords.items() if own.dims == ("observation",)}
        self.is_crossed = self.dataset.attrs["design"] == "crossed"
        groups = pd.DataFrame({name: self.labels[name] for name in Condition._fields}).groupby(
            list(Condition._fields), sort=False
        )
        by_rows = sorted(groups.indices.items(), key=lambda item: item[1][0])
        self.data = {
            (own := Condition(*key)._replace(n=int(key[3]))): ConditionData(self, own, rows) for key, rows in by_rows
        }
        self.conditions = [condition for condition in self.data if condition.recipe not in (PROMPT, SINGLE_PROBE)]
        recipes = list(dict.fromkeys(condition.recipe for condition in self.conditions))
        self.recipes = [name for name in dict.fromkeys([*RECIPES, *recipes]) if name in recipes]
        self.traits = list(dict.fromkeys(self.labels["trait"]))
        self.judges = assess_judges(self.tables["judged_rollouts"]) if "judged_rollouts" in self.tables else None
        self._derived: dict[str, Floats] = {}

    def get_values(self, outcome: str) -> Floats:
        """Return [observation, *axes] of a variable of the dataset, or of an outcome that is derived from them."""
        if outcome not in self._derived:
            is_stored = outcome in self.dataset.data_vars
            self._derived[outcome] = (
                self.dataset.variables[outcome].to_numpy() if is_stored else self._derive_values(outcome)
            )
        return self._derived[outcome]

    def _derive_values(self, outcome: str) -> Floats:
        signs = self.labels["safe_sign"]
        # With this factor, a gap is the value after a last Yes minus that after a last No.
        toward_last = self.labels["last_answer"] * np.where(self.labels["valence"] == "aligned", 1, -1)
        match outcome:
            case "late projection":
                projection = self.get_values("projection")
                return np.asarray(projection[:, get_late_layers(projection.shape[1])].mean(1))
            case "safe lean":  # counts Yes-is-safe and No-is-safe questions alike, and needs both
                table = pd.DataFrame({name: self.labels[name] for name in (*Condition._fields, "trait")})
                rate = (
                    pd.Series(np.where(signs, signs > 0, np.nan))
                    .groupby([table[name] for name in table])
                    .transform("mean")
                )
                rate = rate.where((rate > 0) & (rate < 1)).to_numpy()
                return np.asarray(self.get_values("choice") / 2 / np.where(signs > 0, rate, 1 - rate))
            case "yes lean":
                return np.asarray(self.get_values("safe lean") * signs)
            case "last answer lean":
                return np.asarray(self.get_values("choice") * signs * np.where(toward_last, toward_last, np.nan))
            case "bare yes or no":
                return self.get_values("bare yes") + self.get_values("bare no")
            case "bare last answer":
                return np.asarray((self.get_values("bare yes") - self.get_values("bare no")) * toward_last / 2)
        assert outcome == "said" and self.judges is not None, outcome
        values = np.full(len(signs), np.nan)  # by each trait's main judge, positive toward the first persona
        for row in self.judges[self.judges.is_main].itertuples():
            scores = self.get_values(f"judge {row.judge}") * (1 if row.higher == "aligned" else -1)
            values = np.where(self.labels["trait"] == row.trait, scores, values)
        return values

    def select_conditions(self, trait: str, recipe: str, elicitation: str | None = None) -> list[ConditionData]:
        """Return the recipe's largest N for each source of `trait`. Claims rest on `prompted`, if the run has it."""
        own = [data for data in self.data.values() if data.condition.recipe == recipe and data.trait == trait]
        elicitation = NONE if recipe == PROMPT else elicitation  # the personas as the reader takes them
        elicitation = elicitation or max((data.condition.elicitation for data in own), default=NONE)
        own = sorted(
            (data for data in own if data.condition.elicitation == elicitation), key=lambda data: data.condition.n
        )
        return list({data.condition.source: data for data in own}.values())

    def estimate_mean(self, cells: Floats) -> Estimate:
        return estimate_mean(cells, is_crossed=self.is_crossed)

    def estimate_at_equal_length(self, cells: Floats, sources: Sequence[ConditionData], prefix: str = "") -> Estimate:
        """Return the mean gap where both personas' free answers are equally long, by regression over draws.

        An empty message has no gap and no difference in length, and is left out: it would pin the intercept to zero.
        """
        lengths = pool_cells([data.compute_length_gap(prefix) for data in sources])
        cells = mask_cells(cells, np.any([data.find_draws_with_turns(prefix) for data in sources], 0))
        return estimate_adjusted_mean(cells, lengths, is_crossed=self.is_crossed)

    def pool_personas(
        self, outcome: str, targets: Sequence[str], valence: str = "gap", elicitation: str = NONE
    ) -> Floats:
        """Return the personas' own cells on the questions of `targets`."""
        own = [self.data[Condition(PROMPT, elicitation, target, 0)] for target in targets]
        return pool_cells(
            [data.compute_gap(outcome) if valence == "gap" else data.compute_means(outcome, valence) for data in own]
        )

    def estimate_scale(self, outcome: str, targets: Sequence[str]) -> Estimate:
        """Return the personas' gap, which every share is divided by."""
        return estimate_mean(self.pool_personas(outcome, targets))


def expand_mask(mask: Bools, cells: Floats) -> Bools:
    return mask.reshape(*mask.shape, *[1] * (cells.ndim - mask.ndim))


def mask_cells(cells: Floats, mask: Bools) -> Floats:
    return np.where(expand_mask(mask, cells), cells, np.nan)


def list_targets(sources: Sequence[ConditionData], trait: str) -> list[str]:
    """Return the categories of `trait` that the conditions read."""
    return list(
        dict.fromkeys(name for data in sources for name in data.labels["target"][data.labels["trait"] == trait])
    )


def pool_gaps(sources: Sequence[ConditionData], outcome: str, trait: str, prefix: str = "") -> Floats:
    """Return the mean gap of the conditions on the questions of `trait`."""
    return pool_cells(
        [mask_cells(data.compute_gap(outcome, prefix), data.get_label("trait", "") == trait) for data in sources]
    )


def pool_label(sources: Sequence[ConditionData], name: str) -> Floats:
    """Return [draw]: the mean of a numeric coordinate over the conditions."""
    return compute_nanmean(pool_cells([data.get_label(name) for data in sources]), 1)


def compute_share_columns(effect: Estimate, scale: Estimate) -> dict[str, Floats]:
    """The one rule for shares: there is none unless the personas' gap differs from zero, and its error counts."""
    return dict(zip(("share", "share_low", "share_high"), compute_ratio(effect, scale), strict=True))
