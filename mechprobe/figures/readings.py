"""Figures of what a read found: by layer, by turn and by token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from itertools import cycle
from typing import Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.errors import MechprobeError
from mechprobe.figures import draw

_ESTIMATE = ["effect", "ci_low", "ci_high"]
_MOST_CURVES, _MOST_LABELS = 12, 80


def curves(summary: pd.DataFrame, *, unit: str = "") -> Figure:
    """Means with their intervals, from `Results.summary`. A second axis gives one curve for each of its values."""
    axes = [column for column in summary if column not in _ESTIMATE]
    axes = [axis for axis in axes if summary[axis].nunique() > 1] or axes[:1]
    if len(axes) > 2:
        raise MechprobeError(f"A figure has room for two of {', '.join(axes)}. Fix the others, as in {axes[0]}=0.")
    figure = draw.canvas("")
    x = next((axis for axis in ("turn", "pos", "layer") if axis in axes), None)
    if x is None:
        labels = [", ".join(map(draw.plain, row)) or "mean" for row in summary[axes].to_numpy().tolist()]
        draw.whiskers(figure, summary, labels, unit, draw.INK)
        return figure.update_xaxes(title_text=", ".join(axes), type="category").update_yaxes(
            title_text=draw.plain(unit)
        )
    others = [axis for axis in axes if axis != x]
    groups = list(summary.groupby(others[0], sort=False)) if others else [(unit, summary)]
    if others == ["layer"] or len(groups) > _MOST_CURVES:  # too many to tell apart as lines
        draw.heat(figure, summary, x, others[0], "effect")
        return draw.diverge(figure.update_xaxes(title_text=x).update_yaxes(title_text=others[0]), summary.effect, unit)
    for (name, rows), colour in zip(groups, cycle(draw.CYCLE), strict=False):
        draw.curve(figure, rows, x, repr(name) if others == ["token"] else str(name), colour)
    return figure.update_xaxes(title_text=x, tickformat="d").update_yaxes(title_text=draw.plain(unit))


def tokens(table: pd.DataFrame, *, unit: str = "") -> Figure:
    """Tokens against layers, from one prompt's rows of `Results.to_frame`."""
    _require_only(table, "layer")
    labelled = table.assign(
        label=table["index"].astype(str) + " " + table.text.map(repr), layer=table.get("layer", "output")
    )
    figure = draw.canvas("", height=520 if "layer" in table else 260)
    draw.heat(figure, labelled, "label", "layer", "value")
    figure.update_xaxes(
        tickangle=-60, title_text="token", dtick=1 if labelled.label.nunique() <= _MOST_LABELS else None
    ).update_yaxes(title_text="layer" if "layer" in table else "")
    return draw.diverge(figure, _past_the_first(table), unit)


def top_tokens(table: pd.DataFrame, *, unit: str = "") -> Figure:
    """The tokens of each rank at each layer, from one prompt's rows of `TopTokens.to_frame`."""
    figure = draw.canvas("", height=140 + 20 * table.layer.nunique())
    draw.heat(figure, table.assign(text=table.text.map(repr).map(draw.plain)), "rank", "layer", "value", text="text")
    figure.update_xaxes(title_text="rank").update_yaxes(title_text="layer", dtick=1)
    return draw.diverge(figure, table.value, unit)


@dataclass(frozen=True)
class Coloured:
    """Text with a colour behind each token. A notebook shows it; `html` is the same for a page of your own."""

    html: str = field(repr=False)

    @classmethod
    def of(cls, table: pd.DataFrame, *, unit: str = "") -> Self:
        _require_only(table)
        colour_limit = float(_past_the_first(table).abs().max()) or 1.0
        return cls.from_passages([("", table.text, table.value)], colour_limit, unit)

    @classmethod
    def from_passages(
        cls, passages: Iterable[tuple[str, Iterable[str], Iterable[float]]], colour_limit: float, unit: str
    ) -> Self:
        """Each passage is an uncoloured prefix, tokens and their values. ±`colour_limit` gets the full colour."""
        lines = []
        for prefix, texts, values in passages:
            marks = [f"<b>{escape(prefix)}</b>"] if prefix else []
            for text, value in zip(texts, values, strict=True):
                strength = 0.6 * min(1, np.nan_to_num(abs(value) / colour_limit))
                style = f"background: {draw.tint(draw.BLUE if value > 0 else draw.ORANGE, strength)}"
                marks.append(f'<span title="{value:.3g}" style="{style}">{escape(text)}</span>')
            lines.append("".join(marks))
        key = f"{escape(unit)}: blue is positive and orange negative, and the full colour is ±{colour_limit:.3g}"
        return cls(f'<pre style="white-space: pre-wrap">{"\n".join(lines)}</pre><small>{key}</small>')

    def _repr_html_(self) -> str:
        return self.html


def _past_the_first(table: pd.DataFrame) -> pd.Series:
    """The first token's norm is so large that a scale which held it would show nothing else."""
    return table.value[(table["index"] > 0) | (table["index"].max() == 0)]


def _require_only(table: pd.DataFrame, *allowed: str) -> None:
    if others := [column for column in table if column not in ("pos", "index", "text", "value", *allowed)]:
        raise MechprobeError(f"Fix the axis {others[0]!r} by keyword, as in {others[0]}={table[others[0]].iloc[0]!r}.")
