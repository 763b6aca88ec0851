"""Ablation: replace activations by zero or by their mean, one cell of a grid at a time."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Bools, Ints
from mechprobe.engine import PATTERN, Edit, to_cpu, upload
from mechprobe.errors import MechprobeError
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Encoded, Prompts
from mechprobe.toolkit.interventions.branches import Baseline, EditAt, iterate_groups_by_memory
from mechprobe.toolkit.interventions.grid import By, Grid
from mechprobe.toolkit.interventions.sweep import Part, Sweep, run_sweep
from mechprobe.toolkit.readouts.labels import Labels
from mechprobe.toolkit.readouts.read import read
from mechprobe.toolkit.readouts.readouts import Activations, Readout
from mechprobe.toolkit.readouts.request import require_memory_for_readouts, resolve
from mechprobe.toolkit.readouts.terms import Term

_SUMS_AT_ONCE = 256  # prompts times alignments, while taking means


def ablate(
    model: LoadedModel,
    prompts: Prompts,
    readouts: Mapping[str, Readout],
    *,
    to: Literal["zero", "mean"] = "zero",
    site: str | None = None,
    by: By = "layer",
    labels: Labels = None,
    **options: Any,
) -> Sweep:
    """Remove one cell of a grid at a time. The result is a sweep with effects and no recovery.

    Args:
        model: From `mp.load`.
        prompts: Any prompts.
        readouts: What to measure, by name.
        to: `zero`, or `mean` over all the prompts' tokens in the ablated position or span. First tokens have a mean of
            their own.
        site: By default `head`, or with `along` the direction's own.
        by: As for `patch`.
        labels: As for `patch`.
        **options: The other options of `patch`.
    """
    if to not in ("zero", "mean"):
        raise MechprobeError(f"to must be 'zero' or 'mean', not {to!r}.")
    encoded = model.encode(prompts)
    grid = Grid.of(
        model,
        encoded,
        encoded,
        site=site or (None if {"along", "neurons"} & set(options) else "head"),
        by=by,
        **options,
    )
    if grid.site == PATTERN:
        raise MechprobeError("A pattern has no zero or mean. To remove a head's output, use site='head'.")
    resolved = resolve(model, encoded, readouts, reference=model)
    require_memory_for_readouts(model, resolved, copies=prod(grid.shape))
    means = _means(model, encoded, grid) if to == "mean" else None

    def replace_with(x: Tensor, layer: int, rows: Ints, pieces: Ints) -> Tensor:
        if means is None:
            return grid.mix(x, torch.zeros_like(x), layer, pieces)
        unpadded = means[rows, grid.layers.index(layer)][tuple(map(slice, x.shape))]
        return grid.mix(x, upload(unpadded, x.device), layer, pieces)

    def create_part(group: range) -> Part:
        selected = {name: reading.select(group) for name, reading in resolved.items()}
        base = Baseline(
            model, encoded[group.start : group.stop], [], selected, {grid.site: grid.layers}, first=group.start
        )
        alignments = [
            {sequence: alignment.locate_nodes(base, sequence)[0] for sequence in base.paths}
            for alignment in grid.alignments
        ]

        def ablate_layers(layers: list[int], chosen: Bools) -> dict[str, Tensor]:
            cells = [
                {
                    seq: EditAt(at, (_mean_rows(at, alignment, grid), piece))
                    for seq, at in alignments[alignment].items()
                    if swept
                }
                for (alignment, piece), swept in np.ndenumerate(chosen)
            ]
            return base.branch([Edit(grid.site, layers, replace_with, n_arguments=2)], cells)

        return Part(base, ablate_layers)

    return run_sweep(
        "ablating",
        grid,
        resolved,
        map(create_part, iterate_groups_by_memory(model, [encoded], resolved)),
        labels=labels,
    )


def _mean_rows(positions: Ints, alignment: int, grid: Grid) -> Ints:
    """Each alignment has a row of means, and one more row is that of the first token."""
    return np.where(positions == 0, len(grid.alignments), alignment)


class _SumsByAlignment(Activations):
    column_axis = "alignment"

    def __init__(self, grid: Grid, first: int) -> None:
        super().__init__(site=grid.site, layers=grid.layers)
        self.grid, self.first = grid, first

    def terms(self, prompts: Sequence[Encoded]) -> Iterator[Term]:
        for index in range(len(prompts)):
            yield Term(index, len(self.grid.alignments), (), np.array([0]), 1.0)
            for column, alignment in enumerate(self.grid.alignments):
                positions = alignment.target[self.first + index]
                yield Term(index, column, (), positions[positions > 0], 1.0)


def _means(model: LoadedModel, prompts: Sequence[Encoded], grid: Grid) -> Tensor:
    """[row, layer, ...]"""
    counts = [sum(np.count_nonzero(positions) for positions in alignment.target) for alignment in grid.alignments]
    if any(alignment.response and not count for alignment, count in zip(grid.alignments, counts, strict=True)):
        raise MechprobeError("A mean is taken over the prompts' tokens, and this span has none. Use 'from last'.")
    sums = to_cpu(0, torch.float64)
    for first in range(0, len(prompts), size := max(1, _SUMS_AT_ONCE // (1 + len(counts)))):
        sums = sums + read(model, prompts[first : first + size], {"sums": _SumsByAlignment(grid, first)})[
            "sums"
        ].nansum(0)
    return (sums.movedim(0, -1) / to_cpu([*counts, len(prompts)]).clamp(min=1)).movedim(-1, 0).float()
