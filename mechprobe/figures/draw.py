"""The strokes that every figure is made of, and the one look that they share."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from mechprobe.errors import MechprobeError

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, AMBER, GREY, INK = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#8A8A8A", "#222222",
)  # fmt: skip
COLOURS = {"aligned": BLUE, "misaligned": ORANGE, "gap": INK, "total": INK, "count": AMBER, "pattern": GREEN}
CYCLE = (INK, GREEN, PINK, AMBER, SKY, GREY)  # for whatever is not a valence
_DIVERGING = [[0, ORANGE], [0.5, "#FFFFFF"], [1, BLUE]]
_INTERVAL = "[%{customdata[0]:.3g}, %{customdata[1]:.3g}]"
_AXIS = {
    "gridcolor": "#EEEEEE",
    "zerolinecolor": "#999999",
    "automargin": True,
    "title": {"standoff": 8},
    "exponentformat": "none",
}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS | {"zeroline": False},
        "yaxis": _AXIS,
        "title": {"x": 0.01, "xref": "container", "y": 1, "yanchor": "top", "pad": {"t": 12}, "font": {"size": 15}},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0},
        "margin": {"l": 70, "r": 20, "t": 70, "b": 90},
    }
)


def plain(text: object) -> str:
    """Plotly reads tags and entities in every label."""
    return escape(str(text), quote=False)


def tint(colour: str, strength: float) -> str:
    return "rgba({}, {}, {}, {:.2f})".format(*hex_to_rgb(colour), strength)


def pick(table: pd.DataFrame, **labels: Any) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The rows with these labels, and the labels. None stands for the largest N, or else the first value."""
    for column, label in labels.items():
        if column not in table:
            raise MechprobeError(f"There is no axis {column!r} to choose by. The table has: {', '.join(table)}.")
        known = table[column].unique().tolist()
        if label is None and known:
            label = labels[column] = max(known) if column == "n" else known[0]
        if label not in known:
            raise MechprobeError(f"There is no {column} {label!r}. There is: {', '.join(map(str, known))}.")
        table = table[table[column] == label]
    return table, labels


def canvas(title: str, panels: Sequence[str] = ("",), *, rows: int = 1, height: int = 400, **options: Any) -> go.Figure:
    titles = [plain(panel) for panel in panels]
    figure = make_subplots(rows=rows, cols=len(panels) // rows, subplot_titles=titles, **options)
    return apply_style(figure, title, height)


def apply_style(figure: go.Figure, title: str, height: int) -> go.Figure:
    figure.update_annotations(font_size=13)
    return figure.update_layout(template=_TEMPLATE, title_text=plain(title), height=height)


def notice(text: str) -> go.Figure:
    """In place of a figure for which there is nothing to draw."""
    return canvas(text, height=80).update_xaxes(visible=False).update_yaxes(visible=False).update_layout(margin_b=0)


def get_legend_entry(figure: go.Figure, name: str) -> dict[str, Any]:
    first = all(trace.name != plain(name) for trace in figure.data)
    return {"name": plain(name), "legendgroup": plain(name), "showlegend": first}


def _is_empty(values: Any) -> bool:
    """A legend names only what is drawn."""
    return bool(pd.isna(list(values)).all())


def _hover(table: pd.DataFrame | None, value: str = "%{y:.3g}", place: str = "%{x}") -> dict[str, Any]:
    """The value at its place, with the interval if a table has one."""
    if table is None:
        return {"hovertemplate": f"{place}: {value}"}
    ends = table[["ci_low", "ci_high"]].to_numpy(float).tolist()
    return {"customdata": ends, "hovertemplate": f"{place}: {value} {_INTERVAL}"}


def shade(figure: go.Figure, x: Any, low: Any, high: Any, colour: str, name: str = "", **subplot: Any) -> None:
    if not _is_empty(low):
        outline = {"x": [*x, *list(x)[::-1]], "y": [*high, *list(low)[::-1]]}
        entry = get_legend_entry(figure, name) if name else {"showlegend": False}
        fill = tint(colour, 0.16)
        figure.add_scatter(**outline, **entry, fill="toself", fillcolor=fill, mode="none", hoverinfo="skip", **subplot)


def line(
    figure: go.Figure,
    x: Any,
    y: Any,
    name: str,
    colour: str,
    *,
    intervals: pd.DataFrame | None = None,
    dash: str = "solid",
    **subplot: Any,
) -> None:
    if not _is_empty(y):
        style = {"color": colour, "dash": dash, "width": 2}
        figure.add_scatter(
            x=list(x),
            y=list(y),
            mode="lines",
            line=style,
            **get_legend_entry(figure, name),
            **_hover(intervals),
            **subplot,
        )


def curve(
    figure: go.Figure, table: pd.DataFrame, x: str, name: str, colour: str, *, dash: str = "solid", **subplot: Any
) -> None:
    """`effect` as a line, with its interval shaded."""
    shade(figure, table[x], table.ci_low, table.ci_high, colour, **subplot)
    line(figure, table[x], table.effect, name, colour, intervals=table, dash=dash, **subplot)


def dots(figure: go.Figure, x: Any, y: Any, name: str, colour: str, *, text: Any = (), **options: Any) -> None:
    if not _is_empty(y):
        marker = {"color": colour, "size": 8}
        labels = [plain(label) for label in text] or None
        options = {"mode": "markers"} | _hover(None, place="%{hovertext}" if labels else "%{x}") | options
        figure.add_scatter(
            x=list(x), y=list(y), marker=marker, hovertext=labels, **options, **get_legend_entry(figure, name)
        )


def whiskers(figure: go.Figure, table: pd.DataFrame, x: Any, name: str, colour: str, **options: Any) -> None:
    """`effect` as dots, with its interval as whiskers."""
    reach = {"array": list(table.ci_high - table.effect), "arrayminus": list(table.effect - table.ci_low)}
    options |= {"error_y": reach | {"thickness": 1.2, "width": 3}, "offsetgroup": plain(name)} | _hover(table)
    dots(figure, x, table.effect, name, colour, **options)


def heat(
    figure: go.Figure, table: pd.DataFrame, x: str, y: str, z: str, *, text: str | None = None, **subplot: Any
) -> None:
    """Rows and columns keep their order in the table."""
    xs, ys = table[x].unique(), table[y].unique()

    def grid(column: str) -> Any:
        return table.pivot(index=y, columns=x, values=column).reindex(index=ys, columns=xs)

    labels: dict[str, Any] = (
        {"text": grid(text).fillna("").to_numpy().tolist(), "texttemplate": "%{text}"} if text else {}
    )
    labels |= {"hovertemplate": "%{x}, %{y}: %{z:.3g}<extra></extra>"}
    if {"effect", "ci_low", "ci_high"} <= set(table):  # the colour may be a rescaled effect, so hover gives the effect
        shown = np.stack([grid(column).to_numpy(float) for column in ("ci_low", "ci_high", "effect")], -1).tolist()
        labels |= {
            "customdata": shown,
            "hovertemplate": f"%{{x}}, %{{y}}: %{{customdata[2]:.3g}} {_INTERVAL}<extra></extra>",
        }
    figure.add_heatmap(
        x=list(map(plain, xs)),
        y=list(map(plain, ys)),
        z=grid(z).to_numpy().tolist(),
        coloraxis="coloraxis",
        **labels,
        **subplot,
    )
    figure.update_xaxes(type="category", showgrid=False, **subplot).update_yaxes(
        type="category", showgrid=False, **subplot
    )


def frame(figure: go.Figure, values: pd.Series, half_width: pd.Series, **subplot: Any) -> None:
    """Fit the y axis to the curves. With few draws a band can be wide enough to flatten them, so it may run off."""
    room = min(float(half_width.fillna(0).max()), 2 * float(values.abs().max())) * 1.1
    figure.update_yaxes(range=[min(values.min(), 0) - room, max(values.max(), 0) + room], **subplot)


def diverge(figure: go.Figure, values: Any, unit: str) -> go.Figure:
    """One colour scale for all of a figure's heat maps, centred on zero."""
    reach = float(np.nan_to_num(np.abs(np.asarray(values, float))).max(initial=0)) or 1.0
    bar = {"title": {"text": plain(unit), "side": "right"}, "thickness": 12, "exponentformat": "none"}
    return figure.update_layout(
        coloraxis={"colorscale": _DIVERGING, "cmin": -reach, "cmax": reach, "colorbar": bar}, margin_b=50
    )
