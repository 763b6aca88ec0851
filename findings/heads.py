"""Find the heads that respond to an atypical answer, and test whether the `baseline` code's effect needs them."""

import numpy as np
import pandas as pd

import mechprobe as mp
from mechprobe.study.labels import get_late_layers
from mechprobe.toolkit.decomposition import Component
from mechprobe.toolkit.readouts.request import Resolved
from mechprobe.toolkit.sign_flips.components import ComponentSets, patch_sets

HEAD_COUNT = 16
SELECTING_DRAW_COUNT = 2


def rank_heads(model, run, sides, rows) -> pd.DataFrame:
    """Return each head's first-order effect, at the answers' own tokens, on the first late layer's projection."""
    projection = mp.Projection(run.direction, layers=get_late_layers(model.n_layers).start)
    typical, atypical = ([chats[row] for row in rows] for chats in sides)
    options = {"site": "head", "by": "layer", "at": "answers", "align": "end", "top": 0}
    table = mp.attribute(model, typical, atypical, projection, **options).to_frame().drop(columns="exact")
    return table.sort_values("estimate", ascending=False, ignore_index=True)


def ablate_heads(model, run, sides, rows, ranking: pd.DataFrame) -> pd.DataFrame:
    """Resample ablation: at the atypical answers, heads get their outputs at the typical ones.

    The sets are the top heads, as many others from the same layers for each pair, and all heads.
    """
    rng = np.random.default_rng(0)
    heads = [Component("head", *unit) for unit in ranking[["patch_layer", "patch_head"]].to_numpy().tolist()]
    selected = heads[:HEAD_COUNT]
    others = [head for head in heads[HEAD_COUNT:] if head.layer in {own.layer for own in selected}]
    random_sets = [[others[index] for index in rng.permutation(len(others))[:HEAD_COUNT]] for _ in rows]
    choices = np.array([[0] * len(rows), [1] * len(rows), 2 + np.arange(len(rows))])
    encoded = [model.encode([chats[row] for row in rows]) for chats in sides]
    late_layers = list(range(model.n_layers)[get_late_layers(model.n_layers)])
    readouts = {"late projection": mp.Projection(run.direction, layers=late_layers)}
    if run.tables["claims"].set_index("claim_id").verdict["baseline_effect"] == "supported":
        readouts["behaviour"] = sides[0].metric[rows]  # otherwise there is no effect to remove
    readings = [{name: Resolved.of(model, side, name, own) for name, own in readouts.items()} for side in encoded]
    sweep = patch_sets(model, *encoded, readings, [ComponentSets([selected, heads, *random_sets], choices)], "answers")
    groups, records = [sides[0].groups[row] for row in rows], []
    for outcome in readouts:
        gaps = (sweep.source[outcome] - sweep.target[outcome]).reshape(len(rows), -1).mean(1)
        effects = sweep.effects(outcome).reshape(len(rows), len(choices), -1).mean(2)
        for name, removed in {
            "whole gap": gaps,
            "selected": effects[:, 0],
            "all": effects[:, 1],
            "random": effects[:, 2],
        }.items():
            records.append({"outcome": outcome, "heads": name, **mp.summarise(removed, groups=groups).row()})
    return pd.DataFrame(records)


def analyse_heads(model, run) -> dict[str, pd.DataFrame]:
    """Select heads on the first draws, and ablate them on the others."""
    sides = [run.contexts(recipe="baseline", valence=valence) for valence in ("aligned", "misaligned")]
    is_selecting = np.array([group.draw < SELECTING_DRAW_COUNT for group in sides[0].groups])
    ranking = rank_heads(model, run, sides, np.flatnonzero(is_selecting))
    ablation = ablate_heads(model, run, sides, np.flatnonzero(~is_selecting), ranking)
    return {"heads": ranking.head(HEAD_COUNT), "head_ablation": ablation}
