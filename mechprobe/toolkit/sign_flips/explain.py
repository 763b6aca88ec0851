"""`mp.explain_flips`: the steps of docs/method.md, "Explaining a flip", in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arrays import Floats, Ints, as_floats, to_builtin
from mechprobe.engine import upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.progress import Task
from mechprobe.stats.bands import Stretch, compute_band, find_stretches
from mechprobe.stats.intervals import Estimate, Group, summarise
from mechprobe.stats.probing import auc
from mechprobe.text.prompts import Encoded, NamedSpans, Prompts, Span, get_groups, name_spans, names
from mechprobe.tidy import tidy
from mechprobe.toolkit.decomposition import Component, Decomposition, decompose_layers, require_unedited_stream
from mechprobe.toolkit.directions.direction import Direction, require_direction
from mechprobe.toolkit.interventions.gradients import require_one_number
from mechprobe.toolkit.readouts.read import read
from mechprobe.toolkit.readouts.readouts import Projection, Readout
from mechprobe.toolkit.readouts.request import Resolved, resolve
from mechprobe.toolkit.sign_flips import components, location
from mechprobe.toolkit.sign_flips.explanation import FlipExplanation

_RANDOM_DIRECTION_COUNT = 16
_SHORTLIST_FACTOR = 3
_MIN_RECOVERY = 0.1
_ROUNDING = 1e-5  # of a state's norm: a smaller gap is not significant, however little it varies
_CONTRIBUTION_COLUMNS = [
    "explained_layer",
    "name",
    "component",
    "layer",
    "head",
    "source_span",
    "value",
    "ci_low",
    "ci_high",
    "is_selected",
]
_PATCHING_COLUMNS = [
    "explained_layer",
    "component_set",
    "components",
    "outcome",
    "effect",
    "ci_low",
    "ci_high",
    "gap",
    "recovery",
    "is_restoration",
]


def explain_flips(
    model: LoadedModel,
    positive: Prompts,
    negative: Prompts,
    direction: Direction,
    readout: Readout | None = None,
    groups: Sequence[Any] | None = None,
    *,
    source_spans: NamedSpans | None = None,
    component_count: int = 3,
    validation: tuple[Prompts, Prompts] | None = None,
) -> FlipExplanation:
    """Find where the gap `positive` minus `negative` along a direction changes sign over layers, and why.

    A gap under 1e-5 of the state's norm is taken for rounding. With no flip, the most significant layer is explained.

    Args:
        model: From `mp.load`.
        positive: Prompts, which are read where the direction was fitted.
        negative: Their partners, in the same order.
        direction: Gaps are on its scale, with the fitted means at ±1.
        readout: One number for each pair, such as a `LogOdds`, on which the patches are also measured.
        groups: A label for each pair. Intervals are over groups, and a group is never divided between the halves.
        source_spans: What heads' contributions are split by. By default the marks, or `system`, `answers`, `question`
            and `last`.
        component_count: How many heads and MLPs are selected and patched on each side of a flip.
        validation: Prompts of the direction's two classes that it was not fitted on, for its AUC. By default the AUC is
            that between `positive` and `negative`, whichever lies higher.
    """
    direction = require_direction(direction, "explain_flips").check(model)
    pairs = _PairedPrompts.create(model, positive, negative, groups)
    if direction.site != "resid_post" or model.n_layers < 2:
        raise MechprobeError(
            f"explain_flips needs two layers and a direction at resid_post; got site={direction.site!r}."
        )
    if not isinstance(component_count, int | np.integer) or component_count < 1:
        raise MechprobeError(f"component_count must be a positive integer; got {component_count!r}.")
    require_unedited_stream(model, model.n_layers - 1, "explain_flips")
    spans = _choose_spans(pairs.prompts) if source_spans is None else name_spans(source_spans, "source_spans")
    for prompt in pairs.prompts:  # a span that is missing is refused before any work
        prompt.positions([name for span in spans.values() for name in names(span)])
    readings = [] if readout is None else pairs.resolve_sides(model, readout)
    with Task("explaining", 4) as task:
        task.step()
        tables, layers = _locate_flips(model, pairs, direction, validation)
        contributions, effects = pd.DataFrame(columns=_CONTRIBUTION_COLUMNS), pd.DataFrame(columns=_PATCHING_COLUMNS)
        if layers:
            task.step()
            parts = decompose_layers(model, pairs.prompts, direction, layers, direction.prompt_span, spans)
            gaps = {
                layer: pairs.subtract_sides(own.values) / direction.get_scale(layer) for layer, own in parts.items()
            }
            task.step()
            signs = {layer: np.sign(tables["gaps"].effect[layer]) for layer in layers}
            selected, candidates = _select_components(model, pairs, direction, parts, gaps, signs, component_count)
            contributions = _tabulate_contributions(pairs, parts, gaps, selected)
            task.step()
            if selected := {layer: own for layer, own in selected.items() if own}:
                effects = _patch_components(model, pairs, direction, readings, selected, candidates)
    return FlipExplanation(contributions=contributions, patching_effects=effects, **tables)


@dataclass(frozen=True)
class _PairedPrompts:
    positive: list[Encoded]
    negative: list[Encoded]
    groups: list[Any]
    selecting: Ints  # the pairs of every other group
    confirming: Ints

    @classmethod
    def create(cls, model: LoadedModel, positive: Prompts, negative: Prompts, groups: Any) -> "_PairedPrompts":
        first, second = model.encode(positive), model.encode(negative)
        if isinstance(groups, str):
            raise MechprobeError(f"groups must have a label for each pair; got {groups!r}.")
        if groups is None:
            groups = get_groups(first) or range(len(first))
        groups = groups.tolist() if hasattr(groups, "tolist") else list(groups) if np.iterable(groups) else [groups]
        if not len(first) == len(second) == len(groups):
            raise MechprobeError(
                f"There are {len(first)} positive prompts, {len(second)} negative ones and {len(groups)} groups; give "
                "one of each for every pair."
            )
        keys = [group.draw if isinstance(group, Group) else str(to_builtin(group)) for group in groups]
        if (indices := pd.factorize(np.array(keys))[0]).max() < 1:
            raise MechprobeError(
                "explain_flips needs at least two pairs, in two groups: one to select and one to confirm."
            )
        return cls(first, second, groups, np.flatnonzero(indices % 2 == 0), np.flatnonzero(indices % 2))

    @property
    def prompts(self) -> list[Encoded]:
        return self.positive + self.negative

    def select_sides(self, rows: Ints) -> tuple[list[Encoded], list[Encoded]]:
        return [self.positive[row] for row in rows], [self.negative[row] for row in rows]

    def subtract_sides(self, values: Tensor) -> Floats:
        """Return positive minus negative, for values of `prompts`."""
        return np.subtract(*np.split(as_floats(values), 2))

    def estimate_mean(self, values: Floats, rows: Ints | None = None) -> Estimate:
        """`values` has a row for each pair, or for each of `rows`."""
        return summarise(values, groups=self.groups if rows is None else [self.groups[row] for row in rows])

    def resolve_sides(self, model: LoadedModel, readout: Readout) -> list[Resolved]:
        """Return the readout on the confirming pairs' positive prompts, and on their negative ones."""
        of_target = resolve(model, self.negative, {"readout": readout}, reference=model)["readout"]
        require_one_number(model, of_target)
        of_source = Resolved.of(model, self.positive, "readout", of_target.readout)
        return [own.select(self.confirming) for own in (of_source, of_target)]


class _MultiProjection(Readout):
    """The dot products with several vectors at each layer."""

    def __init__(self, vectors: Float[Tensor, "layer d_model vector"], **options: Any) -> None:
        super().__init__(**options)
        self.vectors = vectors

    def measure(self, x: Float[Tensor, "pos d_model"], layer: int) -> Float[Tensor, "pos vector"]:
        return x @ upload(self.vectors[layer], x.device)


class _Norm(Readout):
    def measure(self, x: Float[Tensor, "pos d_model"], layer: int) -> Float[Tensor, " pos"]:
        return x.norm(dim=-1)


def _choose_spans(prompts: Sequence[Encoded]) -> dict[str, Span]:
    """Return those that all the prompts have, with their numbered answers as one."""
    partitions = [["answers" if name.startswith("answer ") else name for name in own.partition()] for own in prompts]
    shared = [name for name in partitions[0] if not name.startswith("user ") and all(name in own for own in partitions)]
    return {name: name for name in shared}


def _locate_flips(
    model: LoadedModel, pairs: _PairedPrompts, direction: Direction, validation: tuple[Prompts, Prompts] | None
) -> tuple[dict[str, pd.DataFrame], list[int]]:
    """Return the tables that one read gives, and the layers to explain."""
    at, all_layers = direction.prompt_span, list(range(model.n_layers))
    sites = {"state": "resid_post"} | {
        name: site
        for name, site in (("attention", "attn_out"), ("mlp", "mlp_out"))
        if model.engine.sites.get_layers(site) == all_layers
    }
    all_units = direction.units.T.expand(model.n_layers, -1, -1)
    random_units = torch.stack([direction.random(seed).units for seed in range(_RANDOM_DIRECTION_COUNT)], -1)
    readouts: dict[str, Readout] = {name: _MultiProjection(all_units, site=site, at=at) for name, site in sites.items()}
    out = read(model, pairs.prompts, readouts | {"random": _MultiProjection(random_units, at=at), "norm": _Norm(at=at)})
    cross = pairs.subtract_sides(out["state"])
    scales = np.array([direction.get_scale(layer) or np.nan for layer in all_layers])
    curve = pairs.estimate_mean(np.diagonal(cross, axis1=1, axis2=2) / scales)
    band = np.maximum(compute_band(curve), _ROUNDING * as_floats(out["norm"]).mean(0) / scales)
    if validation is None:
        aucs = auc(*np.split(as_floats(out["state"].diagonal(dim1=1, dim2=2)), 2))
        aucs = np.maximum(aucs, 1 - aucs)  # either side may lie higher
    elif not isinstance(validation, tuple | list) or len(validation) != 2:
        raise MechprobeError(f"validation must be two lists of prompts, one for each class; got {validation!r:.80}.")
    else:
        projection = {"x": Projection(direction, raw=True)}
        aucs = auc(*(as_floats(read(model, model.encode(side), projection)["x"]) for side in validation))
    random = np.quantile(np.abs(pairs.estimate_mean(pairs.subtract_sides(out["random"])).mean), 0.95, axis=-1) / scales
    stretches = find_stretches(curve.mean, band)
    outputs = {name: pairs.subtract_sides(out[name]) for name in sites if name != "state"}
    tables = {
        "gaps": tidy({"layer": None}, **curve.columns(), band=band, auc=aucs, random_directions=random),
        "flips": location.describe_flips(curve, stretches, cross, aucs, pairs.estimate_mean),
        "steps": location.split_steps(cross, outputs, pairs.estimate_mean),
        "cross": tidy({"layer": None, "vector_layer": None}, **pairs.estimate_mean(cross).columns()),
    }
    return tables, _choose_layers(stretches, np.abs(curve.mean) / band)


def _choose_layers(stretches: Sequence[Stretch], strengths: Floats) -> list[int]:
    """Return the significant layers next to each flip. Without a flip, return the most significant one."""
    if len(stretches) == 1:
        return [int(np.nanargmax(strengths))]
    return sorted({layer for first, second in pairwise(stretches) for layer in (first.layers[-1], second.layers[0])})


def _select_components(
    model: LoadedModel,
    pairs: _PairedPrompts,
    direction: Direction,
    parts: Mapping[int, Decomposition],
    gaps: Mapping[int, Floats],
    signs: Mapping[int, float],
    count: int,
) -> tuple[dict[int, list[Component]], dict[int, list[Component]]]:
    """Return, by layer, the selected components and all that could have been.

    Those that write most of the gap's sign are shortlisted. Gradients then rank them by their effect through later
    layers too. Both use only the selecting pairs.
    """
    shortlists, candidates, rows = {}, {}, pairs.selecting
    for layer, decomposition in parts.items():
        totals: dict[Component, float] = {}
        for component, value in zip(
            decomposition.components, pairs.estimate_mean(gaps[layer][rows], rows).mean, strict=True
        ):
            if (site := components.SITES.get(component.part)) and model.engine.sites.find_site(
                site, component.layer or 0
            ):
                whole = component._replace(source_span=None)
                totals[whole] = totals.get(whole, 0) + signs[layer] * value
        candidates[layer] = sorted(totals, key=lambda component: -totals[component])
        shortlists[layer] = [own for own in candidates[layer][: _SHORTLIST_FACTOR * count] if totals[own] > 0]
    listed = list(dict.fromkeys(component for own in shortlists.values() for component in own))
    if max(map(len, shortlists.values())) <= count:
        return shortlists, candidates
    sources, targets = pairs.select_sides(rows)
    projection = Resolved.of(model, targets, "projection", Projection(direction, layers=list(parts)))
    estimates = components.estimate_effects(model, sources, targets, projection, listed, direction.prompt_span)
    for (layer, shortlist), means in zip(shortlists.items(), pairs.estimate_mean(estimates, rows).mean, strict=True):
        ranks = np.argsort([-signs[layer] * means[listed.index(component)] for component in shortlist])
        shortlists[layer] = [shortlist[rank] for rank in ranks[:count]]
    return shortlists, candidates


def _tabulate_contributions(
    pairs: _PairedPrompts,
    parts: Mapping[int, Decomposition],
    gaps: Mapping[int, Floats],
    selected: Mapping[int, list[Component]],
) -> pd.DataFrame:
    tables = [
        own.parts.assign(
            explained_layer=layer,
            name=[str(component) for component in own.components],
            is_selected=[component._replace(source_span=None) in selected[layer] for component in own.components],
            **pairs.estimate_mean(gaps[layer]).columns(),
        ).sort_values("effect", key=abs, ascending=False)
        for layer, own in parts.items()
    ]
    table = pd.concat(tables, ignore_index=True).rename(columns={"part": "component", "effect": "value"})
    return table[_CONTRIBUTION_COLUMNS]


def _patch_components(
    model: LoadedModel,
    pairs: _PairedPrompts,
    direction: Direction,
    readout_sides: Sequence[Resolved],
    selected: Mapping[int, list[Component]],
    candidates: Mapping[int, list[Component]],
) -> pd.DataFrame:
    """Each confirming pair has a random set of its own, so the control's mean is over many sets at the cost of one."""
    rows, layers, rng = pairs.confirming, list(selected), np.random.default_rng(0)
    sides, projection = pairs.select_sides(rows), Projection(direction, layers=layers)
    readings = [{"projection": Resolved.of(model, side, "projection", projection)} for side in sides]
    for side_readings, reading in zip(readings, readout_sides, strict=False):
        side_readings["readout"] = reading
    steps = []
    for layer, own in selected.items():
        others = [component for component in candidates[layer] if component not in own]
        random_sets = [[others[index] for index in rng.permutation(len(others))[: len(own)]] for _ in rows]
        steps.append(components.ComponentSets([own, *random_sets], np.outer([0, 1], 1 + np.arange(len(rows)))))
    sweep = components.patch_sets(model, *sides, readings, steps, [*names(direction.prompt_span), "response"])
    records = []
    for (step, layer), outcome in ((item, name) for item in enumerate(layers) for name in sweep):
        column = step if outcome == "projection" else 0
        effects = as_floats(sweep.effects(outcome)[:, step].reshape(len(rows), 2, -1)[..., column])
        differences = as_floats(sweep.source[outcome] - sweep.target[outcome]).reshape(len(rows), -1)[:, column]
        gap = float(pairs.estimate_mean(differences, rows).mean)
        for cell, (name, label) in enumerate({"selected": ", ".join(map(str, selected[layer])), "random": ""}.items()):
            if cell and len(candidates[layer]) == len(selected[layer]):
                effects[:, cell] = np.nan  # there is no other component
            effect, low, high = pairs.estimate_mean(effects[:, cell], rows).row().values()
            recovery = effect / gap if gap else np.nan
            is_restoration = low * high > 0 and recovery >= _MIN_RECOVERY
            records.append((layer, name, label, outcome, effect, low, high, gap, recovery, is_restoration))
    return pd.DataFrame(records, columns=_PATCHING_COLUMNS)
