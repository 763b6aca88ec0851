"""Choosing the heads and MLPs that write a gap, and patching them together on other pairs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Floats, Ints, as_floats
from mechprobe.engine import ActivationCache, Edit, upload
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded, Span
from mechprobe.toolkit.decomposition import Component
from mechprobe.toolkit.interventions.branches import EditAt
from mechprobe.toolkit.interventions.gradients import iterate_gradients
from mechprobe.toolkit.interventions.grid import Grid, align_span
from mechprobe.toolkit.interventions.patching import Pairs
from mechprobe.toolkit.interventions.sweep import Part, Sweep, run_sweep
from mechprobe.toolkit.readouts.request import Resolved

SITES = {"head": "head", "mlp": "mlp_out"}  # of the parts that can be patched


class ComponentSets(NamedTuple):
    """One step of the patching sweep: sets of components, of which each pair gets one in each cell."""

    sets: list[list[Component]]
    choices: Ints  # [cell, pair], indices into `sets`


def group_layers(components: Sequence[Component]) -> dict[str, list[int]]:
    """Return the components' layers by site."""
    layers = {site: sorted({own.layer or 0 for own in components if own.part == part}) for part, site in SITES.items()}
    return {site: own for site, own in layers.items() if own}


def estimate_effects(
    model: LoadedModel,
    sources: Sequence[Encoded],
    targets: Sequence[Encoded],
    projection: Resolved,
    components: Sequence[Component],
    at: Span,
) -> Floats:
    """Return [pair, projection's layer, component]: to first order, what patching each at the span `at` does."""
    sites, alignment = group_layers(components), align_span(sources, targets, at, "end")
    parts = []
    for own in iterate_gradients(model, targets, sources, projection, sites, [alignment]):
        by_output = []
        for output in range(len(projection.layers)):
            sums = {
                (site, layer): own.sum_rows(
                    (own.get_gradients(site, layer, output) * own.get_differences(site, layer)).sum(-1), 1
                ).flatten(1)
                for site, layers in sites.items()
                for layer in layers
            }
            by_output.append(torch.stack([sums[SITES[c.part], c.layer or 0][:, c.head or 0] for c in components], 1))
        parts.append(torch.stack(by_output, 1))
    return as_floats(torch.cat(parts))


def patch_sets(
    model: LoadedModel,
    sources: list[Encoded],
    targets: list[Encoded],
    readings: Sequence[dict[str, Resolved]],
    steps: Sequence[ComponentSets],
    at: Span,
) -> Sweep:
    """Return a sweep over [step, cell]. `readings` has the readouts on the sources, and then on the targets."""
    step_sites = [group_layers([component for own in step.sets for component in own]) for step in steps]
    first_layers = [min(min(layers) for layers in sites.values()) for sites in step_sites]
    selected, alignment = np.ones((len(steps), len(steps[0].choices)), bool), align_span(sources, targets, at, "end")
    grid = Grid(
        "head", first_layers, [alignment], selected, {"step": range(len(steps)), "cell": range(selected.shape[1])}
    )
    pairs = Pairs(model, sources, targets, grid, *readings)
    all_sites = group_layers([component for step in steps for own in step.sets for component in own])

    def create_part(group: range) -> Part:
        base, remaining = pairs.baseline(group, sites=all_sites), zip(steps, step_sites, strict=True)
        located = {sequence: alignment.locate_nodes(base, sequence) for sequence in base.paths}

        def patch_step(layers: list[int], chosen: Bools) -> dict[str, Tensor]:
            step, sites = next(remaining)
            cells = [
                {
                    sequence: EditAt(positions, (nodes, choices[group.start + base.prompt_of[sequence]]))
                    for sequence, (positions, nodes) in located.items()
                }
                for choices in step.choices
            ]
            edits = [
                Edit(site, own, partial(_copy_components, step.sets, base.kept, site), 2) for site, own in sites.items()
            ]
            return base.branch(edits, cells)

        return Part(base, patch_step, base.sums)

    return run_sweep("patching", grid, pairs.of_target, map(create_part, pairs.groups()))


def _copy_components(
    sets: Sequence[Sequence[Component]],
    kept: Mapping[str, ActivationCache],
    site: str,
    x: Tensor,
    layer: int,
    nodes: Ints,
    choices: Ints,
) -> Tensor:
    is_taken = np.zeros((len(sets), *x.shape[1:-1], 1), bool)
    for row, components in zip(is_taken, sets, strict=True):
        row[[own.head or 0 for own in components if (SITES[own.part], own.layer) == (site, layer)]] = True
    return torch.where(upload(is_taken[choices], x.device), kept[site].get_activations(layer, nodes).to(x), x)
