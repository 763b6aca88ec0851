"""What the page that compares runs holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mechprobe.study.config.settings import Settings
from mechprobe.study.config.sizes import Sizes
from mechprobe.study.labels import Tables
from mechprobe.study.report import summary
from mechprobe.study.report.answer import write_answer
from mechprobe.study.report.figures import conditions, overview
from mechprobe.study.report.panels import build_panel, list_menus
from mechprobe.study.report.summary import ReportInput

_NOT_COMPARED = {"model", "reader", "revision", "slurm", "device", "device_map", "weights"}
_LONGEST_VALUE = 60  # characters; a longer setting is only said to differ
_CURVES = "Each run's gap along its own vector, with 95% intervals. A run without this recipe and source is left out."
_MATRIX = (
    "The gap in behaviour, as a share of the personas' own gap on that reader. A star marks a 95% interval that "
    "excludes zero, uncorrected."
)


def build_content(runs: Sequence[ReportInput]) -> dict[str, Any]:
    runs = list({run.path: run for run in runs}.values())
    named = key_by_name(runs)
    first = next(iter(named.values()))
    menus = {name: choices for name, choices in list_menus(first).items() if name in ("recipe", "source")}
    build = partial(build_panel, conditions=first["behaviour"], section="study", condition="")
    panels = [build(partial(conditions.compare, named), menus, name="compare", caption=_CURVES)]
    panels += [
        build(partial(overview.effects, tables), {}, name=f"effects-{index}", caption="", section=f"answer {index}")
        for index, tables in enumerate(named.values())
    ]
    if paired := key_by_models(runs):
        matrix = partial(overview.writers_and_readers, paired)
        panels.insert(0, build(matrix, {"recipe": menus["recipe"]}, name="writers_and_readers", caption=_MATRIX))
    summaries = {
        name: {
            "run": run,
            "answer": write_answer(run),
            "cautions": summary.list_cautions(run),
        }
        for run, name in zip(runs, named, strict=True)
    }
    claims = _group_claims(named)
    return {
        "menus": menus,
        "panels": panels,
        "claims": claims,
        "runs": summaries,
        "differences": _list_differences(runs),
    }


def _group_claims(named: dict[str, Tables]) -> dict[tuple[str, str], dict[str, Any]]:
    """Each run's row for each claim and recipe, with a claim's recipes together."""
    by_claim: dict[str, dict[str, dict[str, Any]]] = {}
    for name, tables in named.items():
        for row in tables["claims"].to_dict("records"):
            by_claim.setdefault(
                row["claim"] + f" ({row['trait']})" * (tables["claims"].trait.nunique() > 1), {}
            ).setdefault(row["recipe"], {})[name] = row
    return {(claim, recipe): rows for claim, by_recipe in by_claim.items() for recipe, rows in by_recipe.items()}


def key_by_name(runs: Sequence[ReportInput]) -> dict[str, Tables]:
    """By models; by directory if two runs share them."""
    names = [run.writer + (f" to {run.reader}" if run.study.reader else "") for run in runs]
    return {
        name if names.count(name) == 1 else str(run.path): dict(run.tables)
        for name, run in zip(names, runs, strict=True)
    }


def key_by_models(runs: Sequence[ReportInput]) -> dict[tuple[str, str], Tables]:
    """Nothing unless a run has a reader of its own. Runs that would share a cell get a row each."""
    pairs = [(run.writer, run.reader) for run in runs]
    return {
        (
            run.writer if pairs.count((run.writer, run.reader)) == 1 else f"{run.writer} ({run.path})",
            run.reader,
        ): run.tables
        for run in runs
        if "ladder" in run.tables and any(other.study.reader for other in runs)
    }


def _list_differences(runs: Sequence[ReportInput]) -> dict[str, list[str]]:
    """For each setting that is not the same in all, every run's value."""
    flattened = []
    for run in runs:
        settings = run.study.model_dump(mode="json", exclude=_NOT_COMPARED)
        sizes = {f"sizes.{key}": size for key, size in settings.pop("sizes").items()}
        flattened.append({key: _format_setting(value) for key, value in (settings | sizes).items()})
    found = {}
    for key in flattened[0]:
        values = [of_run[key] for of_run in flattened]
        if len(set(values)) > 1:
            long = list(dict.fromkeys(value for value in values if len(value) > _LONGEST_VALUE))
            found[_describe_setting(key)] = [
                f"set {long.index(value) + 1}" if value in long else value for value in values
            ]
    return found


def _describe_setting(key: str) -> str:
    """Return the first sentence of the setting's docstring, with its key."""
    field = (Sizes if key.startswith("sizes.") else Settings).model_fields[key.removeprefix("sizes.")]
    return f"{str(field.description).partition('.')[0].replace('`', '')} ({key})"


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not set" if value is None else str(value)
