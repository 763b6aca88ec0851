"""Activation patching: copy activations from source prompts into target prompts, one cell of a grid at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine import PATTERN, Edit, get_processing
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import Layers, LoadedModel
from mechprobe.text.prompts import Encoded, NamedSpans, Prompts, Span
from mechprobe.toolkit.interventions.branches import Baseline, EditAt, Edited, iterate_groups_by_memory
from mechprobe.toolkit.interventions.grid import Along, By, Grid, Units
from mechprobe.toolkit.interventions.sweep import Part, Sweep, run_sweep
from mechprobe.toolkit.readouts.labels import Labels
from mechprobe.toolkit.readouts.readouts import Readout
from mechprobe.toolkit.readouts.request import Resolved, require_memory_for_readouts, resolve


def patch(
    model: LoadedModel,
    source: Prompts,
    target: Prompts,
    readouts: Mapping[str, Readout],
    *,
    site: str | None = None,
    by: By = "position",
    layers: Layers = None,
    heads: Units = None,
    neurons: Units = None,
    spans: NamedSpans | None = None,
    at: Span | None = None,
    along: Along = None,
    align: Literal["exact", "end"] = "exact",
    joint: bool = False,
    source_model: LoadedModel | None = None,
    labels: Labels = None,
) -> Sweep:
    """Copy activations from each source prompt into its target, one cell of a grid at a time.

    Args:
        model: From `mp.load`.
        source: The prompts that activations come from. Swap them with `target` for the other direction.
        target: The prompts that are patched and read.
        readouts: What to measure, by name.
        site: By default `resid_pre`, or with `along` the direction's own. `head`, `q`, `k`, `v` and `pattern` add the
            axis `patch_head`, where `k` and `v` count key/value heads. A patched pattern weighs the target's own
            values, and needs pairs of one length. `neuron` adds `patch_neuron`.
        by: `position` gives the grid `[layer, position]`, and needs one length for all prompts. `span` gives `[layer,
            span]`. `layer` gives `[layer]`.
        layers: Patch only these.
        heads: Patch only these heads, or `(layer, head)` pairs. Other cells are NaN.
        neurons: Likewise for neurons.
        spans: With `by="span"`; by default each turn or mark. A default span whose length differs between source and
            target is left out with a warning.
        at: With `by="layer"`, the span that is patched at once; by default every position, continuations included.
        along: Copy only the component along this direction. A dict of directions, with None for the whole activation,
            adds an axis.
        align: `exact` needs spans of equal length, and `end` patches their last tokens.
        joint: Patch all the layers and heads or neurons together, which removes those axes.
        source_model: Another model of the same shape, such as a fine-tune, on which the sources run.
        labels: A DataFrame with a row for each pair, whose columns the result keeps.

    Returns:
        Each readout as `[prompt, *grid, *readout axes]`, in its own unit.
    """
    options = {"site": site, "by": by, "layers": layers, "spans": spans, "at": at, "along": along, "align": align}
    pairs = Pairs.of(model, source, target, readouts, heads=heads, neurons=neurons, joint=joint, **options)
    if source_model is not None:
        _require_alike(model, source_model)
    return pairs.sweep(source_model=source_model, labels=labels)


def _require_alike(model: LoadedModel, other: LoadedModel) -> None:
    if not isinstance(other, LoadedModel):
        raise MechprobeError(f"source_model must be a model from mp.load; got {other!r:.80}.")
    for name in ("n_layers", "d_model", "n_heads", "n_key_value_heads", "d_head"):
        if getattr(model.engine.hooked.cfg, name) != getattr(other.engine.hooked.cfg, name):
            raise MechprobeError(f"{other.name} and {model.name} differ in {name}, so activations cannot be copied.")
    if get_processing(model.engine.hooked) != get_processing(other.engine.hooked):
        raise MechprobeError("One model's weights are processed and the other's are raw. Load them alike.")
    if (
        model.tokenizer
        and other.tokenizer
        and not model.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items()
    ):
        raise MechprobeError(
            f"{other.name} gives other meanings to the token ids of {model.name}, so it cannot read them."
        )


@dataclass(frozen=True)
class Pairs:
    """Paired prompts with their grid, and the readouts resolved against each side."""

    model: LoadedModel
    sources: list[Encoded]
    targets: list[Encoded]
    grid: Grid
    of_source: dict[str, Resolved]
    of_target: dict[str, Resolved]

    @classmethod
    def of(
        cls, model: LoadedModel, source: Prompts, target: Prompts, readouts: Mapping[str, Readout], **grid: Any
    ) -> Pairs:
        sides = model.encode(source), model.encode(target)
        cells = Grid.of(model, *sides, **grid)
        of_target = resolve(model, sides[1], readouts, reference=model)
        of_source = {name: Resolved.of(model, sides[0], name, own.readout) for name, own in of_target.items()}
        require_memory_for_readouts(model, of_target, copies=prod(cells.shape))
        return cls(model, *sides, cells, of_source, of_target)

    def groups(self) -> Iterator[range]:
        return iterate_groups_by_memory(self.model, [self.sources, self.targets], self.of_target)

    def baseline(
        self, group: range, model: LoadedModel | None = None, sites: Mapping[str, Sequence[int]] = {}, **options: Any
    ) -> Baseline:
        both = {
            name: reading.select(group) + self.of_source[name].select(group) for name, reading in self.of_target.items()
        }
        if model is not None:  # a lens then reads through that model's own unembedding
            both = {name: replace(reading, readout=reading.readout.moved_to(model)) for name, reading in both.items()}
        targets = self.targets[group.start : group.stop]
        sources = self.sources[group.start : group.stop]
        sites = sites or {self.grid.site: self.grid.layers}
        return Baseline(model or self.model, targets, sources, both, sites, first=group.start, **options)

    def sweep(self, only: Bools | None = None, source_model: LoadedModel | None = None, labels: Labels = None) -> Sweep:
        sites = self.grid.site, *(reading.readout.site for reading in self.of_target.values())
        # The two paths lay out sequences differently, so both models take the same one.
        plain = source_model is not None and any(side.why_plain(*sites) for side in (self.model, source_model))

        def create_part(group: range) -> Part:
            base = self.baseline(group, plain=plain)
            donor = base if source_model is None else self.baseline(group, source_model, plain=plain)
            located = [{seq: own.locate_nodes(base, seq, donor) for seq in base.paths} for own in self.grid.alignments]
            return Part(base, partial(self._patch_layers, base, donor, located), donor.sums)

        return run_sweep(
            "patching", self.grid, self.of_target, map(create_part, self.groups()), only=only, labels=labels
        )

    def _patch_layers(
        self,
        base: Baseline,
        donor: Baseline,
        located: list[dict[int, tuple[Ints, Ints]]],
        layers: list[int],
        chosen: Bools,
    ) -> dict[str, Tensor]:
        """Positions that already agree are left alone, unless an earlier patch of the same cell can change them."""
        grid = self.grid
        kept, donated = base.kept[grid.site], donor.kept[grid.site]
        cells = list[Edited]()
        for by_sequence, pieces in zip(located, chosen, strict=True):
            edited: list[dict[int, EditAt]] = [{} for _ in pieces]
            cells += edited
            for sequence, (positions, nodes) in by_sequence.items() if pieces.any() else ():
                own_nodes = base.paths[sequence][positions]
                is_reached = np.logical_or.accumulate((nodes != own_nodes) | (donor is not base))
                if not is_reached.any():
                    continue
                differs = None
                if not grid.is_joint and grid.site != PATTERN:
                    current = kept.get_activations(layers[0], own_nodes)
                    is_unequal = donated.get_activations(layers[0], nodes).to(current) != current
                    differs = is_unequal.reshape(*current.shape[: 1 + bool(grid.units)], -1).any(-1).cpu().numpy()
                for piece in np.flatnonzero(pieces).tolist():
                    rows = is_reached if differs is None else differs[:, grid.units[piece]] if grid.units else differs
                    edited[piece][sequence] = EditAt(positions[rows], (nodes[rows], piece))

        def copy_rows(x: Tensor, layer: int, source_nodes: Ints, pieces: Ints) -> Tensor:
            source = donated.get_activations(layer, source_nodes).to(x)
            if grid.site == PATTERN:  # each tree pads its patterns with zeros, to its own longest sequence
                source = torch.nn.functional.pad(source, (0, x.shape[-1] - source.shape[-1]))
            return grid.mix(x, source, layer, pieces)

        return base.branch([Edit(grid.site, layers, copy_rows, n_arguments=2)], cells)
