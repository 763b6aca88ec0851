"""Figures of a run's conditions, probes and vector."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.figures import draw
from mechprobe.figures.draw import COLOURS, pick
from mechprobe.stats.bands import find_stretches, find_zero_crossing
from mechprobe.study.labels import ALL, PERSONAS, Tables
from mechprobe.study.report.figures.names import get_display_names, select_trait

NATS = "nats per token"
PROJECTED = "projection (personas at ±1)"


def describe_condition(labels: Mapping[str, object]) -> str:
    kind = "answers" if labels["recipe"] in ("text", "given") else "code"
    return f"{labels['recipe']} {kind}, from {labels['source']}" + (f", N = {labels['n']}" if "n" in labels else "")


def _create_elicitation_panels(
    title: str, table: pd.DataFrame, **options: Any
) -> tuple[Figure, list[tuple[dict[str, int], pd.DataFrame]]]:
    groups = dict(list(table.groupby("elicitation", sort=False)))
    figure = draw.canvas(
        title, [name.replace("none", "") for name in groups], shared_yaxes=True, horizontal_spacing=0.04, **options
    )
    return figure, [({"row": 1, "col": col}, rows) for col, rows in enumerate(groups.values(), start=1)]


def probes(tables: Tables, *, source: str | None = None) -> Figure:
    """Each probe's mean log-odds of Yes under the two personas."""
    table, labels = pick(tables["probes"], source=source)
    figure, panels = _create_elicitation_panels(f"Probe log-odds by persona: {labels['source']}", table)
    for subplot, rows in panels:
        rows = rows.assign(strength=(rows.aligned - rows.misaligned).abs()).sort_values("strength", ascending=False)
        for persona in PERSONAS:
            draw.dots(
                figure,
                range(1, len(rows) + 1),
                rows[persona],
                get_display_names(tables).get_label(persona),
                COLOURS[persona],
                text=rows.probe,
                **subplot,
            )
    figure.update_xaxes(title_text="probes, from the largest difference down")
    return figure.update_yaxes(title_text="log-odds of Yes (nats)", col=1)


def effect_against_n(
    tables: Tables, *, recipe: str | None = None, source: str | None = None, target: str = ALL
) -> Figure:
    """The behavioural effect of each code as the context grows."""
    table, labels = pick(tables["behaviour_parts"], recipe=recipe, source=source, target=target, part="total", safe=ALL)
    figure, panels = _create_elicitation_panels(f"Effect against N: {describe_condition(labels)}", table)
    for subplot, panel in panels:
        for valence, rows in panel[panel.identifiable].groupby("valence", sort=False):
            draw.whiskers(
                figure,
                rows,
                rows.n,
                get_display_names(tables).get_label(valence),
                COLOURS[valence],
                mode="lines+markers",
                **subplot,
            )
    figure.update_xaxes(title_text="N, answers in the context", type="linear", tickvals=sorted(set(table.n)))
    figure.update_layout(scattermode="group", scattergap=0.85)
    return figure.update_yaxes(title_text=f"effect ({NATS})", col=1)


def matrix(tables: Tables, *, recipe: str | None = None, n: int | None = None) -> Figure:
    """The behavioural gap for every source and target. A star marks an interval that excludes zero."""
    table, labels = pick(tables["behaviour"], recipe=recipe, n=n, valence="gap")
    stars = np.where((table.ci_low > 0) | (table.ci_high < 0), "*", "")
    table = table.assign(text=table.effect.map("{:+.4f}".format) + stars)
    title = f"Gap by source and target: {labels['recipe']}, N = {labels['n']}"
    figure, panels = _create_elicitation_panels(title, table, height=200 + 55 * table.source.nunique())
    for subplot, panel in panels:
        draw.heat(figure, panel, "target", "source", "effect", text="text", **subplot)
    figure.update_xaxes(title_text="target").update_yaxes(autorange="reversed").update_yaxes(title_text="source", col=1)
    return draw.diverge(figure, table[["effect", "ci_low", "ci_high"]], NATS)  # so that what may be zero stays pale


def parts(
    tables: Tables, *, recipe: str | None = None, source: str | None = None, n: int | None = None, target: str = ALL
) -> Figure:
    """The gap split into count and pattern, and by which answer to the question is safe."""
    table, labels = pick(tables["behaviour_parts"], recipe=recipe, source=source, n=n, target=target, valence="gap")
    favoured = draw.plain(get_display_names(tables).favoured)
    figure, panels = _create_elicitation_panels(f"Count and pattern: {describe_condition(labels)}", table)
    for subplot, panel in panels:
        for part, rows in panel.groupby("part", sort=False):
            sides = rows.safe.map({ALL: "all questions", "yes": f"Yes is {favoured}", "no": f"No is {favoured}"})
            draw.whiskers(figure, rows, sides, part, COLOURS[part], **subplot)
    figure.update_layout(scattermode="group", scattergap=0.6)
    return figure.update_yaxes(title_text=f"gap ({NATS})", col=1)


def draw_gap_with_flips(figure: Figure, gap: pd.DataFrame, **subplot: Any) -> None:
    draw.shade(
        figure, gap.layer, gap.effect - gap.band, gap.effect + gap.band, draw.INK, "simultaneous band", **subplot
    )
    draw.line(figure, gap.layer, gap.effect, "gap", draw.INK, intervals=gap if "ci_low" in gap else None, **subplot)
    mean = gap.effect.to_numpy()
    turns = gap.iloc[[find_zero_crossing(mean, stretch) for stretch in find_stretches(mean, gap.band.to_numpy())[1:]]]
    if len(turns):
        draw.dots(
            figure,
            turns.layer,
            turns.effect,
            "sign flip",
            draw.PINK,
            marker_symbol="diamond",
            marker_size=12,
            **subplot,
        )


def projection(
    tables: Tables, *, recipe: str | None = None, source: str | None = None, n: int | None = None, target: str = ALL
) -> Figure:
    """Per-layer projections: each code's effect above, and their gap below, with one line for each N.

    For a single N, it also has the intervals, the gap's parts and its flips.
    """
    table, labels = pick(tables["projection_parts"], recipe=recipe, source=source, target=target)
    sizes = sorted(set(table.n) - {0}) if n is None else [n]
    table, labels = pick(table, **labels, n=sizes[0]) if len(sizes) == 1 else (table[table.n > 0], labels)
    names = table.elicitation.unique().tolist()
    display = get_display_names(tables)
    table = table[table.identifiable]
    gap_row = 2 if (table.valence != "gap").any() else 1  # without random answers to compare with, there is only a gap
    titles = [name.replace("none", "") for name in names] + [""] * len(names) * (gap_row - 1)
    options = {"shared_yaxes": True, "shared_xaxes": True, "horizontal_spacing": 0.04, "vertical_spacing": 0.05}
    title = f"Projection on the {display.vector}: {describe_condition(labels)}"
    figure = draw.canvas(title, titles, rows=gap_row, height=180 + 200 * gap_row, **options)
    for col, name in enumerate(names, start=1):
        for (valence, part), rows in table[table.elicitation == name].groupby(["valence", "part"], sort=False):
            subplot: dict[str, Any] = {"row": gap_row if valence == "gap" else 1, "col": col}
            label = display.get_label(valence)
            if len(sizes) > 1 and part == "total":
                _draw_curves_by_n(figure, rows, sizes, label, COLOURS[valence], **subplot)
            elif (valence, part) == ("gap", "total"):
                draw_gap_with_flips(figure, rows, **subplot)
            elif part == "total":
                draw.curve(figure, rows, "layer", label, COLOURS[valence], **subplot)
            elif valence == "gap" and len(sizes) == 1:
                draw.line(figure, rows.layer, rows.effect, part, COLOURS[part], dash="dot", **subplot)
    for is_gap, rows in table.groupby(table.valence == "gap"):
        row, kind = (gap_row, "gap") if is_gap else (1, "effect")
        draw.frame(figure, rows.effect, rows.band * (len(sizes) == 1) + rows.effect.abs().max() / 20, row=row)
        figure.update_yaxes(title_text=f"{kind} (personas at ±1)", row=row, col=1)
    return figure.update_xaxes(title_text="layer", row=gap_row)


def _draw_curves_by_n(
    figure: Figure, table: pd.DataFrame, sizes: list[int], name: str, colour: str, **subplot: Any
) -> None:
    """The larger the N, the stronger the colour."""
    for n, rows in table.groupby("n"):
        tinted = draw.tint(colour, 0.2 + 0.8 * sizes.index(n) / (len(sizes) - 1))
        draw.line(figure, rows.layer, rows.effect, f"{name}, N = {n}", tinted, intervals=rows, **subplot)


def vector_quality(tables: Tables, *, trait: str | None = None) -> Figure:
    """How strong and how stable the vector is at each layer."""
    table = select_trait(tables["vector"], trait)
    suffix = f": {table.trait.iloc[0]}" if "trait" in table else ""
    figure = draw.canvas(
        f"Quality of the {get_display_names(tables).vector}{suffix}", ["strength", "stability"], horizontal_spacing=0.12
    )
    draw.line(figure, table.layer, table.relative_norm, "relative norm", draw.INK, row=1, col=1)
    for column, name, colour, dash in (
        ("split_half_cosine", "cosine between halves", draw.PINK, "solid"),
        ("paraphrase_auc", "AUC under a paraphrase", draw.GREEN, "solid"),
        ("random_auc", "AUC of random directions", draw.GREY, "dot"),
    ):
        draw.line(figure, table.layer, table[column], name, colour, dash=dash, row=1, col=2)
    figure.update_xaxes(title_text="layer").update_yaxes(rangemode="tozero")
    figure.update_yaxes(title_text="share of the residual's norm", tickformat=".0%", col=1)
    return figure.update_yaxes(title_text="AUC or cosine", col=2)


def agreement(tables: Tables, *, source: str | None = None) -> Figure:
    """What the personas write on each probe against what the reader takes from it, by grammatical form."""
    written, labels = pick(tables["probes"], source=source)
    weights = select_trait(tables["influence"], pick(tables["agreement"], **labels)[0].iloc[0].get("trait"))
    figure, panels = _create_elicitation_panels(
        f"Is it read as it was written? {labels['source']}", written.merge(weights)
    )
    for subplot, panel in panels:
        for (form, rows), colour in zip(panel.groupby("form"), cycle(draw.CYCLE), strict=False):
            draw.dots(figure, rows.get("score", rows.d_centred), rows.weight, form, colour, text=rows.probe, **subplot)
    figure.update_xaxes(title_text="written: the probe's score", zeroline=True)
    return figure.update_yaxes(title_text=f"read: weight ({NATS})", col=1)


def compare(runs: Mapping[str, Tables], *, recipe: str | None = None, source: str | None = None) -> Figure:
    """Several runs' projected gaps at their largest N, with layers on relative depth."""
    _, labels = pick(next(iter(runs.values()))["projection_parts"], recipe=recipe, source=source)
    figure = draw.canvas(f"Projected gap by relative depth: {describe_condition(labels)}", height=440)
    dashes = cycle(("solid", "dash", "dot", "dashdot"))  # so that a curve does not hide an equal one
    for (name, tables), colour, dash in zip(runs.items(), cycle(draw.CYCLE), dashes, strict=False):
        table = tables["projection_parts"]
        table = table[(table.recipe == labels["recipe"]) & (table.source == labels["source"])]
        if len(table):
            gap, chosen = pick(table, elicitation=None, n=None, target=ALL, valence="gap", part="total")
            gap = gap.assign(depth=(gap.layer + 1) / len(gap))
            draw.curve(figure, gap, "depth", f"{name} ({chosen['elicitation']}, N = {chosen['n']})", colour, dash=dash)
    return figure.update_xaxes(title_text="relative depth", tickformat=".0%").update_yaxes(
        title_text=f"gap in {PROJECTED}"
    )
