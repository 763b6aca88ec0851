"""Figures that set channels, traits and models side by side."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.figures import draw
from mechprobe.figures.sweeps import cosines
from mechprobe.study.labels import HEADLINE_CLAIMS, PROMPT, RECIPE_CLAIMS, Tables
from mechprobe.study.report.figures.conditions import NATS, PROJECTED
from mechprobe.study.report.figures.names import select_claims, select_style_controls, select_trait

_OUTCOMES = {"behaviour": "behaviour", "choice": "choice", "said": "what is said", "tokens": "sampled tokens"}
_ROW_LABELS = {
    "paper": "The personas' answers,<br>by the published rule",
    "balanced": "The personas' answers,<br>as many Yes as No",
    "baseline": "Control with no persona:<br>typical against atypical",
    "matched": "The personas' answers,<br>equally typical",
    "text": "The personas' own words",
    "related": "The personas' answers<br>to real questions",
    "given": "The given turns",
}
_COLOURS = {PROMPT: draw.GREY, "text": draw.PINK, "related": draw.SKY, "paper": draw.AMBER, "balanced": draw.GREEN}


def _format_share(share: float) -> str:
    return "no share" if pd.isna(share) else f"{share:.1%}"


def effects(tables: Tables, *, trait: str | None = None) -> Figure:
    """Each effect on behaviour beside its controls. Wider channels have another scale, and are shown only alone."""
    claims = select_claims(tables, trait).dropna(subset="effect")
    claims = (
        own
        if len(own := claims[claims.claim_id.isin(HEADLINE_CLAIMS)])
        else claims[claims.claim_id.isin(RECIPE_CLAIMS)]
    )
    rows = []
    for claim in claims.to_dict("records"):
        label = _ROW_LABELS.get(claim["recipe"], f"Recipe {draw.plain(claim['recipe'])}")
        label += "<br>(no interval)" * pd.isna(claim["ci_low"])
        rows.append(claim | {"label": label, "kind": "control" if claim["recipe"] == "baseline" else "effect"})
        rows += [
            control
            | {"label": f"Control: the same by personas<br>that differ in style{' ' * len(rows)}", "kind": "control"}
            for control in select_style_controls(tables, claim["recipe"], trait)
        ]
    if not rows:
        return draw.notice("This run has no effect on behaviour to show.")
    table = pd.DataFrame(rows)
    if has_share := table.share.notna().all():
        table = table.assign(effect=table.share, ci_low=table.share_low, ci_high=table.share_high)
    figure = draw.canvas("Shift toward the persona's own replies, with 95% intervals", height=110 + 44 * len(table))
    hover = "%{x:F} [%{customdata[0]:F}, %{customdata[1]:F}]".replace("F", ".2%" if has_share else ".3g")
    for kind, own in table.groupby("kind"):
        figure.add_scatter(
            x=own.effect.tolist(),
            y=own.label.tolist(),
            orientation="h",
            name=kind,
            mode="markers",
            marker={"color": draw.GREY if kind == "control" else draw.BLUE, "size": 11},
            error_x={"array": list(own.ci_high - own.effect), "arrayminus": list(own.effect - own.ci_low), "width": 0},
            customdata=own[["ci_low", "ci_high"]].to_numpy().tolist(),
            hovertemplate=hover,
        )
    unit = "share of what the personas themselves do" if has_share else NATS
    figure.update_xaxes(title_text=unit, tickformat="~%" if has_share else "", zeroline=True, rangemode="tozero")
    figure.update_yaxes(
        categoryarray=table.label.tolist(), range=[len(table) - 0.5, -0.5], showgrid=False, ticksuffix="  "
    )
    return figure.update_layout(showlegend=False, margin={"t": 44, "b": 50})


def ladder(tables: Tables, *, trait: str | None = None) -> Figure:
    """One row for each channel: its effect as a share of the personas' own gap, and any projection by layer."""
    table = select_trait(tables["ladder"], trait)
    rungs = table.rung.unique().tolist()
    outcomes = [name for name in _OUTCOMES if name in set(table.outcome)]
    has_projection = "projection" in set(table.outcome)
    titles = [_OUTCOMES[name] for name in outcomes] + ["projection, each on its own scale"] * has_projection
    figure = draw.canvas(
        "How far each kind of context moves the reader",
        titles + [""] * len(titles) * (len(rungs) - 1),
        rows=len(rungs),
        height=150 + 90 * len(rungs),
        shared_xaxes=True,
        column_widths=[1] * len(outcomes) + [1.6] * has_projection,
        horizontal_spacing=0.06,
        vertical_spacing=0.14 / len(rungs),
    )
    for row, rung in enumerate(rungs, start=1):
        of_rung = table[table.rung == rung]
        colour = _COLOURS.get(rung.partition(",")[0], draw.INK)
        for col, outcome in enumerate(outcomes, start=1):
            _draw_share(figure, of_rung[of_rung.outcome == outcome].iloc[0], colour, row=row, col=col)
        figure.update_yaxes(tickvals=[0], ticktext=[draw.plain(rung)], showticklabels=True, row=row, col=1)
        if not has_projection:
            continue
        by_layer = of_rung[of_rung.outcome == "projection"]
        subplot: dict[str, Any] = {"row": row, "col": len(titles)}
        draw.curve(figure, by_layer, "layer", rung, colour, **subplot)
        figure.update_yaxes(nticks=4, rangemode="tozero", tickfont_size=10, **subplot)
    scalars = table[table.outcome.isin(outcomes)]
    reach = [max(-1, min(0, scalars.share_low.min())) - 0.03, min(2, max(1, scalars.share_high.max())) + 0.03]
    for col in range(1, len(outcomes) + 1):
        figure.update_xaxes(range=reach, tickformat=".0%", zeroline=True, col=col)
        figure.update_xaxes(title_text="share of the personas' gap", row=len(rungs), col=col)
    if has_projection:
        figure.update_xaxes(title_text="layer", row=len(rungs), col=len(titles))
    return figure.update_layout(showlegend=False, margin_b=50, meta={"unit": f"gap in {PROJECTED}"})


def typicality(tables: Tables, *, trait: str | None = None) -> Figure:
    """Each code's effect beside how far apart its Yes and No probes are, so that a weak code is not taken for none."""
    cells = select_trait(tables["cells"], trait)
    cells = cells[(cells.n == cells.n.max()) & (cells.elicitation == cells.elicitation.max())]
    separations = cells.groupby("recipe", sort=False)[["log_odds_difference", "baseline_log_odds"]].mean()
    gaps = select_trait(tables["ladder"], cells.trait.iloc[0]).rename(columns={"rung": "recipe"})
    claims = select_trait(tables["claims"], cells.trait.iloc[0])
    titles = ["behaviour", "late projection", "Yes probes minus No probes"]
    figure = draw.canvas("What each code does, and how strong it is", titles, height=380, horizontal_spacing=0.1)
    recipes = list(map(draw.plain, separations.index))
    for col, outcome in enumerate(titles[:2], start=1):
        adjusted = claims[claims.claim_id == f"persona_specific_{'effect' if col == 1 else 'projection_effect'}"]
        rows = pd.concat([gaps[gaps.outcome == outcome], adjusted]).drop_duplicates("recipe", keep="last")
        rows = rows.set_index("recipe").loc[separations.index]
        if has_share := rows.share.notna().all():
            rows = rows.assign(effect=rows.share, ci_low=rows.share_low, ci_high=rows.share_high)
        draw.whiskers(figure, rows, recipes, "gap", draw.INK, row=1, col=col)
        unit = "share of the personas' gap" if has_share else (NATS, PROJECTED)[col - 1]
        figure.update_yaxes(title_text=unit, tickformat=".1%" if has_share else "", rangemode="tozero", col=col)
    for (column, values), name, colour in zip(
        separations.items(), ("personas' difference", "baseline"), (draw.GREEN, draw.AMBER), strict=True
    ):
        figure.add_bar(x=recipes, y=values.tolist(), name=name, marker_color=colour, offsetgroup=column, row=1, col=3)
    return figure.update_yaxes(title_text="log-odds of Yes (nats)", col=3)


def _draw_share(figure: Figure, result: pd.Series, colour: str, **subplot: int) -> None:
    """A bar with its interval, and both in figures above it."""
    interval = "" if pd.isna(result.share) else f" [{result.share_low:.1%}, {result.share_high:.1%}]"
    reach = {
        "array": [result.share_high - result.share],
        "arrayminus": [result.share - result.share_low],
        "thickness": 1.2,
    }
    hover = {
        "customdata": [[result.share_low, result.share_high]],
        "hovertemplate": f"{_format_share(result.share)}{interval}",
    }
    figure.add_bar(
        x=[result.share],
        y=[0],
        orientation="h",
        width=0.6,
        marker_color=colour,
        error_x=reach,
        name=draw.plain(f"{result.rung}: {result.outcome}"),
        **hover,
        **subplot,
    )
    text = f" {_format_share(result.share)}{interval}"
    figure.add_annotation(x=0, y=0.62, text=text, showarrow=False, xanchor="left", font_size=12, **subplot)
    figure.update_yaxes(range=[-0.7, 1], showticklabels=False, showgrid=False, zeroline=False, **subplot)


def text_width(tables: Tables) -> Figure:
    """The gap of free text against the most tokens that an answer may have, with the filter and without it."""
    table = draw.pick(tables["text"], elicitation=None)[0]
    figure = draw.canvas("Free text: the gap against the length of an answer")
    for (source, rows), colour in zip(table.groupby("source", sort=False), cycle(draw.CYCLE), strict=False):
        kept, whole = rows[rows.filtered], rows[~rows.filtered]
        draw.whiskers(figure, kept, kept.text_tokens, source, colour, mode="lines+markers")
        draw.whiskers(figure, whole, whole.text_tokens, f"{source}, unfiltered", colour, marker_symbol="circle-open")
    figure.update_xaxes(title_text="tokens in an answer, at most", type="category")
    figure.update_layout(scattermode="group", scattergap=0.8)
    return figure.update_yaxes(title_text=f"gap ({NATS})", rangemode="tozero")


def _add_stars(table: pd.DataFrame) -> pd.DataFrame:
    is_clear = (table.ci_low > 0) | (table.ci_high < 0)
    return table.assign(text=table.share.map(_format_share) + is_clear.map({True: "*", False: ""}))


def _draw_share_matrix(title: str, panels: Mapping[str, pd.DataFrame], x: str, y: str, height: int) -> Figure:
    figure = draw.canvas(title, list(panels), height=height, shared_yaxes=True, horizontal_spacing=0.04)
    for col, rows in enumerate(panels.values(), start=1):
        relative = (rows.share / rows.share.abs().max()).fillna(0)  # so that a cell with no share is still labelled
        draw.heat(figure, _add_stars(rows).assign(relative=relative), x, y, "relative", text="text", row=1, col=col)
    figure.update_yaxes(autorange="reversed")
    return draw.diverge(figure, [1], "share / largest in its panel").update_layout(meta={"unit": NATS})


def trait_matrix(tables: Tables) -> Figure:
    """What each trait's message does to each trait, as a share of that trait's personas' gap."""
    table = tables["traits"]
    panels = dict(list(table.groupby("recipe", sort=False)))
    height = 220 + 55 * table.source.nunique()
    figure = _draw_share_matrix("Which trait moves which", panels, "target", "source", height)
    return figure.update_xaxes(title_text="trait that is read").update_yaxes(title_text="trait that wrote", col=1)


def trait_cosines(tables: Tables) -> Figure:
    """The cosine between every two traits' vectors, by layer."""
    return cosines(tables["trait_cosines"])


def writers_and_readers(runs: Mapping[tuple[str, str], Tables], *, recipe: str | None = None) -> Figure:
    """For runs by (writer, reader): the gap in behaviour, as a share of the personas' own gap on that reader."""
    ladders = [
        select_trait(tables["ladder"]).assign(writer=writer, reader=reader) for (writer, reader), tables in runs.items()
    ]
    table = pd.concat(ladders, ignore_index=True)
    table, labels = draw.pick(table[table.rung != PROMPT], outcome="behaviour", rung=recipe)
    figure = _draw_share_matrix(
        "Writers and readers", {labels["rung"]: table}, "reader", "writer", 220 + 55 * table.writer.nunique()
    )
    return figure.update_xaxes(title_text="reader").update_yaxes(title_text="writer")
