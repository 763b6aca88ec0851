"""A figure for every choice in the page's menus."""

import json
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import notice
from mechprobe.study.labels import Tables


def list_menus(tables: Tables) -> dict[str, list[Any]]:
    table = tables["behaviour"]
    sizes = sorted(set(table.n.tolist()) - {0}, reverse=True)
    traits = {"trait": tables["vector"].trait.unique().tolist()} if "trait" in tables["vector"] else {}
    recipes = sorted(table.recipe.unique(), key=lambda recipe: recipe != "balanced")  # that of the opening answer first
    return {"recipe": recipes, "source": table.source.unique().tolist(), "n": sizes} | traits


def build_panel(
    draw: Callable[..., Figure], menus: Mapping[str, list[Any]], conditions: pd.DataFrame, **fields: str
) -> dict[str, Any]:
    """A figure for every choice in its menus, keyed by the choices' indices."""
    figures = {}
    for choice in product(*map(enumerate, menus.values())):
        labels = {name: label for name, (_, label) in zip(menus, choice, strict=True)}
        of_recipe = conditions[conditions.recipe == labels["recipe"]] if "recipe" in labels else conditions
        # A recipe with one source or one N has it whatever the menus say.
        labels |= {
            name: of_recipe[name].tolist()[0]
            for name in {"source", "n"} & set(labels)
            if of_recipe[name].nunique() == 1
        }
        try:
            figure = draw(**labels)
        except MechprobeError:
            figure = notice(f"This run has nothing for {', '.join(f'{key} {value}' for key, value in labels.items())}.")
        label = "-".join(f"n{value}" if key == "n" else str(value) for key, value in labels.items())
        figures[",".join(str(index) for index, _ in choice)] = json.loads(figure.to_json(engine="json")) | {
            "condition": label
        }
    return {"menus": list(menus), "figures": figures, **fields}
