"""The result of a sweep of interventions, and the loop that fills one in."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.arrays import Bools
from mechprobe.engine import to_cpu
from mechprobe.errors import MechprobeError
from mechprobe.figures.draw import pick
from mechprobe.progress import Task
from mechprobe.tidy import Axes, tidy
from mechprobe.toolkit.interventions.branches import Baseline
from mechprobe.toolkit.interventions.grid import Grid
from mechprobe.toolkit.readouts.labels import Groups, Labels, parse_labels
from mechprobe.toolkit.readouts.request import Resolved, require_result_memory
from mechprobe.toolkit.readouts.results import Results

_ROUNDING = 1e-5  # relative to the readout's size: a smaller difference between source and target is no difference


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Results):
    """`sweep[name]` is [prompt, *grid, *readout axes]. `source` and `target` hold the unpatched readouts.

    An ablation has no source, and so has effects but no recovery.
    """

    source: Mapping[str, Tensor]
    target: Mapping[str, Tensor]
    grid: Grid

    def effects(self, name: str) -> Float[Tensor, " prompt *cell"]:
        """Patched minus target, for each prompt and cell."""
        return self[name].double() - self._like_cells(self.target[name])

    def recovery(self, name: str, *, groups: Groups = None) -> Float[Tensor, " *cell"]:
        """Return (patched - target) / (source - target) for each cell, on means over prompts.

        It is NaN where source and target differ by under 1e-5 of their size.

        Args:
            name: Of the readout.
            groups: A column of `labels`, or a label for each prompt.
        """
        if not self.source:
            raise MechprobeError("An ablation has no source to recover. Use .effects(name) or .summary(name).")
        return (to_cpu(self._estimate_mean(self.effects(name), groups).mean) / self._gap(name, groups)).float()

    def summary(self, name: str, *, groups: Groups = None) -> pd.DataFrame:
        """For each cell, the effect (patched - target) and the recovery, with intervals over prompts or `groups`."""
        effects = self.effects(name)
        axes = dict(list(self.axes[name].items())[1:])
        columns = self._estimate_mean(effects, groups).columns()
        if not self.source:
            return tidy(axes, **columns)
        recovery = self.recovery(name, groups=groups)
        gaps = self._like_cells(self.source[name].double() - self.target[name])
        # The delta method: a ratio's error is that of numerator - ratio * denominator.
        half = (
            to_cpu(self._estimate_mean(effects - recovery * gaps, groups).half_width()) / self._gap(name, groups).abs()
        )
        return tidy(axes, **columns, recovery=recovery, recovery_low=recovery - half, recovery_high=recovery + half)

    def heatmap(
        self, name: str, *, value: Literal["recovery", "effect"] | None = None, groups: Groups = None, **where: Any
    ) -> Figure:
        """Layers against tokens, spans or heads. Fix any further axis by keyword, as in `layer=20`."""
        value = value or ("recovery" if self.source else "effect")
        table = pick(self.summary(name, groups=groups), **where)[0].drop(columns=list(where))
        if self.grid.is_joint:
            table["patch_layer"] = "all together"
        if "position" in table:
            table["position"] = [f"{i} {self.grid.tokens[i]!r}" for i in table["position"]]
        return figures.patching(
            table, value=value, title=f"{name} when {self.grid.site} is {'patched' if self.source else 'ablated'}"
        )

    def figure(self, name: str, *, groups: Groups = None, **where: Any) -> Figure:
        """The heat map."""
        return self.heatmap(name, groups=groups, **where)

    def _list_variables(self) -> Iterator[tuple[str, Tensor, Axes]]:
        """Beside each readout NAME, the unpatched ones as NAME_source and NAME_target."""
        for name, values, axes in super()._list_variables():
            yield name, values, axes
            own_axes = {axis: labels for axis, labels in axes.items() if axis not in self.grid.axes}
            for side, unpatched in (("source", self.source), ("target", self.target)):
                if unpatched:
                    yield f"{name}_{side}", unpatched[name], own_axes

    def _like_cells(self, values: Tensor) -> Tensor:
        return values.view(len(values), *[1] * len(self.grid.axes), *values.shape[1:])

    def _gap(self, name: str, groups: Groups) -> Tensor:
        source, target = self.source[name].double(), self.target[name].double()
        gap = to_cpu(self._estimate_mean(source - target, groups).mean)
        size = torch.maximum(source.abs(), target.abs()).nanmean(0)
        return gap.where(gap.abs() > _ROUNDING * size.clamp(min=1), torch.nan)


type Step = Callable[[list[int], Bools], dict[str, Tensor]]  # (edited layers, selected cells) to the readouts' sums


class Part(NamedTuple):
    """Some consecutive prompts, ready to be swept."""

    base: Baseline
    step: Step
    source_sums: Mapping[str, Tensor] | None = None


def run_sweep(
    name: str,
    grid: Grid,
    resolved: Mapping[str, Resolved],
    parts: Iterator[Part],
    *,
    only: Bools | None = None,
    labels: Labels = None,
) -> Sweep:
    """Run the cells marked in `only`, shaped like the grid. The others keep the target's values."""
    first_reading, (step_count, piece_count) = next(iter(resolved.values())), grid.swept.shape
    labels = parse_labels(labels, first_reading.n_prompts)
    chosen = (np.ones(grid.shape, bool) if only is None else only).reshape(step_count, -1, piece_count)
    chosen = chosen & grid.swept[:, None]
    edited: dict[str, Tensor] = {}  # [step, cell, slot, layer, *value]
    sides: dict[str, dict[str, list[Tensor]]] = {side: defaultdict(list) for side in ("source", "target")}
    tokens, path = 0, "packed"
    with Task(name, first_reading.n_prompts) as task:
        for base, step, source_sums in parts:
            edited = edited or _allocate(chosen, resolved, base)
            costs = np.array([base.model.n_layers - min(layers) for layers in grid.steps])  # the layers that follow
            for row, layers in enumerate(grid.steps):
                task.step(base.n_targets * costs[row] / costs.sum())
                for readout_name, sums in step(layers, chosen[row]).items():
                    start = base.first * resolved[readout_name].slots_per_prompt
                    edited[readout_name][row, :, start : start + base.slots(readout_name)] = sums
            for readout_name in resolved:
                sides["target"][readout_name].append(base.sums[readout_name][: base.slots(readout_name)])
                if source_sums:
                    sides["source"][readout_name].append(source_sums[readout_name][base.slots(readout_name) :])
            tokens = tokens + base.tokens
            path = base.path
            del base, step  # before the next ones are built
    tensors, axes = {}, {}
    for readout_name, reading in resolved.items():
        cells = edited[readout_name].unflatten(1, (-1, piece_count))
        cells.movedim(1, 2)[torch.from_numpy(~grid.swept)] = torch.nan
        tensors[readout_name], axes[readout_name] = reading.finish(cells.view(*grid.shape, *cells.shape[3:]), grid.axes)
    source, target = ({n: resolved[n].finish(torch.cat(x))[0] for n, x in side.items()} for side in sides.values())
    return Sweep(tensors, axes, path, tokens, source, target, grid, groups=first_reading.groups, labels=labels)


def _allocate(chosen: Bools, resolved: Mapping[str, Resolved], base: Baseline) -> dict[str, Tensor]:
    """Only a first pass shows how wide a readout of the user's own is."""
    cells = len(chosen), chosen[0].size
    shapes = {name: (*cells, reading.n_slots, *base.sums[name].shape[1:]) for name, reading in resolved.items()}
    require_result_memory(sum(prod(shape) * base.sums[name].element_size() for name, shape in shapes.items()))
    return {name: base.sums[name].new_empty(shape) for name, shape in shapes.items()}
