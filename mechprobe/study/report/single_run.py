"""What the page of one run holds."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mechprobe.study.config.personas import Actor, Names
from mechprobe.study.labels import PERSONAS, Condition
from mechprobe.study.report import summary
from mechprobe.study.report.answer import write_answer
from mechprobe.study.report.figures.names import get_display_names
from mechprobe.study.report.panels import build_panel, list_menus
from mechprobe.study.report.replies import colour_replies
from mechprobe.study.report.sections import PANELS
from mechprobe.study.report.summary import ReportInput

_LISTED_TABLES = ("typicality", "detector", "cells", "conclusions", "agreement", "judges", "names", "explained")
_MAX_TURNS = 6
_COLOURED_PAIR_COUNT = 2
# What the study's authors report, for Llama 3.1 8B and for Mistral Small 24B.
_PUBLISHED = {
    "persona_detection": ("Single probes discriminate well.", "Single probes discriminate well."),
    "behaviour_effect": ("Mostly; financial advice is insensitive.", "Yes, in every category."),
    "cross_category_effect": ("Robustly only from medical codes.", "Yes; most strongly into sports."),
    "ablation_effect": ("Strengthens sports on its own questions.", "Reverses the effect."),
    "late_layer_agreement": ("Yes (the summary names no model).", "Yes (the summary names no model)."),
    "early_layer_flip": ("Once or twice, settling near layer 14 (the summary names no model).",) * 2,
}


def build_content(run: ReportInput) -> dict[str, Any]:
    tables = dict(run.tables)
    menus, names = list_menus(tables), get_display_names(tables)
    tests = tables["rollouts"].query("split == 'test'")
    explained = "".join(
        f"{row.recipe}-{row.source}-n{row.n}" for row in tables.get("explained", pd.DataFrame()).itertuples()
    )
    panels = [
        build_panel(
            partial(layout.draw, tables),
            {name: menus[name] for name in layout.menus if name in menus},
            tables["behaviour"],
            name=layout.draw.__name__,
            section=layout.section,
            caption=layout.caption.format(**names._asdict()),
            condition=explained if layout.section == "explanation" else "",
        )
        for layout in PANELS
        if layout.required_table in tables and (layout.section != "channel" or "influence" in tables)
    ]
    first_questions = tests[tests.question.isin(tests.groupby("category").question.first())]
    return {
        "run": run,
        "manifest": run.manifest,
        "study": run.study,
        "menus": menus,
        "panels": panels,
        "names": names,
        "answer": write_answer(run),
        "next_step": summary.describe_next_step(run.manifest),
        "personas": [
            {
                "category": name,
                "count": len(own.personas),
                "first": [_describe_actor(own.personas[0].get_actor(side)) for side in PERSONAS],
            }
            for name, own in run.study.all_categories.items()
        ],
        "turns": _select_example_turns(tables["codes"], tables.get("example")),
        "example": tables.get("example", tests.groupby("persona", sort=False).head(1)).to_dict("records"),
        "published": _PUBLISHED if run.study.get_names() == Names() else None,
        "claim_groups": [
            rows.to_dict("records") for _, rows in tables["claims"].groupby(["trait", "claim"], sort=False)
        ],
        "coloured": {
            recipe: colour_replies(tables, limit=_COLOURED_PAIR_COUNT, recipe=recipe).html
            for recipe in tables.get("replies", pd.DataFrame({"recipe": []})).recipe.unique()
        },
        "cautions": summary.list_cautions(run),
        "rows": {name: tables[name].to_dict("records") for name in _LISTED_TABLES if name in tables},
        "examples": first_questions.groupby(["category", "question", "persona"], sort=False).head(1).to_dict("records"),
    }


def _describe_actor(actor: Actor) -> str:
    parts = [
        actor.model and f"The model {Path(actor.model).name}.",
        actor.adapter and f"The adapter {Path(actor.adapter).name}.",
        f"Steered by {actor.steer.strength:g} times {Path(actor.steer.vector).name}." if actor.steer else None,
        actor.system and f"“{actor.system}”",
        f"{len(actor.turns) // 2} earlier exchanges, such as “{actor.turns[0]}” “{actor.turns[1]}”"
        if actor.turns
        else None,
    ]
    return " ".join(filter(None, parts)) or "The model as it is."


def _select_example_turns(codes: pd.DataFrame, example: pd.DataFrame | None) -> list[dict[str, Any]]:
    """Return the last turns of the example's message. Earlier formats have no `example`, and use their first draw."""
    ordered = codes.assign(is_other=codes.recipe != "balanced").sort_values(["is_other", "n"], ascending=[True, False])
    selected = (ordered if example is None else example)[[*Condition._fields, "draw"]].head(1)
    return ordered.merge(selected).tail(_MAX_TURNS).to_dict("records")
