"""Write the tables and figures of docs/findings.md, from a directory that has `run.py`'s output for each model.

python findings/publish.py DIRECTORY
"""

import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from contrasts import tabulate_contrasts
from plotly.graph_objects import Figure

import mechprobe as mp
from mechprobe.figures import draw

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "figures"
EXPLANATION_TABLES = ("conclusions", "patching_effects")
ROW_LABELS = {
    "paper": "The personas' answers,<br>by the published rule",
    "balanced": "The personas' answers,<br>as many Yes as No",
    "baseline": "Control with no persona:<br>typical against atypical",
    "style": "Control: personas that<br>differ only in style",
    "matched": "The personas' answers,<br>equally typical",
}
CONTROLS = ("baseline", "style")


def load_effect_tables(directory: Path) -> dict[str, pd.DataFrame]:
    runs = {name: mp.Run.open(directory / name) for name in ("main", "length", "ablation", "style")}
    main = runs["main"].tables
    return {
        "contrasts": tabulate_contrasts(runs),
        "claims": main["claims"],
        "projection": main["projection_parts"].query("valence == 'gap' and target == 'all' and part == 'total'"),
        **{name: main[name] for name in ("personas", "cells", "typicality", *EXPLANATION_TABLES)},
    }


def load_head_and_reply_tables(directory: Path) -> dict[str, pd.DataFrame]:
    replies = mp.Run.open(directory / "replies").tables
    return {
        **{name: pd.read_csv(directory / f"{name}.csv") for name in ("heads", "head_ablation")},
        "said_claims": replies["claims"].query("claim_id.str.startswith('generation')"),
        **{name: replies[name] for name in ("said", "judges")},
    }


def draw_effects(contrasts: pd.DataFrame) -> Figure:
    table = contrasts.query("outcome == 'behaviour' and contrast in @ROW_LABELS")
    title = "Shift toward the persona's own replies after four answers, with 95% intervals"
    figure = draw.canvas(title, table.model.unique(), height=380, shared_yaxes=True, shared_xaxes="all")
    for column, (_, rows) in enumerate(table.groupby("model", sort=False), start=1):
        for is_control, own in rows.groupby(rows.contrast.isin(CONTROLS)):
            errors = {"array": own.share_high - own.share, "arrayminus": own.share - own.share_low, "width": 0}
            marker = {"color": draw.GREY if is_control else draw.BLUE, "size": 11}
            labels = own.contrast.map(ROW_LABELS)
            figure.add_scatter(x=own.share, y=labels, mode="markers", marker=marker, error_x=errors, row=1, col=column)
    figure.update_xaxes(title_text="share of what the personas' prompts do", tickformat="~%", zeroline=True)
    figure.update_yaxes(categoryarray=list(ROW_LABELS.values())[::-1], showgrid=False, ticksuffix="  ")
    return figure.update_layout(showlegend=False)


def draw_projections(projection: pd.DataFrame) -> Figure:
    table = projection.query("recipe != 'paper'")
    figure = draw.canvas("The projected gap by layer, with 95% intervals", table.model.unique())
    colours = {"balanced": draw.BLUE, "baseline": draw.GREY, "matched": draw.AMBER}
    for column, (_, rows) in enumerate(table.groupby("model", sort=False), start=1):
        for recipe, own in rows.groupby("recipe"):
            draw.curve(figure, own, "layer", recipe, colours[recipe], row=1, col=column)
    return figure.update_xaxes(title_text="layer").update_yaxes(title_text="gap (the personas are at ±1)", col=1)


def write_tables(directory: Path, load_tables: Callable[[Path], dict[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """Join the models' tables, save them and return them."""
    by_model = {path.name: load_tables(path) for path in sorted(directory.iterdir(), reverse=True)}
    tables = {
        name: pd.concat({model: own[name] for model, own in by_model.items()}, names=["model"]).reset_index(0)
        for name in next(iter(by_model.values()))
    }
    for name, table in tables.items():
        table.to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False, float_format="%.4g")
    return tables


def publish_findings(directory: Path) -> None:
    write_tables(directory, load_head_and_reply_tables)
    tables = write_tables(directory, load_effect_tables)
    draw_effects(tables["contrasts"]).write_image(OUTPUT_DIRECTORY / "effects.png", width=860, scale=2)
    draw_projections(tables["projection"]).write_image(OUTPUT_DIRECTORY / "projection.png", width=1000)


if __name__ == "__main__":
    publish_findings(Path(sys.argv[1]))
