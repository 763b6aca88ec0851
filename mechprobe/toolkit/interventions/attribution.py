"""Attribution patching: a first-order estimate of every cell from one backward pass, then the top cells exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from plotly.graph_objects import Figure
from torch import Tensor

from mechprobe import figures
from mechprobe.engine import upload
from mechprobe.errors import MechprobeError
from mechprobe.figures.notebook import NotebookDisplay
from mechprobe.models.loaded import LoadedModel
from mechprobe.text.prompts import Prompts
from mechprobe.tidy import Axes, tidy
from mechprobe.toolkit.interventions.gradients import Gradients, iterate_gradients, require_one_number
from mechprobe.toolkit.interventions.grid import Grid
from mechprobe.toolkit.interventions.patching import Pairs
from mechprobe.toolkit.readouts.collector import pad_to_shape
from mechprobe.toolkit.readouts.readouts import Readout


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(NotebookDisplay):
    """Effects (patched - target), both [prompt, *grid]. `exact` is NaN outside the top cells."""

    estimate: Tensor
    exact: Tensor
    axes: Axes

    def to_frame(self) -> pd.DataFrame:
        """Means over prompts, the largest estimate first."""
        table = tidy(self.axes, estimate=self.estimate.mean(0), exact=self.exact.mean(0))
        return table.sort_values("estimate", key=abs, ascending=False, ignore_index=True)

    @property
    def agreement(self) -> float:
        """The correlation of estimated and exact effects over the top cells."""
        table = self.to_frame()
        return float(table["estimate"].corr(table["exact"]))

    def scatter(self) -> Figure:
        """The top cells' estimated effects against their exact ones."""
        return figures.attribution(self.to_frame())

    def _list_display_tables(self) -> Mapping[str, pd.DataFrame]:
        return {"largest first": self.to_frame()}

    def __repr__(self) -> str:
        checked = int(self.exact[0].isfinite().sum())
        return f"Attribution({self.exact[0].numel()} cells; the top {checked} agree at r = {self.agreement:.3f})"


def attribute(
    model: LoadedModel, source: Prompts, target: Prompts, readout: Readout, *, top: int = 10, **options: Any
) -> Attribution:
    """Estimate every cell of a patching grid from gradients, then patch the largest exactly.

    Args:
        model: From `mp.load`.
        source: The prompts that activations come from.
        target: Those that they are patched into.
        readout: One with a single number for each prompt, other than `KLDivergence`. Effects are in its unit.
        top: How many cells are patched exactly.
        **options: Those of `patch`, except `source_model`, `joint` and patterns. `site="neuron", by="layer"` ranks
            every neuron.
    """
    pairs = Pairs.of(model, source, target, {"metric": readout}, **options)
    grid, reading = pairs.grid, pairs.of_target["metric"]
    if grid.is_joint or not isinstance(top, int | np.integer) or top < 0:
        raise MechprobeError(f"attribute takes a count of cells as top, and no joint=True; got top={top!r}.")
    if readout.needs_reference:
        raise MechprobeError("KLDivergence has a gradient of zero at the target, so it ranks nothing. Use mp.patch.")
    require_one_number(model, reading)
    sites = {grid.site: grid.layers}
    estimates = [
        torch.stack([_estimate_effects(gradients, grid, layer) for layer in grid.layers], 1)
        for gradients in iterate_gradients(model, pairs.targets, pairs.sources, reading, sites, grid.alignments)
    ]
    estimate = torch.cat(estimates).where(torch.from_numpy(grid.swept[:, None]), torch.nan).view(-1, *grid.shape)
    chosen = np.zeros(grid.shape, bool)
    chosen.flat[estimate.mean(0).abs().nan_to_num(-1).flatten().argsort(descending=True)[:top].numpy()] = True
    exact = pairs.sweep(chosen).effects("metric").float().view(estimate.shape) if top else estimate
    return Attribution(estimate, exact.where(torch.from_numpy(chosen), torch.nan), grid.axes)


def _estimate_effects(gradients: Gradients, grid: Grid, layer: int) -> Tensor:
    """Return [prompt, alignment, piece]: the gradient times the change that each patch would make."""
    gradient, difference = gradients.get_gradients(grid.site, layer), gradients.get_differences(grid.site, layer)
    products = gradient * difference
    if grid.units:
        by_unit = pad_to_shape(
            products.reshape(*products.shape[:2], -1).sum(-1),
            [len(products), max(grid.units[-1] + 1, products.shape[1])],
        )
        values = by_unit.index_select(1, upload(np.array(grid.units), by_unit.device))
    else:
        units = [None if own is None else upload(own.unit(layer), gradient.device) for own in grid.directions]
        values = torch.stack(
            [products.flatten(1).sum(1) if unit is None else (gradient @ unit) * (difference @ unit) for unit in units],
            1,
        )
    return gradients.sum_rows(values, len(grid.alignments))
