"""Curves over layers: a band that holds at all of them at once, and the stretches that leave it."""

from dataclasses import dataclass

import numpy as np

from mechprobe.arrays import Floats
from mechprobe.stats.intervals import Estimate, compute_nanmean


@dataclass(frozen=True)
class Stretch:
    """Layers that differ from zero with one sign, and have none of the other sign between them."""

    layers: list[int]
    sign: int


def find_stretches(mean: Floats, half_width: Floats) -> list[Stretch]:
    stretches: list[Stretch] = []
    for layer in np.flatnonzero(np.abs(mean) > half_width).tolist():
        if not stretches or stretches[-1].sign != np.sign(mean[layer]):
            stretches.append(Stretch([], int(np.sign(mean[layer]))))
        stretches[-1].layers.append(layer)
    return stretches


def find_zero_crossing(mean: Floats, stretch: Stretch) -> int:
    """Return the layer from which `mean` keeps the sign of `stretch`, which follows one of the other sign."""
    return 1 + int(np.flatnonzero(~(stretch.sign * mean[: stretch.layers[0]] > 0))[-1])


def compute_band(curve: Estimate) -> Floats:
    """Return the half-width of a 95% band that holds for all of the estimate's means at once."""
    return curve.half_width(comparisons=curve.mean.size)


def find_settling_layer(cells: Floats, curve: Estimate) -> tuple[float, float, float]:
    """Return the first layer of the last stretch, with a 95% interval from resampling draws; or NaN.

    `curve` is the estimate from `cells` [draw, question, layer].
    """
    if not (stretches := find_stretches(curve.mean, band := compute_band(curve))):
        return np.nan, np.nan, np.nan
    by_draw = compute_nanmean(cells, 1)
    by_draw = by_draw[~np.isnan(by_draw).all(1)]
    means = by_draw[np.random.default_rng(0).integers(len(by_draw), size=(400, len(by_draw)))].mean(1)
    layers = [found[-1].layers[0] for found in [stretches, *(find_stretches(mean, band) for mean in means)] if found]
    low, high = np.quantile(layers, [0.025, 0.975], method="nearest")
    return layers[0], low, high
