"""The tables of gaps and effects: by outcome, by recipe (the ladder) and by trait."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mechprobe.stats.bands import compute_band
from mechprobe.stats.intervals import Estimate
from mechprobe.study.analysis.effects import (
    LATE_PROJECTION,
    Effects,
    compute_share_columns,
    list_targets,
    mask_cells,
    pool_gaps,
)
from mechprobe.study.analysis.evidence import Evidence
from mechprobe.study.labels import ALL, PERSONAS, PROMPT, STYLE, TOKEN_OUTCOMES, Tables
from mechprobe.tidy import tidy


def build_outcome_tables(effects: Effects, outcome: str) -> Tables:
    """Return the outcome's totals for each category, and `NAME_parts`, with every part and the target `all`."""
    estimate_scale = cache(lambda targets: effects.estimate_scale(outcome, targets))
    labels, estimates, targets = zip(*_estimate_parts(effects, outcome), strict=True)
    stacked, scale = (
        Estimate(*(np.stack([getattr(own, name) for own in group]) for name in ("mean", "se", "df")))
        for group in (estimates, [estimate_scale(own) for own in targets])
    )
    axes: dict[str, Any] = {
        str(axis).removeprefix(f"{outcome}_"): effects.dataset[axis].to_numpy()
        for axis in effects.dataset[outcome].dims[1:]
    }
    test = {"band": stacked.half_width(comparisons=estimates[0].mean.size)} if axes else {"p": stacked.p}
    values = tidy({"row": None} | axes, **stacked.columns(), **test, **compute_share_columns(stacked, scale))
    parts = pd.DataFrame(labels).iloc[values.pop("row")].reset_index(drop=True).join(values)
    if outcome == "projection":
        parts["raw_effect"] = parts.effect * parts.merge(effects.tables["vector"], "left", ["trait", "layer"]).norm / 2
    totals = parts[(parts.part == "total") & (parts.target != ALL) & (parts.safe == ALL)]
    return {
        outcome: totals.drop(columns=["part", "safe", "identifiable", "trait"]),
        f"{outcome}_parts": parts.drop(columns=["trait", "safe"] if axes else "trait"),
    }


def _estimate_parts(effects: Effects, outcome: str) -> Iterator[tuple[dict[str, Any], Estimate, tuple[str, ...]]]:
    """An outcome with one value for each question is also split by which answer is safe."""
    traits = dict(zip(effects.labels["target"], effects.labels["trait"], strict=True))
    for condition in effects.conditions:
        data = effects.data[condition]
        parts, signs = data.compute_parts(outcome), data.get_label("safe_sign")
        sides = {ALL: ~np.isnan(signs)} | ({"yes": signs > 0, "no": signs < 0} if parts["total"][0].ndim == 2 else {})
        masks = {
            (target, side): data.select_cells(target) & sides[side]
            for target, side in product([*data.targets, ALL], sides)
        }
        own_targets = tuple(list_targets([data], data.trait))
        for valence, part in product((*PERSONAS, "gap"), parts):
            is_identifiable = data.is_identifiable(valence, part)
            gap, centre = (cells * (1 if is_identifiable else np.nan) for cells in parts[part])
            factor = {"aligned": 0.5, "misaligned": -0.5, "gap": 1}[valence]
            for (target, side), mask in ((key, mask) for key, mask in masks.items() if mask.any()):
                if valence == "gap" or not is_identifiable:
                    estimate = effects.estimate_mean(mask_cells(gap * factor, mask))
                elif (np.isnan(centre) == np.isnan(gap)).all():
                    estimate = effects.estimate_mean(mask_cells(centre + gap * factor, mask))
                else:  # uncorrelated: swapping Yes and No changes the sign of a gap's noise, and not of a centre's
                    estimate = effects.estimate_mean(mask_cells(gap * factor, mask)) + effects.estimate_mean(
                        mask_cells(centre, mask)
                    )
                labels = {**condition._asdict(), "target": target, "valence": valence, "part": part, "safe": side}
                labels |= {"identifiable": is_identifiable, "trait": traits.get(target, data.trait)}
                yield labels, estimate, own_targets if target == ALL else (target,)


def build_ladder_table(effects: Effects) -> pd.DataFrame:
    """The personas themselves and then each recipe, on each trait. The style trait's row follows each recipe's."""
    outcomes = {name: name for name in ("behaviour", "projection", LATE_PROJECTION)}
    outcomes |= {"choice": "safe lean"} if has_values(effects, "choice") else {}
    outcomes |= {"said": "said"} if effects.judges is not None else {}
    outcomes |= {"tokens": TOKEN_OUTCOMES["log_ratio"]} if "tokens" in effects.tables else {}
    tables = []
    for trait in effects.traits:
        rungs = {PROMPT: [data for data in effects.data.values() if data.condition.recipe == PROMPT]}
        for recipe in effects.recipes:
            rungs[recipe] = effects.select_conditions(trait, recipe)
            rungs[f"{recipe}, {STYLE}"] = (
                effects.select_conditions(STYLE, recipe) if trait != STYLE and rungs[recipe] else []
            )
        for (rung, sources), (name, outcome) in product(rungs.items(), outcomes.items()):
            if targets := list_targets(sources, trait):
                scale = effects.estimate_scale(outcome, targets)
                estimate = scale if rung == PROMPT else effects.estimate_mean(pool_gaps(sources, outcome, trait))
                if name in ("said", "tokens") and rung != PROMPT:  # identical replies would hide a rare change
                    evidence = Evidence(effects, trait, sources[0].condition.recipe, conditions=tuple(sources))
                    estimate = evidence.test_replies(outcome).estimate or estimate
                # The personas' own row shows how well the scale is known.
                shares = compute_share_columns(
                    estimate, Estimate(scale.mean, scale.se * (scale.p > 0.05), scale.df) if rung == PROMPT else scale
                )
                band = {"band": compute_band(estimate)} if estimate.mean.ndim else {}
                table = tidy({"layer": None} if band else {}, **estimate.columns(), **shares, **band)
                tables.append(
                    table.assign(
                        trait=trait, rung=rung, n=sources[0].condition.n, targets=", ".join(targets), outcome=name
                    )
                )
    columns = [
        "trait",
        "rung",
        "n",
        "targets",
        "outcome",
        "layer",
        "effect",
        "ci_low",
        "ci_high",
        "share",
        "share_low",
        "share_high",
        "band",
    ]
    return pd.concat(tables, ignore_index=True)[columns]


def describe_estimate(estimate: Estimate, scale: Estimate | None = None) -> dict[str, float]:
    """Return the columns of one mean: its interval and `p`, and with `scale` its share."""
    shares = compute_share_columns(estimate, scale) if scale else {}
    return estimate.row() | {name: float(value) for name, value in {"p": estimate.p, **shares}.items()}


def build_trait_table(effects: Effects) -> pd.DataFrame:
    """What each trait's message does to each trait."""
    rows = []
    for source, recipe, target in (
        product(effects.traits, effects.recipes, effects.traits) if len(effects.traits) > 1 else ()
    ):
        if targets := list_targets(sources := effects.select_conditions(source, recipe), target):
            estimate = effects.estimate_mean(pool_gaps(sources, "behaviour", target))
            labels = {"recipe": recipe, "n": sources[0].condition.n, "source": source, "target": target}
            rows.append(labels | describe_estimate(estimate, effects.estimate_scale("behaviour", targets)))
    return pd.DataFrame(rows)


def has_values(effects: Effects, outcome: str) -> bool:
    """Whether the outcome was read after any recipe's messages, and not only for the personas themselves."""
    return (
        outcome in effects.dataset
        and not np.isnan(effects.get_values(outcome)[effects.labels["recipe"] != PROMPT]).all()
    )
