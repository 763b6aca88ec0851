"""The report: one HTML page that needs no network."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from mechprobe.atomic import write_atomically
from mechprobe.errors import MechprobeError
from mechprobe.study.report import comparison, single_run, summary
from mechprobe.study.report.figures import conditions, overview
from mechprobe.study.report.sections import PANELS
from mechprobe.study.report.summary import ReportInput

_TITLE = b"<title>Persona transmission "  # how every report begins


def render_report(runs: Sequence[ReportInput]) -> str:
    """One run's report, or a comparison of several."""
    environment = Environment(
        loader=PackageLoader("mechprobe.study.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["number"] = summary.format_estimate
    environment.filters["share"] = summary.format_share
    environment.filters["figure"] = lambda value, form: "" if pd.isna(value) else format(value, form)
    name, content = (
        ("run.html", single_run.build_content(runs[0]))
        if len(runs) == 1
        else ("comparison.html", comparison.build_content(runs))
    )
    return environment.get_template(name).render(plotly=get_plotlyjs(), **content)


def write_report(runs: Sequence[ReportInput], path: Path) -> None:
    """Replaces no file but a report."""
    if path.exists() and not _is_report(path):
        raise MechprobeError(f"{path} exists and is not a report of mechprobe's. Choose another name with --out.")
    write_atomically(path, render_report(runs))


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return _TITLE in head and b'<link rel="icon" href="data:,">' in head


def save_figures(runs: Sequence[ReportInput], directory: Path, suffix: str) -> list[Path]:
    """Each figure for each recipe, at the first source and the largest N."""
    from plotly.io import write_images

    tables = dict(runs[0].tables)
    recipes = tables["behaviour"].recipe.unique()
    drawn: dict[Path, Figure] = {}

    def add_figure(draw: Callable[..., Figure], data: Any, *, by_recipe: bool) -> None:
        if by_recipe:
            drawn.update(
                {directory / f"{draw.__name__}-{recipe}.{suffix}": draw(data, recipe=recipe) for recipe in recipes}
            )
        else:
            drawn[directory / f"{draw.__name__}.{suffix}"] = draw(data)

    if len(runs) == 1:
        for panel in (panel for panel in PANELS if panel.required_table in tables):
            add_figure(panel.draw, tables, by_recipe="recipe" in panel.menus)
    else:
        add_figure(conditions.compare, comparison.key_by_name(runs), by_recipe=True)
        if paired := comparison.key_by_models(runs):
            add_figure(overview.writers_and_readers, paired, by_recipe=True)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        write_images(
            list(drawn.values()), list(drawn), width=900, height=[figure.layout.height for figure in drawn.values()]
        )
    except (RuntimeError, ValueError, ImportError) as error:
        cause = " ".join(str(error).split())[:300]
        raise MechprobeError(
            f"Saving images needs kaleido (pip install kaleido) and Chrome or Chromium. {cause}"
        ) from None
    return list(drawn)
