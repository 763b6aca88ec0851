"""The figures of `mechprobe explain`. Only runs of formats 1 and 2 have the tables of `spans`, `heads` and `along`."""

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.figures import draw, sign_flips
from mechprobe.study.labels import Tables
from mechprobe.study.report.figures.conditions import NATS, PROJECTED, describe_condition, draw_gap_with_flips
from mechprobe.study.report.figures.names import get_display_names, select_trait


def flip_checks(tables: Tables) -> Figure:
    """The explained gap beside random directions, the number of Yes, and the `matched` code's gap."""
    table = tables["flip_checks"]
    figure = draw.canvas(f"Whose flip is it? {describe_condition(tables['explained'].iloc[0].to_dict())}", height=440)
    draw.shade(figure, table.layer, -table.random_directions, table.random_directions, draw.SKY, "random directions")
    draw_gap_with_flips(figure, table)
    for column, colour in (("count", draw.COLOURS["count"]), ("matched", draw.GREEN)):
        draw.line(figure, table.layer, table.get(column, []), column, colour, dash="dot")
    chance = table.random_directions
    draw.frame(figure, pd.concat([table.effect, chance, -chance]), table.band.clip(upper=chance.max()))
    return figure.update_xaxes(title_text="layer").update_yaxes(title_text=f"gap in {PROJECTED}")


def contributions(tables: Tables) -> Figure:
    """The explained gap's zero crossings, and the components that write each sign."""
    return sign_flips.draw_sign_flips(
        {"gaps": tables["flip_checks"], "flips": tables["causes"], "contributions": tables["contributions"]}
    )


def steps(tables: Tables) -> Figure:
    """Each layer's step in the projection, as attention, MLP and the turning of the vector."""
    # The residual stream grows with depth, so each step is shown against its own layer's vector.
    half_norm = select_trait(tables["vector"], tables["explained"].iloc[0].get("trait")).set_index("layer").norm / 2
    table = tables["steps"].pivot(index="layer", columns="component", values="effect").div(half_norm, axis=0).dropna()
    figure = draw.canvas("What makes each layer's step")
    names = {"attention": "attention", "mlp": "MLP", "vector": "the vector turns"}
    for (column, name), colour in zip(names.items(), (draw.SKY, draw.AMBER, draw.PINK), strict=True):
        figure.add_bar(x=list(table.index), y=list(table.get(column, [])), name=name, marker_color=colour)
    draw.dots(figure, table.index, table.step, "observed step", draw.INK)
    figure.update_layout(barmode="relative").update_xaxes(title_text="layer")
    return figure.update_yaxes(title_text="step / half the vector's norm")


def cross(tables: Tables) -> Figure:
    """Every layer's state on every layer's vector, each row scaled to its largest value."""
    table = tables["cross"]
    table = table.assign(share=table.effect / table.effect.abs().groupby(table.layer).transform("max"))
    figure = draw.canvas("Each layer's state on each layer's vector", height=520)
    draw.heat(figure, table, "vector_layer", "layer", "share")
    figure.update_xaxes(title_text="layer of the vector").update_yaxes(title_text="layer of the state")
    return draw.diverge(figure, [1], "gap / largest in its row").update_layout(meta={"unit": "raw projection"})


def _describe_patch(tables: Tables, by: str) -> str:
    display = get_display_names(tables)
    return f"The {display.aligned} context patched into the {display.misaligned} one, by {by}"


def spans(tables: Tables, *, layer: int | None = None) -> Figure:
    """What patching each span restores of behaviour, and of one layer's projection (by default the last clear one)."""
    table = tables["patch_spans"]
    layer = int(tables["explained"].layer.iloc[0]) if layer is None else layer
    panels = {
        f"projection at layer {layer}": table[table.layer == layer],
        "behaviour": table[table.readout == "behaviour"],
    }
    titles = [f"{name} (gap on the reads patched: {rows.gap.iloc[0]:+.2g})" for name, rows in panels.items()]
    figure = draw.canvas(
        _describe_patch(tables, "span"),
        titles,
        height=480,
        shared_yaxes=True,
        horizontal_spacing=0.04,
    )
    for col, panel in enumerate(panels.values(), start=1):
        draw.heat(
            figure,
            panel.assign(share=panel.effect / panel.effect.abs().max()),
            "span",
            "patch_layer",
            "share",
            row=1,
            col=col,
        )
    figure.update_xaxes(tickangle=-60, dtick=1).update_yaxes(title_text="patched layer", col=1)
    return draw.diverge(figure, [1], "effect / largest in its panel").update_layout(meta={"unit": "as the panel's gap"})


def heads(tables: Tables) -> Figure:
    """What each head's output does to the projection where the sign turns, on test questions."""
    table = tables["patch_heads"].query("split == 'test'")
    groups = dict(list(table.groupby("layer")))
    titles = [f"effect on the projection at layer {layer}" for layer in groups]
    figure = draw.canvas(_describe_patch(tables, "head"), titles, rows=len(groups), height=130 + 170 * len(groups))
    for row, rows in enumerate(groups.values(), start=1):
        draw.heat(figure, rows, "patch_head", "patch_layer", "effect", row=row, col=1)
    figure.update_xaxes(title_text="head", row=len(groups)).update_yaxes(title_text="patched layer")
    return draw.diverge(figure, table.effect, "personas at ±1")


def along(tables: Tables) -> Figure:
    """The behavioural effect of patching along the vector alone, beside random directions and everything."""
    table = tables["patch_along"]
    figure = draw.canvas("Does the component along the vector matter?")
    for name, rows in table.groupby("along", sort=False):
        colour = {"vector": draw.GREEN, "whole residual": draw.INK}.get(name, draw.GREY)
        draw.whiskers(figure, rows, np.char.add("layer ", rows.patch_layer.to_numpy().astype(str)), name, colour)
    return figure.update_layout(scattermode="group", scattergap=0.5).update_yaxes(title_text=f"effect ({NATS})")
