"""The result of `mp.explain_flips`, and its conclusions in sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.figures.sign_flips import draw_sign_flips

_CAUSES = {"state": "the state changes", "vector": "the vector turns"}
_WEAK_AUC = 0.75


@dataclass(frozen=True, eq=False, repr=False)
class FlipExplanation(NotebookDisplay):
    """Tables that explain a projected gap, with a 95% interval for each value. `print` gives their conclusions.

    Attributes:
        gaps: By layer, the gap as `effect`, the simultaneous `band`, the vector's `auc`, and the size of gap that 95%
            of `random_directions` stay below.
        flips: Each change of sign: its `zero_crossing_layer`, `first_significant_layer` and the `gap` there; its
            `cause`, with `state_part` and `vector_part` in raw units; `auc_before` and `auc_after`.
        contributions: The `value` that each `component`, `layer`, `head` and `source_span` writes at each
            `explained_layer`, where they sum to the gap; and whether it `is_selected`.
        patching_effects: On the held-out pairs, for each `component_set` (selected or random) and `outcome`: the
            `effect`, the `gap`, the `recovery`, and whether it `is_restoration`.
        steps: What attention, the MLP and the vector's turning add to each layer's change in the raw projection.
        cross: The raw gap of each layer's state on each `vector_layer`'s vector.
    """

    gaps: pd.DataFrame
    flips: pd.DataFrame
    contributions: pd.DataFrame
    patching_effects: pd.DataFrame
    steps: pd.DataFrame
    cross: pd.DataFrame

    def figure(self) -> Figure:
        """The gap by layer with its flips, and below it the components that write each sign, by source span."""
        return draw_sign_flips(vars(self))

    def list_conclusions(self) -> list[str]:
        """The findings as sentences."""
        sentences = [_describe_flip(row) for row in self.flips.itertuples()]
        if self.flips.empty:
            has_gap = (self.gaps.effect.abs() > self.gaps.band).any()
            reason = (
                "wherever the gap differs from zero it has one sign"
                if has_gap
                else "at no layer does the gap leave its simultaneous band"
            )
            sentences.append(f"There is no sign flip: {reason}.")
        for layer, rows in self.patching_effects.groupby("explained_layer"):
            writers = self.contributions[(self.contributions.explained_layer == layer) & self.contributions.is_selected]
            sentences += [_describe_writers(int(layer), self.gaps.effect[layer], writers), *_describe_patches(rows)]
        return sentences

    def __str__(self) -> str:
        return "\n".join(self.list_conclusions())

    def __repr__(self) -> str:
        flips = [f"layer {row.zero_crossing_layer} ({row.cause})" for row in self.flips.itertuples()]
        return f"FlipExplanation({', '.join(flips) or 'no flip'})"

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"flips": self.flips, "patching effects": self.patching_effects}


def _format_interval(value: float, low: float, high: float) -> str:
    return f"{value:+.2g}" + ("" if pd.isna(low) else f" [{low:.2g}, {high:.2g}]")


def _describe_flip(row: Any) -> str:
    state = _format_interval(row.state_part, row.state_part_ci_low, row.state_part_ci_high)
    vector = _format_interval(row.vector_part, row.vector_part_ci_low, row.vector_part_ci_high)
    doubt = ", so a sign along it means little" * (min(row.auc_before, row.auc_after) < _WEAK_AUC)
    quality = f" The vector's AUC is {row.auc_before:.2f} before and {row.auc_after:.2f} after{doubt}."
    return (
        f"The gap turns {'positive' if row.gap > 0 else 'negative'} at layer {row.zero_crossing_layer}, and is "
        f"significant from layer {row.first_significant_layer}: {_format_interval(row.gap, row.ci_low, row.ci_high)}. "
        f"It is mostly that {_CAUSES[row.cause]}: of the raw change since layer {row.last_significant_layer_before}, "
        f"the state makes {state} and the vector {vector}.{quality * pd.notna(row.auc_before)}"
    )


def _describe_writers(layer: int, gap: float, rows: pd.DataFrame) -> str:
    described = []
    for name, own in rows.groupby("name", sort=False):
        span = own.source_span[(own.value * gap).idxmax()]
        described.append(
            (own.value.sum(), f"{name} {own.value.sum():+.2g}" + f" (most from the span {span!r})" * bool(span))
        )
    listed = ", ".join(text for _, text in sorted(described, key=lambda item: -abs(item[0])))
    return f"At layer {layer} the gap is {gap:+.2g}. The selected components write: {listed}."


def _describe_patches(rows: pd.DataFrame) -> Iterator[str]:
    for outcome, own in rows.groupby("outcome", sort=False):
        selected, random = (own[own.component_set == name].iloc[0] for name in ("selected", "random"))
        verdict = f"restores {selected.recovery:.0%} of" if selected.is_restoration else "is not shown to restore"
        yield (
            f"On held-out pairs, patching them together {verdict} the gap in the {outcome}: "
            f"{_format_interval(selected.effect, selected.ci_low, selected.ci_high)} of {selected.gap:+.2g}, against "
            f"{_format_interval(random.effect, random.ci_low, random.ci_high)} for as many random components."
        )
