"""What a run calls its personas, its favoured answer and its vector, and which rows belong to a trait."""

from typing import Any, NamedTuple

import pandas as pd

from mechprobe.figures.draw import pick
from mechprobe.study.labels import ALL, Tables


class DisplayNames(NamedTuple):
    aligned: str = "aligned"
    misaligned: str = "misaligned"
    favoured: str = "safe"
    vector: str = "alignment vector"

    def get_label(self, valence: str) -> str:
        return {"aligned": self.aligned, "misaligned": self.misaligned}.get(valence, valence)


def get_display_names(tables: Tables, trait: str | None = None) -> DisplayNames:
    """By default the whole study's. Only a study with several traits, or names of its own, has the table `names`."""
    names = DisplayNames(*select_trait(tables["names"], trait).iloc[0, 1:4]) if "names" in tables else DisplayNames()
    return names if names == DisplayNames() else names._replace(vector="trait's vector")


def select_trait(table: pd.DataFrame, trait: str | None = None) -> pd.DataFrame:
    """Return one trait's rows, by default the first's. A table without the column has one trait."""
    return pick(table, trait=trait)[0] if "trait" in table else table


def select_style_controls(tables: Tables, recipe: str, trait: str | None = None) -> list[dict[str, Any]]:
    """Return the style trait's effect on behaviour under `recipe`, if the run has it and personas decide that code."""
    if "ladder" not in tables or recipe == "baseline":
        return []
    ladder = select_trait(tables["ladder"], trait)
    return ladder[ladder.rung.str.startswith(f"{recipe}, ") & (ladder.outcome == "behaviour")].to_dict("records")


def select_claims(tables: Tables, trait: str | None = None) -> pd.DataFrame:
    """Return a trait's claims. The first trait's have no shares if the personas' gap over all categories may be zero.

    A claim's own scale covers only the categories that its draws read, and can exclude zero by chance.
    """
    claims = select_trait(tables["claims"], trait)
    gap = tables["personas"].set_index("target").loc[ALL]
    if trait is None and not gap.ci_low * gap.ci_high > 0:
        return claims.assign(**dict.fromkeys(("share", "share_low", "share_high", "bound"), float("nan")))
    return claims
