"""The figure of `mp.explain_flips`."""

from collections.abc import Mapping
from itertools import cycle

import pandas as pd
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from mechprobe.figures import draw

_SHOWN_COMPONENTS = 6
_MAX_PANELS = 4


def draw_sign_flips(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """The table `gaps` with the zero crossings in `flips`, and the largest `contributions` beside the last flips."""
    gaps, by_layer = tables["gaps"], dict(list(tables["contributions"].groupby("explained_layer"))[-_MAX_PANELS:])
    column_count = max(1, len(by_layer))
    figure = make_subplots(
        rows=1 + bool(by_layer),
        cols=column_count,
        specs=[[{"colspan": column_count}, *[None] * (column_count - 1)], *[[{}] * column_count] * bool(by_layer)],
        subplot_titles=["", *(f"at layer {layer}" for layer in by_layer)],
        horizontal_spacing=0.12,
        vertical_spacing=0.17,
    )
    draw.apply_style(figure, "Where the gap changes sign, and what writes each sign", 400 + 300 * bool(by_layer))
    top = {"row": 1, "col": 1}
    draw.shade(
        figure, gaps.layer, gaps.effect - gaps.band, gaps.effect + gaps.band, draw.INK, "simultaneous band", **top
    )
    draw.line(figure, gaps.layer, gaps.effect, "gap", draw.INK, intervals=gaps, row=1, col=1)
    crossings = gaps.iloc[tables["flips"].zero_crossing_layer.astype(int)]
    style = {"marker_symbol": "diamond", "marker_size": 12, "text": "cause: " + tables["flips"].cause.astype(str)}
    draw.dots(figure, crossings.layer, crossings.effect, "zero crossing", draw.PINK, **style, **top)
    draw.frame(figure, gaps.effect, gaps.band, **top)
    figure.update_xaxes(title_text="layer", **top).update_yaxes(title_text="gap (fitted means at ±1)", **top)
    spans = [span for span in tables["contributions"].source_span.unique() if span]
    colours = dict(zip(spans, cycle((draw.BLUE, draw.ORANGE, draw.GREEN, draw.SKY, draw.AMBER)), strict=False))
    for col, rows in enumerate(by_layer.values(), start=1):
        largest = rows.groupby("name").value.sum().abs().nlargest(_SHOWN_COMPONENTS).index[::-1].tolist()
        for span, own in rows[rows.name.isin(largest)].groupby("source_span"):
            entry = draw.get_legend_entry(figure, f"from {span}" if span else "not from a span")
            colour = colours.get(span, draw.GREY)
            figure.add_bar(
                x=list(own.value), y=list(own.name), orientation="h", marker_color=colour, **entry, row=2, col=col
            )
        figure.update_yaxes(categoryorder="array", categoryarray=largest, row=2, col=col)
        figure.update_xaxes(title_text="contribution to the gap", zeroline=True, row=2, col=col)
    return figure.update_layout(barmode="relative", margin_b=110)
