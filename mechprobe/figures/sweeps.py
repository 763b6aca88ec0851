"""Figures for the core's results, whatever the prompts were."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from plotly.graph_objects import Figure

from mechprobe.errors import MechprobeError
from mechprobe.figures import draw
from mechprobe.stats.intervals import summarise

_VALUES = ["effect", "ci_low", "ci_high", "recovery", "recovery_low", "recovery_high"]


def layers(
    curves: Mapping[str, ArrayLike],
    *,
    title: str = "",
    unit: str = "projection (fitted means at ±1)",
    layers: Sequence[int] | None = None,
) -> Figure:
    """For each named [prompt, layer] array, its mean over prompts with a 95% interval.

    A tensor from a read knows its layers. For one that was computed from such tensors, `layers` lists them.
    """
    figure = draw.canvas(title)
    spare = cycle([colour for colour in draw.CYCLE if colour not in map(draw.COLOURS.get, curves)])
    for name, values in curves.items():
        if np.ndim(values) != 2:
            raise MechprobeError(f"{name!r} has shape {tuple(np.shape(values))}, and must be [prompt, layer].")
        table = summarise(values).to_frame("layer")
        if layers is not None:
            if len(layers) != len(table):
                raise MechprobeError(f"len(layers)={len(layers)} must equal the {len(table)} columns of {name!r}.")
            table["layer"] = np.asarray(layers)
        draw.curve(figure, table, "layer", name, draw.COLOURS.get(name) or next(spare))
    return figure.update_xaxes(title_text="layer").update_yaxes(title_text=draw.plain(unit))


def patching(summary: pd.DataFrame, *, value: str = "recovery", title: str = "") -> Figure:
    """A heat map of `Sweep.summary`: patched layers against the one other axis."""
    axes = [column for column in summary if column not in ("patch_layer", *_VALUES) and summary[column].nunique() > 1]
    if len(axes) > 1:
        raise MechprobeError(f"A heat map has room for one of {', '.join(axes)}. Fix the others, as in {axes[-1]}=0.")
    x = axes[0] if axes else "positions"
    figure = draw.canvas(title, height=500)
    draw.heat(figure, summary if axes else summary.assign(positions="all"), x, "patch_layer", value)
    figure.update_xaxes(title_text=x.removeprefix("patch_")).update_yaxes(title_text="layer")
    return draw.diverge(
        figure, summary[value], "recovery (1 is the source)" if value == "recovery" else "change from the unedited run"
    )


def attribution(table: pd.DataFrame) -> Figure:
    """Estimated against exact effects, from `Attribution.to_frame`."""
    checked = table.dropna(subset="exact")
    figure = draw.canvas(f"Attribution against exact patching (r = {checked.estimate.corr(checked.exact):.3f})")
    ends = [checked[["estimate", "exact"]].min(axis=None), checked[["estimate", "exact"]].max(axis=None)]
    draw.line(figure, ends, ends, "equal", draw.GREY, dash="dot")
    draw.dots(
        figure, checked.estimate, checked.exact, "top cells", draw.GREEN, text=checked.iloc[:, :-2].to_dict("records")
    )
    figure.update_xaxes(title_text="estimated: patched minus target")
    return figure.update_yaxes(title_text="exact: patched minus target")


def steering(summary: pd.DataFrame) -> Figure:
    """Layers against strengths on fit prompts, from `SteeringSweep.summary`."""
    table = summary[summary.split == "fit"]
    panels = {
        "effect": "effect on the behaviour",
        "random": "random directions (RMS)",
        "cost": "cost to the answers, per token",
        "kl": "KL divergence",
    }
    panels = {column: title for column, title in panels.items() if column in table and table[column].notna().any()}
    picks = "".join(
        f"; chosen: layer {row.layer}, strength {row.strength:g}"
        for row in summary.query("split == 'test'").itertuples()
    )
    figure = draw.canvas(
        f"Steering on fit prompts{picks}", list(panels.values()), height=480, shared_yaxes=True, horizontal_spacing=0.03
    )
    legible = table.layer.nunique() <= 20 and table.strength.nunique() <= 5
    for col, column in enumerate(panels, start=1):
        labelled = table.assign(text=table[column].map("{:.2f}".format))
        draw.heat(figure, labelled, "strength", "layer", column, text="text" if legible else None, row=1, col=col)
    figure.update_xaxes(title_text="strength").update_yaxes(title_text="layer", col=1)
    return draw.diverge(figure, table[list(panels)], "nats")


def writers(summary: pd.DataFrame, *, unit: str = "") -> Figure:
    """What each head and MLP writes, from `Decomposition.summary`. The parts that have no layer are in the title."""
    in_layers, others = summary[summary.layer.notna()], summary[summary.layer.isna()]
    title = "; ".join(f"{row.part} {row.effect:+.3g}" for row in others.itertuples())
    figure = draw.canvas(f"In all {summary.effect.sum():+.3g}; {title}", height=500)
    draw.heat(
        figure,
        in_layers.assign(writer=in_layers["head"].astype(str).where(in_layers.part == "head", in_layers.part)),
        "writer",
        "layer",
        "effect",
    )
    figure.update_xaxes(title_text="head").update_yaxes(title_text="layer")
    return draw.diverge(figure, in_layers.effect, unit)


def probing(table: pd.DataFrame) -> Figure:
    """A probe's held-out AUC by layer, from `Probing.to_frame`."""
    figure = draw.canvas("Can a linear probe tell the classes apart?")
    draw.curve(figure, table.assign(effect=table.auc), "layer", "real labels", draw.INK)
    draw.line(figure, table.layer, table.shuffled_auc, "shuffled labels", draw.GREY, dash="dot")
    return figure.update_xaxes(title_text="layer").update_yaxes(title_text="held-out AUC", range=[0, 1.02])


def cosines(table: pd.DataFrame) -> Figure:
    """Each pair of directions' cosine by layer, from `Cosines.to_frame`."""
    figure = draw.canvas("How alike the directions are")
    for (pair, rows), colour in zip(table.groupby(["first", "second"], sort=False), cycle(draw.CYCLE), strict=False):
        draw.line(figure, rows.layer, rows.cosine, " and ".join(map(str, pair)), colour)
    return figure.update_xaxes(title_text="layer").update_yaxes(title_text="cosine", range=[-1.02, 1.02])
